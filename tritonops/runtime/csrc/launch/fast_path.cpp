#include "fast_path.h"

#include "../recorder/scope.h"
#include "../safety/memory.h"
#include "replay.h"

namespace tritonops {

// ---- Direct calls

namespace {

struct FastPath {
  Cache<NativePlan> plans;
  bool joins_lists = false;
  size_t last_joined = 0;  // the hash of that call's key
};

FastPath& fast_path_of(py::handle function) {
  return state_in<FastPath>(PyCFunction_GET_SELF(function.ptr()));
}

// The options count towards the key, but are no values of the plan.
bool add_direct_call(Guards& guards, PyObject* values, PyObject* options) {
  if (c10::impl::TorchDispatchModeTLS::stack_len() > 0 || !guards.add(values, Guards::Numbers::BY_CLASS)) {
    return false;
  }
  size_t value_count = guards.values.size();
  if (!guards.add(options, Guards::Numbers::BY_VALUE)) {
    return false;
  }
  guards.values.resize(value_count);
  return true;
}

std::shared_ptr<NativePlan> find_plan(FastPath& fast_path, const Guards& guards, PyObject* values,
                                      PyObject* options) {
  std::shared_ptr<NativePlan> plan = fast_path.plans.find(guards.key);
  if (plan || !fast_path.joins_lists) {
    return plan;
  }
  plan = join_member_plans(fast_path.plans, values, options, guards.values.size());
  // A joined plan is cached only once the list has stopped changing.
  size_t hash = hash_of(guards.key);
  if (plan && std::exchange(fast_path.last_joined, hash) == hash) {
    fast_path.plans.keep(guards.key, plan);
  }
  return plan;
}

py::object result_to_python(const PlanResult& result, const Values& values) {
  if (result.form == ResultForm::VALUE) {
    return wrapped(*values[result.value].tensor);
  }
  if (result.form == ResultForm::NONE) {
    return py::none();
  }
  Py_ssize_t length = std::ssize(result.items);
  bool is_tuple = result.form == ResultForm::TUPLE;
  py::object sequence = owned_or_throw(is_tuple ? PyTuple_New(length) : PyList_New(length));
  for (Py_ssize_t n = 0; n < length; n++) {
    PySequence_Fast_ITEMS(sequence.ptr())[n] = result_to_python(result.items[n], values).release().ptr();
  }
  return sequence;
}

struct DifferentiatedCall : torch::CustomClassHolder {
  PythonRef op;
  PythonRef options;
  std::vector<PythonRef> non_tensors;  // for each value: itself, or null if it is a tensor
  bool fills_grads = false;
  variable_list results;
};

// As `Differentiated` in dispatch/gradients.py. The results are computed before it is applied.
struct Differentiated : autograd::Function<Differentiated> {
  static variable_list forward(autograd::AutogradContext* context, at::TensorList tensors,
                               c10::intrusive_ptr<DifferentiatedCall> call) {
    variable_list results = std::move(call->results);
    context->set_materialize_grads(call->fills_grads);
    context->save_for_backward(tensors.vec());
    context->saved_data["call"] = IValue::make_capsule(std::move(call));
    return results;
  }

