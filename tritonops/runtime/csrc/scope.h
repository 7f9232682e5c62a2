// Turning the recorder on for a call or a block. No Python runs between its halves.
#pragma once
#include "record.h"

namespace {

bool is_recording() { return current_scope && !c10::impl::tls_is_dispatch_key_excluded(RECORDER); }
bool is_in_fused_function() { return is_recording() && current_scope->policy->is_greedy; }

// Not under a checkpoint that began since: what is called there may be called again on its own.
bool can_join_scope() {
  return is_recording() && !current_scope->is_backward && current_scope->surroundings == Surroundings() &&
         current_scope->began_in_function == is_in_function();
}

bool can_join_function() { return is_in_fused_function() && can_join_scope(); }

std::shared_ptr<Scope> new_scope(const Policy& policy) {
  if (policy.device == at::kCUDA && !is_cuda_initialized && python.is_cuda_initialized().cast<bool>()) {
    note_cuda_in_use();
  }
  if (!policy.is_greedy && !current_scope && !with_news.empty()) run_news();
  return make_pooled<Scope>();
}

// Asks thread_state.py what the thread's state allows the scope.
void judge_state(Scope& scope) {
  auto& state = scope.surroundings;
  scope.may_be_recomputed = scope.began_in_function || state.backward_pass >= 0 ||
                            at::SavedTensorDefaultHooks::get_tls_state().stack.size() > 1;
  if (state.is_ordinary()) return;
  py::object verdict = python_state.judge(has_unknown_keys(), sees_barriers());
  scope.refusal = field<int>(verdict, "refusal");
  scope.checkpoint = hold(verdict.attr("checkpoint"));
  scope.is_selective = field<bool>(verdict, "is_selective");
  scope.may_be_recomputed |= bool(scope.checkpoint);
  Locked locked;
  scope.place->count(scope.refusal);
}

class OpenScope {
  static inline thread_local std::vector<std::shared_ptr<Scope>> open;
  bool was_excluded = c10::impl::tls_is_dispatch_key_excluded(RECORDER);
  std::optional<c10::impl::ExcludeDispatchKeyGuard> unsubstituted;
  std::thread::id thread = std::this_thread::get_id();
  Trusted users_code{false};

 public:
  const std::shared_ptr<Scope> scope;

  // With `in_any_state`, the caller answers for the thread's modes and hooks.
  explicit OpenScope(const std::shared_ptr<Place>& place, bool in_any_state = false)
      : scope(new_scope(*place->policy)) {
    scope->place = place, scope->policy = place->policy.get();
    if (!in_any_state) judge_state(*scope);
    if (scope->surroundings.modes || scope->surroundings.saving_hook)
      scope->state = std::make_unique<at::ThreadLocalState>();
    // A profiler that records shapes reads each input's address, which would run every call alone.
    auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
    if (callbacks && callbacks->needs_inputs_) at::enableRecordFunction(false), hid_profiler = true;
    scope->hides_from_profiler = hid_profiler || (current_scope && current_scope->hides_from_profiler);
    // The router then tells a built-in op's call from its usual one, and lets it give way to PyTorch's.
    if (scope->policy->is_greedy) unsubstituted.emplace(c10::DispatchKeySet(SUBSTITUTE));
    open.push_back(scope), current_scope = scope.get();
    c10::impl::tls_set_dispatch_key_included(RECORDER, true),
        c10::impl::tls_set_dispatch_key_excluded(RECORDER, false);
  }

  void run_all() {
    Locked locked;
    at::RecordFunctionGuard seen(scope->hides_from_profiler || at::isRecordFunctionEnabled());
    if (scope->failure) std::rethrow_exception(std::exchange(scope->failure, nullptr));
    while (!scope->graphs.empty()) {
      GraphPointer graph = scope->graphs.front();
      scope->graphs.erase(scope->graphs.begin());
      if (!graph->lingers) run(graph);
    }
    if (!scope->policy->is_greedy && !with_news.empty()) run_news();
  }

