// The native router: a cache in front of the Python path, which replays plans with no Python.
//
// It decides nothing. Python *teaches* it a route for a call that it has seen twice, and any call
// that needs a closer look, or would fail, is a miss and goes to Python as if this were not here.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <thread>
#include <torch/csrc/Device.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/library.h>

namespace {

using at::Tensor;
using torch::autograd::variable_list;
using Key = c10::SmallVector<int64_t, 48>;
// Of cuLaunchKernel and hipModuleLaunchKernel, and of the two vendors' StreamIsCapturing.
using LaunchKernel = int (*)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                             unsigned, void*, void**, void**);
using IsCapturing = int (*)(void*, int*);

constexpr size_t ROUTE_LIMIT = 1024, KEY_LIMIT = 2'000'000;  // of a fast path: routes, and their words
constexpr auto SUBSTITUTE = c10::DispatchKey::CustomRNGKeyId;  // see compat.py

// Held for a lookup or a swap, and never while anything is waited for.
struct SpinLock {
  std::atomic<bool> is_held;
  void lock() { while (is_held.exchange(true, std::memory_order_acquire)) std::this_thread::yield(); }
  void unlock() { is_held.store(false, std::memory_order_release); }
} routes_lock;
std::vector<double> number_classes;
std::atomic<int64_t> epoch, launch_count;
std::atomic<bool> has_hook_function;
std::atomic<PyObject*> hook_lists[2];  // only their lengths are read, which needs no GIL

// A Python object that any thread may drop.
using Held = std::shared_ptr<PyObject>;
Held hold(py::handle object) {
  if (!object || object.is_none()) return nullptr;
  return Held(object.inc_ref().ptr(), [](PyObject* held) {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    Py_DECREF(held);
  });
}

// A call's values, and the guards of them that dispatch/guards.py tells apart.

struct Number { double real, imag; int64_t integer; };
struct Value { const Tensor* tensor; Number number; PyObject* object; };
using Values = c10::SmallVector<Value, 12>;

struct Guards {
  enum Tag : int64_t { TENSOR = 1, SEQUENCE, TEXT, TRUTH, INTEGER, INTEGER_CLASS, REAL, COMPLEX, CONSTANT };
  Key key;
  Values values;

  template <class... Words> void note(Words... words) { (key.push_back(int64_t(words)), ...); }

  Guards() {
    auto keys = c10::impl::tls_local_dispatch_key_set();  // autocast, inference mode, transforms
    note(keys.included_.raw_repr(), keys.excluded_.raw_repr(),
         epoch << 16 | at::globalContext().deterministicAlgorithms() << 9 | c10::GradMode::is_enabled() << 8 | int(c10::get_default_dtype_as_scalartype()));
  }

  bool add_tensor(const Tensor& tensor, PyObject* object = nullptr) {
    auto* impl = tensor.unsafeGetTensorImpl();
    if (impl->is_wrapped_number()) return add_number(item_of(tensor), false);
    if (!impl->has_storage() || impl->is_python_dispatch() || impl->is_nested() ||
        impl->has_symbolic_sizes_strides() || (impl->autograd_meta() && tensor._fw_grad(0).defined()))
      return false;
    auto* storage = impl->unsafe_storage().unsafeGetStorageImpl();
    auto address = intptr_t(storage->_mutable_data_ptr_no_checks().get());
    if (address) address += impl->storage_offset() * impl->itemsize();
    bool fills_storage = storage->nbytes() == impl->numel() * impl->itemsize();  // for diagonal_scatter
    auto sizes = impl->sizes(), strides = impl->strides();
    note(TENSOR << 48 | sizes.size() << 32 | int(tensor.scalar_type()) << 16 | (impl->device().index() & 255) << 8 |
             (address & 15) << 3 | !address << 2 | fills_storage << 1 | impl->requires_grad(),
         impl->key_set().raw_repr());
    for (size_t dim = 0; dim < sizes.size(); dim++) note(sizes[dim], strides[dim]);
    return values.push_back({&tensor, {}, object}), true;
  }

