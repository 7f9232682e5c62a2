// Carries a native plan out. runtime/replay.py does the same from Python.
#pragma once
#include "native_plan.h"

namespace tritonops {

using NewTensors = c10::SmallVector<Tensor, 4>;

// Appends the plan's extras to `values`, and launches. `new_tensors` keeps those that it allocates.
// False if it has changed nothing of the caller's, and Python must take the call.
bool replay(NativePlan& plan, Values& values, NewTensors& new_tensors, bool has_gil);

// While it is set, ATen's calls are our own copy of a list's table, and go straight to PyTorch.
inline constinit thread_local bool is_uploading_table = false;

// Whether a CUDA graph is capturing the stream. An error of the driver counts as yes.
bool is_being_captured(StreamIsCapturing is_capturing, void* stream);

int64_t launch_count();

// Triton's enter and exit hooks, each a list, a function or None. While there is any hook, Python
// launches, so that a profiler sees each launch.
void set_launch_hooks(const py::list& hooks);

}  // namespace tritonops
