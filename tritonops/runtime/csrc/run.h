// Running a graph: its regions on our kernels, and its other calls through PyTorch.
#pragma once
#include "apart.h"
#include "program.h"

namespace {

void forget(const Tensor& promised) {
  Watched::of(promised).set_pending(false);
  Watched::set(promised.unsafeGetTensorImpl(), false);
  auto dropped = promises.extract(promised.unsafeGetTensorImpl());
}

void claim_input(const GraphPointer& graph, Operand& input) {
  input.claim = std::make_unique<Claim>(input.tensor);
  input.claim->reader = graph, input.claim->operand = &input;
  Watched::set(input.tensor.unsafeGetTensorImpl(), true);
}

// The state that a call was recorded in, for a block.
class AsRecorded {
  CallState before;
  bool had_gradients = c10::GradMode::is_enabled(), had_cache = at::autocast::is_autocast_cache_enabled();

 public:
  explicit AsRecorded(const Call& call) {
    call.state.apply();
    c10::impl::tls_set_dispatch_key_excluded(RECORDER, true);
    at::autocast::set_autocast_cache_enabled(false);  // its block may be over, and nothing would clear it
  }
  ~AsRecorded() {
    before.apply(), c10::GradMode::set_enabled(had_gradients),
        at::autocast::set_autocast_cache_enabled(had_cache);
  }
};

using Flags = c10::SmallVector<bool, 64>;

class Run {
  Graph& graph;
  Numbering numbering;

  Operand& operand(int number) { return *numbering.operands[number]; }
  static Tensor tracked(const Operand& operand) { return with_edge(operand.tensor, operand.edge); }

  // The user's tensor, if there is one, takes the memory.
  void fill(Operand& result, const Tensor& made, bool takes_version) {
    const Tensor& promised = numbering.promised[result.number];
    result.tensor = promised.defined() ? promised : made;
    if (!promised.defined()) return;
    has_stored_late |= result.maker->has_missed_barrier;
    bool is_as_promised = made.sizes() == promised.sizes() && made.dtype() == promised.dtype();
    TORCH_INTERNAL_ASSERT(is_as_promised, "tritonops: ", result.maker->op.operator_name(), " gave ",
                          made.dtype(), made.sizes(), ", where its fake kernel gave ", promised.dtype(),
                          promised.sizes());
    for (int dim = 0; dim < made.dim(); dim++)
      is_as_promised &= made.size(dim) == 1 || made.stride(dim) == promised.stride(dim);
    Tensor source =
        is_as_promised
            ? made
            : at::empty_strided(promised.sizes(), promised.strides(), made.options()).copy_(made.detach());
    Watched::of(promised).set_memory(source.storage(), source.storage_offset());
    if (takes_version && !promised.is_inference() && !made.is_inference()) share_version(promised, made);
    forget(promised);
  }

  // So that what PyTorch has saved of its own result notices a write to the user's.
  static void share_version(const Tensor& promised, const Tensor& made) {
    auto counter = made.unsafeGetTensorImpl()->version_counter();
    auto* view = autograd::impl::get_view_autograd_meta(promised);
    if (counter.current_version() < promised._version()) counter.set_version(promised._version());
    if (view && view->has_bw_view()) view->set_attr_version(counter.current_version());
    promised.unsafeGetTensorImpl()->set_version_counter(counter);
  }

  Tensors by_pytorch(Call& call, const Tensors& inputs) {
    if (call.lesson().draws)
      return in_python(at::ThreadLocalState(), [&] {
        Values values;
        for (auto& input : inputs) values.push_back(value_of(input));
        for (auto& scalar : call.scalars) values.push_back(value_of(scalar));
        return unwrapped_each(object_of(call.lesson().outcome).attr("play")(to_python(values)));
      });
    c10::Stack stack;
    stack.reserve(call.arguments.size());
    for (auto& argument : call.arguments)
      stack.push_back(argument.isList() ? argument.toList().copy() : argument);
    for (size_t n = 0; n < call.slots.size(); n++)
      if (auto [argument, item] = call.slots[n]; item < 0) stack[argument] = inputs[n];
      else stack[argument].toList().set(item, inputs[n]);
    for (int n : call.lesson().updates) before_write(inputs[n]);
    NamedSaves named;
    if (call.slot && graph.scope->checkpoint) named.begin_call(graph.scope->checkpoint, call.slot, inputs);
    call.bytes = bytes_in(stack), call.op.callBoxed(stack), call.bytes += bytes_in(stack);
    Tensors results;
    for (auto& returned : stack) for_each_tensor(returned, [&](auto& x) { results.push_back(x); });
    for (int n : call.lesson().updates) results.push_back(inputs[n]);
    return results;
  }

