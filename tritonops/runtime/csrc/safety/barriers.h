// Invariant: all that was called before a barrier is launched before it, on the stream of its call.
//
// A *barrier* orders or starts device work outside the dispatcher. PyTorch's GPU trace reports events
// and synchronisations, from any language and thread. capture/safety/intercepts.py reports CUDA graphs.
//
// Only logits stay lazy across a barrier. If they are stored after all, the host waits for them.
#pragma once
#include "../base/types.h"

namespace tritonops {

// Installs the GPU trace. Call it only once the process has initialised CUDA.
void note_cuda_in_use();
bool is_cuda_in_use();

// False if CUDA is in use and the trace does not report to us. Nothing may then be deferred.
bool sees_barriers();

// How many barriers have passed, other than our own.
int64_t barrier_count();

// For a barrier that orders all streams.
void before_barrier();

void before_graph_replay();
void before_graph_capture();

}  // namespace tritonops
