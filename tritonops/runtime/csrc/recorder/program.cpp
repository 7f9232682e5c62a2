#include "program.h"

namespace tritonops {

// ---- Reading a program from Python

namespace {

using Indices = std::vector<int>;

VersionCheck read_version_check(py::handle given) {
  return {.position = field<int>(given, "position"), .needed_by = field<Indices>(given, "needed_by")};
}

OutputNode read_output_node(py::handle given) {
  return {
      .outputs = field<Indices>(given, "outputs"),
      .inputs = field<Indices>(given, "inputs"),
      .earlier = field<Indices>(given, "earlier"),
      .reachable = field<Indices>(given, "reachable"),
      .checks = list_field(given, "checks", read_version_check),
      .saves = field<bool>(given, "saves"),
  };
}

std::shared_ptr<Kernels> read_kernels(py::handle given) {
  return given.is_none() ? nullptr : given.cast<std::shared_ptr<Kernels>>();
}

ProgramStep read_step(py::handle given) {
  py::object backward = given.attr("backward");
  return {
      .kind = field<StepKind>(given, "kind"),
      .calls = field<Indices>(given, "calls"),
      .inputs = field<Indices>(given, "inputs"),
      .scalars = field<Indices>(given, "scalars"),
      .results = field<Indices>(given, "results"),
      .stored = field<Indices>(given, "stored"),
      .targets = field<std::vector<int64_t>>(given, "targets"),
      .kernels = read_kernels(given.attr("kernels")),
      .backward = backward.is_none() ? nullptr : std::make_shared<RegionBackward>(backward),
      .function = retain(given.attr("function")),
      .dead = field<Indices>(given, "dead"),
  };
}

CallLabel read_call_label(py::handle given) {
  return {
      .call = field<int>(given, "call"),
      .label = field<int>(given, "label"),
      .label_if_unplanned = field<int>(given, "label_if_unplanned"),
  };
}

}  // namespace

RegionBackward::RegionBackward(py::handle given)
    : nodes(list_field(given, "nodes", read_output_node)),
      saved(field<Indices>(given, "saved")),
      copy_on_write(field<Indices>(given, "copy_on_write")),
      checked_per_node(field<Indices>(given, "checked_per_node")),
      kernels(read_kernels(given.attr("kernels"))),
      is_pointwise(field<bool>(given, "is_pointwise")),
      python(retain(given)) {
  auto leads_to_no_other = [](const OutputNode& node) { return node.earlier.empty(); };
  if (std::ranges::count_if(nodes, leads_to_no_other) == 1) {
    std::ranges::find_if(nodes, leads_to_no_other)->is_root = true;
  }
}

Program::Program(py::handle given)
    : steps(list_field(given, "steps", read_step)),
      labels(list_field(given, "labels", read_call_label)),
      python(retain(given)) {}

// ---- Numbering a graph

NumberedGraph::NumberedGraph(const Graph& graph, c10::ArrayRef<Operand*> arguments,
                             c10::ArrayRef<Operand*> returned)
    : graph_(graph), argument_count_(arguments.size()), returned_(returned.vec()) {
  for (Operand* argument : arguments) {
    add_operand(*argument);
  }
  for (const auto& call : graph_.calls) {
    for (const OperandPointer& input : call->inputs) {
      structure_.push_back(number_operand(*input));
    }
    for (const OperandPointer& result : call->results) {
      number_operand(*result);
    }
    scalars.append(call->scalars.begin(), call->scalars.end());
  }
  for (Operand* operand : returned) {
    structure_.push_back(number_operand(*operand));
  }

  for (const Operand* operand : operands) {
    user_tensors.push_back(operand->producer ? Tensor(operand->user_tensor.lock()) : Tensor());
    liveness_.push_back(user_tensors.back().defined() ? Liveness::BY_TENSOR : Liveness::DROPPED);
  }
  find_observers();
  keep_calls_for_checkpoint();

  append_words(structure_, arguments.size(), returned.size(), is_checkpointed(),
               graph_.logits.outlives_scope());
  for (const Operand* argument : arguments) {
    const Tensor& tensor = argument->tensor;
    int64_t requires_grad = tensor.requires_grad();
    structure_.push_back(requires_grad << 48 |
                         kind_bits(tensor.scalar_type(), tensor.device(), tensor.dim()));
  }
  // A captured function's program gives what the function returned, whatever else is live.
  if (returned.empty()) {
    for (Liveness liveness : liveness_) {
      structure_.push_back(static_cast<int64_t>(liveness));
    }
  }
}

NumberedGraph::~NumberedGraph() {
  for (Operand* operand : operands) {
    operand->number = Operand::UNNUMBERED;
  }
  for (Operand* operand : duplicates_) {
    operand->number = Operand::UNNUMBERED;
  }
}

int NumberedGraph::add_operand(Operand& operand) {
  operand.number = static_cast<int>(operands.size());
  operands.push_back(&operand);
  return operand.number;
}

int NumberedGraph::number_operand(Operand& operand) {
  if (operand.number != Operand::UNNUMBERED) {
    return operand.number;
  }
  if (operand.producer) {
    return add_operand(operand);
  }
  // Each call that reads an input of the graph has an operand of its own for it.
  for (const Operand* other : operands) {
    if (!other->producer && other->tensor.is_same(operand.tensor) && other->edge == operand.edge) {
      duplicates_.push_back(&operand);
      operand.number = other->number;
      return operand.number;
    }
  }
  return add_operand(operand);
}

bool NumberedGraph::is_any_live() const {
  return std::ranges::any_of(liveness_, [](Liveness liveness) { return liveness != Liveness::DROPPED; });
}

// A node needs its gradient if it has hooks, or if more refers to it than its tensors and this graph.
void NumberedGraph::find_observers() {
  c10::SmallVector<int, 32> reader_counts(operands.size());
  for (const auto& call : graph_.calls) {
    if (!call->node) {
      continue;
    }
    for (size_t n = 0; n < call->inputs.size(); n++) {
      const Edge& edge = call->node->next_edge(n);
      if (edge.is_valid() && edge == call->inputs[n]->edge) {
        reader_counts[call->inputs[n]->number]++;
      }
    }
  }
  for (const auto& call : graph_.calls) {
    if (!call->node) {
      continue;
    }
    has_post_hooks |= !call->node->post_hooks().empty();
    auto references = static_cast<int64_t>(call->node.use_count());
    if (references <= expected_references(*call, reader_counts) && !has_hooks(*call->node)) {
      continue;
    }
    call->is_observed = true;
    has_observers = true;
    for (const OperandPointer& result : call->results) {
      if (result->edge.is_valid() && !is_live(result->number)) {
        liveness_[result->number] = Liveness::BY_NODE;
      }
    }
  }
}

// `reader_counts` says for each operand how many of the graph's nodes have its edge.
int64_t NumberedGraph::expected_references(const Call& call, c10::ArrayRef<int> reader_counts) const {
  int64_t references = 1;  // This one is the call's own.
  for (const OperandPointer& result : call.results) {
    references += reader_counts[result->number];
    if (result->edge.function == call.node) {
      references++;
    }
    const Tensor& user_tensor = user_tensors[result->number];
    if (user_tensor.defined() && stored_grad_fn(user_tensor) == call.node.get()) {
      references++;
    }
  }
  return references;
}

// A checkpoint's recomputation must make each call that forward saved for, even if it drops the result.
void NumberedGraph::keep_calls_for_checkpoint() {
  if (!is_checkpointed()) {
    return;
  }
  c10::SmallVector<bool, 64> is_read(operands.size());
  auto is_used = [&](const OperandPointer& result) {
    return is_live(result->number) || is_read[result->number];
  };
  for (size_t n = graph_.calls.size(); n > 0; n--) {
    const Call& call = *graph_.calls[n - 1];
    if (std::ranges::none_of(call.results, is_used)) {
      if (call.slot.need == Slot::Need::NOTHING) {
        continue;
      }
      liveness_[call.results[0]->number] = Liveness::BY_NODE;
    }
    for (const OperandPointer& input : call.inputs) {
      is_read[input->number] = true;
    }
  }
}

void NumberedGraph::set_demand(const Demand& demand) {
  for (size_t n = 0; n < operands.size(); n++) {
    bool is_demanded = demand.is_for_all ? is_live(n) : impl_of(user_tensors[n]) == demand.tensor;
    if (is_demanded) {
      requested_.push_back(static_cast<int>(n));
    }
  }
  reader_ = demand.reader;
  structure_.append(requested_.begin(), requested_.end());
  append_words(structure_, requested_.size(), reader_ ? std::hash<c10::OperatorHandle>()(*reader_) : 0);
}

// ---- Finding its program

std::shared_ptr<const SizedProgram> NumberedGraph::find_program(Policy& policy) const {
  return policy.programs.find_exact(
      exact_key(), [&](Key& key, Integers& sizes) { describe(key, sizes); },
      [&] { return ask_policy(policy); });
}

Key NumberedGraph::exact_key() const {
  Key key = structure_;
  for (const auto& call : graph_.calls) {
    key.push_back(call->sized->serial);
  }
  // Those serials tell the sizes of all that the calls touch. But a captured function may have an
  // argument that no call touches.
  if (!returned_.empty()) {
    for (const Operand* operand : operands) {
      if (!operand->producer) {
        append_layout(key, operand->tensor.sizes(), operand->tensor.strides());
      }
    }
  }
  return key;
}

void NumberedGraph::describe(Key& key, Integers& sizes) const {
  key = structure_;
  key.push_back(driver_epoch);
  for (const auto& call : graph_.calls) {
    key.push_back(call->metadata().serial);
  }
  for (const Operand* operand : operands) {
    if (operand->producer) {
      append_layout(sizes, operand->layout->sizes, operand->layout->strides);
    } else {
      append_layout(sizes, operand->tensor.sizes(), operand->tensor.strides());
    }
  }
  for (const Number& scalar : scalars) {
    sizes.push_back(bits_of(scalar));
  }
}

namespace {

template <class Operands>
py::tuple numbers_to_python(const Operands& operands) {
  Integers numbers;
  for (const auto& operand : operands) {
    numbers.push_back(operand->number);
  }
  return to_python(numbers);
}

}  // namespace

py::object NumberedGraph::ask_policy(const Policy& policy) const {
  py::list calls;
  for (const auto& call : graph_.calls) {
    calls.append(py::make_tuple(object_of(call->metadata().python), numbers_to_python(call->inputs),
                                numbers_to_python(call->results)));
  }
  py::list specs;
  for (const Operand* operand : operands) {
    Layout layout = operand->producer ? *operand->layout : layout_of(operand->tensor);
    layout.requires_grad = operand->edge.is_valid();
    specs.append(to_python(layout));
  }
  py::list numbers;
  for (const Number& scalar : scalars) {
    numbers.append(to_python(scalar));
  }
  py::handle python_policy = object_of(policy.python);
  if (!returned_.empty()) {
    return python_policy.attr("capture")(calls, specs, numbers, argument_count_,
                                         numbers_to_python(returned_));
  }
  py::list liveness;
  for (Liveness each : liveness_) {
    liveness.append(static_cast<int>(each));
  }
  std::string reader = reader_ ? reader_->operator_name().name : "";
  return python_policy.attr("program")(calls, specs, numbers, liveness, requested_, reader, is_checkpointed(),
                                       graph_.logits.outlives_scope());
}

}  // namespace tritonops