  // What has not run by now, as after an error, runs when its memory or its inputs' is wanted.
  ~OpenScope() {
    if (thread == std::this_thread::get_id()) {
      std::erase(open, scope);  // a generator's block need not be the innermost
      current_scope = open.empty() ? nullptr : open.back().get();
      c10::impl::tls_set_dispatch_key_included(RECORDER, !open.empty());
      c10::impl::tls_set_dispatch_key_excluded(RECORDER, was_excluded);
      if (hid_profiler) at::enableRecordFunction(true);
    }
    Locked locked;
    scope->is_open = false;
    scope->graphs.clear(), scope->arguments.clear(), scope->state.reset();
    scope->surroundings.saving_hook = nullptr;
    scope->checkpoint = nullptr;
    scope->failure = nullptr;
  }

 private:
  bool hid_profiler = false;
};

py::object call(PyObject* function, PyObject* args, PyObject* kwargs) {
  PyObject* result = PyObject_Call(function, args, kwargs);
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

bool is_dynamo_on() {
  return !py::reinterpret_steal<py::object>(checked(PyObject_CallNoArgs(python.dynamo_callback.ptr())))
              .is_none();
}

py::object call_backward(const std::shared_ptr<Place>& place, PyObject* function, PyObject* args,
                         PyObject* kwargs) {
  if (c10::GradMode::is_enabled() || is_dynamo_on()) return call(function, args, kwargs);
  OpenScope own(place);
  own.scope->is_backward = true;
  py::object result = call(function, args, kwargs);
  return own.run_all(), result;
}

// The backward passes of its `autograd.Function`s will be recorded too.
py::object call_forward(const std::shared_ptr<Place>& place, PyObject* function, PyObject* args,
                        PyObject* kwargs) {
  uint64_t first_node = at::sequence_number::peek();
  py::object result = call(function, args, kwargs);
  if (place->has_function && c10::GradMode::is_enabled())
    object_of(place->policy->teacher).attr("record_function_backwards")(result, first_node, place);
  return result;
}

// A module that is called in new surroundings, as under a checkpoint, has a scope of its own.
py::object call_module(const std::shared_ptr<Place>& place, PyObject* function, PyObject* args,
                       PyObject* kwargs) {
  if (can_join_function() || is_dynamo_on()) return call(function, args, kwargs);
  Scope* outer = current_scope;
  if (can_join_scope()) {
    auto restore =
        c10::make_scope_exit([outer = outer->shared_from_this(),
                              before = std::exchange(outer->place, place)] { outer->place = before; });
    return call_forward(place, function, args, kwargs);
  }
  OpenScope own(place);
  py::object result = call_forward(place, function, args, kwargs);
  return own.run_all(), result;
}

// False if PyTorch must run the function as it is, for the sake of one of its tensors.
bool take_arguments(c10::SmallVector<Tensor, 6>& tensors, c10::DeviceType device, PyObject* args,
                    PyObject* kwargs) {
  auto take = [&](py::handle value) {
    if (!THPVariable_Check(value.ptr())) return true;
    const Tensor& x = tensors.emplace_back(THPVariable_Unpack(value.ptr()));
    bool is_near = x.device().type() == device || (x.is_cpu() && !x.dim());
    return THPVariable_CheckExact(value.ptr()) && is_plain(x) && has_usual_history(x) && is_near &&
           !x.is_complex();
  };
  for (auto value : py::handle(args))
    if (!take(value)) return false;
  for (auto [name, value] : py::reinterpret_borrow<py::dict>(kwargs))
    if (!take(value)) return false;
  return true;
}

py::object call_function(const std::shared_ptr<Place>& place, PyObject* function, PyObject* args,
                         PyObject* kwargs) {
  c10::SmallVector<Tensor, 6> tensors;
  if (can_join_function() || is_dynamo_on() || !take_arguments(tensors, place->policy->device, args, kwargs))
    return call(function, args, kwargs);
  tensors.clear();  // `swap_tensors` allows no other reference
  OpenScope own(place);
  py::object result = call(function, args, kwargs);
  return own.run_all(), result;
}

}  // namespace
