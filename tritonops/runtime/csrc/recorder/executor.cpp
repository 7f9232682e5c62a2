#include "executor.h"

#include "backward.h"

namespace tritonops {

namespace {

// Puts the thread in the state that a call was recorded in, for a block.
class AsRecorded : NonCopyable {
 public:
  explicit AsRecorded(const Call& call) {
    call.state.apply();
    c10::impl::tls_set_dispatch_key_excluded(RECORDER, true);
    // Autocast's block may be over, and then nothing would clear its cache.
    at::autocast::set_autocast_cache_enabled(false);
  }

  ~AsRecorded() {
    before_.apply();
    c10::GradMode::set_enabled(had_gradients_);
    at::autocast::set_autocast_cache_enabled(had_cache_);
  }

 private:
  CallState before_;
  bool had_gradients_ = c10::GradMode::is_enabled();
  bool had_cache_ = at::autocast::is_autocast_cache_enabled();
};

Tensor with_history(const Operand& operand) {
  return with_edge(operand.tensor, operand.edge);
}

// The computed tensor, or a copy of it that has the strides which the user has been told of.
Tensor with_strides_of(const Tensor& user_tensor, const Tensor& computed) {
  for (int64_t dim = 0; dim < computed.dim(); dim++) {
    if (computed.size(dim) != 1 && computed.stride(dim) != user_tensor.stride(dim)) {
      Tensor copy = at::empty_strided(user_tensor.sizes(), user_tensor.strides(), computed.options());
      return copy.copy_(computed.detach());
    }
  }
  return computed;
}

// For a region whose kernels Python launches, once for each chunk of rows.
Tensors run_by_chunks(const ProgramStep& step, const Values& values) {
  return in_python(at::ThreadLocalState(),
                   [&] { return unwrapped_each(object_of(step.function)(to_python(values))); });
}

class Executor {
 public:
  explicit Executor(Graph& graph) : graph_(graph), numbered_(graph) {}

  void run(const Demand& demand, bool is_in_other_backward) {
    if (!numbered_.is_any_live()) {
      return;
    }
    if (graph_.logits.has_head() || graph_.has_widening) {
      // A CUDA graph's replay would not make what was put off until later.
      numbered_.set_demand(graph_.scope->thread_state.in_cuda_graph ? EVERYTHING : demand);
    }
    if (is_in_other_backward || numbered_.has_post_hooks) {
      make_all_keeping_edges();
    } else {
      follow(*numbered_.find_program(*graph_.scope->policy));
    }
  }

  Flags unfinished_calls() const {
    Flags is_wanted(numbered_.operands.size());
    for (size_t n = 0; n < is_wanted.size(); n++) {
      is_wanted[n] = numbered_.is_live(n);
    }
    auto is_awaited = [&](const OperandPointer& result) {
      return is_wanted[result->number] && !result->tensor.defined();
    };
    Flags is_unfinished(graph_.calls.size());
    for (size_t n = graph_.calls.size(); n > 0; n--) {
      const Call& call = *graph_.calls[n - 1];
      if (std::ranges::any_of(call.results, is_awaited)) {
        is_unfinished[n - 1] = true;
        for (const OperandPointer& input : call.inputs) {
          is_wanted[input->number] = true;
        }
      }
    }
    return is_unfinished;
  }

  bool has_stored_late() const { return has_stored_late_; }

 private:
  Operand& operand(int number) { return *numbered_.operands[number]; }

  // ---- Following a program

  void follow(const SizedProgram& sized) {
    c10::ArrayRef<ProgramStep> steps = sized.program->steps;
    Flags is_unplanned(graph_.calls.size());
    size_t next = 0;
    while (next < steps.size()) {
      const ProgramStep& step = steps[next++];
      if (step.kind == StepKind::PYTHON) {
        call_python(step);
      } else if (step.kind == StepKind::EAGER) {
        for (int call : step.calls) {
          make_eager_call(*graph_.calls[call]);
        }
      } else if (step.kind == StepKind::REGION) {
        c10::ArrayRef<ProgramStep> views = leading_views(steps.slice(next));
        if (launch_region(step, views)) {
          next += views.size();
        } else {
          // The views are among these calls, so their own steps will have nothing to do.
          for (int call : step.calls) {
            make_eager_call(*graph_.calls[call]);
            is_unplanned[call] = true;
          }
        }
      }
      for (int number : step.dead) {
        operand(number).tensor = Tensor();
      }
    }
    count_calls(sized, is_unplanned);
  }