  bool add_number(const c10::Scalar& scalar, bool is_exact, PyObject* object = nullptr) {
    if (scalar.isSymbolic() || scalar.type() == at::kUInt64) return false;
    Number number = number_of(scalar);
    auto fact = [&](double x) {
      if (is_exact) return c10::bit_cast<int64_t>(x);
      return std::upper_bound(number_classes.begin(), number_classes.end(), x) - number_classes.begin();
    };
    if (scalar.isComplex()) note(COMPLEX, fact(number.real), fact(number.imag));
    else if (scalar.isFloatingPoint()) note(REAL, fact(number.real));
    else if (scalar.isBoolean()) note(TRUTH, number.integer);
    // A larger integer may have been rounded into the next class.
    else if (is_exact || std::abs(number.real) >= 0x1p53) note(INTEGER, number.integer);
    else note(INTEGER_CLASS, fact(number.real));
    return values.push_back({nullptr, number, object}), true;
  }

  static Number number_of(const c10::Scalar& scalar) {
    if (scalar.isComplex()) return {scalar.toComplexDouble().real(), scalar.toComplexDouble().imag()};
    if (scalar.isFloatingPoint()) return {scalar.toDouble()};
    int64_t integer = scalar.toLong();
    return {double(integer), 0, integer};
  }

  bool add_constant(int64_t identity, PyObject* object = nullptr) {
    note(CONSTANT, identity);
    return values.push_back({nullptr, {}, object}), true;
  }

  bool add_text(std::string_view text, PyObject* object = nullptr) {
    note(TEXT, text.size()), key.append(text.begin(), text.end());
    return add_constant(0, object);
  }

  bool add(PyObject* object, bool is_exact) {
    if (THPVariable_CheckExact(object))
      return note(intptr_t(Py_TYPE(object))), add_tensor(THPVariable_Unpack(object), object);
    if (PyFloat_CheckExact(object)) return add_number(PyFloat_AS_DOUBLE(object), is_exact, object);
    if (PyBool_Check(object)) return add_number(object == Py_True, true, object);
    if (PyLong_CheckExact(object)) {
      int overflows;
      int64_t number = PyLong_AsLongLongAndOverflow(object, &overflows);
      return !overflows && add_number(number, is_exact, object);
    }
    if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) {
      note(SEQUENCE, Py_SIZE(object));
      for (Py_ssize_t n = 0; n < Py_SIZE(object); n++)
        if (!add(PySequence_Fast_GET_ITEM(object, n), is_exact)) return false;
      return true;
    }
    if (PyUnicode_CheckExact(object) && PyUnicode_IS_ASCII(object))
      return add_text({(char*)PyUnicode_DATA(object), size_t(PyUnicode_GET_LENGTH(object))}, object);
    if (PyComplex_CheckExact(object)) {
      c10::complex<double> number(PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object));
      return add_number(number, is_exact, object);
    }
    bool is_unique = object == Py_None || THPDtype_Check(object) || THPMemoryFormat_Check(object);
    return is_unique && add_constant(intptr_t(object), object);
  }

  // What the schema calls a Scalar counts by its class, and any other number by its value.
  bool add(const c10::IValue& value, bool is_exact) {
    if (value.isTensor()) return value.toTensor().defined() ? add_tensor(value.toTensor()) : add_constant(-1);
    if (value.isScalar()) return add_number(value.toScalar(), is_exact);
    if (value.isString()) return add_text(value.toStringView());
    if (value.isDevice()) return add_constant(std::hash<c10::Device>()(value.toDevice()));
    if (!value.isList()) return value.isNone() && add_constant(-1);
    note(SEQUENCE, value.toListRef().size());
    for (auto& item : value.toListRef())
      if (!add(item, is_exact)) return false;
    return true;
  }

  static c10::Scalar item_of(const Tensor& tensor) {
    if (!tensor.is_conj() && !tensor.is_neg()) {  // as Python's numbers arrive
      if (tensor.scalar_type() == at::kDouble) return *tensor.const_data_ptr<double>();
      if (tensor.scalar_type() == at::kLong) return *tensor.const_data_ptr<int64_t>();
    }
    return tensor.item();
  }
};

// A plan, as runtime/plan.py has it, and what is to be done around it.

struct Extra { char kind; int value; Number number; std::vector<int64_t> shape, strides; at::ScalarType dtype; };
struct Hazard { int written, other; int64_t nearest, farthest; bool may_coincide; };
struct Access { int value; int64_t begin, end; bool is_written; int member, walk; };
struct Parameter { char kind; int value; int64_t bits; };  // see `encode`
struct Result { char kind; int value; std::vector<Result> items; };
struct Binding { Held holder, name, value; };

