// Graphs of deferred calls, and the scopes that they are recorded in. All are under the `RecorderLock`.
#pragma once
#include "../safety/checkpoints.h"
#include "../safety/memory.h"
#include "../safety/thread_state.h"
#include "fused_node.h"
#include "lazy_logits.h"
#include "offload.h"

namespace tritonops {

struct Call;
struct Policy;

// What a call reads or gives. A write in place gives a new operand.
struct Operand {
  static constexpr int UNNUMBERED = -1;

  // The operand that first had this one's memory.
  Operand& memory_owner() { return source ? source->memory_owner() : *this; }

  // Whether its memory comes from outside the graph.
  bool is_in_input_memory() { return !memory_owner().producer; }

  Call* producer = nullptr;        // null for an input of the graph
  const Layout* layout = nullptr;  // of a result
  Tensor tensor;                   // once there is memory
  // The lazy tensor that the user was given for a result.
  WeakTensor user_tensor{c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>()};
  Edge edge;
  Operand* source = nullptr;  // that it is a view of, or overwrites
  std::unique_ptr<ReadDependency> dependency;
  HostCopy host_copy;
  bool is_saved = false;    // by one of the calls, had PyTorch made them
  int number = UNNUMBERED;  // while there is a `NumberedGraph`
};
using OperandPointer = std::shared_ptr<Operand>;

// Where calls are made: a module, a block or a fused function. It counts them for the report.
struct Site {
  struct Count {
    int64_t calls = 0;
    int64_t bytes = 0;  // that PyTorch moved for them
  };

  // Label 0 is not counted.
  void count(int label, int calls = 1, int64_t bytes = 0);

  std::shared_ptr<Policy> policy;
  bool is_excluded = false;
  std::vector<int64_t> vocabularies;
  std::vector<Count> counts{};  // by label
  int64_t bytes_saved = 0;
  bool has_autograd_function = false;  // in whose forward it has deferred calls
};
using SitePointer = std::shared_ptr<Site>;

struct Call : Pooled<Call> {
  // Where an input goes among the arguments.
  struct InputPosition {
    int argument;
    std::optional<int> item;  // if that argument is a list
  };

  Call(c10::OperatorHandle op, std::shared_ptr<const SizedCallInfo> sized, SitePointer site,
       const CallState& state)
      : op(std::move(op)), sized(std::move(sized)), site(std::move(site)), state(state) {}

  const OutputMetadata& metadata() const { return sized->info->metadata; }
  FusedNode& fused_node() const { return static_cast<FusedNode&>(*node); }

  // Keeps all but the tensors, and notes where those go.
  void store_arguments(c10::ArrayRef<IValue> given);

  // The arguments, with these tensors as the inputs.
  c10::Stack arguments_with(const Tensors& tensors) const;

  c10::OperatorHandle op;
  std::shared_ptr<const SizedCallInfo> sized;
  SitePointer site;
  CallState state;
  c10::SmallVector<IValue, 4> arguments;
  c10::SmallVector<InputPosition, 3> input_positions;
  c10::SmallVector<OperandPointer, 3> inputs;
  c10::SmallVector<OperandPointer, 1> results;
  c10::SmallVector<Number, 4> scalars;
  NodePointer node;          // a `FusedNode`, if any result needs a gradient
  bool is_observed = false;  // its node is, through more than its results' tensors
  int label = 0;             // that it has been counted by
  int64_t bytes = 0;         // that PyTorch moved for it
  Slot slot;
  LazyLogits::OfCall logits;
};

// An outermost module's forward, a fused function or a `fusing()` block, while it runs.
struct Scope : std::enable_shared_from_this<Scope> {
  // Whether the thread is now in an `autograd.Function` that began inside the scope, or the scope is
  // one's backward.
  bool is_in_own_function() const { return is_backward || (is_in_autograd_function() && !began_in_function); }

  SitePointer site;  // the innermost
  Policy* policy = nullptr;
  ThreadState thread_state = ThreadState::current();
  bool began_in_function = is_in_autograd_function();
  std::unique_ptr<at::ThreadLocalState> thread_locals;  // to run its graphs in, if it has hooks or modes
  std::vector<GraphPointer> graphs;                     // that have not run, oldest first
  c10::SmallVector<Tensor, 6> arguments;                // of a function that is being captured
  ScopeState state;
  bool may_be_recomputed = false;             // by a checkpoint of any kind
  std::optional<ThreadState> reported_state;  // the last other state that its calls were made in
  std::exception_ptr failure;                 // of a graph that ran at a barrier
  bool is_open = true;
  bool hides_from_profiler = false;
  bool is_backward = false;      // of an `autograd.Function`
  bool has_deferred_all = true;  // no call of it has been made yet, by PyTorch or by a graph's run
};

inline constinit thread_local Scope* current_scope = nullptr;

// Calls that feed one another. Each of its lazy tensors keeps it alive, and so does its open scope.
struct Graph : std::enable_shared_from_this<Graph>, NonCopyable {
  Graph(std::shared_ptr<Scope> scope, c10::Stream stream);
  ~Graph();

  // Takes over the other graph's calls.
  void merge(Graph& other);

  std::shared_ptr<Scope> scope;
  c10::Stream stream;
  bool is_inference = c10::InferenceMode::is_enabled();
  bool is_running = false;
  bool has_matmul = false;
  bool has_widening = false;  // a matmul that `widens`
  size_t calls_since_matmul = 0;
  LazyLogits logits{*this};
  c10::SmallVector<std::unique_ptr<Call>, 16> calls;
  GraphPointer merged_into;
};

// The graph that has this one's calls now. Null stays null.
inline const GraphPointer& merged_graph(const GraphPointer& graph) {
  return graph && graph->merged_into ? merged_graph(graph->merged_into) : graph;
}
const GraphPointer& merged_graph(GraphPointer&& temporary) = delete;

inline GraphPointer merged_graph(const std::weak_ptr<Graph>& weak) {
  GraphPointer graph = weak.lock();
  return merged_graph(graph);
}

// This needs no lock.
bool is_any_graph_alive();

// Those of all threads, oldest first.
std::vector<GraphPointer> graphs_with_calls();

// Why a graph runs. Logits are left out of a run that does not ask for them.
struct Demand {
  const c10::TensorImpl* tensor = nullptr;
  const c10::OperatorHandle* reader = nullptr;  // of that tensor, if it is an op
  bool is_for_all = false;
  bool is_for_barrier = false;
};
inline constexpr Demand EVERYTHING{.is_for_all = true};

// Runs the graph in the state and on the stream that it was recorded in, whichever thread asks. It
// takes the lock itself, and does nothing to a graph that is running.
void run_graph(const GraphPointer& given, Demand demand = {});

}  // namespace tritonops
