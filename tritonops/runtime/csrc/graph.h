// Calls that have been deferred, and the scopes that they are recorded in.
#pragma once
#include "lessons.h"
#include "pool.h"
#include "state.h"

namespace {

struct Call;
struct Graph;
struct Scope;
struct Policy;
class Claim;
using GraphPointer = std::shared_ptr<Graph>;

// Why a graph runs. Logits are left out of a run that does not ask for them.
struct Demand {
  const c10::TensorImpl* tensor = nullptr;
  const c10::OperatorHandle* reader = nullptr;  // of that tensor, if it is an op
  bool is_for_all = false;
  bool is_for_barrier = false;
};
constexpr Demand EVERYTHING{.is_for_all = true};

void run(GraphPointer graph, Demand demand = {});

// One lock for all graphs, since any thread may ask for any tensor. Its holder may need the GIL.
class Locked {
  static inline auto* mutex = new std::recursive_mutex;
  static inline thread_local int depth;

 public:
  Locked() {
    depth++;
    if (mutex->try_lock()) return;
    PyThreadState* thread = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    mutex->lock();
    if (thread) PyEval_RestoreThread(thread);
  }
  ~Locked() {
    own->unlock();
    depth--;
  }
  static bool is_held() { return depth; }                    // by this thread
  static void renew() { mutex = new std::recursive_mutex; }  // after a fork

 private:
  std::recursive_mutex* own = mutex;
};

// A deferred call's autograd node. It is there at once, for hooks and for whoever points at it.
// What it does is settled when the call runs.
struct FusedNode : autograd::Node {
  static constexpr uint64_t ROOM = 1024;  // in the topological order, for PyTorch's own nodes below it
  std::weak_ptr<Graph> graph;
  std::function<variable_list(FusedNode&, variable_list&&)> backward;
  std::shared_ptr<void> saved;

  FusedNode() = default;
  explicit FusedNode(const FusedNode* parent, uint64_t sequence_nr) : Node(sequence_nr) {
    topological_nr_ = parent->topological_nr_ - 1;
  }
  void leave_room() { topological_nr_ += ROOM; }
  static void put_above_its_edges(Node& node) {
    uint64_t& own = node.*&FusedNode::topological_nr_;
    for (auto& edge : node.next_edges())
      if (edge.function) own = std::max(own, edge.function->topological_nr() + 1);
  }
  std::string name() const override { return "FusedBackward"; }
  void release_variables() override { std::atomic_store(&saved, {}); }

  variable_list apply(variable_list&& grads) override {
    if (!backward) {
      if (std::none_of(grads.begin(), grads.end(), [](auto& grad) { return grad.defined(); }))
        return variable_list(num_outputs());
      if (auto pending = graph.lock()) run(pending, EVERYTHING);
      TORCH_CHECK(backward, "tritonops: a gradient reached a tensor that was dropped before it was computed");
    }
    return backward(*this, std::move(grads));
  }
};

// What a call reads or gives. A write in place gives a new one.
struct Operand {
  Call* maker = nullptr;  // none for an input
  const Layout* layout = nullptr;
  Tensor tensor;  // once there is memory
  WeakTensor promised{
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>()};  // what the user was given
  Edge edge;
  Operand* source = nullptr;  // that it is a view of, or overwrites
  std::unique_ptr<Claim> claim;
  bool is_saved = false;  // by one of the calls, had PyTorch run them
  int number = -1;        // in its graph, while that runs

  Operand& memory() { return source ? source->memory() : *this; }
  Tensor promise() const { return Tensor(promised.lock()); }
};
using OperandPointer = std::shared_ptr<Operand>;

// Where calls are made: a module, or a block. It counts them by label, for the report.
struct Place {
  std::shared_ptr<Policy> policy;
  bool is_excluded;
  std::vector<int64_t> vocabularies;
  std::vector<std::pair<int64_t, int64_t>> counts;  // calls, and the bytes that PyTorch moved for them
  int64_t bytes_saved = 0;
  bool has_function = false;  // an `autograd.Function`, in whose forward it has deferred calls

  void count(int label, int times = 1, int64_t bytes = 0) {
    if (label <= 0) return;
    if (counts.size() <= label) counts.resize(label + 1);
    counts[label].first += times, counts[label].second += bytes;
  }
};

// A call's name under a checkpoint, if eager would save tensors for it. See checkpoints.py.
struct Slot {
  enum Need { NOTHING, SAVED_TENSORS, INPUTS };  // of a recomputation, if PyTorch makes the call there
  int number = -1;
  Need need = NOTHING;

