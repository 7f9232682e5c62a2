// One loop over the chunks of a head's rows: each chunk's matmuls, and its region's kernels between
// them. fusion/chunks/loop.py allocates the buffers.
#pragma once
#include "../base/python_calls.h"

namespace tritonops {

// `loop` is a `ChunkLoop`. This gives four lists: the results, what each chunk kept, for each tensor
// the gradient that no matmul makes, and the gradients at the stops.
py::object run_chunk_loop(py::handle loop);

// Fills a `LogitsBuffer` from that many rows of input, as the loop does for each chunk.
void compute_logits(py::handle buffer, py::handle input);

}  // namespace tritonops