struct Launch {
  void* function;
  unsigned programs, threads, shared;
  std::vector<Parameter> parameters, cells;  // the latter of a list's table
  std::vector<int64_t> constants;            // the parameters that follow those
  std::string fixed;
  struct Table { std::vector<int64_t> cells; void* stream; Tensor tensor; };
  std::shared_ptr<Table> last;
};

struct Kernels {
  std::optional<c10::SafeKernelFunction> atens;  // or none, to go on down the dispatcher
  c10::SafeKernelFunction python;
};

struct Route {
  bool is_refusal = false, substitutes = false, shows_memory = false;
  std::atomic<int64_t>* counter = nullptr;
  std::vector<std::pair<int, Held>> sources;  // of the plan's values, unless they are the call's
  std::vector<Value> constants;
  std::vector<Binding> bindings;
  std::shared_ptr<Kernels> kernels;  // of an ATen call

  c10::Device device = c10::kCPU;
  c10::DispatchKeySet backend;
  LaunchKernel launch_kernel = nullptr;
  IsCapturing is_capturing = nullptr;
  std::vector<Extra> extras;
  std::vector<int> written;
  std::vector<Hazard> hazards;
  std::vector<Access> accesses;
  std::vector<Launch> launches;
  Result result;
  std::vector<int64_t> checked;  // the accesses' addresses, when they last lay apart

  bool has_gradient = false, fills_grads = false;
  std::vector<bool> differentiable;
  std::vector<int> kept;  // for backward, or -1 for None
  Held op, options;  // whose derivative it has, unless it is the fast path's own
};

struct FastPath {
  struct Hash {
    size_t operator()(const Key& key) const {
      size_t hash = 0;
      for (auto word : key) hash = (hash ^ word) * 0x9e3779b97f4a7c15 + (hash >> 29);
      return hash;
    }
  };
  bool is_exact;  // numbers count by value, and so does which tensors are the same
  std::unordered_map<Key, std::shared_ptr<Route>, Hash> routes;
  size_t words = 0;

  std::shared_ptr<Route> find(const Key& key) {
    std::lock_guard held(routes_lock);
    auto found = routes.find(key);
    return found == routes.end() ? nullptr : found->second;
  }

  void keep(const Key& key, std::shared_ptr<Route> route) {
    decltype(routes) dropped;  // after the lock is let go, since that may take the GIL
    std::lock_guard held(routes_lock);
    if (routes.size() >= ROUTE_LIMIT || words >= KEY_LIMIT) dropped.swap(routes), words = 0;
    words += key.size();
    routes[key].swap(route);
  }

  bool describe(Guards& guards, PyObject* values, PyObject* options) {
    if (c10::impl::TorchDispatchModeTLS::stack_len() || !guards.add(values, is_exact)) return false;
    size_t count = guards.values.size();
    for (size_t a = 0; is_exact && a < count; a++)
      for (size_t b = 0; b < a; b++)
        if (guards.values[a].tensor && guards.values[a].object == guards.values[b].object) guards.note(a, b);
    if (!guards.add(options, true)) return false;
    return guards.values.resize(count), true;
  }
};

// Replay

thread_local bool is_uploading;

int64_t address_of(const Value& value) { return intptr_t(value.tensor->const_data_ptr()); }

int64_t encode(const Parameter& parameter, const Values& values) {
  auto& value = values[parameter.value];
  if (parameter.kind == 'p') return address_of(value) + parameter.bits;
  if (parameter.kind == 'q') return value.number.integer;
  double part = parameter.bits ? value.number.imag : value.number.real;
  return parameter.kind == 'd' ? c10::bit_cast<int64_t>(part) : c10::bit_cast<int32_t>(float(part));
}

