#include "checkpoints.h"

#include "memory.h"

namespace tritonops {

namespace {

// The caller has the GIL.
template <class... Arguments>
py::object ask_checkpoint(const PythonRef& checkpoint, const char* method, Arguments&&... arguments) {
  PausedDynamo paused_dynamo;
  return object_of(checkpoint).attr(method)(std::forward<Arguments>(arguments)...);
}

}  // namespace

Slot take_slot(const PythonRef& checkpoint) {
  py::gil_scoped_acquire gil;
  auto [number, need] = ask_checkpoint(checkpoint, "take_slot").cast<std::pair<int, int>>();
  return {number, static_cast<Slot::Need>(need)};
}

bool choose_own_key(const PythonRef& checkpoint, Slot slot, bool is_wanted) {
  py::gil_scoped_acquire gil;
  return ask_checkpoint(checkpoint, "choose_own_key", slot.number, is_wanted).cast<bool>();
}

bool is_past_the_end(const PythonRef& checkpoint) {
  py::gil_scoped_acquire gil;
  return ask_checkpoint(checkpoint, "is_past_the_end").cast<bool>();
}

NamedSaves::~NamedSaves() {
  if (has_pushed_) {
    at::SavedTensorDefaultHooks::pop_hooks();
  }
}

void NamedSaves::begin_call(const PythonRef& checkpoint, Slot slot, c10::ArrayRef<Tensor> inputs) {
  variable_list copies;
  if (slot.need == Slot::Need::INPUTS) {
    for (const Tensor& input : inputs) {
      copies.push_back(copy_of(input));  // The input itself may be overwritten later.
    }
  }
  py::gil_scoped_acquire gil;
  if (slot.need == Slot::Need::INPUTS) {
    ask_checkpoint(checkpoint, "give_inputs", slot.number, copies);
  }
  push_hooks(checkpoint, py::int_(slot.number));
}

PythonRef NamedSaves::begin_region(const PythonRef& checkpoint, const PythonRef& backward,
                                   const std::vector<int>& slots) {
  py::gil_scoped_acquire gil;
  py::object found = ask_checkpoint(checkpoint, "region_of", object_of(backward), slots);
  if (found.is_none()) {
    return nullptr;
  }
  auto [fused_calls, name] = found.cast<std::pair<py::object, py::object>>();
  push_hooks(checkpoint, name);
  return retain(fused_calls);
}

void NamedSaves::push_hooks(const PythonRef& checkpoint, py::handle name) {
  auto [pack, unpack] =
      ask_checkpoint(checkpoint, "hooks_for", name).cast<std::pair<py::object, py::object>>();
  at::SavedTensorDefaultHooks::push_hooks(c10::SafePyObject(pack.release().ptr(), getPyInterpreter()),
                                          c10::SafePyObject(unpack.release().ptr(), getPyInterpreter()));
  has_pushed_ = true;
}

}  // namespace tritonops
