// The dispatcher's way in: each ATen call is deferred, or is made safe and then made.
#pragma once
#include "run.h"

namespace {

constexpr size_t CALL_LIMIT = 64, GREEDY_CALL_LIMIT = 4000;  // of a graph
constexpr size_t GRAPH_LIMIT = 16;                           // of a scope
constexpr size_t SMALL_BYTES = 1 << 16;                      // which cost less to copy than a kernel does to cut

// Two terms of a key for random ops, from PyTorch's generator of the device. The one on the host
// costs no launch. But a CUDA graph would replay it, so there the device draws.
std::array<Tensor, 2> draw_key(c10::Device device) {
  static auto& zeros = *new std::unordered_map<c10::Device, Tensor>;
  constexpr int64_t KEYS = int64_t(1) << 52;
  c10::InferenceMode normal(false);
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  auto options = at::TensorOptions(at::kLong).device(device);
  auto on_host = [](int64_t number) { return at::detail::scalar_tensor_static(number, at::kLong, at::kCPU); };
  if (is_capturing(current_stream(device))) return {at::randint(KEYS, 2 * KEYS, {}, options), on_host(0)};
  at::Generator generator = at::globalContext().defaultGenerator(device);
  uint64_t mixed;
  if (std::lock_guard held(generator.mutex()); device.is_cpu()) {
    mixed = generator.get<at::CPUGeneratorImpl>()->random64();
  } else {
    mixed = generator.current_seed() * 0x9e3779b97f4a7c15 + generator.get_offset();
    generator.set_offset(generator.get_offset() + 4);
  }
  for (uint64_t factor : {0xbf58476d1ce4e5b9, 0x94d049bb133111eb}) mixed = (mixed ^ mixed >> 29) * factor;
  if (!zeros.count(device)) zeros[device] = on_host(0).to(device);  // a copy that every stream sees at once
  return {zeros[device], on_host(KEYS + (mixed >> 12))};
}

class Recording {
  Scope& scope;
  const c10::OperatorHandle& op;
  c10::ArrayRef<IValue> arguments;
  CallState state;
  Signature signature;
  GraphPointer graph;
  bool runs_at_once = false;

  const Lesson& lesson() const { return *sized->lesson; }
  static bool is_pending(const Tensor* tensor) { return promise_of(*tensor); }

  // Whether the pending tensor can be read where it is. Its history may have been changed since.
  bool can_follow(const Tensor& tensor, const Promise& promise, c10::Stream stream) const {
    Graph& own = *whole(promise.graph);
    bool is_alike = own.scope.get() == &scope && own.stream == stream && own.is_inference == c10::InferenceMode::is_enabled();
    bool has_room = own.calls.size() < CALL_LIMIT || scope.policy->is_greedy;
    return is_alike && has_room && !own.is_running && autograd::impl::gradient_edge(tensor) == promise.operand->edge;
  }

  // Only if nothing else can see the memory, and eager would raise no error now or in backward.
  bool can_overwrite(const Tensor& target) const {
    if (target.is_view() || target.is_inference() != c10::InferenceMode::is_enabled()) return false;
    if (target.requires_grad() && (target.is_leaf() || !state.has_gradients)) return false;
    if (Promise* promise = promise_of(target)) {
      Operand& memory = promise->operand->memory();
      for (auto& call : whole(promise->graph)->calls)
        for (auto& other : call->results)
          if (other.get() != promise->operand && &other->memory() == &memory && !other->promised.expired()) return false;
      return !promise->operand->is_saved && !promise->operand->maker->lesson().is_view && !whole(promise->graph)->lingers;
    }
    for (Claim* claim : claims_on(storage_of(target))) {
      GraphPointer reader = whole(claim->reader.lock());
      if (!reader || reader->scope.get() != &scope || reader->lingers || claim->operand->is_saved) return false;
      for (auto& call : reader->calls)
        for (auto& other : call->results)
          if (&other->memory() == claim->operand && !other->promised.expired()) return false;
    }
    return owner_count(target) == 1 && !is_foreign(target) && target.is_non_overlapping_and_dense();
  }

