// A *program* says how to run a graph: which calls share kernels, given which results are still held.
//
// Python's policy makes one for each graph that is new to it, and we cache it. See fusion/program.py
// and fusion/output_nodes.py, which describe the fields.
#pragma once
#include "../launch/kernels.h"
#include "graph.h"

namespace tritonops {

// ---- A region's backward. Its *values* are the region's inputs, and then its results.

// A value that eager would have saved, and that must not change if one of these gradients is wanted.
struct VersionCheck {
  int position;
  std::vector<int> needed_by;
};

// The autograd node of some results. backward.h says how these work together.
struct OutputNode {
  std::vector<int> outputs;    // the results that it is the node of
  std::vector<int> inputs;     // that its gradient reaches without passing another node
  std::vector<int> earlier;    // the same, of other nodes' results
  std::vector<int> reachable;  // all the positions that its gradient reaches
  std::vector<VersionCheck> checks;
  bool saves;            // anything, in eager, so that a second backward pass is an error
  bool is_root = false;  // it is the only node with no `earlier`, and so needs no accumulator
};

struct RegionBackward {
  explicit RegionBackward(py::handle given);

  std::vector<OutputNode> nodes;
  std::vector<int> saved;             // the tensors that backward reads, and that eager saves too
  std::vector<int> copy_on_write;     // those that eager does not save, so that the user may change them
  std::vector<int> checked_per_node;  // those that eager saves, and whose versions only some nodes check
  std::shared_ptr<Kernels> kernels;
  bool is_pointwise;
  PythonRef python;
};

// ---- A program. It names calls by their position in the graph, and operands by their number.

enum class StepKind {
  EAGER,      // PyTorch makes the calls.
  FILL_VIEW,  // PyTorch makes a view for its memory alone: the region before it gives its gradient.
  REGION,     // Our kernels compute the calls. If the step has none, its function launches them.
  PYTHON,     // A function gives their results.
};

struct ProgramStep {
  static constexpr int64_t NEW_MEMORY = -1;

  StepKind kind;
  std::vector<int> calls;
  std::vector<int> inputs;
  std::vector<int> scalars;
  std::vector<int> results;
  std::vector<int> stored;       // the results that are not views
  std::vector<int64_t> targets;  // for each of those, the position of the input that it overwrites
  std::shared_ptr<Kernels> kernels;
  std::shared_ptr<const RegionBackward> backward;
  PythonRef function;
  std::vector<int> dead;  // the operands that nothing reads or holds after it
};

// How the report counts a call.
struct CallLabel {
  int call;
  int label;
  int label_if_unplanned;  // if its region turns out to have no plan
};

struct Program {
  explicit Program(py::handle given);

  std::vector<ProgramStep> steps;
  std::vector<CallLabel> labels;
  PythonRef python;
};

struct SizedProgram {
  SizedProgram(std::shared_ptr<const Program> general, const Integers& outputs)
      : program(std::move(general)), bytes_saved(outputs[0]), bytes_unstored(outputs[1]) {}

  std::shared_ptr<const Program> program;
  int64_t bytes_saved;     // by fusing
  int64_t bytes_unstored;  // by logits, for as long as they stay lazy
};

// What to defer, and how to run it. `fuse_model` and `fusing` share one policy, and each fused function
// has its own.
struct Policy {
  Policy(py::handle python, bool is_function, const std::string& device)
      : python(retain(python)), is_function(is_function), device(c10::Device(device).type()) {}

  PythonRef python;
  bool is_function;  // it is a fused function's, which takes all calls as one region, and not a model's
  c10::DeviceType device;
  SizedCache<CallInfo, SizedCallInfo> call_infos;
  SizedCache<Program, SizedProgram> programs;
};

// ---- A graph as Python is told of it

// Whether anyone outside the graph still wants a result.
enum class Liveness {
  DROPPED,
  BY_TENSOR,
  BY_NODE,  // Its tensor is gone, but something may look at its gradient.
};

// Numbers a graph's operands for as long as it exists, and finds out which of them are live.
class NumberedGraph : NonCopyable {
 public:
  // To capture a function: its `arguments` are numbered before all that the calls name, and what it has
  // `returned` after that.
  explicit NumberedGraph(const Graph& graph, c10::ArrayRef<Operand*> arguments = {},
                         c10::ArrayRef<Operand*> returned = {});
  ~NumberedGraph();

  bool is_live(size_t number) const { return liveness_[number] != Liveness::DROPPED; }
  bool is_any_live() const;

  // Has the program depend on why the graph runs.
  void set_demand(const Demand& demand);

  std::shared_ptr<const SizedProgram> find_program(Policy& policy) const;

  c10::SmallVector<Operand*, 32> operands;
  // For each operand, the user's tensor if there is one. So none is dropped while the graph runs.
  c10::SmallVector<Tensor, 32> user_tensors;
  c10::SmallVector<Number, 16> scalars;
  bool has_post_hooks = false;  // on some call's node
  bool has_observers = false;   // of some call's node

 private:
  int add_operand(Operand& operand);
  int number_operand(Operand& operand);
  void find_observers();
  int64_t expected_references(const Call& call, c10::ArrayRef<int> reader_counts) const;
  void keep_calls_for_checkpoint();
  bool is_checkpointed() const { return graph_.scope->state.checkpoint != nullptr; }
  Key exact_key() const;
  void describe(Key& key, Integers& sizes) const;
  py::object ask_policy(const Policy& policy) const;

  const Graph& graph_;
  Key structure_;  // all that a program depends on, but for the calls themselves and the sizes
  c10::SmallVector<Operand*, 32> duplicates_;  // inputs that share the number of an equal one
  c10::SmallVector<Liveness, 32> liveness_;
  size_t argument_count_;
  std::vector<Operand*> returned_;
  std::vector<int> requested_;
  const c10::OperatorHandle* reader_ = nullptr;
};

}  // namespace tritonops
