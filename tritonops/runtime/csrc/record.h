// The dispatcher's way in: each ATen call is deferred, or is made safe and then made.
#pragma once
#include "barriers.h"
#include "recording.h"

namespace {

void push(const Lesson& lesson, Tensors& results, c10::Stack& stack) {
  auto next = std::make_move_iterator(results.begin());
  for (int count : lesson.returns)
    if (count < 0) stack.emplace_back(count == -1 ? *next++ : Tensor());
    else stack.emplace_back(variable_list(next, next + count)), next += count;
}

// Logits that linger take their own scope wherever they go.
Scope* scope_for(c10::ArrayRef<IValue> arguments) {
  Scope* scope = current_scope;
  for (size_t n = 0; n < arguments.size() && !scope; n++)
    for_each_tensor(arguments[n], [&](const Tensor& tensor) {
      Promise* promise = promise_of(tensor);
      Graph* graph = promise ? whole(promise->graph).get() : nullptr;
      if (graph && graph->lingers && graph->has_head && !graph->scope->is_open) scope = graph->scope.get();
    });
  return scope;
}

// A call that PyTorch makes at once.
struct Left {
  std::shared_ptr<Place> place;  // that counts it for the report
  int label = 0;
  Held checkpoint;  // in which it has the slot
  Slot slot;
  bool is_hidden_from_selective = false;
};

// Tells the report of a state that began inside a scope, such as a dispatch mode.
void report_other_state(Scope& scope, const Surroundings& present) {
  if (std::exchange(scope.reported, present) == present || present.is_ordinary()) return;
  py::gil_scoped_acquire gil;
  PausedDynamo paused;
  scope.place->count(python_state.refusal_label(has_unknown_keys(), sees_barriers()).cast<int>());
}

// `logits[mask]` has a shape that no lesson can tell. PyTorch too begins by listing the mask's places.
void list_masked_rows(c10::Stack& stack) {
  const Tensor& x = torch::jit::peek(stack, 0, 2).toTensor();
  Promise* promise = promise_of(x);
  auto indices = stack.back().toListRef();
  if (!promise || !whole(promise->graph)->has_head || indices.size() != 1 || !indices[0].isTensor()) return;
  Tensor mask = indices[0].toTensor();
  if (!mask.defined() || mask.scalar_type() != at::kBool || !mask.dim() || mask.dim() >= x.dim()) return;
  if (mask.sizes() != x.sizes().slice(0, mask.dim())) return;
  c10::List<std::optional<Tensor>> places;
  for (auto& column : mask.nonzero().unbind(1)) places.push_back(column);
  stack.back() = places;
}

// Has autocast's own cast made of some float32 arguments now. False if none was.
bool cast_ahead(c10::Stack& stack, size_t count, c10::function_ref<bool(const Tensor&)> is_chosen) {
  bool has_cast = false;
  for (auto value = stack.end() - count; value != stack.end(); value++) {
    Tensor x = value->isTensor() ? value->toTensor() : Tensor();
    if (!x.defined() || x.scalar_type() != at::kFloat || !is_chosen(x)) continue;
    auto device = x.device().type();
    *value = at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), x, device);
    has_cast |= !value->toTensor().is_same(x);
  }
  return has_cast;
}

bool is_weight(const Tensor& x) { return x.requires_grad() && x.is_leaf(); }

// Autocast keeps one copy of a weight for all the calls in its block.
bool cast_weights(c10::Stack& stack, size_t count) {
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  Trusted reading;
  return cast_ahead(stack, count, is_weight);
}

// Before a matmul or attention that PyTorch makes. A recorded cast joins the kernel that computes its
// input. A selective checkpoint must not see a cast in one run only, so there all are recorded.
void cast_inputs(const Scope& scope, c10::Stack& stack, size_t count) {
  cast_ahead(stack, count,
             [&](const Tensor& x) { return scope.is_selective ? !is_weight(x) : bool(promise_of(x)); });
}

// How the thread's state at one call stands to its scope.
struct Situation {
  bool is_off;             // the scope defers nothing, or the module is excluded
  bool state_has_changed;  // the state has changed since the scope opened
  bool is_checkpointed;    // what the call saves goes to the scope's checkpoint
  bool is_in_function;     // an `autograd.Function`
};

