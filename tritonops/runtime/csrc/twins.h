// A second derivative is made from recomputed results. It must depend on those that the user holds.
#pragma once
#include "graph.h"

namespace {

class Twins {
  uint64_t first_node = at::sequence_number::peek();
  std::vector<std::pair<Edge, Edge>> pairs;

 public:
  void add(const Tensor& recomputed, const Tensor& real) {
    if (recomputed.grad_fn() && real.grad_fn())
      pairs.emplace_back(autograd::impl::gradient_edge(recomputed), autograd::impl::gradient_edge(real));
  }

  // The nodes that have been made for these gradients then point at the real results.
  void redirect(const std::vector<std::optional<Tensor>>& gradients) const {
    std::vector<NodePointer> pending;
    std::set<std::pair<uint64_t, autograd::Node*>> made;
    for (auto& gradient : gradients)
      if (gradient) pending.push_back(gradient->grad_fn());
    for (uint64_t end = at::sequence_number::peek(); !pending.empty();) {
      NodePointer node = std::move(pending.back());
      pending.pop_back();
      bool is_new = node && first_node <= node->sequence_nr() && node->sequence_nr() < end;
      if (!is_new || !made.emplace(node->sequence_nr(), node.get()).second) continue;
      for (Edge& edge : node->next_edges()) {
        auto twin = std::ranges::find(pairs, edge, &std::pair<Edge, Edge>::first);
        if (twin == pairs.end()) pending.push_back(edge.function);
        else edge = twin->second;
      }
    }
    for (auto& [_, node] : made) FusedNode::put_above_its_edges(*node);
  }
};

}  // namespace
