#include "backward.h"

namespace tritonops {

namespace {

void accumulate_into(Tensor& total, Tensor term) {
  if (term.defined()) {
    total = total.defined() ? total + term : std::move(term);
  }
}

// If a checkpoint's recomputation did not form the region, it gave the inputs of the region's calls,
// and not the saved tensors. Otherwise this is null.
PythonRef recomputed_call_inputs(const PythonRef& fused_calls) {
  if (!fused_calls) {
    return nullptr;
  }
  py::gil_scoped_acquire gil;
  return retain(object_of(fused_calls).attr("call_inputs"));
}

// Whether nothing else can ever read the tensor's memory, and that is worth a plan of its own.
bool is_dead(const Tensor& tensor) {
  if (!is_plain(tensor) || tensor.nbytes() <= SMALL_BYTES) {
    return false;
  }
  RecorderLock lock;
  c10::StorageImpl* storage = storage_of(tensor);
  bool is_whole = tensor.is_non_overlapping_and_dense() && tensor.nbytes() == storage->nbytes();
  return is_whole && is_sole_owner(tensor) && !is_foreign(tensor) && !has_our_write_hook(storage);
}

// As in fusion/regions/planning.py.
int64_t overwriting(int position) {
  return -2 - position;
}

// A pointwise kernel writes its gradients over the values that are dead.
std::optional<Tensors> run_kernels(const RegionBackward& backward, Values& values, const Integers& wanted) {
  Integers options = wanted;
  for (int n = 0; backward.is_pointwise && n < std::ssize(values); n++) {
    if (values[n].tensor && is_dead(*values[n].tensor)) {
      options.push_back(overwriting(n));
    }
  }
  std::optional<Tensors> found = backward.kernels->run(values, options);
  if (!found && options.size() > wanted.size()) {
    found = backward.kernels->run(values, wanted);  // No plan overwrites those, so we try without.
  }
  return found;
}

autograd::edge_list edges_of(const std::vector<int>& positions, RegionGradients::Operands operands) {
  autograd::edge_list edges;
  for (int position : positions) {
    edges.push_back(operands[position]->edge);
  }
  return edges;
}

}  // namespace

// ---- Forward

RegionGradients::RegionGradients(std::shared_ptr<const RegionBackward> backward, Operands operands,
                                 size_t input_count, c10::ArrayRef<Number> scalars, PythonRef fused_calls)
    : backward_(std::move(backward)), scalars_(scalars.begin(), scalars.end()) {
  saving_->fused_calls = std::move(fused_calls);
  input_layouts_.reserve(input_count);
  for (const Operand* input : operands.slice(0, input_count)) {
    input_layouts_.push_back(layout_of(input->tensor));
  }
  for (const Operand* operand : operands) {
    edges_.push_back({operand->edge.function.get(), operand->edge.input_nr});
  }
  save_tensors(operands, 0, static_cast<int>(input_count));
}

void RegionGradients::attach(Operands operands, c10::ArrayRef<Tensor> kept) {
  // Of the nodes that are ready, the engine runs the one with the highest sequence number. So with a
  // lower number than any output node's, the accumulators run after them all.
  uint64_t earliest = UINT64_MAX;
  for (const OutputNode& output : backward_->nodes) {
    earliest = std::min(earliest, node_of(output).sequence_nr());
  }
  uint64_t accumulator_sequence_nr = earliest > 0 ? earliest - 1 : 0;
  bool checks_versions = saving_hook_count() == 0;  // Under a hook, eager checks none.
  versions_.resize(operands.size());
  for (const OutputNode& output : backward_->nodes) {
    wire(output, operands, accumulator_sequence_nr);
    if (checks_versions) {
      save_versions(output, operands);
    }
  }
  // A checkpoint's hook raises while we save, to stop its recomputation early.
  auto hand_over = c10::make_scope_exit([&] { saving_ = nullptr; });
  kept_count_ = kept.size();
  save_tensors(operands, input_count(), position_count());
  for (size_t n = 0; n < kept.size(); n++) {
    save_kept(operands.size() + n, kept[n], operands.slice(input_count()));
  }
}

FusedNode& RegionGradients::node_of(const OutputNode& output) const {
  return static_cast<FusedNode&>(*edges_[output.outputs[0]].node);
}

void RegionGradients::wire(const OutputNode& output, Operands operands, uint64_t accumulator_sequence_nr) {
  FusedNode& node = node_of(output);
  autograd::edge_list edges = edges_of(output.earlier, operands);
  if (!output.is_root && !output.inputs.empty()) {
    NodePointer pointer = new_node<FusedNode>(&node, accumulator_sequence_nr);
    auto& accumulator = static_cast<FusedNode&>(*pointer);
    // It gets no gradient, but the engine takes its device and stream from this.
    accumulator.add_input_metadata(operands[output.outputs[0]]->tensor);
    accumulator.next_edges() = edges_of(output.inputs, operands);
    accumulator.saved = saving_;
    accumulator.backward = [self = shared_from_this(), &output](FusedNode& own, variable_list&& /*grads*/) {
      return self->run_accumulator(own, output);
    };
    edges.emplace_back(std::move(pointer), 0);
  } else if (edges.empty()) {
    edges = edges_of(output.inputs, operands);
  }
  node.next_edges() = std::move(edges);
  node.saved = saving_;
  node.backward = [self = shared_from_this(), &output](FusedNode& own, variable_list&& grads) {
    return self->run_output_node(own, output, std::move(grads));
  };
}

void RegionGradients::save_versions(const OutputNode& output, Operands operands) {
  for (const VersionCheck& check : output.checks) {
    const c10::VariableVersion& counter = impl_of(operands[check.position]->tensor)->version_counter();
    if (counter.enabled()) {
      versions_[check.position] = {counter, counter.current_version()};
    }
  }
}

// Saves those of the values from `begin` up to `end` that backward reads.
void RegionGradients::save_tensors(Operands operands, int begin, int end) {
  auto is_in_range = [&](int position) { return begin <= position && position < end; };
  saving_->tensors.resize(operands.size() + kept_count_);
  for (int position : backward_->saved) {
    if (is_in_range(position)) {
      // A result itself would keep its own node alive.
      const Tensor& tensor = operands[position]->tensor;
      saving_->tensors[position] = {is_input(position) ? tensor : alias_of(tensor), /*is_output=*/false};
    }
  }
  for (int position : backward_->checked_per_node) {
    if (is_in_range(position)) {
      Tensor alias = alias_of(operands[position]->tensor, VersionCounter::SEPARATE);
      if (!is_foreign(alias)) {
        saving_->dependencies.push_back(register_own_alias(alias));
      }
      saving_->tensors[position] = {alias, /*is_output=*/false};
    }
  }
  for (int position : backward_->copy_on_write) {
    if (is_in_range(position)) {
      save_copy_on_write(position, operands[position]->tensor);
    }
  }
}

void RegionGradients::save_copy_on_write(size_t position, const Tensor& tensor) {
  Snapshot snapshot = copy_on_write(tensor);
  int64_t owners_before = owner_count(storage_of(snapshot.tensor));
  if (snapshot.dependency) {
    snapshot.dependency->is_packed = has_active_saving_hooks();
  }
  saving_->dependencies.push_back(std::move(snapshot.dependency));
  saving_->tensors[position] = {snapshot.tensor, /*is_output=*/false};
  // A write would move our alias to a copy, and leave the hook's alias behind.
  bool has_hook_made_alias = owner_count(storage_of(snapshot.tensor)) > owners_before;
  if (has_hook_made_alias) {
    saving_->own_aliases[position] = snapshot.tensor;
  }
}

void RegionGradients::save_kept(size_t position, const Tensor& kept, Operands results) {
  // What the kernels kept may lie in a result, which the user is free to write.
  auto shares_storage = [&](const Operand* result) { return storage_of(result->tensor) == storage_of(kept); };
  if (kept.defined() && std::ranges::any_of(results, shares_storage)) {
    save_copy_on_write(position, kept);
  } else {
    saving_->tensors[position] = {kept, /*is_output=*/false};
  }
}

// ---- The nodes, in backward

variable_list RegionGradients::run_output_node(FusedNode& node, const OutputNode& output,
                                               variable_list grads) {
  require_unchanged(node, output);
  auto take_grad = [&](int position) { return std::move(grads[edges_[position].input_nr]); };
  if (!has_one_node()) {
    present_pass().nodes_run++;
  }
  if (has_one_node() || (!output.is_root && is_observed(node, output))) {
    Tensors result_grads(result_count());
    for (int position : output.outputs) {
      result_grads[position - input_count()] = take_grad(position);
    }
    return run_separately(node, output, std::move(result_grads));
  }
  Pass& pass = present_pass();
  if (!pass.saved) {
    pass.saved = saved_by(node);
  }
  for (int position : output.outputs) {
    pass.of_results[position - input_count()] = take_grad(position);
  }
  return output.is_root ? run_accumulator(node, output) : variable_list(node.num_outputs());
}

// Takes one node's gradients as far as the inputs, and the earlier results, that it reads directly.
variable_list RegionGradients::run_separately(FusedNode& node, const OutputNode& output,
                                              Tensors result_grads) {
  variable_list outputs(node.num_outputs());
  if (std::ranges::none_of(result_grads, &Tensor::defined)) {
    return outputs;
  }
  Integers wanted;
  for (int position : output.inputs) {
    if (is_needed_by_pass(edges_[position].node)) {
      wanted.push_back(position);
    }
  }
  wanted.append(output.earlier.begin(), output.earlier.end());
  Tensors gradients =
      compute_gradients(node, output, std::move(result_grads), wanted, saved_by(node), has_one_node());
  const std::vector<int>& next_values = has_one_node() ? output.inputs : output.earlier;
  for (size_t n = 0; n < next_values.size(); n++) {
    outputs[n] = std::move(gradients[next_values[n]]);
  }
  if (!has_one_node()) {
    for (int position : output.inputs) {
      accumulate_into(present_pass().of_inputs[position], std::move(gradients[position]));
    }
  }
  return outputs;
}

// Computes all that has been put aside, and hands on the gradients of this node's inputs.
variable_list RegionGradients::run_accumulator(FusedNode& node, const OutputNode& output) {
  Pass& pass = present_pass();
  Tensors result_grads = std::exchange(pass.of_results, Tensors(result_count()));
  Integers wanted = inputs_reached_by(result_grads);
  bool is_last_use = pass.nodes_run == backward_->nodes.size();
  std::shared_ptr<Saved> saved = std::exchange(pass.saved, nullptr);
  Tensors gradients = compute_gradients(node, output, std::move(result_grads), wanted, saved, is_last_use);
  for (int64_t position : wanted) {
    accumulate_into(pass.of_inputs[position], std::move(gradients[position]));
  }
  variable_list outputs;
  for (int position : output.inputs) {
    outputs.push_back(std::move(pass.of_inputs[position]));
  }
  RecorderLock lock;
  if (std::ranges::none_of(pass.of_inputs, &Tensor::defined)) {
    passes_.erase(autograd::get_current_graph_task_id());
  }
  return outputs;
}

// Raises the errors that eager's nodes would.
void RegionGradients::require_unchanged(const FusedNode& node, const OutputNode& output) const {
  TORCH_CHECK(!output.saves || saved_by(node), autograd::ERR_BACKWARD_TWICE);
  // A lone node has saved these values themselves, and may compute any gradient from them.
  auto is_wanted = [&](int position) { return has_one_node() || is_needed_by_pass(edges_[position].node); };
  for (const VersionCheck& check : output.checks) {
    const SavedVersion& version = versions_[check.position];
    bool has_changed = version.counter.enabled() && version.counter.current_version() != version.expected;
    TORCH_CHECK(
        !has_changed || std::ranges::none_of(check.needed_by, is_wanted),
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        "a tensor of fused calls is at version ",
        version.counter.current_version(), "; expected version ", version.expected, " instead.");
  }
}

// Whether anyone would notice if the node put its gradient aside.
bool RegionGradients::is_observed(const FusedNode& node, const OutputNode& output) const {
  // Under `create_graph`, a later pass may yet ask for an earlier result's gradient.
  if (c10::GradMode::is_enabled() || !node.post_hooks().empty()) {
    return true;
  }
  return std::ranges::any_of(output.reachable, [&](int position) {
    autograd::Node* below = edges_[position].node;
    return !is_input(position) && (has_hooks(*below) || is_gradient_requested(below));
  });
}

RegionGradients::Pass& RegionGradients::present_pass() {
  RecorderLock lock;
  Pass& pass = passes_[autograd::get_current_graph_task_id()];
  pass.of_results.resize(result_count());
  pass.of_inputs.resize(input_count());
  return pass;
}

// In ascending order, and only those whose gradients the backward pass needs.
Integers RegionGradients::inputs_reached_by(const Tensors& result_grads) const {
  auto has_grad = [&](int position) { return result_grads[position - input_count()].defined(); };
  Integers inputs;
  for (const OutputNode& output : backward_->nodes) {
    if (std::ranges::none_of(output.outputs, has_grad)) {
      continue;
    }
    for (int position : output.reachable) {
      if (is_input(position) && is_needed_by_pass(edges_[position].node)) {
        inputs.push_back(position);
      }
    }
  }
  std::ranges::sort(inputs);
  inputs.erase(std::unique(inputs.begin(), inputs.end()), inputs.end());
  return inputs;
}

// ---- Computing gradients

Tensors RegionGradients::unpack(const std::shared_ptr<Saved>& saved) const {
  if (!saved) {
    return Tensors(edges_.size() + kept_count_);
  }
  int pass = autograd::get_current_graph_task_id();
  bool is_shared_by_nodes = !has_one_node() && pass >= 0;
  {
    RecorderLock lock;
    if (is_shared_by_nodes && saved->unpacked.contains(pass)) {
      return saved->unpacked[pass];
    }
  }
  Tensors tensors;
  for (const autograd::SavedVariable& variable : saved->tensors) {
    tensors.push_back(variable.unpack());
  }
  for (const auto& [position, alias] : saved->own_aliases) {
    tensors[position] = alias;
  }
  if (!is_shared_by_nodes) {
    return tensors;
  }
  // Unless the graph is retained, the pass frees all of `saved` anyway.
  if (autograd::get_current_graph_task_keep_graph()) {
    autograd::Engine::get_default_engine().queue_callback([pass, weak = std::weak_ptr(saved)] {
      RecorderLock lock;
      if (std::shared_ptr<Saved> retained = weak.lock()) {
        retained->unpacked.erase(pass);
      }
    });
  }
  RecorderLock lock;
  saved->unpacked[pass] = tensors;
  return tensors;
}

// Null once a backward pass has released it.
std::shared_ptr<RegionGradients::Saved> RegionGradients::saved_by(const FusedNode& node) {
  auto saved = node.saved_as<Saved>();
  return saved && !saved->is_released ? saved : nullptr;
}

// Autograd would do this only when the last of the nodes has returned.
void RegionGradients::release(Saved& saved) {
  RecorderLock lock;
  saved.is_released = true;
  saved.dependencies.clear();  // First, since they tell the allocator of a read on another stream.
  for (autograd::SavedVariable& variable : saved.tensors) {
    variable.reset_data();
  }
  saved.own_aliases.clear();
  saved.unpacked.clear();
}

// As the backward's kernels take them, which free each after its last use. An input that was not saved
// is there as its layout.
Values RegionGradients::backward_values(Tensors& unpacked, Tensors& result_grads) const {
  auto given_up = [](Tensor& tensor) {
    Value value = value_of(tensor);
    value.owner = &tensor;
    return value;
  };
  Values values;
  for (int n = 0; n < input_count(); n++) {
    values.push_back(unpacked[n].defined() ? given_up(unpacked[n]) : value_of(input_layouts_[n]));
  }
  for (const Number& scalar : scalars_) {
    values.push_back(value_of(scalar));
  }
  for (Tensor& grad : result_grads) {
    values.push_back(given_up(grad));
  }
  for (size_t n = input_count(); n < unpacked.size(); n++) {
    values.push_back(given_up(unpacked[n]));
  }
  return values;
}

// For each position, its gradient if it is `wanted`. A result that is wanted passes no gradient on.
// `is_last_use` says that no node will read the saved tensors again, unless the graph is retained.
Tensors RegionGradients::compute_gradients(FusedNode& node, const OutputNode& output, Tensors result_grads,
                                           const Integers& wanted, const std::shared_ptr<Saved>& saved,
                                           bool is_last_use) {
  Tensors gradients(edges_.size());
  if (wanted.empty()) {
    return gradients;
  }
  Tensors unpacked = unpack(saved);  // Under a checkpoint, this runs the recomputation.
  PythonRef call_inputs = saved ? recomputed_call_inputs(saved->fused_calls) : nullptr;
  if (call_inputs) {
    unpacked = Tensors(unpacked.size());
  }
  if (saved && is_last_use && !autograd::get_current_graph_task_keep_graph()) {
    release(*saved);
  }
  Values values = backward_values(unpacked, result_grads);
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  KnownWrites only_reading;
  std::optional<Tensors> found;
  if (backward_->kernels && !c10::GradMode::is_enabled() && !call_inputs && !is_paused()) {
    found = run_kernels(*backward_, values, wanted);
  }
  if (!found) {
    found = compute_by_pytorch(node, output, values, wanted, call_inputs);
  }
  for (size_t n = 0; n < wanted.size(); n++) {
    gradients[wanted[n]] = std::move((*found)[n]);
  }
  return gradients;
}

Tensors RegionGradients::compute_by_pytorch(FusedNode& node, const OutputNode& output, const Values& values,
                                            const Integers& wanted, const PythonRef& call_inputs) {
  // Gives a tensor a position's history, for a second derivative.
  auto connect = [&](int position, const Tensor& tensor) {
    const RawEdge& edge = edges_[position];
    bool is_node_alive =
        contains(output.reachable, position) || contains(wanted, position) || edge.node == &node;
    return with_edge(tensor, is_node_alive ? Edge(edge.node->getptr(), edge.input_nr) : Edge());
  };
  return in_python(at::ThreadLocalState(), [&] {
    py::object by_pytorch = object_of(backward_->python).attr("by_pytorch");
    py::tuple given = py::make_tuple(to_python(values), to_python(wanted), py::cpp_function(connect));
    return unwrapped_each(call_inputs ? by_pytorch(*given, object_of(call_inputs)) : by_pytorch(*given));
  });
}

// ---- For Python

std::vector<Tensor> attach_backward(py::handle backward, py::handle inputs, py::handle results) {
  auto region_backward = std::make_shared<RegionBackward>(backward);
  Tensors computed = unwrapped_each(results);
  std::deque<Operand> owned;  // A deque does not move its items.
  std::vector<Operand*> operands;
  auto add_operand = [&](const Tensor& tensor, const Edge& edge) {
    operands.push_back(&owned.emplace_back());
    operands.back()->tensor = tensor;
    operands.back()->edge = edge;
  };
  for (const Tensor& input : unwrapped_each(inputs)) {
    add_operand(input, autograd::impl::gradient_edge(input));
  }
  size_t input_count = operands.size();
  for (const Tensor& result : computed) {
    add_operand(result, Edge());
  }
  for (const OutputNode& output : region_backward->nodes) {
    NodePointer node = new_node<FusedNode>();
    for (int position : output.reachable) {
      node->add_next_edge(operands[position]->edge);
    }
    static_cast<FusedNode&>(*node).leave_room_below();
    for (int position : output.outputs) {
      Operand& result = *operands[position];
      result.edge = {node, node->add_input_metadata(result.tensor)};
      autograd::impl::set_gradient_edge(result.tensor, result.edge);
    }
  }
  RecorderLock lock;
  KnownWrites only_reading;
  std::make_shared<RegionGradients>(region_backward, operands, input_count, c10::ArrayRef<Number>())
      ->attach(operands, {});
  return {computed.begin(), computed.end()};
}

bool is_gradient_observed(const Tensor& tensor, bool has_python_hooks) {
  autograd::Node* node = stored_grad_fn(tensor);
  if (!node) {
    return false;
  }
  size_t expected_hooks = has_python_hooks ? 1 : 0;  // One hook of the node runs all of Python's.
  return is_gradient_requested(node) || node->tensor_pre_hooks().size() > expected_hooks ||
         !node->pre_hooks().empty() || !node->post_hooks().empty() || !node->retains_grad_hooks().empty();
}

}  // namespace tritonops