// Nothing if PyTorch is to make the call, whatever it is, and nobody need be told.
std::optional<Situation> situation_in(Scope& scope) {
  Surroundings present;
  Situation situation{
      .is_off = scope.refusal || scope.place->is_excluded,
      .state_has_changed = present != scope.surroundings,
      .is_checkpointed = scope.checkpoint && present.saving_hook == scope.surroundings.saving_hook,
      .is_in_function = is_in_its_function(scope),
  };
  if (!scope.is_open && (situation.state_has_changed || situation.is_in_function)) return {};
  if (scope.is_backward && c10::GradMode::is_enabled()) return {};  // as a reentrant checkpoint's does
  if (situation.state_has_changed && !situation.is_off) report_other_state(scope, present);
  // A checkpoint must be told of the same calls in both its runs, whether or not they are deferred.
  if (situation.is_checkpointed || scope.is_selective) return situation;
  if (situation.is_off) return {};
  bool should_report = !scope.policy->is_greedy && !scope.is_backward && !present.paused &&
                       present.modes == scope.surroundings.modes;
  if (situation.state_has_changed && !should_report) return {};
  return situation;
}

// A selective checkpoint decides about matmuls. It sees no other call that we could defer.
bool is_for_selective_checkpoint(const Scope& scope, const Lesson& lesson) {
  return scope.is_selective && lesson.action == Lesson::DEFER && (lesson.is_matmul || lesson.is_head);
}

// For a call whose lesson says to defer it. Its results, or else `left` says how PyTorch is to make it.
std::optional<Tensors> defer_if_allowed(Recording& recording, Scope& scope, Situation situation, Left& left) {
  const Lesson& lesson = *recording.sized->lesson;
  left.is_hidden_from_selective = scope.is_selective && !is_for_selective_checkpoint(scope, lesson);
  if (situation.is_checkpointed && lesson.saves) {
    left.checkpoint = scope.checkpoint;
    left.slot = take_slot(scope.checkpoint);
    if (!left.slot) return {};
  }
  if (situation.is_off || is_for_selective_checkpoint(scope, lesson)) return {};
  if (situation.state_has_changed) {
    left.label = lesson.label_if_apart;
    return {};
  }
  bool must_draw_as_pytorch = lesson.draws && (scope.may_be_recomputed || situation.is_in_function);
  bool could_outlive_checkpoint = lesson.is_head && situation.is_checkpointed;
  if (must_draw_as_pytorch || could_outlive_checkpoint) {
    left.label = lesson.label_if_recomputed;
    return {};
  }
  // The process's first use of CUDA may have come since the scope opened.
  if (!is_cuda_initialized && recording.sized->results[0].device.is_cuda()) note_cuda_in_use();
  if (!sees_barriers()) return {};
  std::optional<Tensors> results = recording.defer(left.slot);
  if (results && situation.is_in_function) scope.place->has_function = true;
  return results;
}

// What became of a call: DEFER if its results are on the stack.
Lesson::Action try_to_defer(const c10::OperatorHandle& op, Operator& known, c10::Stack& stack, Left& left) {
  size_t count = known.is_variable.size();
  if (known.is_index) Locked(), list_masked_rows(stack);
  auto arguments = torch::jit::last(stack, count);
  if (Scope* scope = current_scope; scope && !scope->policy->is_greedy) {
    bool reads_pending = count && arguments[0].isTensor() && arguments[0].toTensor().key_set().has(RECORDER);
    bool has_no_graph = known.only_follows && !reads_pending && !scope->is_selective;
    if (known.is_never_deferred || has_no_graph) return Lesson::RUN;
  }
  Locked locked;
  Scope* scope = scope_for(arguments);
  if (!scope) return Lesson::RUN;
  auto kept = scope->is_open ? nullptr : scope->shared_from_this();  // its graph may run meanwhile
  std::optional<Situation> situation = situation_in(*scope);
  if (!situation) return Lesson::RUN;
  Recording recording(*scope, op, arguments);
  if (!recording.look_up(known)) return Lesson::RUN;
  const Lesson& lesson = *recording.sized->lesson;
  known.is_never_deferred |= lesson.action == Lesson::NEVER;
  known.only_follows |= lesson.action == Lesson::DEFER && lesson.always_follows;
  if (lesson.is_autocast) {
    if (lesson.action == Lesson::DEFER && cast_weights(stack, count)) {
      return try_to_defer(op, known, stack, left);
    }
    if (lesson.action == Lesson::RUN || is_for_selective_checkpoint(*scope, lesson)) {
      cast_inputs(*scope, stack, count);
    }
  }
  std::optional<Tensors> results;
  left.label = situation->is_off ? 0 : lesson.label;
  if (lesson.action == Lesson::RETURN_INPUT) results = Tensors{recording.tensor(lesson.same)};
  if (lesson.action == Lesson::DEFER) results = defer_if_allowed(recording, *scope, *situation, left);
  if (!results) {
    if (left.label) left.place = scope->place;
    return lesson.action == Lesson::DEFER ? Lesson::RUN : lesson.action;
  }
  torch::jit::drop(stack, count);
  push(lesson, *results, stack);
  return Lesson::DEFER;
}

