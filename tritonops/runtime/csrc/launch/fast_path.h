// The fast path: a call whose native plan is cached is replayed with no Python.
//
// Calls come in two ways: directly from an op of ours, and from the dispatcher, for the ATen ops that
// we override. A call that needs a closer look, or that would fail, is a miss and goes to Python.
#pragma once
#include "native_plan.h"

namespace tritonops {

// ---- Direct calls. See dispatch/op.py.

// A function `fast_path(op, values, options)`, with a cache of its own. It gives the call's results,
// or `NotImplemented` for a miss.
py::object new_fast_path();

// `make_plan` gives a `NativePlan`, a `NativeRefusal` or None. It is called only if a plan for this
// call could be cached, and none is.
void cache_plan(py::handle fast_path, py::handle values, py::handle options, const py::function& make_plan);

// For a list op whose members' plans have been cached, as those of lists of one.
void allow_joined_lists(py::handle fast_path);

// ---- ATen's calls. See dispatch/override.py.

// Puts the fast path in front of the Python kernel that the overload has now, until the result is
// destroyed. `is_exact` says for each argument whether a number in it counts by its value. One that
// the schema calls a Scalar counts only by its class.
std::unique_ptr<torch::Library> register_override(const char* name, const char* overload,
                                                  c10::DispatchKey key,
                                                  const std::optional<c10::SafeKernelFunction>& aten_kernel,
                                                  const std::vector<bool>& is_exact);

// For the Python kernel to call, with the plan of the call that it is serving. `make_plan` is as above.
void cache_override_plan(const py::function& make_plan);

}  // namespace tritonops