  // The results take PyTorch's own history. The call's node passes gradients on to that, for those
  // who already point at it.
  void adopt(Call& call, c10::ArrayRef<Operand*> results, const Tensors& made) {
    bool is_unsettled = call.node && !call.fused_node().backward;
    autograd::edge_list edges(is_unsettled ? call.results.size() : 0);
    for (size_t n = 0; n < results.size(); n++) {
      Operand& result = *results[n];
      if (result.tensor.defined()) continue;
      fill(result, made[n], true);
      if (!result.edge.is_valid()) continue;
      Edge real = autograd::impl::gradient_edge(made[n]);
      if (is_unsettled) edges[result.edge.input_nr] = real;
      if (is_unsettled && call.is_observed) continue;
      if (autograd::impl::grad_fn_unsafe(result.tensor) == call.node.get())
        autograd::impl::set_gradient_edge(result.tensor, real);
      result.edge = real;
    }
    if (!is_unsettled) return;
    call.node->next_edges() = std::move(edges);
    call.fused_node().backward = [](auto&, auto&& grads) { return std::move(grads); };
  }

  static c10::SmallVector<Operand*, 2> results_of(Call& call) {
    c10::SmallVector<Operand*, 2> results;
    for (auto& result : call.results) results.push_back(result.get());
    return results;
  }

  void replay_call(Call& call) {
    AsRecorded state(call);
    Tensors inputs;
    for (auto& input : call.inputs) inputs.push_back(tracked(*input));
    if (call.lesson().writes) {
      before_write(inputs[0]);
      // A write to the caller's memory was counted when it was recorded.
      if (auto counter = inputs[0].unsafeGetTensorImpl()->version_counter();
          counter.enabled() && !call.inputs[0]->memory().maker)
        counter.set_version(counter.current_version() - 1);
    }
    adopt(call, results_of(call), by_pytorch(call, inputs));
  }

  // For a view whose gradient is a region's.
  void fill_view(Call& call) {
    Tensors inputs;
    for (auto& input : call.inputs) inputs.push_back(with_edge(input->tensor, {}));
    Tensors made = by_pytorch(call, inputs);
    for (size_t n = 0; n < made.size(); n++)
      if (!call.results[n]->tensor.defined()) fill(*call.results[n], made[n], true);
  }

  // The node keeps its edges, which a backward pass or a hook may be counting on.
  void replay_apart(Call& call) {
    if (!call.node) return replay_call(call);
    AsRecorded state(call);
    Tensors inputs, given;
    for (auto& input : call.inputs) inputs.push_back(at::alias(tracked(*input)));
    if (given = inputs; call.lesson().writes) given[0] = given[0].clone();
    Tensors made = by_pytorch(call, given);
    if (Tensor target = call.inputs[0]->tensor; call.lesson().writes && !call.inputs[0]->memory().maker)
      before_write(target), fill(*call.results[0], alias_of(target, false).copy_(made[0].detach()), false);
    for (size_t n = 0; n < made.size(); n++)
      if (!call.results[n]->tensor.defined()) fill(*call.results[n], made[n], true);
    auto apart = std::make_shared<Apart>(Apart{inputs, made});
    for (auto& result : call.results) apart->promised.push_back(result->promised);
    call.fused_node().saved = apart, call.fused_node().backward = Apart::backward;
  }