bool lie_apart(Route& route, const Values& values) {
  for (auto& hazard : route.hazards) {
    int64_t distance = address_of(values[hazard.other]) - address_of(values[hazard.written]);
    if (hazard.nearest < distance && distance < hazard.farthest && (distance || !hazard.may_coincide))
      return false;
  }
  if (route.accesses.empty()) return true;
  std::vector<int64_t> addresses;
  for (auto& access : route.accesses) addresses.push_back(address_of(values[access.value]));
  if (std::lock_guard held(routes_lock); addresses == route.checked) return true;
  auto extents = route.accesses;
  for (size_t n = 0; n < extents.size(); n++) extents[n].begin += addresses[n], extents[n].end += addresses[n];
  std::sort(extents.begin(), extents.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  const Access* farthest[2] = {};  // that are read and that are written, so far
  for (size_t first = 0, n = 0; n < extents.size(); first = n) {
    Access whole = extents[first];  // what one member reads and writes alike is one access
    for (n++; n < extents.size() && extents[n].begin == whole.begin && extents[n].member == whole.member &&
              extents[n].walk == whole.walk && !(whole.is_written && extents[n].is_written); n++)
      whole.is_written |= extents[n].is_written;
    for (bool is_written : {false, true})
      if (auto* other = farthest[is_written]; other && other->end > whole.begin && (is_written || whole.is_written))
        return false;
    if (auto*& own = farthest[whole.is_written]; !own || own->end < whole.end) own = &extents[first];
  }
  std::lock_guard held(routes_lock);
  return route.checked.swap(addresses), true;
}

Tensor table_of(const Route& route, Launch& launch, const Values& values, void* stream) {
  auto table = std::make_shared<Launch::Table>(Launch::Table{{}, stream});
  for (auto& cell : launch.cells) table->cells.push_back(encode(cell, values));
  auto last = (std::lock_guard(routes_lock), launch.last);
  if (last && last->stream == stream && last->cells == table->cells) return last->tensor;
  auto options = at::TensorOptions(at::kLong).pinned_memory(!route.device.is_cpu());
  Tensor host = at::empty(table->cells.size() + launch.fixed.size() / 8, options);
  auto* end = std::copy(table->cells.begin(), table->cells.end(), host.mutable_data_ptr<int64_t>());
  launch.fixed.copy((char*)end, launch.fixed.size());
  is_uploading = true;
  auto reset = c10::make_scope_exit([] { is_uploading = false; });
  Tensor tensor = table->tensor = host.to(route.device, at::kLong, /*non_blocking=*/true);
  return (std::lock_guard(routes_lock), launch.last.swap(table), tensor);
}

bool is_profiled() {
  for (auto& hooks : hook_lists)
    if (PyObject* list = hooks; list && Py_SIZE(list)) return true;
  return has_hook_function;
}

// False if nothing was launched, and Python must take the call. `made` keeps the new tensors.
bool replay(Route& route, Values& values, c10::SmallVector<Tensor, 4>& made, bool has_gil) {
  if (is_profiled() || !lie_apart(route, values)) return false;
  c10::OptionalDeviceGuard on_device;
  void* stream = nullptr;
  if (!route.device.is_cpu()) {
    on_device.reset_device(route.device);
    stream = c10::impl::getDeviceGuardImpl(route.device.type())->getStream(route.device).native_handle();
    int status = 0;  // Python keeps a captured table alive
    if (route.is_capturing && (route.is_capturing(stream, &status) || status)) return false;
  }
  made.reserve(route.extras.size());
  for (auto& extra : route.extras) {
    if (extra.kind == 'a') {
      made.push_back(at::_ops::empty_strided::redispatch(
          route.backend, c10::fromIntArrayRefUnchecked(extra.shape), c10::fromIntArrayRefUnchecked(extra.strides),
          extra.dtype, {}, route.device, {}));
      values.push_back({&made.back()});
    } else {
      Value source = extra.kind == 'n' ? values[extra.value] : Value{nullptr, extra.number};
      values.push_back({nullptr, source.tensor ? Guards::number_of(Guards::item_of(*source.tensor)) : source.number});
    }
  }
  for (auto& launch : route.launches) {
    c10::SmallVector<int64_t, 32> arguments;
    c10::SmallVector<void*, 32> pointers, memory;
    Tensor table = launch.cells.empty() ? Tensor() : table_of(route, launch, values, stream);
    if (table.defined()) arguments.push_back(intptr_t(table.const_data_ptr()));
    for (auto& parameter : launch.parameters) arguments.push_back(encode(parameter, values));
    for (auto& argument : arguments) pointers.push_back(&argument);
    for (auto& constant : launch.constants) pointers.push_back(&constant);
    if (route.shows_memory) {  // to a simulator, which checks each access
      auto show = [&](const Tensor* tensor) {
        if (tensor && tensor->defined() && tensor->storage().data())
          memory.append({(void*)tensor->storage().data(), (void*)tensor->storage().nbytes()});
      };
      for (auto& value : values) show(value.tensor);
      show(&table), memory.push_back(nullptr);
    }
    PyThreadState* thread = has_gil ? PyEval_SaveThread() : nullptr;  // a full queue makes it wait
    int error = route.launch_kernel(launch.function, launch.programs, 1, 1, launch.threads, 1, 1, launch.shared,
                                    stream, pointers.data(), memory.empty() ? nullptr : memory.data());
    if (thread) PyEval_RestoreThread(thread);
    // Such as on a thread with no context yet. Triton's launcher mends that, or names the cause.
    if (error && &launch == &route.launches[0]) return false;
    TORCH_CHECK(!error, "tritonops: a kernel launch failed with error ", error);
    launch_count++;
  }
  for (int n : route.written) values[n].tensor->unsafeGetTensorImpl()->bump_version();
  return true;
}

void take_sources(const Route& route, Values& values) {
  if (route.sources.empty()) return;
  Values taken;
  for (size_t n = 0; n < route.sources.size(); n++)
    taken.push_back(route.sources[n].first < 0 ? route.constants[n] : values[route.sources[n].first]);
  values.assign(taken.begin(), taken.end());
}

// Direct calls

PyObject* checked(PyObject* object) {
  if (object) return object;
  python_error error;
  error.persist();  // it may be raised again on another thread
  throw error;
}

PyObject* to_python(const Result& result, const Values& values) {
  if (result.kind == 'v') return checked(THPVariable_Wrap(*values[result.value].tensor));
  if (result.kind == 'n') Py_RETURN_NONE;
  auto sequence = py::reinterpret_steal<py::object>(
      checked((result.kind == 't' ? PyTuple_New : PyList_New)(result.items.size())));
  for (size_t n = 0; n < result.items.size(); n++)
    PySequence_Fast_ITEMS(sequence.ptr())[n] = to_python(result.items[n], values);
  return sequence.release().ptr();
}

// As `Differentiated` in dispatch/gradients.py. The results are made before it is applied.
struct Differentiated : torch::autograd::Function<Differentiated> {
  struct Call : torch::CustomClassHolder {
    Held op, options;
    std::vector<Held> others;  // the values, or null for a tensor
    std::shared_ptr<Route> route;
    variable_list results;
  };

  static variable_list forward(torch::autograd::AutogradContext* context, at::TensorList tensors,
                               c10::intrusive_ptr<Call> call) {
    variable_list results = std::move(call->results), constant;
    for (size_t n = 0; n < call->route->differentiable.size(); n++)
      if (!call->route->differentiable[n]) constant.push_back(results[n]);
    if (!constant.empty()) context->mark_non_differentiable(constant);
    context->set_materialize_grads(call->route->fills_grads);
    context->save_for_backward(tensors.vec());
    context->saved_data["call"] = c10::IValue::make_capsule(std::move(call));
    return results;
  }

  static variable_list backward(torch::autograd::AutogradContext* context, variable_list grads) {
    auto call = c10::static_intrusive_pointer_cast<Call>(context->saved_data["call"].toCapsule());
    variable_list saved = context->get_saved_variables(), found;
    py::gil_scoped_acquire gil;
    auto wrap = [](const Tensor& tensor) { return py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor)); };
    py::list values, given, needs;
    size_t next = 0;
    for (auto& other : call->others) {
      needs.append(!other && context->needs_input_grad(next));
      values.append(other ? py::reinterpret_borrow<py::object>(other.get()) : wrap(saved[next++]));
    }
    for (auto& grad : grads) given.append(wrap(grad));
    auto gradients = py::reinterpret_steal<py::list>(checked(PyObject_CallMethod(
        call->op.get(), "backward", "OOOO", py::tuple(values).ptr(), call->options.get(),
        py::tuple(given).ptr(), needs.ptr())));
    for (size_t n = 0; n < call->others.size(); n++)
      if (!call->others[n]) found.push_back(gradients[n].is_none() ? Tensor() : THPVariable_Unpack(gradients[n].ptr()));
    return found.emplace_back(), found;
  }
};