  void join(GraphPointer other) {
    if (other = GraphPointer(whole(other)); !graph) graph = other;
    if (other == graph) return;
    for (auto& call : other->calls) graph->calls.push_back(std::move(call));
    other->calls.clear(), other->joined = graph, graph->lingers |= other->lingers;
    std::erase(scope.graphs, other);
  }

  void choose_graph(c10::Stream stream) {
    for (auto* tensor : signature.tensors)
      if (Promise* promise = promise_of(*tensor)) join(promise->graph);
    if (lesson().writes)
      for (Claim* claim : claims_on(storage_of(*signature.tensors[0]))) join(claim->reader.lock());
    if (scope.policy->is_greedy && !scope.graphs.empty()) {
      GraphPointer last = scope.graphs.back();
      if (last->stream == stream && last->is_inference == c10::InferenceMode::is_enabled()) join(last);
    }
    if (graph) return;
    graph = make_pooled<Graph>(scope.shared_from_this(), stream);
    scope.graphs.push_back(graph);
  }

  OperandPointer operand_for(const Tensor& tensor) {
    if (Promise* promise = promise_of(tensor))
      for (auto& result : promise->operand->maker->results)
        if (result.get() == promise->operand) return result;
    auto input = make_pooled<Operand>();
    input->tensor = tensor, input->edge = autograd::impl::gradient_edge(tensor);
    auto is_same = [&](const Tensor& other) { return storage_of(other) == storage_of(tensor); };
    bool is_unsafe = is_foreign(tensor) || (!scope.policy->is_greedy && is_shared_parameter(tensor));
    if (!is_unsafe) claim_input(graph, *input);
    else if (std::any_of(scope.arguments.begin(), scope.arguments.end(), is_same)) return input;
    else if (!lesson().is_view && (lesson().is_head || tensor.nbytes() <= SMALL_BYTES)) input->tensor = copy_of(tensor);
    else runs_at_once = true;
    return input;
  }

  void take_inputs(Call& call) {
    for (auto* tensor : signature.tensors) call.inputs.push_back(operand_for(*tensor));
    if (lesson().draws)
      for (auto& term : draw_key(sized->results[0].device)) call.inputs.emplace_back(make_pooled<Operand>())->tensor = term;
    for (size_t n = 0; n < arguments.size(); n++) {
      size_t before = call.slots.size();
      auto note = [&](const IValue& value, int item) { for_each_tensor(value, [&](auto&) { call.slots.emplace_back(n, item); }); };
      if (!arguments[n].isList()) note(arguments[n], -1);
      else for (size_t item = 0; item < arguments[n].toListRef().size(); item++) note(arguments[n].toListRef()[item], item);
      if (before == call.slots.size()) call.arguments.push_back(arguments[n]);
      else call.arguments.push_back(arguments[n].isList() ? IValue(arguments[n].toList().copy()) : IValue());
      for (; before < call.slots.size() && arguments[n].isList(); before++) call.arguments[n].toList().set(call.slots[before].second, Tensor());
    }
    for (size_t n = 0; n < call.inputs.size(); n++)
      for (Operand* x = call.inputs[n].get(); x && lesson().saves_input[n]; x = x->maker && x->maker->lesson().is_view ? x->source : nullptr)
        x->is_saved = true;
  }

