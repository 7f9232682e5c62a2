#include "scope.h"

#include "../safety/barriers.h"
#include "program.h"

namespace tritonops {

// ---- Opening and closing a scope

namespace {

thread_local std::vector<std::shared_ptr<Scope>> open_scopes;  // the innermost last

bool is_recording() {
  return current_scope && !c10::impl::tls_is_dispatch_key_excluded(RECORDER);
}

// Not under a checkpoint that began since, for one: what is called there may be called again on its own.
bool can_join_scope() {
  return is_recording() && !current_scope->is_backward &&
         current_scope->thread_state == ThreadState::current() &&
         current_scope->began_in_function == is_in_autograd_function();
}

bool can_join_fused_function() {
  return is_in_fused_function() && can_join_scope();
}

std::shared_ptr<Scope> new_scope(const SitePointer& site) {
  Policy& policy = *site->policy;
  if (policy.device == at::kCUDA && !is_cuda_in_use() && python.is_cuda_initialized().cast<bool>()) {
    note_cuda_in_use();
  }
  if (!policy.is_function && !current_scope) {
    LazyLogits::run_new_calls();
  }
  auto scope = make_pooled<Scope>();
  scope->site = site;
  scope->policy = &policy;
  return scope;
}

// Finds out what the thread's state allows a scope that is opening.
void check_state_for(Scope& scope) {
  // A reentrant checkpoint is an `autograd.Function`, and recomputes in backward. Any other has
  // saved-tensor hooks, which those of the user may cover.
  scope.may_be_recomputed =
      scope.began_in_function || scope.thread_state.backward_pass >= 0 || saving_hook_count() > 1;
  if (scope.thread_state.is_ordinary()) {
    return;
  }
  scope.state = check_state();
  scope.may_be_recomputed |= scope.state.checkpoint != nullptr;
  RecorderLock lock;
  scope.site->count(scope.state.refusal);
}

}  // namespace

bool is_in_fused_function() {
  return is_recording() && current_scope->policy->is_function;
}

SitePointer current_site() {
  bool is_in_model = is_recording() && !current_scope->policy->is_function && !current_scope->is_backward;
  return is_in_model ? current_scope->site : nullptr;
}

OpenScope::OpenScope(const SitePointer& site, bool in_any_state) : scope_(new_scope(site)) {
  if (!in_any_state) {
    check_state_for(*scope_);
  }
  if (scope_->thread_state.modes != 0 || scope_->thread_state.saving_hook) {
    scope_->thread_locals = std::make_unique<at::ThreadLocalState>();
  }
  hide_from_profiler();
  if (scope_->policy->is_function) {
    // The fast path then tells a built-in op's call from its usual one, and lets it give way to
    // PyTorch's op.
    unsubstituted_.emplace(c10::DispatchKeySet(SUBSTITUTE));
  }
  open_scopes.push_back(scope_);
  current_scope = scope_.get();
  c10::impl::tls_set_dispatch_key_included(RECORDER, true);
  c10::impl::tls_set_dispatch_key_excluded(RECORDER, false);
}

// A profiler that records shapes reads each input's address, which would run every call alone.
void OpenScope::hide_from_profiler() {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
  if (callbacks && callbacks->needs_inputs_) {
    at::enableRecordFunction(false);
    has_disabled_profiler_ = true;
  }
  scope_->hides_from_profiler =
      has_disabled_profiler_ || (current_scope && current_scope->hides_from_profiler);
}

OpenScope::~OpenScope() {
  // A generator's block may be closed on another thread, and need not be the innermost.
  if (thread_ == std::this_thread::get_id()) {
    std::erase(open_scopes, scope_);
    current_scope = open_scopes.empty() ? nullptr : open_scopes.back().get();
    c10::impl::tls_set_dispatch_key_included(RECORDER, !open_scopes.empty());
    c10::impl::tls_set_dispatch_key_excluded(RECORDER, was_recorder_excluded_);
    if (has_disabled_profiler_) {
      at::enableRecordFunction(true);
    }
  }
  // A graph that has not run keeps the scope alive, which must then keep nothing else alive.
  RecorderLock lock;
  scope_->is_open = false;
  scope_->graphs.clear();
  scope_->arguments.clear();
  scope_->thread_locals.reset();
  scope_->thread_state.saving_hook = nullptr;
  scope_->state.checkpoint = nullptr;
  scope_->failure = nullptr;
}

void OpenScope::run_all() {
  RecorderLock lock;
  at::RecordFunctionGuard profiled(scope_->hides_from_profiler || at::isRecordFunctionEnabled());
  if (scope_->failure) {
    std::rethrow_exception(std::exchange(scope_->failure, nullptr));
  }
  while (!scope_->graphs.empty()) {
    GraphPointer graph = scope_->graphs.front();
    scope_->graphs.erase(scope_->graphs.begin());
    if (!graph->logits.outlives_scope()) {
      run_graph(graph);
    }
  }
  if (!scope_->policy->is_function) {
    LazyLogits::run_new_calls();
  }
}

py::object Block::enter() {
  TORCH_CHECK(!open_, "fusing: this block is open already");
  if (!can_join_fused_function()) {
    open_ = std::make_unique<OpenScope>(site_, in_any_state_);
  }
  return report_;
}

void Block::exit(bool has_failed) {
  std::unique_ptr<OpenScope> open = std::move(open_);  // So it closes even if a graph's run fails.
  if (open && !has_failed) {
    open->run_all();
  }
}

// ---- Calls in a scope

namespace {

py::object call_plainly(PyObject* function, PyObject* args, PyObject* kwargs) {
  PyObject* result = PyObject_Call(function, args, kwargs);
  if (!result) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

// A module's forward. The backward passes of its `autograd.Function`s will be recorded too.
py::object call_forward(const SitePointer& site, PyObject* function, PyObject* args, PyObject* kwargs) {
  uint64_t first_sequence_nr = at::sequence_number::peek();
  py::object result = call_plainly(function, args, kwargs);
  if (site->has_autograd_function && c10::GradMode::is_enabled()) {
    object_of(site->policy->python).attr("record_function_backwards")(result, first_sequence_nr, site);
  }
  return result;
}

using TensorArguments = c10::SmallVector<Tensor, 6>;

// Collects a fused function's tensors. False if the function is to have no scope of its own: because it
// is part of another, because Dynamo is tracing it, or for the sake of one of its tensors.
bool should_record_function(const Site& site, PyObject* args, PyObject* kwargs, TensorArguments& tensors) {
  if (can_join_fused_function() || is_dynamo_on()) {
    return false;
  }
  auto accept = [&](py::handle value) {
    if (!THPVariable_Check(value.ptr())) {
      return true;
    }
    const Tensor& tensor = tensors.emplace_back(THPVariable_Unpack(value.ptr()));
    bool is_host_scalar = tensor.is_cpu() && tensor.dim() == 0;
    return THPVariable_CheckExact(value.ptr()) && is_plain(tensor) && has_usual_history(tensor) &&
           (tensor.device().type() == site.policy->device || is_host_scalar) && !tensor.is_complex();
  };
  for (py::handle value : py::handle(args)) {
    if (!accept(value)) {
      return false;
    }
  }
  for (auto [name, value] : py::reinterpret_borrow<py::dict>(kwargs)) {
    if (!accept(value)) {
      return false;
    }
  }
  return true;
}

}  // namespace

py::object call_module(const SitePointer& site, PyObject* function, PyObject* args, PyObject* kwargs) {
  if (can_join_fused_function() || is_dynamo_on()) {
    return call_plainly(function, args, kwargs);
  }
  if (can_join_scope()) {
    std::shared_ptr<Scope> outer = current_scope->shared_from_this();
    SitePointer outer_site = std::exchange(outer->site, site);
    auto restore = c10::make_scope_exit([&] { outer->site = outer_site; });
    return call_forward(site, function, args, kwargs);
  }
  // It is the outermost module, or is called in another state, as under a checkpoint.
  OpenScope open(site);
  py::object result = call_forward(site, function, args, kwargs);
  open.run_all();
  return result;
}

py::object call_backward(const SitePointer& site, PyObject* function, PyObject* args, PyObject* kwargs) {
  if (c10::GradMode::is_enabled() || is_dynamo_on()) {
    return call_plainly(function, args, kwargs);
  }
  OpenScope open(site);
  open.scope().is_backward = true;
  py::object result = call_plainly(function, args, kwargs);
  open.run_all();
  return result;
}

py::object call_function(const SitePointer& site, PyObject* function, PyObject* args, PyObject* kwargs) {
  TensorArguments tensors;
  if (!should_record_function(*site, args, kwargs, tensors)) {
    return call_plainly(function, args, kwargs);
  }
  tensors.clear();  // The function may call `swap_tensors`, which allows no other reference.
  OpenScope open(site);
  py::object result = call_plainly(function, args, kwargs);
  open.run_all();
  return result;
}

// ---- Capturing a function

namespace {

struct CapturedGraph {
  py::object program;
  py::list values;
};

bool writes_to_an_input(const Graph& graph) {
  for (const auto& call : graph.calls) {
    for (size_t n = 0; n < call->inputs.size(); n++) {
      if (call->metadata().overwrites(n) && call->inputs[n]->is_in_input_memory()) {
        return true;
      }
    }
  }
  return false;
}

// The caller may put other tensors in the arguments' places, which an alias such as `.data` would miss.
bool reads_alias_of_argument(const NumberedGraph& numbered, const TensorArguments& arguments) {
  for (size_t n = arguments.size(); n < numbered.operands.size(); n++) {
    const Operand& operand = *numbered.operands[n];
    for (const Tensor& argument : arguments) {
      if (!operand.producer && storage_of(operand.tensor) == storage_of(argument)) {
        return true;
      }
    }
  }
  return false;
}

bool has_live_result(const Graph& graph) {
  for (const auto& call : graph.calls) {
    for (const OperandPointer& result : call->results) {
      if (!result->user_tensor.expired()) {
        return true;
      }
    }
  }
  return false;
}

CapturedGraph program_and_values(const NumberedGraph& numbered, Policy& policy) {
  CapturedGraph captured;
  captured.program =
      py::reinterpret_borrow<py::object>(object_of(numbered.find_program(policy)->program->python));
  for (int number : field<std::vector<int>>(captured.program, "inputs")) {
    const Operand& input = *numbered.operands[number];
    captured.values.append(wrapped(with_edge(input.tensor, input.edge)));
  }
  for (int number : field<std::vector<int>>(captured.program, "scalars")) {
    captured.values.append(to_python(numbered.scalars[number]));
  }
  return captured;
}

// Nothing unless the graph is all that the function did, and is a pure function of its arguments.
std::optional<CapturedGraph> capture_graph(Scope& scope, const GraphPointer& graph,
                                           const TensorArguments& arguments, py::handle returned_tensors) {
  if (!scope.has_deferred_all || scope.state.refusal != 0 || scope.graphs.size() > 1) {
    return std::nullopt;
  }
  std::deque<Operand> owned;  // A deque does not move its items.
  auto new_input = [&](const Tensor& tensor) {
    Operand& input = owned.emplace_back();
    input.tensor = tensor;
    input.edge = autograd::impl::gradient_edge(tensor);
    return &input;
  };
  std::vector<Operand*> argument_operands;
  for (const Tensor& argument : arguments) {
    argument_operands.push_back(new_input(argument));
  }
  std::vector<Operand*> returned;
  for (const Tensor& tensor : unwrapped_each(returned_tensors)) {
    const LazyTensor* lazy = find_lazy(tensor);
    if (lazy && (lazy->graph() != graph || lazy->operand->edge != autograd::impl::gradient_edge(tensor))) {
      return std::nullopt;
    }
    returned.push_back(lazy ? lazy->operand : new_input(tensor));
  }
  NumberedGraph numbered(*graph, argument_operands, returned);
  if (writes_to_an_input(*graph) || reads_alias_of_argument(numbered, arguments) || numbered.has_observers) {
    return std::nullopt;
  }
  return program_and_values(numbered, *scope.policy);
}

py::list specs_of(py::handle tensors) {
  py::list specs;
  for (py::handle tensor : tensors) {
    specs.append(to_python(layout_of(unwrapped(tensor))));
  }
  return specs;
}

}  // namespace

py::tuple capture_function(const SitePointer& site, py::handle function, const py::tuple& args,
                           const py::dict& kwargs, const py::function& flatten, bool in_any_state) {
  TensorArguments arguments;
  if (!should_record_function(*site, args.ptr(), kwargs.ptr(), arguments)) {
    return py::make_tuple(call_plainly(function.ptr(), args.ptr(), kwargs.ptr()));
  }
  for (const Tensor& argument : arguments) {
    RecorderLock lock;
    materialise(impl_of(argument));
  }
  OpenScope open(site, in_any_state);
  Scope& scope = open.scope();
  scope.arguments = arguments;
  py::object result = call_plainly(function.ptr(), args.ptr(), kwargs.ptr());
  auto [returned, structure] = flatten(result).cast<std::pair<py::object, py::object>>();

  RecorderLock lock;
  GraphPointer graph = scope.graphs.empty()
                           ? make_pooled<Graph>(scope.shared_from_this(), current_stream(at::kCPU))
                           : scope.graphs[0];
  std::optional<CapturedGraph> captured = capture_graph(scope, graph, arguments, returned);
  if (!captured) {
    open.run_all();
    return py::make_tuple(result);
  }
  py::list specs = specs_of(returned);
  // With our own references gone, a result that is still alive is one that the function has kept.
  returned = py::object();
  result = py::object();
  bool has_kept_result = has_live_result(*graph);
  if (has_kept_result) {
    open.run_all();
  }
  return py::make_tuple(captured->program, py::tuple(captured->values), structure, specs, has_kept_result);
}

}  // namespace tritonops
