// The native module, as Python sees it. It records calls, decides where a graph ends, and launches
// kernels. Python decides what to defer and where regions end, once, and C++ caches each answer.
//
//   base/      Python's objects, locks, caches, and all that rests on PyTorch's insides
//   launch/    native plans, and the fast path that replays them
//   recorder/  lazy tensors: recording calls into graphs, running those, and their gradients
//   safety/    a unit for each of the recorder's four invariants
#include "launch/chunk_loop.h"
#include "launch/fast_path.h"
#include "launch/replay.h"
#include "recorder/backward.h"
#include "recorder/dispatch.h"
#include "recorder/scope.h"
#include "safety/barriers.h"

namespace tritonops {

namespace {

// `wrap_pybind_function` turns PyTorch's errors and warnings into Python's, as PyTorch's own functions do.
using torch::wrap_pybind_function;

void prepare(std::vector<double> number_classes, py::handle python_functions) {
  set_number_classes(std::move(number_classes));
  connect_to_python(python_functions);
  pristine_state();  // Its first call starts a thread, which is best done now.
  install_recorder();
}

// No other thread may have the spin lock while the process forks, or the child could never take it.
void register_fork_handlers() {
  auto before_fork = [] { cache_lock.lock(); };
  auto in_parent = [] { cache_lock.unlock(); };
  auto in_child = [] {
    cache_lock.unlock();
    RecorderLock::renew_after_fork();
    adopt_main_thread_after_fork();
  };
  pthread_atfork(before_fork, in_parent, in_child);
}

// For the simulator: the address and size of a tensor's or a storage's memory, or None if it has none on
// the CPU. Unlike PyTorch's ways to ask, this runs no graph and fires no write hook.
py::object peek_cpu_memory(py::handle owner) {
  c10::StorageImpl* storage = THPVariable_Check(owner.ptr()) ? storage_of(THPVariable_Unpack(owner.ptr()))
                                                             : impl_of(THPStorage_Unpack(owner.ptr()));
  if (!storage || storage->device_type() != c10::kCPU || data_address_of(storage) == 0) {
    return py::none();
  }
  return py::make_tuple(data_address_of(storage), storage->nbytes());
}

// For dispatch/ and runtime/native/.
void define_fast_path(py::module_& module) {
  module.def("set_launch_hooks", set_launch_hooks);
  module.def("invalidate_plans", [] { driver_epoch++; });
  module.def("launch_count", launch_count);
  module.def("new_fast_path", new_fast_path);
  module.def("cache_plan", cache_plan);
  module.def("allow_joined_lists", allow_joined_lists);
  module.def("register_override", wrap_pybind_function(register_override));
  module.def("cache_override_plan", cache_override_plan);
  py::class_<torch::Library>(module, "Overrides", py::module_local()).def("destroy", &torch::Library::reset);
  py::class_<Kernels, std::shared_ptr<Kernels>>(module, "Kernels", py::module_local())
      .def(py::init<py::handle>())
      .def("__call__", wrap_pybind_function([](Kernels& kernels, const py::tuple& values,
                                               const std::vector<int64_t>& options) {
             return kernels.run_for_python(values, options);
           }));
}

using SiteCall = py::object (*)(const SitePointer&, PyObject*, PyObject*, PyObject*);

template <SiteCall CALL>
PyObject* call_at_site(PyObject* capsule, PyObject* const* arguments, Py_ssize_t /*count*/) {
  HANDLE_TH_ERRORS
  return CALL(state_in<SitePointer>(capsule), arguments[0], arguments[1], arguments[2]).release().ptr();
  END_HANDLE_TH_ERRORS
}

// A Python function `call(function, args, kwargs)`.
template <SiteCall CALL>
py::object new_caller(const SitePointer& site) {
  return fast_function<call_at_site<CALL>>("call", std::make_unique<SitePointer>(site));
}

// The calls and bytes for each label, and the bytes that fusing has saved.
py::tuple counts_of(const Site& site) {
  std::vector<std::pair<int64_t, int64_t>> counts;
  int64_t bytes_saved = 0;
  {
    RecorderLock lock;
    for (const Site::Count& count : site.counts) {
      counts.emplace_back(count.calls, count.bytes);
    }
    bytes_saved = site.bytes_saved;
  }
  return py::make_tuple(counts, bytes_saved);
}

// For fusion/sites.py.
void define_scopes(py::module_& module) {
  py::class_<Policy, std::shared_ptr<Policy>>(module, "Policy", py::module_local())
      .def(py::init<py::handle, bool, const std::string&>());
  py::class_<Site, SitePointer>(module, "Site", py::module_local())
      .def(py::init([](std::shared_ptr<Policy> policy, bool is_excluded, std::vector<int64_t> vocabularies) {
        return std::make_shared<Site>(Site{std::move(policy), is_excluded, std::move(vocabularies)});
      }))
      .def("counts", counts_of)
      .def("module_caller", new_caller<call_module>)
      .def("backward_caller", new_caller<call_backward>)
      .def("function_caller", new_caller<call_function>)
      .def("capture", wrap_pybind_function(capture_function));
  py::class_<Block>(module, "Block", py::module_local())
      .def(py::init<SitePointer, py::object, bool>())
      .def("__enter__", &Block::enter)
      .def("__exit__",
           wrap_pybind_function([](Block& block, py::handle error_type, py::handle /*error*/,
                                   py::handle /*traceback*/) { block.exit(!error_type.is_none()); }));
  module.def("current_site", current_site);
  module.def("is_in_fused_function", is_in_fused_function);
  module.def("is_lazy", [](const Tensor& tensor) {
    RecorderLock lock;
    return find_lazy(tensor) != nullptr;
  });
  module.def("run_uninterrupted", [](const py::function& body) {
    c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
    return in_python(at::ThreadLocalState(), body);
  });
}

// For the backward passes that fusion/ writes in Python.
void define_gradients(py::module_& module) {
  py::class_<RecomputedValues>(module, "RecomputedValues", py::module_local())
      .def(py::init())
      .def("add", &RecomputedValues::add)
      .def("redirect", &RecomputedValues::redirect);
  module.def("attach_backward", wrap_pybind_function(attach_backward));
  module.def("is_observed", is_gradient_observed);
}

// For fusion/chunks/.
void define_chunks(py::module_& module) {
  module.def("run_chunk_loop", wrap_pybind_function(run_chunk_loop));
  module.def("compute_logits", wrap_pybind_function(compute_logits));
}

// For capture/safety/.
void define_safety(py::module_& module) {
  module.def("set_state_functions", set_state_functions);
  module.def("forget_modes", forget_modes);
  module.def("in_pristine_state", [](const py::function& body) { return ask_python(body); });
  module.def("set_capture_test",
             [](intptr_t address) { set_capture_test(reinterpret_cast<StreamIsCapturing>(address)); });
  module.def("is_capturing",
             [](const Tensor& tensor) { return is_capturing(current_stream(tensor.device())); });
  module.def("release_storage", wrap_pybind_function([](py::handle storage) {
               release_storage(impl_of(THPStorage_Unpack(storage.ptr())));
             }));
  module.def("export_storage", wrap_pybind_function([](py::handle storage) {
               export_storage(THPStorage_Unpack(storage.ptr()));
             }));
  module.def("before_barrier", before_barrier);
  module.def("before_graph_replay", wrap_pybind_function(before_graph_replay));
  module.def("before_graph_capture", wrap_pybind_function(before_graph_capture));
}

}  // namespace

}  // namespace tritonops

PYBIND11_MODULE(tritonops_native, module) {
  tritonops::register_fork_handlers();
  module.def("prepare", tritonops::prepare);
  module.def("peek_cpu_memory", tritonops::peek_cpu_memory);
  tritonops::define_fast_path(module);
  tritonops::define_scopes(module);
  tritonops::define_gradients(module);
  tritonops::define_chunks(module);
  tritonops::define_safety(module);
}
