// Invariant: a checkpoint gets back what forward saved, however differently its two runs fuse.
//
// For that, each step of a graph says whose tensors it is about to save. A `checkpoint` here is the
// Python object for one run of a checkpointed function. See capture/safety/checkpoints.py.
#pragma once
#include "../base/python_calls.h"

namespace tritonops {

// A call's name under a checkpoint. It has one only if eager PyTorch would save tensors for it.
struct Slot {
  static constexpr int NO_SLOT = -1;

  // What a recomputation must give for the slot, if PyTorch makes the call there.
  enum class Need { NOTHING, SAVED_TENSORS, INPUTS };

  bool exists() const { return number != NO_SLOT; }

  int number = NO_SLOT;
  Need need = Need::NOTHING;
};

// The slot of the next call that eager would save for.
Slot take_slot(const PythonRef& checkpoint);

// Whether the slot's random op uses our key. Forward chooses, and a recomputation gets forward's answer.
bool choose_own_key(const PythonRef& checkpoint, Slot slot, bool is_wanted);

// Whether this is a recomputation that has come past the point where eager's would have stopped.
bool is_past_the_end(const PythonRef& checkpoint);

// From one of the `begin_` calls to the end of its block, what autograd saves goes to the checkpoint
// under the name of a call or of a region.
class NamedSaves : NonCopyable {
 public:
  ~NamedSaves();

  // Before PyTorch makes a call that has a slot.
  void begin_call(const PythonRef& checkpoint, Slot slot, c10::ArrayRef<Tensor> inputs);

  // Before a region is launched. Gives Python's `FusedCalls`, or null if forward had no such region.
  PythonRef begin_region(const PythonRef& checkpoint, const PythonRef& backward,
                         const std::vector<int>& slots);

 private:
  void push_hooks(const PythonRef& checkpoint, py::handle name);

  bool has_pushed_ = false;
};

}  // namespace tritonops
