// The dispatcher's way into the recorder: each ATen call is deferred, or is made safe and then made.
//
// A call arrives here if a scope is open on its thread, or if any of its tensors is lazy.
#pragma once
#include "../base/types.h"

namespace tritonops {

// Registers the recorder's kernels, for the rest of the process.
void install_recorder();

}  // namespace tritonops
