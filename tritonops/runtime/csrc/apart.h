// The gradient of a call that PyTorch made while its node's edges could not change.
#pragma once
#include "backward.h"

namespace {

struct Apart {
  Tensors inputs, results;  // with PyTorch's own history between them
  std::vector<WeakTensor> promised;

  static variable_list backward(FusedNode& node, variable_list&& grads) {
    auto apart = std::static_pointer_cast<Apart>(std::atomic_load(&node.saved));
    TORCH_CHECK(apart, autograd::ERR_BACKWARD_TWICE);
    variable_list outputs, used, wanted, gradients(node.num_outputs());
    for (size_t n = 0; n < grads.size(); n++)
      if (grads[n].defined()) outputs.push_back(apart->results[n]), used.push_back(grads[n]);
    for (size_t n = 0; n < gradients.size(); n++)
      if (node.should_compute_output(n)) wanted.push_back(apart->inputs[n]);
    if (outputs.empty()) return gradients;
    bool is_differentiated = c10::GradMode::is_enabled();
    auto found = autograd::grad(outputs, wanted, used, true, is_differentiated, true);
    for (size_t n = 0, next = 0; n < gradients.size(); n++)
      if (node.should_compute_output(n)) gradients[n] = found[next++];
    if (is_differentiated && node.post_hooks().empty())
      autograd::Engine::get_default_engine().queue_callback(
          [apart, own = node.getptr()] { apart->give_way(static_cast<FusedNode&>(*own)); });
    return gradients;
  }

  // A second derivative points at PyTorch's nodes, and a pass must not run those twice.
  void give_way(FusedNode& node) {
    autograd::edge_list edges;
    for (size_t n = 0; n < results.size(); n++) {
      edges.push_back(autograd::impl::gradient_edge(results[n]));
      Tensor own(promised[n].lock());
      if (own.defined() && autograd::impl::grad_fn_unsafe(own) == &node && !has_hooks(node))
        autograd::impl::set_gradient_edge(own, edges.back());
    }
    node.next_edges() = std::move(edges), node.saved = nullptr;
    node.backward = [](auto&, auto&& grads) { return std::move(grads); };
  }
};

}  // namespace
