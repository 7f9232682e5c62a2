#include "graph.h"

#include "executor.h"

namespace tritonops {

void Site::count(int label, int calls, int64_t bytes) {
  if (label <= 0) {
    return;
  }
  if (std::ssize(counts) <= label) {
    counts.resize(label + 1);
  }
  counts[label].calls += calls;
  counts[label].bytes += bytes;
}

// ---- A call's arguments

namespace {

bool is_input(const IValue& value) {
  return value.isTensor() && value.toTensor().defined() && !is_wrapped_number(value.toTensor());
}

}  // namespace

void Call::store_arguments(c10::ArrayRef<IValue> given) {
  for (int n = 0; n < std::ssize(given); n++) {
    if (is_input(given[n])) {
      input_positions.push_back({n, std::nullopt});
      arguments.emplace_back();
    } else if (given[n].isList() && std::ranges::any_of(given[n].toListRef(), is_input)) {
      c10::ArrayRef<IValue> items = given[n].toListRef();
      c10::List<IValue> without_inputs = given[n].toList().copy();
      for (int item = 0; item < std::ssize(items); item++) {
        if (is_input(items[item])) {
          input_positions.push_back({n, item});
          without_inputs.set(item, Tensor());
        }
      }
      arguments.emplace_back(std::move(without_inputs));
    } else {
      arguments.push_back(given[n]);
    }
  }
}

c10::Stack Call::arguments_with(const Tensors& tensors) const {
  c10::Stack stack;
  stack.reserve(arguments.size());
  for (const IValue& argument : arguments) {
    stack.push_back(argument.isList() ? IValue(argument.toList().copy()) : argument);
  }
  for (size_t n = 0; n < input_positions.size(); n++) {
    const InputPosition& position = input_positions[n];
    if (position.item) {
      stack[position.argument].toList().set(*position.item, tensors[n]);
    } else {
      stack[position.argument] = tensors[n];
    }
  }
  return stack;
}

// ---- The graphs that are alive

namespace {

// Oldest first. It outlives Python, whose last tensors may keep graphs alive.
auto& all_graphs = *new std::vector<Graph*>;
std::atomic<size_t> graph_count = 0;

}  // namespace

Graph::Graph(std::shared_ptr<Scope> scope, c10::Stream stream) : scope(std::move(scope)), stream(stream) {
  RecorderLock lock;
  all_graphs.push_back(this);
  graph_count = all_graphs.size();
}

Graph::~Graph() {
  RecorderLock lock;
  auto from_the_end = std::find(all_graphs.rbegin(), all_graphs.rend(), this);  // Most die young.
  all_graphs.erase(std::prev(from_the_end.base()));
  graph_count = all_graphs.size();
}

void Graph::merge(Graph& other) {
  for (std::unique_ptr<Call>& call : other.calls) {
    calls.push_back(std::move(call));
  }
  other.calls.clear();
  other.merged_into = shared_from_this();
  has_matmul |= other.has_matmul;
  has_widening |= other.has_widening;
  calls_since_matmul += other.calls_since_matmul;
  logits.merge(other.logits);
}

bool is_any_graph_alive() {
  return graph_count > 0;
}

std::vector<GraphPointer> graphs_with_calls() {
  std::vector<GraphPointer> graphs;
  for (Graph* entry : all_graphs) {
    GraphPointer graph = entry->weak_from_this().lock();  // Another thread may be destroying it.
    if (graph && !graph->calls.empty()) {
      graphs.push_back(std::move(graph));
    }
  }
  return graphs;
}

// ---- Running a graph

namespace {

// Ends a run. The calls that have not been made stay in the graph.
void drop_finished_calls(Graph& graph, const Flags& is_unfinished) {
  auto calls = std::move(graph.calls);
  graph.calls.clear();
  for (size_t n = 0; n < calls.size(); n++) {
    if (is_unfinished[n]) {
      graph.calls.push_back(std::move(calls[n]));
    }
  }
  graph.is_running = false;
  // The finished calls must last until here, since their results still point at them.
  if (!graph.calls.empty()) {
    graph.logits.outlive_scope();
  }
}

// The thread is in the graph's state by now. `asking_stream` is the one that was current before.
void run_in_state(Graph& graph, const Demand& demand, bool is_in_other_backward, c10::Stream asking_stream) {
  load_offloaded_inputs(graph);
  graph.is_running = true;
  Execution execution = execute(graph, demand, is_in_other_backward);
  drop_finished_calls(graph, execution.is_unfinished);
  if (execution.failure) {
    std::rethrow_exception(execution.failure);
  }
  if (execution.has_stored_late) {
    graph.stream.synchronize();  // Any stream may have been told that the result is ready.
  }
  // The reader may have waited in a way that we cannot see, such as an extension's own call to CUDA.
  bool is_read_on_other_stream = asking_stream != graph.stream && !demand.is_for_barrier;
  if (is_read_on_other_stream && is_capturing(asking_stream) == is_capturing(graph.stream)) {
    wait_for(asking_stream, graph.stream);
  }
}

}  // namespace

void run_graph(const GraphPointer& given, Demand demand) {
  RecorderLock lock;
  // This is a copy, since the run may destroy the pointer that `given` refers to.
  GraphPointer graph = merged_graph(given);
  if (graph->is_running || graph->calls.empty()) {
    return;
  }
  Scope& scope = *graph->scope;
  scope.has_deferred_all = false;
  std::erase(scope.graphs, graph);

  // An offloading hook waits for streams, with gradients off, and must not be entered again meanwhile.
  bool may_be_in_saving_hook =
      demand.is_for_barrier && !c10::GradMode::is_enabled() && !scope.state.checkpoint;
  ThreadState present = ThreadState::current();
  bool is_in_other_backward =
      present.backward_pass >= 0 && present.backward_pass != scope.thread_state.backward_pass;

  std::optional<at::ThreadLocalStateGuard> in_scopes_state;
  if (present != scope.thread_state) {
    in_scopes_state.emplace(scope.thread_locals ? *scope.thread_locals : pristine_state());
  }
  c10::InferenceMode inference(graph->is_inference);
  c10::AutoGradMode without_gradients(false);
  c10::impl::ExcludeDispatchKeyGuard unrecorded(c10::autocast_dispatch_keyset.add(RECORDER));
  c10::Stream asking_stream = current_stream(graph->stream.device());
  c10::OptionalStreamGuard on_stream;
  if (asking_stream != graph->stream) {
    on_stream.reset_stream(graph->stream);
  }
  HiddenModes hidden_modes;
  std::optional<HiddenSavingHooks> hidden_hooks;
  if (may_be_in_saving_hook) {
    hidden_hooks.emplace();
  }
  KnownWrites known_writes;
  run_in_state(*graph, demand, is_in_other_backward, asking_stream);
}

}  // namespace tritonops