  // False if there is no plan for it, and nothing has been done.
  bool launch(const Step& step, const std::vector<Step>& steps, size_t& next) {
    c10::SmallVector<Operand*, 12> operands;
    c10::SmallVector<Number, 4> scalars;
    Values values;
    for (int n : step.inputs) operands.push_back(&operand(n)), values.push_back(value_of(operand(n).tensor));
    for (int n : step.scalars)
      scalars.push_back(numbering.scalars[n]), values.push_back(value_of(scalars.back()));
    for (int n : step.stored) values.push_back(value_of(*operand(n).layout));
    for (int n : step.results) operands.push_back(&operand(n));
    NamedSaves named;
    std::optional<HiddenSavingHooks> hidden_hooks;
    Held region;
    if (step.derivative && graph.scope->checkpoint) {
      std::vector<int> slots;
      for (int n : step.calls) slots.push_back(graph.calls[n]->slot.number);
      if (std::ranges::max(slots) < 0) {
        hidden_hooks.emplace();  // eager saves nothing for these calls
      } else {
        region = named.begin_region(graph.scope->checkpoint, step.derivative->python, slots);
        if (!region) return false;
      }
    }
    std::shared_ptr<Backward> backward;
    if (step.derivative) {
      backward = make_pooled<Backward>(step.derivative, operands, step.inputs.size(), scalars, region);
    }
    for (int n : step.targets)
      if (n >= 0) before_write(operands[n]->tensor);
    auto made = step.kernels->run(values, step.targets);
    if (!made) return false;
    for (size_t n = 0; n < step.stored.size(); n++) fill(operand(step.stored[n]), (*made)[n], false);
    for (; next < steps.size() && steps[next].kind == Step::FILL_VIEW; next++)
      fill_view(*graph.calls[steps[next].calls[0]]);
    if (backward) backward->attach(operands, c10::ArrayRef<Tensor>(*made).slice(step.stored.size()));
    return true;
  }

  void call_python(const Step& step) {
    AsRecorded state(*graph.calls[step.calls.back()]);
    Tensors made = in_python(at::ThreadLocalState(), [&] {
      py::list given;
      for (int n : step.inputs)
        given.append(wrapped(operand(n).tensor.defined() ? tracked(operand(n)) : numbering.promised[n]));
      for (int n : step.scalars) given.append(to_python(numbering.scalars[n]));
      for (int n : step.stored) given.append(to_python(*operand(n).layout));
      return unwrapped_each(object_of(step.function)(*given));
    });
    auto next = made.begin();
    for (int n : step.calls) {
      Call& call = *graph.calls[n];
      adopt(call, results_of(call), Tensors(next, next + call.results.size())), next += call.results.size();
    }
  }

  void count(const SizedProgram& sized, const Flags& is_left) {
    for (auto [n, label, otherwise] : sized.program->labels) {
      Call& call = *graph.calls[n];
      call.place->count(call.label, -1);  // of logits that had been spared
      call.place->count(call.label = is_left[n] ? otherwise : label, 1, call.bytes);
    }
    int64_t& total = graph.calls.back()->place->bytes_saved;
    if (std::find(is_left.begin(), is_left.end(), true) == is_left.end()) total += sized.bytes_saved;
    total += sized.bytes_spared - std::exchange(graph.bytes_spared, sized.bytes_spared);
  }

  void follow(const SizedProgram& sized) {
    auto& steps = sized.program->steps;
    Flags is_left(graph.calls.size());
    for (size_t next = 0; next < steps.size();) {
      const Step& step = steps[next++];
      if (step.kind == Step::PYTHON) call_python(step);
      else if (step.kind == Step::REPLAY || (step.kind == Step::REGION && !launch(step, steps, next)))
        for (int n : step.calls) replay_call(*graph.calls[n]), is_left[n] = step.kind == Step::REGION;
      for (int n : step.dead) operand(n).tensor = Tensor();
    }
    count(sized, is_left);
  }

 public:
  bool has_stored_late = false;  // a result that a barrier should have covered

  explicit Run(Graph& own) : graph(own), numbering(own) {}

  void operator()(const Demand& demand, bool is_in_other_backward) {
    if (std::none_of(numbering.held.begin(), numbering.held.end(), [](int how) { return how; })) return;
    // A CUDA graph's replay would not make what was left for later.
    if (graph.has_head) numbering.ask(graph.scope->surroundings.is_captured ? EVERYTHING : demand);
    if (!is_in_other_backward && !numbering.has_node_hooks)
      return follow(*numbering.program(*graph.scope->policy));
    for (auto& call : graph.calls) replay_apart(*call), call->place->count(call->label, -1);
    graph.calls.back()->place->bytes_saved -= std::exchange(graph.bytes_spared, 0);
  }