  static c10::ArrayRef<ProgramStep> leading_views(c10::ArrayRef<ProgramStep> steps) {
    size_t count = 0;
    while (count < steps.size() && steps[count].kind == StepKind::FILL_VIEW) {
      count++;
    }
    return steps.slice(0, count);
  }

  void count_calls(const SizedProgram& sized, const Flags& is_unplanned) {
    for (const CallLabel& entry : sized.program->labels) {
      Call& call = *graph_.calls[entry.call];
      call.site->count(call.label, -1);  // An earlier run may have counted it, as logits that stayed lazy.
      call.label = is_unplanned[entry.call] ? entry.label_if_unplanned : entry.label;
      call.site->count(call.label, 1, call.bytes);
    }
    Site& site = *graph_.calls.back()->site;
    if (!contains(is_unplanned, true)) {
      site.bytes_saved += sized.bytes_saved;
    }
    site.bytes_saved += graph_.logits.update_bytes_unstored(sized.bytes_unstored);
  }

  // Gives a result its memory. The user's tensor, if there is one, is lazy no longer. With a SHARED
  // counter, what PyTorch has saved of the computed tensor notices a write to the user's.
  void fill(Operand& result, const Tensor& computed, VersionCounter counter) {
    const Tensor& user_tensor = numbered_.user_tensors[result.number];
    if (!user_tensor.defined()) {
      result.tensor = computed;
      return;
    }
    result.tensor = user_tensor;
    has_stored_late_ |= result.producer->logits.has_missed_barrier();
    TORCH_INTERNAL_ASSERT(computed.sizes() == user_tensor.sizes() && computed.dtype() == user_tensor.dtype(),
                          "tritonops: ", result.producer->op.operator_name(), " gave ", computed.dtype(),
                          computed.sizes(), ", where its fake kernel gave ", user_tensor.dtype(),
                          user_tensor.sizes());
    Tensor source = with_strides_of(user_tensor, computed);
    set_memory(user_tensor, source.storage(), source.storage_offset());
    if (counter == VersionCounter::SHARED && !user_tensor.is_inference() && !computed.is_inference()) {
      take_version_counter(user_tensor, computed);
    }
    mark_materialised(user_tensor);
  }

  void fill_missing_results(Call& call, const Tensors& computed) {
    for (size_t n = 0; n < computed.size(); n++) {
      if (!call.results[n]->tensor.defined()) {
        fill(*call.results[n], computed[n], VersionCounter::SHARED);
      }
    }
  }

  // ---- Regions

  // False if there is no plan for the region, and nothing has been done.
  bool launch_region(const ProgramStep& step, c10::ArrayRef<ProgramStep> views) {
    c10::SmallVector<Operand*, 12> operands;  // the inputs, and then the results
    c10::SmallVector<Number, 4> scalars;
    Values values;
    for (int number : step.inputs) {
      operands.push_back(&operand(number));
      values.push_back(value_of(operand(number).tensor));
    }
    for (int number : step.scalars) {
      scalars.push_back(numbered_.scalars[number]);
      values.push_back(value_of(scalars.back()));
    }
    for (int number : step.stored) {
      values.push_back(value_of(*operand(number).layout));
    }
    for (int number : step.results) {
      operands.push_back(&operand(number));
    }

    RegionSaves saves;
    std::shared_ptr<RegionGradients> gradients;
    if (step.backward) {
      if (!begin_saving(step, saves)) {
        return false;
      }
      gradients = make_pooled<RegionGradients>(step.backward, operands, step.inputs.size(), scalars,
                                               saves.fused_calls);
    }
    for (int64_t target : step.targets) {
      if (target != ProgramStep::NEW_MEMORY) {
        before_write(operands[target]->tensor);
      }
    }
    // The kernels give the stored results, and then what they have kept for backward.
    std::optional<Tensors> computed =
        step.kernels ? step.kernels->run(values, step.targets) : run_by_chunks(step, values);
    if (!computed) {
      return false;
    }
    for (size_t n = 0; n < step.stored.size(); n++) {
      fill(operand(step.stored[n]), (*computed)[n], VersionCounter::SEPARATE);
    }
    for (const ProgramStep& view : views) {
      fill_view(*graph_.calls[view.calls[0]]);
    }
    if (gradients) {
      gradients->attach(operands, c10::ArrayRef<Tensor>(*computed).slice(step.stored.size()));
    }
    return true;
  }

