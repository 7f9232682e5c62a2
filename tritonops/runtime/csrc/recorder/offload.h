// Keeps the inputs of lazy logits in pinned host memory, once one of them is written.
//
// Most training loops still hold the model's outputs at the optimiser's step, and during the next
// forward pass, and never read the logits. A copy of the head's weight on the GPU would then add to the
// loop's peak. All transfers are made on a stream of our own, and the host waits for none of them.
//
// All of these functions are under the `RecorderLock`.
#pragma once
#include "../safety/memory.h"

namespace tritonops {

// An input's copy in pinned host memory.
struct HostCopy {
  Tensor tensor;              // it may be made ahead of any write
  bool is_offloaded = false;  // the input has memory on the GPU only while its graph runs
};

// Before a write to the storage. Lazy logits let go of it, and of each input that only they hold.
void offload_readers_of(c10::StorageImpl* storage);

// For a graph that outlives its scope. If an input was offloaded in the loop's last step, its transfer
// begins now. That overlaps the backward pass, so the optimiser need not wait for it.
void copy_to_host_ahead(Graph& graph);

// Before and after a graph runs, on its stream.
void load_offloaded_inputs(Graph& graph);
void free_offloaded_inputs(Graph& graph);

}  // namespace tritonops
