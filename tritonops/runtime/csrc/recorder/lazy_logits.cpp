#include "lazy_logits.h"

#include "graph.h"

namespace tritonops {

namespace {

thread_local std::vector<std::weak_ptr<Graph>> graphs_with_new_calls;

// Has the call read one of its inputs through a copy-on-write alias.
void read_through_alias(Graph& graph, Call& call, size_t index) {
  Operand& input = *call.inputs[index];
  bool is_alias_already = input.dependency && input.dependency->is_for_alias();
  if (!input.tensor.defined() || is_alias_already) {
    return;
  }
  // If it was a result of the graph, the call that made it has run and is gone.
  input.producer = nullptr;
  input.source = nullptr;
  if (call.metadata().overwrites(index)) {
    return;
  }
  Snapshot snapshot = copy_on_write(input.tensor);
  input.tensor = std::move(snapshot.tensor);
  input.dependency = std::move(snapshot.dependency);
  if (input.dependency) {
    input.dependency->late_reader = graph.weak_from_this();
    input.dependency->operand = &input;
  }
}

}  // namespace

bool LazyLogits::has_closed_scope() const {
  return outlives_scope_ && has_head_ && !graph_.scope->is_open;
}

void LazyLogits::note_call(const OutputMetadata& metadata, c10::ArrayRef<const Tensor*> inputs) {
  if (metadata.is_head) {
    has_head_ = true;
    // With an input of rows x columns, the logits are rows x classes and the weight columns x classes.
    int64_t columns = inputs[0]->size(-1);
    is_smaller_than_weight_ |= inputs[0]->numel() < columns * columns;
  }
  if (!outlives_scope_) {
    return;
  }
  // Only through the tensor can a loss tell FSDP's hooks from those that want a gradient.
  for (const Tensor* input : inputs) {
    autograd::Node* node = stored_grad_fn(*input);
    if (node && find_lazy(*input) && has_hooks(*node)) {
      hooked_logits_.push_back(*input);
    }
  }
  if (!has_new_calls_) {
    has_new_calls_ = true;
    graphs_with_new_calls.push_back(graph_.weak_from_this());
  }
}

// Graphs are merged only for a new call, so `note_call` follows, and sets `has_new_calls_`.
void LazyLogits::merge(LazyLogits& other) {
  has_head_ |= other.has_head_;
  outlives_scope_ |= other.outlives_scope_;
  is_smaller_than_weight_ |= other.is_smaller_than_weight_;
  bytes_unstored_ += other.bytes_unstored_;
  hooked_logits_.append(other.hooked_logits_);
  other.hooked_logits_.clear();
}

void LazyLogits::outlive_scope() {
  outlives_scope_ = true;
  has_head_ |= bytes_unstored_ > 0;  // The program may have found one among the widening matmuls.
  c10::OptionalStreamGuard on_stream;
  if (current_stream(graph_.stream.device()) != graph_.stream) {
    on_stream.reset_stream(graph_.stream);
  }
  free_offloaded_inputs(graph_);
  for (const auto& call : graph_.calls) {
    for (size_t n = 0; n < call->inputs.size(); n++) {
      read_through_alias(graph_, *call, n);
    }
  }
  if (!is_smaller_than_weight_) {
    copy_to_host_ahead(graph_);
  }
}

Tensors LazyLogits::begin_run() {
  has_new_calls_ = false;
  Tensors hooked = std::move(hooked_logits_);
  hooked_logits_.clear();
  return hooked;
}

int64_t LazyLogits::update_bytes_unstored(int64_t bytes) {
  return bytes - std::exchange(bytes_unstored_, bytes);
}

void LazyLogits::note_missed_barrier() {
  for (const auto& call : graph_.calls) {
    call->logits.has_missed_barrier_ = true;
  }
}

// Lazy logits are to hold no more memory than eager's would.
void LazyLogits::before_input_is_copied(const c10::StorageImpl* input) {
  if (has_new_calls_) {
    run_graph(graph_.shared_from_this());
  }
  if (is_smaller_than_weight_ && input->nbytes() > SMALL_BYTES) {
    run_graph(graph_.shared_from_this(), EVERYTHING);
  }
}

void LazyLogits::run_new_calls() {
  if (graphs_with_new_calls.empty()) {
    return;
  }
  for (const std::weak_ptr<Graph>& entry : std::exchange(graphs_with_new_calls, {})) {
    RecorderLock lock;
    GraphPointer graph = merged_graph(entry);
    if (graph && graph->logits.has_new_calls_) {
      run_graph(graph);
    }
  }
}

void replace_mask_by_indices(c10::Stack& stack) {
  const Tensor& source = torch::jit::peek(stack, 0, 2).toTensor();
  c10::ArrayRef<IValue> given = stack.back().toListRef();
  LazyTensor* lazy = find_lazy(source);
  if (!lazy || !lazy->graph()->logits.has_head() || given.size() != 1 || !given[0].isTensor()) {
    return;
  }
  Tensor mask = given[0].toTensor();
  if (!mask.defined() || mask.scalar_type() != at::kBool) {
    return;
  }
  bool selects_rows =
      mask.dim() > 0 && mask.dim() < source.dim() && mask.sizes() == source.sizes().slice(0, mask.dim());
  if (!selects_rows) {
    return;
  }
  c10::List<std::optional<Tensor>> indices;
  for (const Tensor& column : mask.nonzero().unbind(1)) {
    indices.push_back(column);
  }
  stack.back() = indices;
}

}  // namespace tritonops