// Whatever the op reads is computed, and whatever it may write has been read.
void make_way(const c10::OperatorHandle& op, const Operator* known, c10::ArrayRef<IValue> arguments) {
  bool is_collective = !known && op.operator_name().name.find("c10d") != std::string::npos;
  for (size_t n = 0; n < arguments.size(); n++) {
    auto* alias = known && !known->writes ? nullptr : op.schema().arguments()[n].alias_info();
    bool is_written = (alias && alias->isWrite()) || is_collective;
    for_each_tensor(arguments[n], [&](const Tensor& tensor) {
      if (tensor.key_set().has(RECORDER)) Locked(), fulfil(tensor.unsafeGetTensorImpl(), &op);
      if (is_written) before_write(tensor);
      else if (!known || !known->is_trusted) Locked(), run_readers(storage_of(tensor));
    });
  }
}

// Eager's recomputation stops at its last saved tensor, and ours when its graphs have run. A write that
// comes in between, as to a counter, must not be made a second time. So the graphs run now, and that raises.
void stop_before_late_write(Scope& scope, const c10::FunctionSchema& schema, const c10::Stack& stack) {
  Locked locked;
  bool writes_only_temporaries = true;
  auto arguments = torch::jit::last(stack, schema.arguments().size());
  for (size_t n = 0; n < arguments.size(); n++) {
    auto* alias = schema.arguments()[n].alias_info();
    if (!alias || !alias->isWrite()) continue;
    for_each_tensor(arguments[n], [&](const Tensor& target) {
      Promise* promise = promise_of(target);
      writes_only_temporaries &= promise && promise->operand->memory().maker;
    });
  }
  if (writes_only_temporaries || !is_past_the_end(scope.checkpoint)) return;
  for (auto& graph : std::vector(scope.graphs)) run(graph);
}

void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  if (current_scope && current_scope->checkpoint && op.schema().is_mutable()) {
    stop_before_late_write(*current_scope, op.schema(), *stack);
  }
  Operator* known = Operator::of(op);
  Left left;
  auto action = known ? try_to_defer(op, *known, *stack, left) : Lesson::RUN;
  if (action == Lesson::DEFER) return;
  if (action == Lesson::DECOMPOSE)
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  if (action != Lesson::ASK) {
    make_way(op, known,
             torch::jit::last(*stack, known ? known->is_variable.size() : op.schema().arguments().size()));
    if (current_scope) current_scope->is_whole = false;
  }
  int64_t bytes = left.label ? bytes_in(torch::jit::last(*stack, known->is_variable.size())) : 0;
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  // A subclass may write to what it wraps, and a dispatch mode to anything.
  Trusted trusted(known && known->is_trusted && !known->writes && !has_mode(ModeKind::UNKNOWN));
  NamedSaves named;
  if (left.slot) {
    Tensors inputs;
    for (auto& argument : torch::jit::last(*stack, known->is_variable.size())) {
      for_each_tensor(argument, [&](const Tensor& x) { inputs.push_back(x); });
    }
    named.begin_call(left.checkpoint, left.slot, inputs);
  }
  std::optional<HiddenModes> hidden_modes;
  if (left.is_hidden_from_selective) hidden_modes.emplace({ModeKind::SELECTIVE_CHECKPOINT});
  if (current_scope && current_scope->hides_from_profiler) {
    at::RecordFunctionGuard seen(true);
    op.callBoxed(stack);
  } else if (hidden_modes) {
    op.callBoxed(stack);  // since `keys` has those of the modes
  } else {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, RECORDER), stack);
  }
  if (!left.label) return;
  Locked locked;
  left.place->count(left.label, 1, bytes + bytes_in(torch::jit::last(*stack, op.schema().returns().size())));
}

// For an op that needs its first tensor's storage to have no trap of ours, in any thread and at any time.
void without_trap(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  Tensor x = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  auto below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  Locked locked;
  c10::StorageImpl* storage = x.has_storage() ? storage_of(x) : nullptr;
  if (op.operator_name().name == "aten::_lazy_clone") release_storage(storage);  // it sets its own
  bool had_trap = has_our_trap(storage);
  if (had_trap) clear_trap(storage);
  auto restore = c10::make_scope_exit([&] { had_trap ? set_trap(storage) : void(); });
  op.redispatchBoxed(below, stack);
}

void install_recorder() {
  auto* library = new torch::Library(torch::Library::IMPL, "_", RECORDER, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&record>());
  auto* aten =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  aten->impl("_lazy_clone", torch::CppFunction::makeFromBoxedFunction<&without_trap>());
  // The allocator would not know a trapped pointer for its own, and would ignore the call.
  if (!HAS_MATERIALIZER)
    aten->impl("record_stream", torch::CppFunction::makeFromBoxedFunction<&without_trap>());
}

}  // namespace
