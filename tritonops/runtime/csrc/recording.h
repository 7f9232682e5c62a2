// Adding one call to a graph.
#pragma once
#include "draws.h"
#include "run.h"

namespace {

constexpr size_t CALL_LIMIT = 64;   // of a graph, since its last matmul
constexpr size_t LONG_GRAPH = 192;  // which ends where a matmul's result is read
constexpr size_t GREEDY_CALL_LIMIT = 4000;
constexpr size_t GRAPH_LIMIT = 16;  // of a scope

class Recording {
  Scope& scope;
  const c10::OperatorHandle& op;
  c10::ArrayRef<IValue> arguments;
  CallState state;
  Signature signature;
  GraphPointer graph;
  bool runs_at_once = false;

  const Lesson& lesson() const { return *sized->lesson; }
  bool writes_any() const { return lesson().writes || !lesson().updates.empty(); }

  // Whether the pending tensor can be read where it is. Its history may have been changed since.
  bool can_follow(const Tensor& tensor, const Promise& promise, c10::Stream stream) const {
    Graph& own = *whole(promise.graph);
    bool is_adrift = own.lingers && own.has_head && !own.scope->is_open &&
                     own.scope->policy == scope.policy && own.scope->surroundings == scope.surroundings;
    bool is_alike = (own.scope.get() == &scope || is_adrift) && own.stream == stream &&
                    own.is_inference == c10::InferenceMode::is_enabled();
    size_t limit = promise.operand->maker->lesson().is_matmul ? LONG_GRAPH : 2 * LONG_GRAPH;
    bool has_room = (own.since_matmul < CALL_LIMIT && own.calls.size() < limit) || scope.policy->is_greedy;
    bool suits = lesson().is_matmul ? !own.has_head && !own.lingers : !writes_any() || !own.has_matmul;
    if (own.has_head && is_in_its_function(scope)) return false;  // which may well save the logits
    return is_alike && has_room && suits && !own.is_running &&
           autograd::impl::gradient_edge(tensor) == promise.operand->edge;
  }

  bool has_a_graph_to_join() const {
    auto joins = scope.is_open ? lesson().joins : Lesson::LOGITS;
    return joins == Lesson::ANYTHING ||
           std::any_of(signature.tensors.begin(), signature.tensors.end(), [&](auto* tensor) {
             Promise* promise = promise_of(*tensor);
             return promise && (joins == Lesson::A_GRAPH || whole(promise->graph)->has_head);
           });
  }

