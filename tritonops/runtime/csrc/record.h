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

// Logits that linger take their own scope wherever they go.
Scope* scope_for(c10::ArrayRef<IValue> arguments) {
  Scope* scope = current_scope;
  for (size_t n = 0; n < arguments.size() && !scope; n++)
    for_each_tensor(arguments[n], [&](const Tensor& tensor) {
      Promise* promise = promise_of(tensor);
      Graph* graph = promise ? whole(promise->graph).get() : nullptr;
      if (graph && graph->lingers && graph->has_head && !graph->scope->is_open) scope = graph->scope.get();
    });
  return scope && !scope->is_traced && !scope->place->is_excluded ? scope : nullptr;
}

// A call that PyTorch makes, for the report.
struct Left {
  std::shared_ptr<Place> place;
  int label = 0;
};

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

// Autocast keeps one copy of a weight for all the calls in its block.
bool cast_weights(c10::Stack& stack, size_t count) {
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  Trusted reading;
  return cast_ahead(stack, count, [](const Tensor& x) { return x.requires_grad() && x.is_leaf(); });
}

// What became of a call: DEFER if its results are on the stack.
Lesson::Action try_to_defer(const c10::OperatorHandle& op, Operator& known, c10::Stack& stack, Left& left) {
  size_t count = known.is_variable.size();
  if (known.is_index) Locked(), list_masked_rows(stack);
  auto arguments = torch::jit::last(stack, count);
  if (Scope* scope = current_scope; scope && !scope->policy->is_greedy) {
    bool reads_pending = count && arguments[0].isTensor() && arguments[0].toTensor().key_set().has(RECORDER);
    if (known.is_never_deferred || (known.only_follows && !reads_pending)) return Lesson::RUN;
  }
  Locked locked;
  Scope* scope = scope_for(arguments);
  if (!scope) return Lesson::RUN;
  auto kept = scope->is_open ? nullptr : scope->shared_from_this();  // its graph may run meanwhile
  bool in_function = is_in_its_function(*scope);
  Surroundings present;
  bool is_apart = present != scope->surroundings;
  if ((is_apart || in_function) && !scope->is_open) return Lesson::RUN;
  if (is_apart &&
      (scope->policy->is_greedy || scope->is_backward || present.modes != scope->surroundings.modes))
    return Lesson::RUN;
  if (scope->is_backward && c10::GradMode::is_enabled()) return Lesson::RUN;  // as a checkpoint's does
  std::optional<Tensors> results;
  Recording recording(*scope, op, arguments);
  if (!recording.look_up(known)) return Lesson::RUN;
  const Lesson& lesson = *recording.sized->lesson;
  known.is_never_deferred |= lesson.action == Lesson::NEVER;
  known.only_follows |= lesson.action == Lesson::DEFER && lesson.always_follows;
  if (is_apart)
    return left = {scope->place, lesson.action == Lesson::DEFER ? lesson.label_if_apart : 0}, Lesson::RUN;
  if (lesson.action == Lesson::RETURN_INPUT) results = Tensors{recording.tensor(lesson.same)};
  if (lesson.action == Lesson::DEFER && lesson.is_autocast && cast_weights(stack, count))
    return try_to_defer(op, known, stack, left);
  // The cast of a deferred input is recorded, and so joins the kernel that computes it.
  if (lesson.action == Lesson::RUN && lesson.is_autocast)
    cast_ahead(stack, count, [](const Tensor& x) { return bool(promise_of(x)); });
  if (lesson.action == Lesson::DEFER && !(lesson.draws && in_function)) results = recording.defer();
  if (results && in_function && lesson.action == Lesson::DEFER) scope->place->has_function = true;
  if (!results && lesson.label) left = {scope->place, lesson.label};
  if (!results) return lesson.action == Lesson::DEFER ? Lesson::RUN : lesson.action;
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
  Trusted trusted(known && known->is_trusted && !known->writes);  // a subclass may write to what it wraps
  if (current_scope && current_scope->hides_from_profiler) at::RecordFunctionGuard(true), op.callBoxed(stack);
  else op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, RECORDER), stack);
  auto results = [&] { return torch::jit::last(*stack, op.schema().returns().size()); };
  if (left.label) Locked(), left.place->count(left.label, 1, bytes + bytes_in(results()));
  if (!HAS_MATERIALIZER && claimed_count) watch_aliases(results());
}

void install_recorder() {
  auto* library = new torch::Library(torch::Library::IMPL, "_", RECORDER, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&record>());
}

}  // namespace