void track(const std::shared_ptr<Route>& route, PyObject* op, PyObject* options, Values& values, size_t count,
           variable_list& results) {
  auto call = c10::make_intrusive<Differentiated::Call>();
  call->route = route;
  call->op = route->op ? route->op : hold(op);
  call->options = route->op ? route->options : hold(options);
  static const Held none(Py_None, [](PyObject*) {});
  c10::SmallVector<Tensor, 6> tensors;
  for (size_t n = 0; n < count; n++) {
    if (values[n].tensor) tensors.push_back(*values[n].tensor);
    call->others.push_back(values[n].tensor ? nullptr : values[n].object == Py_None ? none : hold(values[n].object));
  }
  for (int n : route->kept) {
    if (n >= 0) tensors.push_back(*values[n].tensor);
    call->others.push_back(n < 0 ? none : nullptr);
  }
  auto places = route->result.kind == 'v' ? c10::ArrayRef(route->result) : c10::ArrayRef(route->result.items);
  for (auto& place : places) call->results.push_back(*values[place.value].tensor);
  results = Differentiated::apply(at::TensorList(tensors), std::move(call));
  for (size_t n = 0; n < places.size(); n++) values[places[n].value].tensor = &results[n];
}

// fast_path(op, values, options): the results, or NotImplemented for a miss.
PyObject* call_fast_path(PyObject* capsule, PyObject* const* args, Py_ssize_t) {
  HANDLE_TH_ERRORS
  FastPath& fast_path = *(FastPath*)PyCapsule_GetPointer(capsule, nullptr);
  Guards guards;
  auto route = fast_path.describe(guards, args[1], args[2]) ? fast_path.find(guards.key) : nullptr;
  if (!route) Py_RETURN_NOTIMPLEMENTED;
  for (auto& [holder, name, value] : route->bindings) {
    bool is_item = PyDict_Check(holder.get());
    PyObject* now = (is_item ? PyDict_GetItem : PyObject_GetAttr)(holder.get(), name.get());
    if (!is_item) now ? Py_DECREF(now) : PyErr_Clear();  // only its address is needed
    if (now != (value ? PyTuple_GET_ITEM(value.get(), 0) : nullptr)) Py_RETURN_NOTIMPLEMENTED;
  }
  if (route->is_refusal) {
    static PyObject* fall_back = PyUnicode_InternFromString("fall_back");
    c10::impl::IncludeDispatchKeyGuard substituting(route->substitutes ? c10::DispatchKeySet(SUBSTITUTE) : c10::DispatchKeySet());
    return PyObject_VectorcallMethod(fall_back, args, 3, nullptr);
  }
  c10::SmallVector<Tensor, 4> made;
  variable_list tracked;
  take_sources(*route, guards.values);
  size_t count = guards.values.size();
  if (!replay(*route, guards.values, made, true)) Py_RETURN_NOTIMPLEMENTED;
  if (route->has_gradient) track(route, args[0], args[2], guards.values, count, tracked);
  return to_python(route->result, guards.values);
  END_HANDLE_TH_ERRORS
}

