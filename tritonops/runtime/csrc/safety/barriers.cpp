#include "barriers.h"

#include "../recorder/graph.h"

namespace tritonops {

namespace {

std::atomic<bool> has_seen_cuda = false;
std::atomic<int64_t> barriers_passed = 0;
bool has_trace_reported = false;

// It runs inside PyTorch's destructors too, and so cannot raise. An error is kept for the end of the
// scope, or else comes again when a result is read.
void run_for_barrier(const GraphPointer& graph) {
  try {
    run_graph(graph, {.is_for_barrier = true});
  } catch (...) {
    if (graph->scope->is_open) {
      graph->scope->failure = std::current_exception();
    }
  }
}

// Launches the deferred calls on each stream that the barrier orders. True if there were any.
bool launch_before_barrier(c10::function_ref<bool(c10::Stream)> is_ordered) {
  // Then the barrier is our own, or that of a saved-tensor hook, whose tensor has been computed.
  if (RecorderLock::is_owned_by_this_thread()) {
    return false;
  }
  barriers_passed++;
  if (!is_any_graph_alive()) {
    return false;
  }
  RecorderLock lock;
  bool has_launched = false;
  for (const GraphPointer& graph : graphs_with_calls()) {
    if (graph->stream.device().is_cpu() || !is_ordered(graph->stream)) {
      continue;
    }
    if (!graph->logits.may_miss_barrier()) {
      has_launched = true;
      run_for_barrier(graph);
    }
    graph->logits.note_missed_barrier();
  }
  return has_launched;
}

bool is_on_current_device(c10::Stream stream) {
  return stream.device() == c10::impl::getDeviceGuardImpl(stream.device_type())->getDevice();
}

// Each device's default stream has the same handle.
bool has_handle(c10::Stream stream, uintptr_t handle) {
  return is_on_current_device(stream) && reinterpret_cast<uintptr_t>(stream.native_handle()) == handle;
}

}  // namespace

void after_event_record(uintptr_t event, uintptr_t stream_handle) {
  has_trace_reported = true;
  std::optional<c10::Stream> recorded_on;
  bool has_launched = launch_before_barrier([&](c10::Stream stream) {
    bool is_same = has_handle(stream, stream_handle);
    if (is_same) {
      recorded_on = stream;
    }
    return is_same;
  });
  if (!has_launched) {
    return;
  }
  // PyTorch reports an event only afterwards, so it is recorded again, behind the launches. Under
  // the lock, that is no barrier.
  RecorderLock lock;
  c10::Stream stream = recorded_on.value();
  void* handle = reinterpret_cast<void*>(event);
  const auto* gpu = c10::impl::getDeviceGuardImpl(stream.device_type());
  gpu->record(&handle, stream, stream.device_index(), c10::EventFlag::PYTORCH_DEFAULT);
}

void on_stream_synchronization(uintptr_t stream_handle) {
  launch_before_barrier([&](c10::Stream stream) { return has_handle(stream, stream_handle); });
}

void on_device_synchronization() {
  launch_before_barrier(is_on_current_device);
}

void note_cuda_in_use() {
  RecorderLock lock;
  if (has_seen_cuda) {
    return;
  }
  if (install_gpu_trace()) {
    // This shows whether PyTorch does report events.
    c10::Event(at::kCUDA).record(current_gpu_stream());
  }
  has_seen_cuda = true;
}

bool is_cuda_in_use() {
  return has_seen_cuda;
}

bool sees_barriers() {
  return !has_seen_cuda || (has_trace_reported && is_gpu_trace_ours());
}

int64_t barrier_count() {
  return barriers_passed;
}

void before_barrier() {
  launch_before_barrier([](c10::Stream /*stream*/) { return true; });
}

// A CUDA graph may read and write any memory that someone holds.
void before_graph_replay() {
  before_barrier();
  before_unseen_writes();
}

// What is launched during a capture does not run, so nothing from before may be put off until then.
void before_graph_capture() {
  RecorderLock lock;
  for (const GraphPointer& graph : graphs_with_calls()) {
    run_graph(graph, EVERYTHING);
  }
  before_unseen_writes();
}

}  // namespace tritonops
