#include "fused_node.h"

#include "graph.h"

namespace tritonops {

// ---- The node

FusedNode::FusedNode(FusedNode* parent, uint64_t sequence_nr) : Node(sequence_nr) {
  topological_number(*this) = topological_number(*parent) - 1;
}

void FusedNode::leave_room_below() {
  constexpr uint64_t ROOM = 1024;
  topological_number(*this) += ROOM;
}

void FusedNode::pass_gradients_to(autograd::edge_list edges) {
  next_edges() = std::move(edges);
  backward = [](FusedNode& /*node*/, variable_list&& grads) { return std::move(grads); };
}

// C++20 deprecates these two functions, but their replacement needs GCC 12.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
std::shared_ptr<void> FusedNode::load_saved() const {
  return std::atomic_load(&saved);
}

void FusedNode::release_variables() {
  std::atomic_store(&saved, {});
}
#pragma GCC diagnostic pop

variable_list FusedNode::apply(variable_list&& grads) {
  if (!backward) {
    if (std::ranges::none_of(grads, &Tensor::defined)) {
      return variable_list(num_outputs());
    }
    if (GraphPointer deferred = graph.lock()) {
      run_graph(deferred, EVERYTHING);
    }
    TORCH_CHECK(backward, "tritonops: a gradient reached a tensor that was dropped before it was computed");
  }
  return backward(*this, std::move(grads));
}

Tensor with_edge(const Tensor& tensor, const Edge& edge) {
  if (autograd::impl::gradient_edge(tensor) == edge) {
    return tensor;
  }
  Tensor alias = alias_of(tensor);
  if (edge.is_valid()) {
    autograd::impl::set_gradient_edge(alias, edge);
  }
  return alias;
}

// ---- A node with PyTorch's own history inside it

namespace {

// A second derivative points at PyTorch's nodes, and a later pass must not run those twice. So once
// the present pass is over, the node just leads to them.
void expose_inner_history(FusedNode& node, const InnerHistory& history) {
  autograd::edge_list edges;
  for (size_t n = 0; n < history.results.size(); n++) {
    edges.push_back(autograd::impl::gradient_edge(history.results[n]));
    Tensor user_tensor(history.user_tensors[n].lock());
    if (user_tensor.defined() && stored_grad_fn(user_tensor) == &node && !has_hooks(node)) {
      autograd::impl::set_gradient_edge(user_tensor, edges.back());
    }
  }
  node.pass_gradients_to(std::move(edges));
  node.saved = nullptr;
}

variable_list run_inner_history(FusedNode& node, const variable_list& grads) {
  auto history = node.saved_as<InnerHistory>();
  TORCH_CHECK(history, autograd::ERR_BACKWARD_TWICE);
  variable_list results;
  variable_list result_grads;
  for (size_t n = 0; n < grads.size(); n++) {
    if (grads[n].defined()) {
      results.push_back(history->results[n]);
      result_grads.push_back(grads[n]);
    }
  }
  variable_list gradients(node.num_outputs());
  if (results.empty()) {
    return gradients;
  }
  variable_list wanted;
  for (size_t n = 0; n < gradients.size(); n++) {
    if (node.should_compute_output(n)) {
      wanted.push_back(history->inputs[n]);
    }
  }
  bool creates_graph = c10::GradMode::is_enabled();
  variable_list found = autograd::grad(results, wanted, result_grads, /*retain_graph=*/true, creates_graph,
                                       /*allow_unused=*/true);
  size_t next = 0;
  for (size_t n = 0; n < gradients.size(); n++) {
    if (node.should_compute_output(n)) {
      gradients[n] = found[next++];
    }
  }
  if (creates_graph && node.post_hooks().empty()) {
    autograd::Engine::get_default_engine().queue_callback(
        [history, self = node.getptr()] { expose_inner_history(static_cast<FusedNode&>(*self), *history); });
  }
  return gradients;
}

}  // namespace

void differentiate_through(FusedNode& node, InnerHistory history) {
  node.saved = std::make_shared<InnerHistory>(std::move(history));
  node.backward = run_inner_history;
}

// ---- Recomputed values

namespace {

void raise_above_next_nodes(autograd::Node& node) {
  uint64_t& number = topological_number(node);
  for (const Edge& edge : node.next_edges()) {
    if (edge.function) {
      number = std::max(number, edge.function->topological_nr() + 1);
    }
  }
}

}  // namespace

void RecomputedValues::add(const Tensor& recomputed, const Tensor& real) {
  if (recomputed.grad_fn() && real.grad_fn()) {
    replacements_.push_back({autograd::impl::gradient_edge(recomputed), autograd::impl::gradient_edge(real)});
  }
}

void RecomputedValues::redirect(const std::vector<std::optional<Tensor>>& gradients) const {
  struct NewNode {
    uint64_t sequence_nr;
    autograd::Node* node;

    auto operator<=>(const NewNode&) const = default;
  };
  std::set<NewNode> new_nodes;  // oldest first, so each comes after those that it leads to
  std::vector<NodePointer> to_visit;
  for (const std::optional<Tensor>& gradient : gradients) {
    if (gradient) {
      to_visit.push_back(gradient->grad_fn());
    }
  }
  uint64_t end_sequence_nr = at::sequence_number::peek();
  while (!to_visit.empty()) {
    NodePointer node = std::move(to_visit.back());
    to_visit.pop_back();
    bool is_new = node && first_sequence_nr_ <= node->sequence_nr() && node->sequence_nr() < end_sequence_nr;
    if (!is_new || !new_nodes.insert({node->sequence_nr(), node.get()}).second) {
      continue;
    }
    for (Edge& edge : node->next_edges()) {
      auto replacement = std::ranges::find(replacements_, edge, &Replacement::recomputed);
      if (replacement == replacements_.end()) {
        to_visit.push_back(edge.function);
      } else {
        edge = replacement->real;
      }
    }
  }
  for (const NewNode& entry : new_nodes) {
    raise_above_next_nodes(*entry.node);
  }
}

}  // namespace tritonops
