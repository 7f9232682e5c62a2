// The autograd node of a deferred call, and what it does if PyTorch makes the call after all.
// backward.h says what it does if the call is fused.
#pragma once
#include "../base/pytorch_internals.h"

namespace tritonops {

struct Graph;

// It exists from the moment that its call is recorded, for hooks and for whoever points at it. What
// it does is decided when the call runs, by setting `backward`.
struct FusedNode : autograd::Node {
  FusedNode() = default;

  // A node that lies just below `parent` in the topological order.
  FusedNode(FusedNode* parent, uint64_t sequence_nr);

  // Once its edges are added: leaves room in the topological order for the nodes that PyTorch, or
  // we, may put between it and them.
  void leave_room_below();

  // From now on it hands its gradients to these edges unchanged.
  void pass_gradients_to(autograd::edge_list edges);

  // Null once a backward pass has released it, which another thread may be doing.
  template <class Saved>
  std::shared_ptr<Saved> saved_as() const {
    return std::static_pointer_cast<Saved>(load_saved());
  }
  std::shared_ptr<void> load_saved() const;

  std::string name() const override { return "FusedBackward"; }
  void release_variables() override;
  variable_list apply(variable_list&& grads) override;

  std::weak_ptr<Graph> graph;
  std::function<variable_list(FusedNode&, variable_list&&)> backward;
  std::shared_ptr<void> saved;  // for `backward`
};

// The tensor itself if that is its gradient edge, or else an alias that has that edge.
Tensor with_edge(const Tensor& tensor, const Edge& edge);

// A call that PyTorch made while its node's edges could not change, because a backward pass or a hook
// was counting on them. The node then takes the gradient through PyTorch's own history of the call.
struct InnerHistory {
  Tensors inputs;
  Tensors results;
  std::vector<WeakTensor> user_tensors;  // for each result
};
void differentiate_through(FusedNode& node, InnerHistory history);

// A second derivative is made from results that have been recomputed. It must depend on the results
// that the user holds instead, so this points the new nodes at those.
class RecomputedValues {
 public:
  void add(const Tensor& recomputed, const Tensor& real);

  // Rewires all the nodes that have been made for these gradients since this object was.
  void redirect(const std::vector<std::optional<Tensor>>& gradients) const;

 private:
  struct Replacement {
    Edge recomputed;
    Edge real;
  };

  uint64_t first_sequence_nr_ = at::sequence_number::peek();
  std::vector<Replacement> replacements_;
};

}  // namespace tritonops
