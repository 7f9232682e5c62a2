// The native module. It records and replays, and decides nothing else: Python teaches it each answer.
//
// All its files are compiled as one, since PyTorch's headers take most of the time.
#include "capture.h"
#include "fast_path.h"
#include "overrides.h"
#include "twins.h"

namespace {

using PlaceCall = py::object (*)(const std::shared_ptr<Place>&, PyObject*, PyObject*, PyObject*);

// `f(function, args, kwargs)`, without pybind11's cost for each call.
template <PlaceCall CALL> py::object caller(const std::shared_ptr<Place>& place) {
  using Pointer = std::shared_ptr<Place>;
  auto function = [](PyObject* capsule, PyObject* const* args, Py_ssize_t) -> PyObject* {
    HANDLE_TH_ERRORS
    return CALL(*(Pointer*)PyCapsule_GetPointer(capsule, nullptr), args[0], args[1], args[2]).release().ptr();
    END_HANDLE_TH_ERRORS
  };
  static PyMethodDef method{"call", (PyCFunction)(void*)+function, METH_FASTCALL};
  py::capsule own(new Pointer(place),
                  [](PyObject* own) { delete (Pointer*)PyCapsule_GetPointer(own, nullptr); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, own.ptr()));
}

struct Block {
  std::shared_ptr<Place> place;
  py::object report;
  bool in_any_state;
  std::unique_ptr<OpenScope> open;
};

// Gives tensors that were computed with no history the nodes of a derivative.
std::vector<Tensor> attach(py::handle derivative, py::handle inputs, py::handle results) {
  auto own = std::make_shared<Derivative>(derivative);
  std::deque<Operand> operands;
  std::vector<Operand*> values;
  Tensors made = unwrapped_each(results);
  auto add = [&](const Tensor& x) { values.push_back(&operands.emplace_back()), values.back()->tensor = x; };
  for (auto& x : unwrapped_each(inputs)) add(x), values.back()->edge = autograd::impl::gradient_edge(x);
  size_t count = values.size();
  for (auto& x : made) add(x);
  for (auto& stage : own->stages) {
    NodePointer node = new_node<FusedNode>();
    for (int n : stage.below) node->add_next_edge(values[n]->edge);
    static_cast<FusedNode&>(*node).leave_room();
    for (int n : stage.own)
      autograd::impl::set_gradient_edge(
          values[n]->tensor, values[n]->edge = {node, node->add_input_metadata(values[n]->tensor)});
  }
  Locked locked;
  Trusted reading;
  std::make_shared<Backward>(own, values, count, c10::ArrayRef<Number>())->attach(values, {});
  return {made.begin(), made.end()};
}

// In backward: whether anyone looks at a tensor's gradient, other than through its Python hooks.
bool is_observed(const Tensor& tensor, bool has_python_hooks) {
  autograd::Node* node = autograd::impl::grad_fn_unsafe(tensor);
  return node &&
         (is_asked_for(node) || node->tensor_pre_hooks().size() > has_python_hooks ||
          !node->pre_hooks().empty() || !node->post_hooks().empty() || !node->retains_grad_hooks().empty());
}

void define_router(py::module_& module) {
  module.def("set_launch_hooks", [](py::list hooks) {
    has_hook_function = false;
    for (int n : {0, 1}) {
      py::object own = hooks[n];
      if (PyList_Check(own.ptr()) && hook_lists[n] != own.ptr()) hook_lists[n] = own.release().ptr();
      else if (PyCallable_Check(own.ptr())) has_hook_function = true;
    }
  });
  module.def("invalidate_plans", [] { epoch++; });
  module.def("launch_count", [] { return launch_count.load(); });
  module.def("new_fast_path", [] {
    static PyMethodDef method{"fast_path", (PyCFunction)(void*)call_fast_path, METH_FASTCALL};
    py::capsule fast_path(new FastPath,
                          [](PyObject* own) { delete (FastPath*)PyCapsule_GetPointer(own, nullptr); });
    return py::reinterpret_steal<py::object>(PyCFunction_New(&method, fast_path.ptr()));
  });
  // `make_route` is called only if there is something to learn.
  module.def("cache_plan",
             [](py::handle fast_path, py::handle values, py::handle options, py::function make_route) {
               Guards guards;
               auto& routes = fast_path_of(fast_path).routes;
               if (!FastPath::describe(guards, values.ptr(), options.ptr()) || routes.find(guards.key))
                 return;
               if (py::object route = make_route(); !route.is_none())
                 routes.keep(guards.key, route_from(route));
             });
  module.def("allow_joined_lists", [](py::handle fast_path) { fast_path_of(fast_path).knows_members = true; });
  module.def("cache_override_plan", [](py::function make_route) {
    if (py::object route = is_listening ? make_route() : py::none(); !route.is_none())
      new_route = route_from(route);
  });
  py::class_<torch::Library>(module, "Overrides", py::module_local()).def("destroy", &torch::Library::reset);
  module.def("register_override", take_over);
}

void define_recorder(py::module_& module) {
  py::class_<Kernels, std::shared_ptr<Kernels>>(module, "Kernels", py::module_local())
      .def(py::init<py::handle>())
      .def("__call__", torch::wrap_pybind_function([](Kernels& kernels, py::tuple given,
                                                      std::vector<int64_t> options) -> py::object {
             Values values;
             std::deque<Layout> layouts;
             for (auto x : given)
               if (THPVariable_Check(x.ptr())) values.push_back(value_of(THPVariable_Unpack(x.ptr())));
               else if (!PyTuple_Check(x.ptr()))
                 values.push_back(x.is_none() ? value_of(Tensor()) : value_of(number_from(x)));
               else
                 values.push_back(value_of(layouts.emplace_back(
                     Layout{field<at::ScalarType>(x, "dtype"), field<c10::Device>(x, "device"),
                            c10::DimVector(field<std::vector<int64_t>>(x, "shape")),
                            c10::DimVector(field<std::vector<int64_t>>(x, "strides"))})));
             c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
             auto results = kernels.run(values, options);
             return results ? py::tuple(py::cast(variable_list(results->begin(), results->end())))
                            : py::object(py::none());
           }));
  py::class_<Policy, std::shared_ptr<Policy>>(module, "Policy", py::module_local())
      .def(py::init([](py::handle teacher, bool is_greedy, const std::string& device) {
        return std::shared_ptr<Policy>(new Policy{hold(teacher), is_greedy, c10::Device(device).type()});
      }));
  py::class_<Place, std::shared_ptr<Place>>(module, "Site", py::module_local())
      .def(py::init([](std::shared_ptr<Policy> policy, bool is_excluded, std::vector<int64_t> vocabularies) {
        return std::make_shared<Place>(Place{policy, is_excluded, vocabularies});
      }))
      .def("counts", [](Place& place) { return Locked(), std::pair(place.counts, place.bytes_saved); })
      .def("module_caller", caller<call_module>)
      .def("backward_caller", caller<call_backward>)
      .def("function_caller", caller<call_function>)
      .def("capture", torch::wrap_pybind_function(capture));
  py::class_<Twins>(module, "RecomputedValues", py::module_local())
      .def(py::init())
      .def("add", &Twins::add)
      .def("redirect", &Twins::redirect);
  py::class_<Block>(module, "Block", py::module_local())
      .def(py::init<std::shared_ptr<Place>, py::object, bool>())
      .def("__enter__",
           [](Block& block) {
             TORCH_CHECK(!block.open, "fusing: this block is open already");
             if (!can_join_function())
               block.open = std::make_unique<OpenScope>(block.place, block.in_any_state);
             return block.report;
           })
      .def("__exit__",
           torch::wrap_pybind_function([](Block& block, py::handle error, py::handle, py::handle) {
             if (auto open = std::move(block.open); open && error.is_none()) open->run_all();
           }));
  module.def("attach_backward", torch::wrap_pybind_function(attach));
  module.def("is_observed", is_observed);
  module.def("is_in_fused_function", is_in_fused_function);
  module.def("is_lazy", [](const Tensor& tensor) { return Locked(), bool(promise_of(tensor)); });
  module.def("is_capturing",
             [](const Tensor& tensor) { return is_capturing(current_stream(tensor.device())); });
  module.def("set_capture_test", [](intptr_t address) { stream_is_capturing = (IsCapturing)address; });
  module.def("run_uninterrupted", [](py::function body) {
    c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
    return in_python(at::ThreadLocalState(), body);
  });
}

// For recorder/safety.
void define_safety(py::module_& module) {
  auto storage_in = [](py::handle storage) { return THPStorage_Unpack(storage.ptr()); };
  module.def("set_state_functions", [](py::object judge, py::object refusal_label, py::object kind_of_mode) {
    python_state = {judge.release(), refusal_label.release(), kind_of_mode.release()};
  });
  module.def("forget_modes", [] { mode_kinds.clear(); });
  module.def("in_pristine_state", [](py::function body) { return ask_python(body); });
  module.def("release_storage", torch::wrap_pybind_function([=](py::handle storage) {
               release_storage(storage_in(storage).unsafeGetStorageImpl());
             }));
  module.def("export_storage",
             torch::wrap_pybind_function([=](py::handle storage) { export_storage(storage_in(storage)); }));
  module.def("before_barrier", [] { launch_before_barrier([](c10::Stream) { return true; }); });
  module.def("before_graph_replay", torch::wrap_pybind_function(before_graph_replay));
  module.def("before_graph_capture", torch::wrap_pybind_function(before_graph_capture));
}

}  // namespace

PYBIND11_MODULE(tritonops_native, module) {
  pthread_atfork([] { tables_lock.lock(); }, [] { tables_lock.unlock(); },
                 [] {
                   tables_lock.unlock(), Locked::renew();
                   python.main_thread = PyThread_get_thread_ident();
                 });
  module.def("prepare", [](std::vector<double> classes, py::tuple needed) {
    auto kept = [&](int n) { return py::object(needed[n]).release(); };
    number_classes = classes, python = {kept(0), kept(1), kept(2), kept(3), kept(4)};
    py::module_ signal = py::module_::import("_signal");  // `signal` wraps these in Python
    python.get_signal = py::object(signal.attr("getsignal")).release(),
    python.set_signal = py::object(signal.attr("signal")).release();
    python.note_signal = py::cpp_function(HeldSignals::note).release();
    python.main_thread =
        py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
    pristine_state(), install_recorder();
  });
  define_router(module);
  define_recorder(module);
  define_safety(module);
}