  // Which calls must stay: those that someone still waits for, after a loss or a failure.
  Flags unfinished() const {
    Flags stays(graph.calls.size()), is_wanted(numbering.operands.size());
    for (size_t n = 0; n < is_wanted.size(); n++) is_wanted[n] = numbering.held[n];
    for (size_t n = stays.size(); n--;) {
      for (auto& result : graph.calls[n]->results)
        stays[n] = stays[n] || (is_wanted[result->number] && !result->tensor.defined());
      for (auto& input : graph.calls[n]->inputs)
        is_wanted[input->number] = is_wanted[input->number] || stays[n];
    }
    return stays;
  }
};

// From now on it runs only if its own memory is asked for. A write to an input costs a copy instead.
void linger(const GraphPointer& graph) {
  graph->lingers = true;
  c10::OptionalStreamGuard on_stream;
  if (current_stream(graph->stream.device()) != graph->stream) on_stream.reset_stream(graph->stream);
  for (auto& call : graph->calls)
    for (auto& input : call->inputs) {
      if (!input->tensor.defined() || (input->claim && !input->claim->operand)) continue;
      input->maker = nullptr, input->source = nullptr;
      if (call->overwrites(&input - call->inputs.begin())) continue;
      std::tie(input->tensor, input->claim) = borrowed(input->tensor);
      if (input->claim) input->claim->lingerer = graph;
    }
}

void keep_only(const GraphPointer& graph, const Flags& stays) {
  auto calls = std::move(graph->calls);
  for (size_t n = 0; n < calls.size(); n++)
    if (stays[n]) graph->calls.push_back(std::move(calls[n]));
  graph->is_running = false;
  if (!graph->calls.empty()) linger(graph);
}

void run(GraphPointer graph, Demand demand) {
  Locked locked;
  graph = GraphPointer(whole(graph));
  if (graph->is_running || graph->calls.empty()) return;
  Scope& scope = *graph->scope;
  scope.is_whole = false;
  std::erase(scope.graphs, graph);
  // An offloading hook waits for streams, with gradients off, and must not be entered again meanwhile.
  bool may_be_in_hook = demand.is_for_barrier && !c10::GradMode::is_enabled() && !scope.checkpoint;
  Surroundings present;
  std::optional<at::ThreadLocalStateGuard> restored;
  if (present != scope.surroundings) restored.emplace(scope.state ? *scope.state : pristine_state());
  c10::InferenceMode inference(graph->is_inference);
  c10::AutoGradMode untracked(false);
  c10::impl::ExcludeDispatchKeyGuard unrecorded(c10::autocast_dispatch_keyset.add(RECORDER));
  c10::Stream asking = current_stream(graph->stream.device());
  c10::OptionalStreamGuard on_stream;
  if (asking != graph->stream) on_stream.reset_stream(graph->stream);
  HiddenModes hidden_modes;
  std::optional<HiddenSavingHooks> hidden_hooks;
  if (may_be_in_hook) hidden_hooks.emplace();
  Trusted trusted;
  bool has_stored_late = false;
  Flags stays;
  std::exception_ptr failure;
  graph->is_running = true, graph->has_news = false;
  {
    Tensors hooked = std::move(graph->hooked);
    Run own(*graph);
    try {
      own(demand, present.backward_pass >= 0 && present.backward_pass != scope.surroundings.backward_pass);
    } catch (python_error& error) {  // as from a checkpoint's hook. Python may run again before it is raised
      error.persist(), failure = std::current_exception();
    } catch (...) {
      failure = std::current_exception();
    }
    stays = own.unfinished();
    has_stored_late = own.has_stored_late;
  }
  keep_only(graph, stays);
  if (failure) std::rethrow_exception(failure);
  if (has_stored_late) graph->stream.synchronize();  // since any stream may have been told that it is ready
  // The reader may have waited by a way that we cannot see, such as an extension's own call to CUDA.
  bool is_other_reader = asking != graph->stream && !demand.is_for_barrier;
  if (is_other_reader && is_capturing(asking) == is_capturing(graph->stream)) wait_for(asking, graph->stream);
}

// Those that calls have joined while they linger. A loss that waited for good would keep its head's input.
thread_local std::vector<std::weak_ptr<Graph>> with_news;

void run_news() {
  for (auto& each : std::exchange(with_news, {}))
    if (GraphPointer graph = (Locked(), whole(each.lock())); graph && graph->has_news) run(graph);
}

}  // namespace