  // Only if nothing else can see the memory, and eager would raise no error now or in backward.
  bool can_overwrite(const Tensor& target) const {
    if (target.is_view() || target.is_inference() != c10::InferenceMode::is_enabled()) return false;
    if (target.requires_grad() && (target.is_leaf() || !state.has_gradients)) return false;
    if (Promise* promise = promise_of(target)) {
      Operand& memory = promise->operand->memory();
      for (auto& call : whole(promise->graph)->calls)
        for (auto& other : call->results)
          if (other.get() != promise->operand && &other->memory() == &memory && !other->promised.expired())
            return false;
      return !promise->operand->is_saved && !promise->operand->maker->lesson().is_view &&
             !whole(promise->graph)->lingers;
    }
    for (Claim* claim : claims_on(storage_of(target))) {
      GraphPointer reader = whole(claim->reader.lock());
      if (!reader || reader->scope.get() != &scope || reader->lingers || reader->has_matmul ||
          claim->operand->is_saved)
        return false;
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
    graph->has_head |= other->has_head, graph->has_matmul |= other->has_matmul;
    graph->is_cheaper_to_run |= other->is_cheaper_to_run;
    graph->since_matmul += other->since_matmul, graph->bytes_spared += other->bytes_spared;
    graph->hooked.append(other->hooked), other->hooked.clear();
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
    // An optimiser's rule is captured, and must not copy the parameters that it is given.
    auto is_same = [&](const Tensor& other) { return storage_of(other) == storage_of(tensor); };
    bool is_argument = std::any_of(scope.arguments.begin(), scope.arguments.end(), is_same);
    bool is_unsafe = is_argument
                         ? !can_be_claimed(tensor)
                         : is_foreign(tensor) || (!scope.policy->is_greedy && is_shared_parameter(tensor));
    bool is_worth_copying = lesson().is_head || tensor.nbytes() <= SMALL_BYTES;
    if (!is_unsafe) claim_input(graph, *input);
    else if (!lesson().is_view && is_worth_copying) input->tensor = copy_of(tensor);
    else runs_at_once = true;
    return input;
  }

  void take_inputs(Call& call) {
    for (auto* tensor : signature.tensors) call.inputs.push_back(operand_for(*tensor));
    if (lesson().draws)
      for (auto& term : draw_key(sized->results[0].device))
        call.inputs.emplace_back(make_pooled<Operand>())->tensor = term;
    for (size_t n = 0; n < arguments.size(); n++) {
      size_t before = call.slots.size();
      auto note = [&](const IValue& value, int item) {
        for_each_tensor(value, [&](auto&) { call.slots.emplace_back(n, item); });
      };
      if (!arguments[n].isList()) note(arguments[n], -1);
      else
        for (size_t item = 0; item < arguments[n].toListRef().size(); item++)
          note(arguments[n].toListRef()[item], item);
      if (before == call.slots.size()) call.arguments.push_back(arguments[n]);
      else call.arguments.push_back(arguments[n].isList() ? IValue(arguments[n].toList().copy()) : IValue());
      for (; before < call.slots.size() && arguments[n].isList(); before++)
        call.arguments[n].toList().set(call.slots[before].second, Tensor());
    }
    for (size_t n = 0; n < call.inputs.size(); n++)
      for (Operand* x = call.inputs[n].get(); x && lesson().saves_input[n];
           x = x->maker && x->maker->lesson().is_view ? x->source : nullptr)
        x->is_saved = true;
  }

  Tensor new_tensor(size_t n) const {
    const Layout& layout = sized->results[n];
    auto keys = c10::DispatchKeySet(c10::computeDispatchKey({}, {}, layout.device));
    Tensor tensor =
        at::detail::make_tensor<Watched>(keys, c10::scalarTypeToTypeMeta(layout.dtype), layout.device);
    if (!lesson().is_view)
      return tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides), tensor;
    const Tensor& source = *signature.tensors[0];
    int64_t offset = (source.storage_offset() * source.itemsize() + sized->offsets[n]) / tensor.itemsize();
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides, offset);
    Watched::of(tensor).set_keys(source.key_set());
    tensor.unsafeGetTensorImpl()->set_version_counter(source.unsafeGetTensorImpl()->version_counter());
    if (!lesson().is_tracked_view) return tensor;
    auto creation =
        c10::InferenceMode::is_enabled() ? autograd::CreationMeta::INFERENCE_MODE : lesson().creation;
    return autograd::as_view(source, tensor, true, true, nullptr, nullptr, creation);
  }

  // The tensor that is written becomes the promise, and what it held goes on under another name.
  Tensor overwritten(const Tensor& target) {
    if (Promise* promise = promise_of(target)) {
      promise->operand->promised.reset();
    } else {
      Tensor before = alias_of(target);
      for (Claim* claim : claims_on(storage_of(target))) claim->operand->tensor = before;
    }
    if (lesson().writes && !target.is_inference()) target.unsafeGetTensorImpl()->bump_version();
    return target;
  }