// ATen's calls. The kernel has no state of its own, since a call may race its replacement.

struct Override {
  FastPath fast_path{false};
  std::vector<bool> is_exact;  // for each argument
  std::shared_ptr<Kernels> kernels;
};
// Of the device, and of SUBSTITUTE. An entry is never removed, and outlives Python.
auto* overrides = new std::unordered_map<c10::OperatorHandle, Override>[2];
thread_local bool is_listening;
thread_local std::shared_ptr<Route> lesson;

void push(const Result& result, const Values& values, c10::SmallVectorImpl<c10::IValue>& stack) {
  if (result.kind == 'v') stack.emplace_back(*values[result.value].tensor);
  if (result.kind == 't') for (auto& item : result.items) push(item, values, stack);
  if (result.kind != 'l') return;
  c10::List<Tensor> tensors;
  for (auto& item : result.items) tensors.push_back(*values[item.value].tensor);
  stack.emplace_back(std::move(tensors));
}

template <bool IS_SUBSTITUTE>
void route_aten(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  Override* own = (std::lock_guard(routes_lock), &overrides[IS_SUBSTITUTE].at(op));
  auto kernels = [&] { return std::lock_guard(routes_lock), own->kernels; };
  size_t count = own->is_exact.size();
  auto describe = [&](Guards& guards, c10::ArrayRef<c10::IValue> arguments) {
    for (size_t n = 0; n < count; n++)
      if (!guards.add(arguments[n], own->is_exact[n])) return false;
    return true;
  };
  Guards guards;
  bool is_known = !is_uploading && describe(guards, torch::jit::last(*stack, count));
  auto route = is_known ? own->fast_path.find(guards.key) : nullptr;
  if (route ? route->is_refusal : is_uploading) {
    if (route && route->counter) ++*route->counter;
    if (!IS_SUBSTITUTE) return (route ? route->kernels.get() : kernels().get())->atens->callBoxed(op, keys, stack);
    c10::impl::ExcludeDispatchKeyGuard plainly{c10::DispatchKeySet(SUBSTITUTE)};
    return op.redispatchBoxed(keys.remove(SUBSTITUTE), stack);
  }
  if (route) {
    c10::SmallVector<Tensor, 4> made;
    take_sources(*route, guards.values);
    if (replay(*route, guards.values, made, false)) {
      if (route->counter) ++*route->counter;
      c10::SmallVector<c10::IValue, 2> results;
      if (!op.schema().returns().empty()) push(route->result, guards.values, results);
      torch::jit::drop(*stack, count);
      for (auto& result : results) stack->push_back(std::move(result));
      return;
    }
  }
  auto arguments = torch::jit::last(*stack, count).vec();
  bool was_listening = std::exchange(is_listening, is_known && !route);
  auto reset = c10::make_scope_exit([&] { is_listening = was_listening, lesson = nullptr; });
  auto current = kernels();
  current->python.callBoxed(op, keys, stack);
  // Unless the call has changed its own guards, as by resizing `out`.
  if (Guards after; lesson && is_listening && describe(after, arguments) && after.key == guards.key)
    lesson->kernels = current, own->fast_path.keep(guards.key, std::move(lesson));
}

