// The dispatcher's way in: each ATen call is deferred, or is made safe and then made.
#pragma once
#include "recording.h"

namespace {

void push(const Lesson& lesson, Tensors& results, c10::Stack& stack) {
  auto next = std::make_move_iterator(results.begin());
  for (int count : lesson.returns)
    if (count < 0) stack.emplace_back(count == -1 ? *next++ : Tensor());
    else stack.emplace_back(variable_list(next, next + count)), next += count;
}

// The scope that records this call, if any. Lingering logits take a cast anywhere, as trainers make one.
Scope* scope_for(c10::ArrayRef<IValue> arguments, bool& only_casts) {
  Scope* scope = current_scope;
  only_casts = !scope;
  if (scope)
    return !scope->is_traced && !scope->place->is_excluded && Surroundings() == scope->surroundings ? scope
                                                                                                    : nullptr;
  Promise* promise =
      !arguments.empty() && arguments[0].isTensor() ? promise_of(arguments[0].toTensor()) : nullptr;
  Graph* graph = promise ? whole(promise->graph).get() : nullptr;
  return graph && graph->lingers && !graph->scope->is_open && Surroundings() == graph->scope->surroundings
             ? graph->scope.get()
             : nullptr;
}

// What became of a call: DEFER if its results are on the stack.
Lesson::Action try_to_defer(const c10::OperatorHandle& op, Operator& known, c10::Stack& stack) {
  size_t count = known.is_variable.size();
  auto arguments = torch::jit::last(stack, count);
  if (Scope* scope = current_scope; scope && !scope->policy->is_greedy) {
    bool reads_pending = count && arguments[0].isTensor() && arguments[0].toTensor().key_set().has(RECORDER);
    if (known.is_never_deferred || (known.only_follows && !reads_pending)) return Lesson::RUN;
  }
  Locked locked;
  bool only_casts;
  Scope* scope = scope_for(arguments, only_casts);
  if (!scope) return Lesson::RUN;
  bool is_greedy = scope->policy->is_greedy,
       has_entered_function = is_in_function() && !scope->began_in_function;
  if (has_entered_function && !is_greedy) return Lesson::RUN;
  std::optional<Tensors> results;
  Recording recording(*scope, op, arguments);
  if (!recording.look_up(known)) return Lesson::RUN;
  const Lesson& lesson = *recording.sized->lesson;
  known.is_never_deferred |= lesson.action == Lesson::NEVER;
  known.only_follows |= lesson.action == Lesson::DEFER && lesson.always_follows;
  if (lesson.action == Lesson::RETURN_INPUT) results = Tensors{recording.tensor(lesson.same)};
  if (lesson.action == Lesson::DEFER && (lesson.is_cast || !only_casts) &&
      !(lesson.draws && has_entered_function))
    results = recording.defer();
  if (!results)
    return scope->place->count(lesson.label), lesson.action == Lesson::DEFER ? Lesson::RUN : lesson.action;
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
      if (tensor.key_set().has(RECORDER)) Locked(), fulfil(tensor.unsafeGetTensorImpl());
      if (is_written) before_write(tensor);
      else if (!known || !known->is_trusted) Locked(), run_readers(storage_of(tensor));
    });
  }
}

// With no materializer, a raw write through a new view of a claimed storage would go unseen.
void watch_aliases(c10::ArrayRef<IValue> results) {
  Locked locked;
  for (auto& result : results)
    for_each_tensor(result, [](const Tensor& x) {
      if (claims.count(storage_of(x))) Watched::set(x.unsafeGetTensorImpl(), true);
    });
}

void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  Operator* known = Operator::of(op);
  auto action = known ? try_to_defer(op, *known, *stack) : Lesson::RUN;
  if (action == Lesson::DEFER) return;
  if (action == Lesson::DECOMPOSE)
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  if (action != Lesson::ASK) {
    make_way(op, known,
             torch::jit::last(*stack, known ? known->is_variable.size() : op.schema().arguments().size()));
    if (current_scope) current_scope->is_whole = false;
  }
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  Trusted trusted(known && known->is_trusted && !known->writes);  // a subclass may write to what it wraps
  if (current_scope && current_scope->hides_from_profiler) at::RecordFunctionGuard(true), op.callBoxed(stack);
  else op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, RECORDER), stack);
  if (!HAS_MATERIALIZER && claimed_count)
    watch_aliases(torch::jit::last(*stack, op.schema().returns().size()));
}

void install_recorder() {
  auto* library = new torch::Library(torch::Library::IMPL, "_", RECORDER, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&record>());
}

}  // namespace