  Tensors give_results(Call& call) {
    Tensors tensors;
    size_t returned = sized->results.size() - lesson().updates.size();
    for (size_t n = 0; n < sized->results.size(); n++) {
      Operand& result = *call.results.emplace_back(make_pooled<Operand>());
      int target = n >= returned ? lesson().updates[n - returned] : lesson().writes ? 0 : -1;
      const Tensor& tensor =
          tensors.emplace_back(target < 0 ? new_tensor(n) : overwritten(*signature.tensors[target]));
      result.maker = &call, result.layout = &sized->results[n], result.is_saved = lesson().saves_result[n];
      result.promised = WeakTensor(tensor.getIntrusivePtr());
      if (lesson().is_view || target >= 0) result.source = call.inputs[std::max(target, 0)].get();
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
    if (std::none_of(sized->results.begin(), sized->results.end(), [](auto& x) { return x.requires_grad; }))
      return;
    at::sequence_number::get_and_increment();  // for collectors, which must come before any earlier node
    call.node = new_node<FusedNode>();
    call.node->next_edges().reserve(call.inputs.size());
    for (size_t n = 0; n < call.inputs.size(); n++)
      call.node->add_next_edge(lesson().flows[n] ? call.inputs[n]->edge : Edge());
    call.fused_node().leave_room(), call.fused_node().graph = graph;
  }

  void note_in_graph() {
    graph->has_head |= lesson().is_head, graph->has_matmul |= lesson().is_matmul;
    graph->since_matmul = lesson().is_matmul ? 0 : graph->since_matmul + 1;
    if (lesson().is_head)
      graph->is_cheaper_to_run |= tensor(0).numel() < tensor(0).size(-1) * tensor(0).size(-1);
    if (!graph->lingers) return;
    // Only through a tensor can a loss tell FSDP's hooks from those that want a gradient.
    for (auto* x : signature.tensors)
      if (auto* node = autograd::impl::grad_fn_unsafe(*x); node && promise_of(*x) && has_hooks(*node))
        graph->hooked.push_back(*x);
    if (!std::exchange(graph->has_news, true)) with_news.push_back(graph);
  }

 public:
  std::shared_ptr<const SizedLesson> sized;

  Recording(Scope& scope, const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments)
      : scope(scope), op(op), arguments(arguments) {}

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
      for (size_t n = 0; n < arguments.size(); n++)
        if (known.is_dtype[n] && arguments[n].isInt()) given.append(arguments[n].toScalarType());
        else given.append(described(arguments[n], known.is_variable[n]));
      auto& name = op.operator_name();
      return object_of(scope.policy->teacher)
          .attr("analyse")(name.name, name.overload_name, given, state.to_python(), vocabularies);
    });
    return true;
  }

  const Tensor& tensor(int n) const { return *signature.tensors[n]; }

  // Its results, or nothing if it must be made now.
  std::optional<Tensors> defer(Slot slot) {
    auto& tensors = signature.tensors;
    c10::Stream stream = current_stream(sized->results[0].device);
    if (scope.policy->is_greedy && !scope.graphs.empty() && sized->results[0].device.is_cpu())
      stream = scope.graphs[0]->stream;
    else if (scope.policy->is_greedy && !scope.graphs.empty() && scope.graphs[0]->stream.device().is_cpu())
      scope.graphs[0]->stream = stream;
    if (scope.graphs.size() >= GRAPH_LIMIT) run(scope.graphs[0]);
    for (int n : lesson().updates) fulfil(tensors[n]->unsafeGetTensorImpl(), &op), before_write(*tensors[n]);
    for (auto* tensor : tensors)
      if (Promise* promise = promise_of(*tensor);
          promise && (lesson().is_head || !can_follow(*tensor, *promise, stream)))
        fulfil(tensor->unsafeGetTensorImpl(), &op);
    if (!has_a_graph_to_join()) return {};
    for (size_t n = 0; n < tensors.size(); n++) {
      Promise* promise = promise_of(*tensors[n]);
      if (promise ? whole(promise->graph)->is_running
                  : !storage_of(*tensors[n]) || !storage_of(*tensors[n])->nbytes())
        return {};
      if (lesson().saves_input[n] && tensors[n]->is_inference()) return {};  // which PyTorch refuses
    }
    if (lesson().is_view &&
        tensors[0]->storage_offset() * tensors[0]->itemsize() % c10::elementSize(sized->results[0].dtype))
      return {};
    if (lesson().writes && !can_overwrite(*tensors[0])) return {};
    for (size_t n = 1; lesson().writes && n < tensors.size(); n++)  // as `x.mul_(x)`, whose backward raises
      if (lesson().saves_input[n] && tensors[n]->is_same(*tensors[0])) return {};
    for (int n : lesson().updates) {
      auto is_same = [&](auto* other) { return other->is_same(*tensors[n]); };
      if (!can_overwrite(*tensors[n]) || std::ranges::count_if(tensors, is_same) > 1) return {};
    }
    choose_graph(stream);
    TORCH_CHECK(graph->calls.size() < GREEDY_CALL_LIMIT,
                "a function that makes over 4,000 calls cannot be fused: fuse its parts");
    auto call = std::make_unique<Call>(op, sized, scope.place, state);
    call->scalars = signature.scalars;
    call->slot = slot;
    take_inputs(*call);
    make_node(*call);
    Tensors results = give_results(*graph->calls.emplace_back(std::move(call)));
    note_in_graph();
    if (runs_at_once) run(graph);
    else if (graph->lingers) linger(graph);
    return results;
  }
};

}  // namespace