  explicit operator bool() const { return number >= 0; }
};

struct Call : Pooled<Call> {
  c10::OperatorHandle op;
  std::shared_ptr<const SizedLesson> sized;
  std::shared_ptr<Place> place;
  CallState state;
  c10::SmallVector<IValue, 4> arguments;  // with no tensor in them
  c10::SmallVector<std::pair<int, int>, 3>
      slots;  // of each input: its argument, and its place in a list or -1
  c10::SmallVector<OperandPointer, 3> inputs;
  c10::SmallVector<OperandPointer, 1> results;
  c10::SmallVector<Number, 4> scalars;
  NodePointer node;          // if any result needs a gradient
  bool is_observed = false;  // through more than its tensors
  int label = 0;             // that it has been counted by
  int64_t bytes = 0;         // that PyTorch moved for it
  Slot slot;
  bool has_missed_barrier = false;

  Call(c10::OperatorHandle op, std::shared_ptr<const SizedLesson> sized, std::shared_ptr<Place> place,
       const CallState& state)
      : op(op), sized(std::move(sized)), place(std::move(place)), state(state) {}
  const Lesson& lesson() const { return *sized->lesson; }
  bool overwrites(size_t input) const {
    return (lesson().writes && !input) || std::ranges::count(lesson().updates, input);
  }
  FusedNode& fused_node() const { return static_cast<FusedNode&>(*node); }
};

// Calls that feed one another. Each of its tensors keeps it alive, and so does its scope.
struct Graph : std::enable_shared_from_this<Graph> {
  static inline auto& all = *new std::vector<Graph*>;  // oldest first, under the lock
  static inline std::atomic<size_t> count;             // of those, to be read without it
  std::shared_ptr<Scope> scope;
  c10::Stream stream;
  bool is_inference = c10::InferenceMode::is_enabled();
  bool is_running = false;
  bool lingers = false;  // it runs only if someone asks for its memory, as logits do
  bool has_head = false, has_matmul = false;
  bool has_news = false;           // calls that have joined it while it lingers
  bool is_cheaper_to_run = false;  // than to copy its head's weight
  size_t since_matmul = 0;         // calls
  int64_t bytes_spared = 0;        // by its logits, for as long as they are not stored
  Tensors hooked;                  // logits that its newest calls read
  c10::SmallVector<std::unique_ptr<Call>, 16> calls;
  GraphPointer joined;  // the graph that has taken its calls

  Graph(std::shared_ptr<Scope> scope, c10::Stream stream) : scope(std::move(scope)), stream(stream) {
    Locked locked;
    all.push_back(this);
    count = all.size();
  }
  ~Graph() {
    Locked locked;
    all.erase(std::prev(std::find(all.rbegin(), all.rend(), this).base()));
    count = all.size();
  }
};

const GraphPointer& whole(const GraphPointer& graph) {
  return graph && graph->joined ? whole(graph->joined) : graph;
}

// An outermost module's forward, a fused function or a `fusing()` block, while it runs.
struct Scope : std::enable_shared_from_this<Scope> {
  std::shared_ptr<Place> place;  // the innermost
  Policy* policy;
  Surroundings surroundings;
  bool began_in_function = is_in_function();
  std::unique_ptr<at::ThreadLocalState> state;  // if it has hooks or modes
  std::vector<GraphPointer> graphs;
  c10::SmallVector<Tensor, 6> arguments;  // of a function that is being captured
  int refusal = 0;                        // the label of why it defers nothing in its state, if so
  Held checkpoint;                        // the run of a checkpointed function that it is part of
  bool is_selective = false;              // that checkpoint caches some ops' results
  bool may_be_recomputed = false;         // by a checkpoint of any kind
  std::optional<Surroundings> reported;   // the last other state that its calls were made in
  std::exception_ptr failure;             // of a graph that ran at a barrier
  bool is_open = true, hides_from_profiler = false;
  bool is_backward = false;  // of an `autograd.Function`
  bool is_whole = true;      // all its calls so far are in one graph, which has not run
};

thread_local Scope* current_scope;

bool is_in_its_function(const Scope& scope) {
  return scope.is_backward || (is_in_function() && !scope.began_in_function);
}

}  // namespace