  static variable_list backward(autograd::AutogradContext* context, const variable_list& grads) {
    auto call =
        c10::static_intrusive_pointer_cast<DifferentiatedCall>(context->saved_data["call"].toCapsule());
    variable_list saved = context->get_saved_variables();
    variable_list gradients;
    py::gil_scoped_acquire gil;
    py::list values;
    py::list needs;
    size_t next_tensor = 0;
    for (const PythonRef& non_tensor : call->non_tensors) {
      if (non_tensor) {
        needs.append(false);
        values.append(object_of(non_tensor));
      } else {
        needs.append(context->needs_input_grad(next_tensor));
        values.append(wrapped(saved[next_tensor]));
        next_tensor++;
      }
    }
    py::list given;
    for (const Tensor& grad : grads) {
      given.append(wrapped(grad));
    }
    py::list by_value =
        owned_or_throw(PyObject_CallMethod(call->op.get(), "backward", "OOOO", py::tuple(values).ptr(),
                                           call->options.get(), py::tuple(given).ptr(), needs.ptr()));
    for (size_t n = 0; n < call->non_tensors.size(); n++) {
      if (!call->non_tensors[n]) {
        gradients.push_back(by_value[n].is_none() ? Tensor() : THPVariable_Unpack(by_value[n].ptr()));
      }
    }
    gradients.emplace_back();  // This one is for `call`, the last argument of `forward`.
    return gradients;
  }
};

// Gives the plan's results an autograd node. Their values then point into `tracked`.
void add_history(const NativePlan& plan, PyObject* op, PyObject* options, Values& values,
                 size_t argument_count, variable_list& tracked) {
  // `retain` would give null for None, and here that stands for a tensor.
  static const PythonRef none(Py_None, [](PyObject* /*none*/) {});
  auto call = c10::make_intrusive<DifferentiatedCall>();
  call->op = retain(op);
  call->options = retain(options);
  call->fills_grads = plan.fills_grads;
  c10::SmallVector<Tensor, 6> tensors;
  for (size_t n = 0; n < argument_count; n++) {
    const Value& value = values[n];
    if (value.tensor) {
      tensors.push_back(*value.tensor);
      call->non_tensors.emplace_back();
    } else {
      call->non_tensors.push_back(value.object == Py_None ? none : retain(value.object));
    }
  }
  bool is_single = plan.result.form == ResultForm::VALUE;
  auto results = is_single ? c10::ArrayRef(plan.result) : c10::ArrayRef(plan.result.items);
  for (const PlanResult& result : results) {
    call->results.push_back(*values[result.value].tensor);
  }
  tracked = Differentiated::apply(at::TensorList(tensors), std::move(call));
  for (size_t n = 0; n < results.size(); n++) {
    values[results[n].value].tensor = &tracked[n];
  }
}

// Calls `op.fall_back(values, options)`.
PyObject* fall_back(const NativePlan& refusal, PyObject* const* arguments) {
  static PyObject* name = PyUnicode_InternFromString("fall_back");
  c10::DispatchKeySet keys = refusal.substitutes ? c10::DispatchKeySet(SUBSTITUTE) : c10::DispatchKeySet();
  c10::impl::IncludeDispatchKeyGuard substituting(keys);
  return PyObject_VectorcallMethod(name, arguments, 3, nullptr);
}

PyObject* call_fast_path(PyObject* capsule, PyObject* const* arguments, Py_ssize_t /*count*/) {
  HANDLE_TH_ERRORS
  PyObject* op = arguments[0];
  PyObject* values = arguments[1];
  PyObject* options = arguments[2];
  // In a fused function our op gives way to PyTorch's. Even a look at its tensors would run what has
  // been deferred.
  if (is_in_fused_function()) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  Guards guards;
  if (!add_direct_call(guards, values, options)) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  std::shared_ptr<NativePlan> plan = find_plan(state_in<FastPath>(capsule), guards, values, options);
  if (!plan) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  if (plan->is_refusal) {
    return fall_back(*plan, arguments);
  }
  NewTensors new_tensors;
  variable_list tracked;
  size_t argument_count = guards.values.size();
  if (!replay(*plan, guards.values, new_tensors, /*has_gil=*/true)) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  if (plan->has_gradient) {
    add_history(*plan, op, options, guards.values, argument_count, tracked);
  }
  return result_to_python(plan->result, guards.values).release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace

py::object new_fast_path() {
  return fast_function<call_fast_path>("fast_path", std::make_unique<FastPath>());
}

void cache_plan(py::handle fast_path, py::handle values, py::handle options, const py::function& make_plan) {
  Cache<NativePlan>& plans = fast_path_of(fast_path).plans;
  Guards guards;
  if (!add_direct_call(guards, values.ptr(), options.ptr()) || plans.find(guards.key)) {
    return;
  }
  py::object plan = make_plan();
  if (!plan.is_none()) {
    plans.keep(guards.key, read_native_plan(plan));
  }
}

void allow_joined_lists(py::handle fast_path) {
  fast_path_of(fast_path).joins_lists = true;
}

// ---- ATen's calls

struct FallbackKernels {
  std::optional<c10::SafeKernelFunction> aten;  // none on SUBSTITUTE, where we redispatch
  c10::SafeKernelFunction python;
};

namespace {

// The kernel that we register has no state of its own, since a call may race its replacement. It
// looks this up instead.
struct Override {
  std::vector<bool> is_exact;  // for each argument
  Cache<NativePlan> plans{};
  std::shared_ptr<FallbackKernels> fallbacks{};  // under `cache_lock`

  std::shared_ptr<FallbackKernels> current_fallbacks() const {
    std::lock_guard guard(cache_lock);
    return fallbacks;
  }

  bool add_arguments(Guards& guards, c10::ArrayRef<IValue> arguments) const {
    for (size_t n = 0; n < arguments.size(); n++) {
      if (!guards.add(arguments[n], is_exact[n] ? Guards::Numbers::BY_VALUE : Guards::Numbers::BY_CLASS)) {
        return false;
      }
    }
    return true;
  }
};

// Under `cache_lock`. An entry is never removed, and outlives Python.
using Overrides = std::unordered_map<c10::OperatorHandle, Override>;
Overrides& device_overrides = *new Overrides;
Overrides& substitute_overrides = *new Overrides;

// While a Python kernel serves a miss: whether we want its plan, and the plan once it has given it.
constinit thread_local bool wants_override_plan = false;
thread_local std::shared_ptr<NativePlan> new_override_plan;

Override& find_override(const c10::OperatorHandle& op, bool is_substitute) {
  std::lock_guard guard(cache_lock);
  return (is_substitute ? substitute_overrides : device_overrides).at(op);
}

void count_call(const NativePlan& plan) {
  if (plan.counter) {
    plan.counter->fetch_add(1);
  }
}

void select_sources(const NativePlan& plan, Values& values) {
  if (plan.sources.empty()) {
    return;
  }
  Values selected;
  for (int source : plan.sources) {
    selected.push_back(values[source]);
  }
  values.assign(selected.begin(), selected.end());
}

void append_results(const PlanResult& result, const Values& values, c10::SmallVectorImpl<IValue>& results) {
  if (result.form == ResultForm::VALUE) {
    results.emplace_back(*values[result.value].tensor);
  } else if (result.form == ResultForm::TUPLE) {
    for (const PlanResult& item : result.items) {
      append_results(item, values, results);
    }
  } else if (result.form == ResultForm::LIST) {
    c10::List<Tensor> tensors;
    for (const PlanResult& item : result.items) {
      tensors.push_back(*values[item.value].tensor);
    }
    results.emplace_back(std::move(tensors));
  }
}

// On success, the results replace the arguments on the stack.
bool replay_aten_call(const c10::OperatorHandle& op, NativePlan& plan, Values& values, c10::Stack& stack,
                      size_t argument_count) {
  NewTensors new_tensors;
  select_sources(plan, values);
  // Our launches ask for no mutable pointer, so no write hook would fire by itself.
  for (size_t n = 0; n < argument_count && is_any_write_hook_set(); n++) {
    const c10::AliasInfo* alias = op.schema().arguments()[n].alias_info();
    if (alias && alias->isWrite()) {
      for_each_tensor(torch::jit::peek(stack, n, argument_count), before_write);
    }
  }
  if (!replay(plan, values, new_tensors, /*has_gil=*/false)) {
    return false;
  }
  count_call(plan);
  c10::SmallVector<IValue, 2> results;
  if (!op.schema().returns().empty()) {
    append_results(plan.result, values, results);
  }
  torch::jit::drop(stack, argument_count);
  for (IValue& result : results) {
    stack.push_back(std::move(result));
  }
  return true;
}

// Has the Python kernel serve the call. If there is a `key`, the plan that it gives is cached under it.
void call_python_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack,
                        Override& entry, const Key* key) {
  std::vector<IValue> arguments = torch::jit::last(*stack, entry.is_exact.size()).vec();
  bool wanted_before = std::exchange(wants_override_plan, key != nullptr);
  auto reset = c10::make_scope_exit([&] {
    wants_override_plan = wanted_before;
    new_override_plan = nullptr;
  });
  std::shared_ptr<FallbackKernels> fallbacks = entry.current_fallbacks();
  try {
    fallbacks->python.callBoxed(op, keys, stack);
  } catch (const c10::Error& error) {
    if (!error.msg().starts_with("SafeKernelFunction has been invalidated")) {
      throw;
    }
    // Another thread has just turned the switch off, and nothing has run. PyTorch offers no way to
    // ask first.
    wants_override_plan = false;
    op.redispatchBoxed(keys, stack);
    return;
  }
  // The call may have changed its own guards, as by resizing `out`. Its plan is then not for this key.
  Guards after;
  if (key && new_override_plan && entry.add_arguments(after, arguments) && after.key == *key) {
    new_override_plan->fallbacks = fallbacks;
    entry.plans.keep(*key, std::move(new_override_plan));
  }
}

template <bool IS_SUBSTITUTE>
void override_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  auto call_pytorch = [&](const FallbackKernels& fallbacks) {
    if (IS_SUBSTITUTE) {
      c10::impl::ExcludeDispatchKeyGuard unsubstituted{c10::DispatchKeySet(SUBSTITUTE)};
      op.redispatchBoxed(keys.remove(SUBSTITUTE), stack);
    } else {
      fallbacks.aten.value().callBoxed(op, keys, stack);
    }
  };
  Override& entry = find_override(op, IS_SUBSTITUTE);
  if (is_uploading_table) {
    call_pytorch(*entry.current_fallbacks());
    return;
  }
  size_t argument_count = entry.is_exact.size();
  Guards guards;
  bool has_key = entry.add_arguments(guards, torch::jit::last(*stack, argument_count));
  std::shared_ptr<NativePlan> plan = has_key ? entry.plans.find(guards.key) : nullptr;
  if (!plan) {
    call_python_kernel(op, keys, stack, entry, has_key ? &guards.key : nullptr);
  } else if (plan->is_refusal) {
    count_call(*plan);
    call_pytorch(*plan->fallbacks);
  } else if (!replay_aten_call(op, *plan, guards.values, *stack, argument_count)) {
    call_python_kernel(op, keys, stack, entry, nullptr);
  }
}

}  // namespace

std::unique_ptr<torch::Library> register_override(const char* name, const char* overload,
                                                  c10::DispatchKey key,
                                                  const std::optional<c10::SafeKernelFunction>& aten_kernel,
                                                  const std::vector<bool>& is_exact) {
  c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  bool is_substitute = key == SUBSTITUTE;
  auto fallbacks = std::make_shared<FallbackKernels>(
      FallbackKernels{aten_kernel, op.getComputedKernelForDispatchKey(key)});
  Override* entry = nullptr;
  {
    std::lock_guard guard(cache_lock);
    Overrides& overrides = is_substitute ? substitute_overrides : device_overrides;
    entry = &overrides.try_emplace(op, Override{.is_exact = is_exact}).first->second;
    entry->fallbacks.swap(fallbacks);  // The old ones are destroyed after the lock has been let go.
  }
  entry->plans.clear();
  auto library = std::make_unique<torch::Library>(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  std::string full_name = *overload ? std::string(name) + "." + overload : name;
  library->impl(full_name.c_str(), is_substitute
                                       ? torch::CppFunction::makeFromBoxedFunction<override_kernel<true>>()
                                       : torch::CppFunction::makeFromBoxedFunction<override_kernel<false>>());
  return library;
}

void cache_override_plan(const py::function& make_plan) {
  if (!wants_override_plan) {
    return;
  }
  py::object plan = make_plan();
  if (!plan.is_none()) {
    new_override_plan = read_native_plan(plan);
  }
}

}  // namespace tritonops