  Tensor new_tensor(size_t n) const {
    const Layout& layout = sized->results[n];
    auto keys = c10::DispatchKeySet(c10::computeDispatchKey({}, {}, layout.device));
    Tensor tensor = at::detail::make_tensor<Watched>(keys, c10::scalarTypeToTypeMeta(layout.dtype), layout.device);
    if (!lesson().is_view) return tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides), tensor;
    const Tensor& source = *signature.tensors[0];
    int64_t offset = (source.storage_offset() * source.itemsize() + sized->offsets[n]) / tensor.itemsize();
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides, offset);
    Watched::of(tensor).set_keys(source.key_set());
    tensor.unsafeGetTensorImpl()->set_version_counter(source.unsafeGetTensorImpl()->version_counter());
    if (!lesson().is_tracked_view) return tensor;
    auto creation = c10::InferenceMode::is_enabled() ? autograd::CreationMeta::INFERENCE_MODE : lesson().creation;
    return autograd::as_view(source, tensor, true, true, nullptr, nullptr, creation);
  }

  // The tensor that is written becomes the promise, and what it held goes on under another name.
  Tensor overwritten() {
    const Tensor& target = *signature.tensors[0];
    if (Promise* promise = promise_of(target)) {
      promise->operand->promised.reset();
    } else {
      Tensor before = alias_of(target);
      for (Claim* claim : claims_on(storage_of(target))) claim->operand->tensor = before;
    }
    if (!target.is_inference()) target.unsafeGetTensorImpl()->bump_version();
    return target;
  }

  Tensors give_results(Call& call) {
    Tensors tensors;
    for (size_t n = 0; n < sized->results.size(); n++) {
      Operand& result = *call.results.emplace_back(make_pooled<Operand>());
      const Tensor& tensor = tensors.emplace_back(lesson().writes ? overwritten() : new_tensor(n));
      result.maker = &call, result.layout = &sized->results[n], result.is_saved = lesson().saves_result[n];
      result.promised = WeakTensor(tensor.getIntrusivePtr());
      if (lesson().is_view || lesson().writes) result.source = call.inputs[0].get();
      Watched::set(tensor.unsafeGetTensorImpl(), true), Watched::of(tensor).set_pending(true);
      promises[tensor.unsafeGetTensorImpl()] = {graph, &result};
      if (!result.layout->requires_grad) {
        if (call.node) call.node->add_input_metadata(autograd::Node::undefined_input());
        continue;
      }
      result.edge = {call.node, call.node->add_input_metadata(tensor)};
      if (lesson().writes) autograd::impl::rebase_history(tensor, result.edge);
      else autograd::impl::set_gradient_edge(tensor, result.edge);
    }
    return tensors;
  }

  void make_node(Call& call) const {
    if (std::none_of(sized->results.begin(), sized->results.end(), [](auto& x) { return x.requires_grad; })) return;
    call.node = new_node<FusedNode>();
    call.node->next_edges().reserve(call.inputs.size());
    for (size_t n = 0; n < call.inputs.size(); n++) call.node->add_next_edge(lesson().flows[n] ? call.inputs[n]->edge : Edge());
    call.fused_node().leave_room(), call.fused_node().graph = graph;
  }

 public:
  std::shared_ptr<const SizedLesson> sized;

  Recording(Scope& scope, const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) : scope(scope), op(op), arguments(arguments) {}

  // False if its arguments are beyond us.
  bool look_up(const Operator& known) {
    signature.key.push_back(std::hash<c10::OperatorHandle>()(op));
    state.describe(signature.key);
    for (size_t n = 0; n < arguments.size(); n++)
      if (!signature.add(arguments[n], known.is_variable[n])) return false;
    auto& vocabularies = scope.place->vocabularies;
    signature.key.push_back(vocabularies.size());
    signature.sizes.append(vocabularies.begin(), vocabularies.end());
    sized = scope.policy->lessons.find(signature.key, signature.sizes, [&] {
      py::list given;
      for (size_t n = 0; n < arguments.size(); n++) given.append(described(arguments[n], known.is_variable[n]));
      auto& name = op.operator_name();
      return object_of(scope.policy->teacher).attr("lesson")(name.name, name.overload_name, given, state.to_python(), vocabularies);
    });
    return true;
  }

  const Tensor& tensor(int n) const { return *signature.tensors[n]; }

  // Its results, or nothing if it must be made now.
  std::optional<Tensors> defer() {
    auto& tensors = signature.tensors;
    c10::Stream stream = current_stream(sized->results[0].device);
    if (scope.policy->is_greedy && !scope.graphs.empty() && sized->results[0].device.is_cpu()) stream = scope.graphs[0]->stream;
    else if (scope.policy->is_greedy && !scope.graphs.empty() && scope.graphs[0]->stream.device().is_cpu()) scope.graphs[0]->stream = stream;
    if (scope.graphs.size() >= GRAPH_LIMIT) run(scope.graphs[0]);
    for (auto* tensor : tensors)
      if (Promise* promise = promise_of(*tensor); promise && (lesson().is_head || !can_follow(*tensor, *promise, stream)))
        fulfil(tensor->unsafeGetTensorImpl());
    if (lesson().only_follows && std::none_of(tensors.begin(), tensors.end(), is_pending)) return {};
    for (size_t n = 0; n < tensors.size(); n++) {
      Promise* promise = promise_of(*tensors[n]);
      if (promise ? whole(promise->graph)->is_running : !storage_of(*tensors[n]) || !storage_of(*tensors[n])->nbytes()) return {};
      if (lesson().saves_input[n] && tensors[n]->is_inference()) return {};  // which PyTorch refuses
    }
    if (lesson().is_view && tensors[0]->storage_offset() * tensors[0]->itemsize() % c10::elementSize(sized->results[0].dtype)) return {};
    if (lesson().writes && !can_overwrite(*tensors[0])) return {};
    choose_graph(stream);
    TORCH_CHECK(graph->calls.size() < GREEDY_CALL_LIMIT, "a function that makes over 4,000 calls cannot be fused: fuse its parts");
    auto call = std::make_unique<Call>(op, sized, scope.place, state);
    call->scalars = signature.scalars;
    take_inputs(*call);
    make_node(*call);
    Tensors results = give_results(*graph->calls.emplace_back(std::move(call)));
    if (runs_at_once) run(graph);
    else if (graph->lingers) linger(graph);
    return results;
  }
};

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
  if (scope) return !scope->is_traced && !scope->place->is_excluded && Surroundings() == scope->surroundings ? scope : nullptr;
  Promise* promise = !arguments.empty() && arguments[0].isTensor() ? promise_of(arguments[0].toTensor()) : nullptr;
  Graph* graph = promise ? whole(promise->graph).get() : nullptr;
  return graph && graph->lingers && !graph->scope->is_open && Surroundings() == graph->scope->surroundings ? graph->scope.get() : nullptr;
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
  bool is_greedy = scope->policy->is_greedy, has_entered_function = is_in_function() && !scope->began_in_function;
  if (has_entered_function && !is_greedy) return Lesson::RUN;
  std::optional<Tensors> results;
  Recording recording(*scope, op, arguments);
  if (!recording.look_up(known)) return Lesson::RUN;
  const Lesson& lesson = *recording.sized->lesson;
  known.is_never_deferred |= lesson.action == Lesson::NEVER;
  known.only_follows |= lesson.action == Lesson::DEFER && lesson.always_follows;
  if (lesson.action == Lesson::RETURN_INPUT) results = Tensors{recording.tensor(lesson.same)};
  if (lesson.action == Lesson::DEFER && (lesson.is_cast || !only_casts) && !(lesson.draws && has_entered_function))
    results = recording.defer();
  if (!results) return scope->place->count(lesson.label), lesson.action == Lesson::DEFER ? Lesson::RUN : lesson.action;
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
  if (action == Lesson::DECOMPOSE) return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  if (action != Lesson::ASK) {
    make_way(op, known, torch::jit::last(*stack, known ? known->is_variable.size() : op.schema().arguments().size()));
    if (current_scope) current_scope->is_whole = false;
  }
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  Trusted trusted(known && known->is_trusted && !known->writes);  // a subclass may write to what it wraps
  if (current_scope && current_scope->hides_from_profiler) at::RecordFunctionGuard(true), op.callBoxed(stack);
  else op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, RECORDER), stack);
  if (!HAS_MATERIALIZER && claimed_count) watch_aliases(torch::jit::last(*stack, op.schema().returns().size()));
}

void install_recorder() {
  auto* library = new torch::Library(torch::Library::IMPL, "_", RECORDER, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&record>());
}

}  // namespace