// Lessons, in the form that router.py gives them.

Number number_from(py::handle object) {
  Guards guards;
  return guards.add(object.ptr(), true) ? guards.values[0].number : Number{};
}

Result result_from(py::handle object) {
  if (object.is_none()) return {'n'};
  if (PyLong_Check(object.ptr())) return {'v', object.cast<int>()};
  Result result{PyTuple_Check(object.ptr()) ? 't' : 'l'};
  for (auto item : object) result.items.push_back(result_from(item));
  return result;
}

template <class Record, class... Fields> std::vector<Record> records_from(py::handle rows) {
  std::vector<Record> records;
  for (auto row : rows) records.push_back(std::apply([](auto... f) { return Record{f...}; }, row.cast<std::tuple<Fields...>>()));
  return records;
}

std::shared_ptr<Route> route_from(py::dict given) {
  auto route = std::make_shared<Route>();
  auto get = [&](const char* name) -> py::object { return given.contains(name) ? py::object(given[name]) : py::tuple(); };
  auto address = [&](const char* name) { return given.contains(name) ? given[name].cast<intptr_t>() : 0; };
  auto is_set = [&](const char* name) { return PyObject_IsTrue(get(name).ptr()) == 1; };
  route->counter = (std::atomic<int64_t>*)address("counter");
  route->is_refusal = !given.contains("result"), route->substitutes = is_set("substitutes");
  for (auto source : get("sources")) {
    bool is_constant = PyTuple_Check(source.ptr());
    py::handle constant = is_constant ? PyTuple_GET_ITEM(source.ptr(), 0) : nullptr;
    route->sources.emplace_back(is_constant ? -1 : source.cast<int>(), hold(constant));
    route->constants.push_back({nullptr, constant ? number_from(constant) : Number{}, constant.ptr()});
  }
  for (auto row : get("bindings")) {
    auto [holder, name, value] = row.cast<std::tuple<py::handle, py::handle, py::handle>>();
    route->bindings.push_back({hold(holder), hold(name), hold(value)});
  }
  if (route->is_refusal) return route;
  route->device = ((THPDevice*)get("device").ptr())->device;
  route->backend = c10::DispatchKeySet(c10::computeDispatchKey({}, {}, route->device));
  route->launch_kernel = (LaunchKernel)address("launch_kernel");
  route->is_capturing = (IsCapturing)address("is_capturing");
  route->shows_memory = is_set("shows_memory");
  for (auto row : get("extras")) {
    auto fields = row.cast<py::tuple>();
    auto& extra = route->extras.emplace_back(Extra{fields[0].cast<char>()});
    if (extra.kind == 'n') extra.value = fields[1].cast<int>();
    if (extra.kind == 'f') extra.number = number_from(fields[1]);
    if (extra.kind != 'a') continue;
    extra.dtype = ((THPDtype*)fields[1].ptr())->scalar_type;
    extra.shape = fields[2].cast<std::vector<int64_t>>(), extra.strides = fields[3].cast<std::vector<int64_t>>();
  }
  route->written = get("written").cast<std::vector<int>>();
  route->hazards = records_from<Hazard, int, int, int64_t, int64_t, bool>(get("hazards"));
  route->accesses = records_from<Access, int, int64_t, int64_t, bool, int, int>(get("accesses"));
  for (auto row : get("launches")) {
    auto [function, programs, threads, shared, parameters, cells, constants, fixed] = row.cast<std::tuple<
        intptr_t, unsigned, unsigned, unsigned, py::handle, py::handle, std::vector<int64_t>, std::string>>();
    route->launches.push_back({(void*)function, programs, threads, shared,
                               records_from<Parameter, char, int, int64_t>(parameters),
                               records_from<Parameter, char, int, int64_t>(cells), constants, fixed});
  }
  route->result = result_from(get("result"));
  route->kept = get("kept").cast<std::vector<int>>();
  route->has_gradient = given.contains("fills_grads"), route->fills_grads = is_set("fills_grads");
  route->differentiable = get("differentiable").cast<std::vector<bool>>();
  if (given.contains("op")) route->op = hold(get("op")), route->options = hold(get("options"));
  return route;
}

