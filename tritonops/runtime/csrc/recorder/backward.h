// The gradients of results that one region has computed together. See fusion/output_nodes.py.
//
// Each result that someone can hold has an *output node* of its own, with the edges that it would
// have in eager. In backward, an output node only puts its gradient aside, unless someone observes a
// node below it. Each output node also has an *accumulator*: a node that leads to its inputs, and runs
// after all the output nodes. The first accumulator to run launches one kernel for all the gradients
// that have been put aside.
//
// A *position* is an index among the region's inputs, followed by its results.
#pragma once
#include "program.h"

namespace tritonops {

// What one launch of a region needs in backward. Its nodes share it.
class RegionGradients : public std::enable_shared_from_this<RegionGradients> {
 public:
  using Operands = c10::ArrayRef<Operand*>;  // for each position

  // Saves the inputs, and so comes before the launch, which may overwrite one. Under a checkpoint,
  // `fused_calls` is Python's `FusedCalls`.
  RegionGradients(std::shared_ptr<const RegionBackward> backward, Operands operands, size_t input_count,
                  c10::ArrayRef<Number> scalars, PythonRef fused_calls = nullptr);

  // After the launch, when the results have their tensors: wires the nodes, and saves the rest. `kept`
  // is what the kernels have stored for backward alone.
  void attach(Operands operands, c10::ArrayRef<Tensor> kept);

 private:
  // The nodes own this, so that autograd frees it as it does any node's saved tensors.
  struct Saved {
    std::vector<autograd::SavedVariable> tensors;  // for each position, and then what the kernels kept
    std::vector<std::unique_ptr<ReadDependency>> dependencies;
    // Copy-on-write aliases of which a saved-tensor hook kept only another alias. We read these
    // instead of what the hook gives back.
    std::map<size_t, Tensor> own_aliases;
    PythonRef fused_calls;
    std::map<int, Tensors> unpacked;  // by backward pass, in which a checkpoint gives each only once
    bool is_released = false;
  };

  // It does not own its node. An output node reads only those below it, which it keeps alive.
  struct RawEdge {
    autograd::Node* node;
    uint32_t input_nr;
  };

  struct SavedVersion {
    c10::VariableVersion counter{c10::VariableVersion::DISABLED};
    uint32_t expected = 0;
  };

  // The gradients that are under way in one backward pass.
  struct Pass {
    Tensors of_results;    // that have been put aside
    Tensors of_inputs;     // that have been computed, and that no accumulator has handed on yet
    size_t nodes_run = 0;  // of the output nodes
    // From the nodes that have put gradients aside. An earlier pass may have taken the accumulator's.
    std::shared_ptr<Saved> saved;
  };

  int input_count() const { return static_cast<int>(input_layouts_.size()); }
  int position_count() const { return static_cast<int>(edges_.size()); }
  int result_count() const { return position_count() - input_count(); }
  bool is_input(int position) const { return position < input_count(); }
  bool has_one_node() const { return backward_->nodes.size() == 1; }
  FusedNode& node_of(const OutputNode& output) const;

  // In forward.
  void save_tensors(Operands operands, int begin, int end);
  void save_copy_on_write(size_t position, const Tensor& tensor);
  void save_kept(size_t position, const Tensor& kept, Operands results);
  void save_versions(const OutputNode& output, Operands operands);
  void wire(const OutputNode& output, Operands operands, uint64_t accumulator_sequence_nr);

  // In backward.
  variable_list run_output_node(FusedNode& node, const OutputNode& output, variable_list grads);
  variable_list run_separately(FusedNode& node, const OutputNode& output, Tensors result_grads);
  variable_list run_accumulator(FusedNode& node, const OutputNode& output);
  void require_unchanged(const FusedNode& node, const OutputNode& output) const;
  bool is_observed(const FusedNode& node, const OutputNode& output) const;
  Pass& present_pass();
  Integers inputs_reached_by(const Tensors& result_grads) const;
  Tensors unpack(const std::shared_ptr<Saved>& saved) const;
  static std::shared_ptr<Saved> saved_by(const FusedNode& node);
  static void release(Saved& saved);
  Values backward_values(Tensors& unpacked, Tensors& result_grads) const;
  Tensors compute_gradients(FusedNode& node, const OutputNode& output, Tensors result_grads,
                            const Integers& wanted, const std::shared_ptr<Saved>& saved, bool is_last_use);
  Tensors compute_by_pytorch(FusedNode& node, const OutputNode& output, const Values& values,
                             const Integers& wanted, const PythonRef& call_inputs);

  std::shared_ptr<const RegionBackward> backward_;
  std::vector<Layout> input_layouts_;
  c10::SmallVector<Number, 4> scalars_;
  c10::SmallVector<RawEdge, 8> edges_;                    // for each position
  std::vector<SavedVersion> versions_;                    // for each position
  std::map<int, Pass> passes_;                            // by the engine's number, and under the lock
  std::shared_ptr<Saved> saving_ = make_pooled<Saved>();  // until the nodes have taken it over
  size_t kept_count_ = 0;
};

// Gives tensors that were computed with no history the nodes of a `RegionBackward`.
std::vector<Tensor> attach_backward(py::handle backward, py::handle inputs, py::handle results);

// In backward: whether anyone looks at a tensor's gradient, other than through its Python hooks.
bool is_gradient_observed(const Tensor& tensor, bool has_python_hooks);

}  // namespace tritonops
