// Under a checkpoint, each step of a graph says whose tensors it is about to save. See checkpoints.py.
#pragma once
#include "memory.h"

namespace {

// Calls a method of the Python object for one run of a checkpointed function.
template <class... Arguments>
py::object ask_checkpoint(const Held& checkpoint, const char* method, Arguments&&... arguments) {
  PausedDynamo paused;
  return object_of(checkpoint).attr(method)(std::forward<Arguments>(arguments)...);
}

Slot take_slot(const Held& checkpoint) {
  py::gil_scoped_acquire gil;
  auto [number, need] = ask_checkpoint(checkpoint, "take_slot").cast<std::pair<int, int>>();
  return {number, Slot::Need(need)};
}

bool is_past_the_end(const Held& checkpoint) {
  py::gil_scoped_acquire gil;
  return ask_checkpoint(checkpoint, "is_past_the_end").cast<bool>();
}

// For a block, what autograd saves goes to the checkpoint under the name of a call or of a region.
class NamedSaves {
  bool has_hooks = false;

  void push(py::handle hooks) {
    auto own = [&](int n) {
      return c10::SafePyObject(py::object(hooks[py::int_(n)]).release().ptr(), getPyInterpreter());
    };
    at::SavedTensorDefaultHooks::push_hooks(own(0), own(1));
    has_hooks = true;
  }

 public:
  NamedSaves() = default;
  NamedSaves(const NamedSaves&) = delete;
  ~NamedSaves() {
    if (has_hooks) at::SavedTensorDefaultHooks::pop_hooks();
  }

  // Before PyTorch makes a call that has a slot.
  void begin_call(const Held& checkpoint, Slot slot, c10::ArrayRef<Tensor> inputs) {
    Tensors copies;
    if (slot.need == Slot::INPUTS) {
      for (auto& input : inputs) copies.push_back(copy_of(input));  // since it may be overwritten later
    }
    py::gil_scoped_acquire gil;
    if (slot.need == Slot::INPUTS) {
      ask_checkpoint(checkpoint, "give_inputs", slot.number, variable_list(copies.begin(), copies.end()));
    }
    push(ask_checkpoint(checkpoint, "hooks_for", slot.number));
  }

  // Before a region is launched. It gives Python's `Region`, or nothing if forward had no such region.
  Held begin_region(const Held& checkpoint, const Held& derivative, const std::vector<int>& slots) {
    py::gil_scoped_acquire gil;
    py::object found = ask_checkpoint(checkpoint, "region_of", object_of(derivative), slots);
    if (found.is_none()) return nullptr;
    auto [region, name] = found.cast<std::pair<py::object, py::object>>();
    push(ask_checkpoint(checkpoint, "hooks_for", name));
    return hold(region);
  }
};

}  // namespace