FastPath& fast_path_of(py::handle function) { return *(FastPath*)PyCapsule_GetPointer(PyCFunction_GET_SELF(function.ptr()), nullptr); }

}  // namespace

PYBIND11_MODULE(tritonops_router, module) {
  pthread_atfork([] { routes_lock.lock(); }, [] { routes_lock.unlock(); }, [] { routes_lock.unlock(); });
  module.def("set_number_classes", [](py::list bounds) {
    for (auto bound : bounds) number_classes.push_back(bound.cast<double>());
  });
  module.def("set_hooks", [](py::list hooks) {
    has_hook_function = false;
    for (int n : {0, 1}) {
      py::object own = hooks[n];
      if (PyList_Check(own.ptr()) && hook_lists[n] != own.ptr()) hook_lists[n] = own.release().ptr();
      else if (PyCallable_Check(own.ptr())) has_hook_function = true;
    }
  });
  module.def("forget", [] { epoch++; });
  module.def("launch_count", [] { return launch_count.load(); });

  module.def("fast_path", [](bool is_exact) {
    static PyMethodDef method{"fast_path", (PyCFunction)(void*)call_fast_path, METH_FASTCALL};
    py::capsule fast_path(new FastPath{is_exact}, [](PyObject* own) { delete (FastPath*)PyCapsule_GetPointer(own, nullptr); });
    return py::reinterpret_steal<py::object>(PyCFunction_New(&method, fast_path.ptr()));
  });
  // `make_route` is called only if there is something to learn.
  module.def("teach", [](py::handle fast_path, py::handle values, py::handle options, py::function make_route) {
    Guards guards;
    if (!fast_path_of(fast_path).describe(guards, values.ptr(), options.ptr())) return;
    if (auto known = fast_path_of(fast_path).find(guards.key); known && known->bindings.empty()) return;
    if (py::object route = make_route(); !route.is_none()) fast_path_of(fast_path).keep(guards.key, route_from(route));
  });
  module.def("teach_override", [](py::function make_route) {
    if (py::object route = is_listening ? make_route() : py::none(); !route.is_none()) lesson = route_from(route);
  });

  py::class_<torch::Library>(module, "Overrides", py::module_local()).def("destroy", &torch::Library::reset);
  // Goes in front of the Python kernel that the overload has now, until the result is destroyed.
  module.def("take_over", [](const char* name, const char* overload, c10::DispatchKey key,
                             std::optional<c10::SafeKernelFunction> atens, std::vector<bool> is_exact) {
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
    auto kernels = std::make_shared<Kernels>(Kernels{atens, op.getComputedKernelForDispatchKey(key)});
    decltype(FastPath::routes) dropped;
    {
      std::lock_guard held(routes_lock);
      auto& own = overrides[key == SUBSTITUTE].try_emplace(op, Override{{false}, is_exact}).first->second;
      own.kernels.swap(kernels), own.fast_path.routes.swap(dropped), own.fast_path.words = 0;
    }
    auto library = std::make_unique<torch::Library>(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    auto full_name = *overload ? std::string(name) + "." + overload : name;
    library->impl(full_name.c_str(), key == SUBSTITUTE ? torch::CppFunction::makeFromBoxedFunction<route_aten<true>>()
                                                      : torch::CppFunction::makeFromBoxedFunction<route_aten<false>>());
    return library;
  });
}