  // Where a region's saved tensors go under a checkpoint, for a block.
  struct RegionSaves {
    NamedSaves named;
    std::optional<HiddenSavingHooks> hidden_hooks;
    PythonRef fused_calls;
  };

  // False in a recomputation that must not fuse these calls, since forward did not.
  bool begin_saving(const ProgramStep& step, RegionSaves& saves) {
    const PythonRef& checkpoint = graph_.scope->state.checkpoint;
    if (!checkpoint) {
      return true;
    }
    std::vector<int> slots;
    slots.reserve(step.calls.size());
    for (int call : step.calls) {
      slots.push_back(graph_.calls[call]->slot.number);
    }
    if (std::ranges::all_of(slots, [](int slot) { return slot == Slot::NO_SLOT; })) {
      saves.hidden_hooks.emplace();  // Eager saves nothing for these calls.
      return true;
    }
    saves.fused_calls = saves.named.begin_region(checkpoint, step.backward->python, slots);
    return saves.fused_calls != nullptr;
  }

  // For a view whose gradient is a region's.
  void fill_view(Call& call) {
    Tensors inputs;
    for (const OperandPointer& input : call.inputs) {
      inputs.push_back(with_edge(input->tensor, Edge()));
    }
    fill_missing_results(call, make_call(call, inputs));
  }

  // ---- Calls that PyTorch or Python makes

  Tensors make_call(Call& call, const Tensors& inputs) {
    for (int updated : call.metadata().updates) {
      before_write(inputs[updated]);
    }
    NamedSaves named_saves;
    if (call.slot.exists() && graph_.scope->state.checkpoint) {
      named_saves.begin_call(graph_.scope->state.checkpoint, call.slot, inputs);
    }
    if (call.metadata().is_random) {
      return make_random_call(call.metadata(), inputs, call.scalars);
    }
    c10::Stack stack = call.arguments_with(inputs);
    call.bytes = bytes_in(stack);
    call.op.callBoxed(stack);
    call.bytes += bytes_in(stack);
    Tensors results;
    for (const IValue& returned : stack) {
      for_each_tensor(returned, [&](const Tensor& result) { results.push_back(result); });
    }
    for (int updated : call.metadata().updates) {
      results.push_back(inputs[updated]);
    }
    return results;
  }

  // The results take the computed tensors' memory and history. The call's node passes gradients on to
  // that history, for the sake of those who already point at it.
  void adopt_results(Call& call, c10::ArrayRef<Tensor> computed) {
    bool must_wire_node = call.node && !call.fused_node().backward;
    autograd::edge_list edges(must_wire_node ? call.results.size() : 0);
    for (size_t n = 0; n < call.results.size(); n++) {
      Operand& result = *call.results[n];
      if (result.tensor.defined()) {
        continue;
      }
      fill(result, computed[n], VersionCounter::SHARED);
      if (!result.edge.is_valid()) {
        continue;
      }
      Edge real_edge = autograd::impl::gradient_edge(computed[n]);
      if (must_wire_node) {
        edges[result.edge.input_nr] = real_edge;
        if (call.is_observed) {
          continue;  // All of the gradient must pass through the node that is observed.
        }
      }
      if (stored_grad_fn(result.tensor) == call.node.get()) {
        autograd::impl::set_gradient_edge(result.tensor, real_edge);
      }
      result.edge = real_edge;
    }
    if (must_wire_node) {
      call.fused_node().pass_gradients_to(std::move(edges));
    }
  }

