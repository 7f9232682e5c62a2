// Carries a graph's program out: its regions on our kernels, and its other calls through PyTorch.
#pragma once
#include "graph.h"

namespace tritonops {

using Flags = c10::SmallVector<bool, 64>;

struct Execution {
  // For each call: whether someone still waits for it. The program has left it out, as it does with
  // logits, or has failed before it.
  Flags is_unfinished;
  bool has_stored_late = false;  // a result that a barrier should have covered
  std::exception_ptr failure;
};

// Only for `run_graph`, which sets up the thread's state first. `is_in_other_backward` says that a
// backward pass is running that was not when the graph's scope opened.
Execution execute(Graph& graph, const Demand& demand, bool is_in_other_backward);

// Python makes a random op, since it must use our key, which is the last two inputs.
Tensors make_random_call(const OutputMetadata& metadata, const Tensors& inputs,
                         c10::ArrayRef<Number> scalars);

}  // namespace tritonops