  void make_eager_call(Call& call) {
    AsRecorded as_recorded(call);
    Tensors inputs;
    for (const OperandPointer& input : call.inputs) {
      inputs.push_back(with_history(*input));
    }
    if (call.metadata().writes) {
      before_write(inputs[0]);
      // A write to the caller's memory was counted when it was recorded, and PyTorch will count it again.
      c10::VariableVersion counter = impl_of(inputs[0])->version_counter();
      if (counter.enabled() && call.inputs[0]->is_in_input_memory()) {
        counter.set_version(counter.current_version() - 1);
      }
    }
    adopt_results(call, make_call(call, inputs));
  }

  void call_python(const ProgramStep& step) {
    AsRecorded as_recorded(*graph_.calls[step.calls.back()]);
    Tensors computed = in_python(at::ThreadLocalState(), [&] {
      py::list given;
      for (int number : step.inputs) {
        const Operand& input = operand(number);
        given.append(wrapped(input.tensor.defined() ? with_history(input) : numbered_.user_tensors[number]));
      }
      for (int number : step.scalars) {
        given.append(to_python(numbered_.scalars[number]));
      }
      for (int number : step.stored) {
        given.append(to_python(*operand(number).layout));
      }
      return unwrapped_each(object_of(step.function)(*given));
    });
    c10::ArrayRef<Tensor> remaining = computed;
    for (int index : step.calls) {
      Call& call = *graph_.calls[index];
      adopt_results(call, remaining.slice(0, call.results.size()));
      remaining = remaining.slice(call.results.size());
    }
  }

  // ---- When the nodes must keep their edges, which a backward pass or a hook may be counting on

  void make_all_keeping_edges() {
    for (const auto& call : graph_.calls) {
      if (call->node) {
        make_keeping_edges(*call);
      } else {
        make_eager_call(*call);
      }
      call->site->count(call->label, -1);
    }
    graph_.calls.back()->site->bytes_saved += graph_.logits.update_bytes_unstored(0);
  }

  void make_keeping_edges(Call& call) {
    AsRecorded as_recorded(call);
    InnerHistory history;
    for (const OperandPointer& input : call.inputs) {
      history.inputs.push_back(at::alias(with_history(*input)));
    }
    Tensors given = history.inputs;
    if (call.metadata().writes) {
      given[0] = given[0].clone();
    }
    history.results = make_call(call, given);
    if (call.metadata().writes && call.inputs[0]->is_in_input_memory()) {
      Tensor target = call.inputs[0]->tensor;
      before_write(target);
      Tensor written = alias_of(target, VersionCounter::SEPARATE).copy_(history.results[0].detach());
      fill(*call.results[0], written, VersionCounter::SEPARATE);
    }
    fill_missing_results(call, history.results);
    for (const OperandPointer& result : call.results) {
      history.user_tensors.push_back(result->user_tensor);
    }
    differentiate_through(call.fused_node(), std::move(history));
  }

  Graph& graph_;
  NumberedGraph numbered_;
  bool has_stored_late_ = false;
};

}  // namespace

Tensors make_random_call(const OutputMetadata& metadata, const Tensors& inputs,
                         c10::ArrayRef<Number> scalars) {
  return in_python(at::ThreadLocalState(), [&] {
    Values values;
    for (const Tensor& input : inputs) {
      values.push_back(value_of(input));
    }
    for (const Number& scalar : scalars) {
      values.push_back(value_of(scalar));
    }
    return unwrapped_each(object_of(metadata.python).attr("run_random_op")(to_python(values)));
  });
}

Execution execute(Graph& graph, const Demand& demand, bool is_in_other_backward) {
  Execution execution;
  Tensors kept_alive = graph.logits.begin_run();
  Executor executor(graph);
  try {
    executor.run(demand, is_in_other_backward);
  } catch (python_error& error) {
    // A checkpoint's hook raises one to stop early. Python may run again before it is thrown on.
    error.persist();
    execution.failure = std::current_exception();
  } catch (...) {
    execution.failure = std::current_exception();
  }
  execution.is_unfinished = executor.unfinished_calls();
  execution.has_stored_late = executor.has_stored_late();
  return execution;
}

}  // namespace tritonops
