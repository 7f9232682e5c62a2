// Invariant: all that was called before a barrier is launched before it, on the stream of its call.
//
// A barrier orders or starts device work outside the dispatcher. PyTorch's GPU trace reports events and
// synchronisations, from any language and thread. intercepts.py reports CUDA graphs.
//
// Only logits stay lazy across a barrier. If they are stored after all, the host waits for them.
#pragma once
#include "run.h"

namespace {

std::vector<GraphPointer> live_graphs() {
  std::vector<GraphPointer> graphs;
  for (Graph* graph : Graph::all) {
    if (GraphPointer own = graph->weak_from_this().lock(); own && !own->calls.empty()) graphs.push_back(own);
  }
  return graphs;
}

// Whether anything was launched. It runs inside PyTorch's destructors too, and so cannot raise: an error
// is kept for the end of the scope, or else comes again when a result is read.
bool launch_before_barrier(c10::function_ref<bool(c10::Stream)> is_ordered) {
  // Then the barrier is our own, or that of a saved-tensor hook, whose tensor has been computed.
  if (Locked::is_held()) return false;
  barrier_count++;
  if (!Graph::count) return false;
  Locked locked;
  bool has_launched = false;
  for (auto& graph : live_graphs()) {
    if (graph->stream.device().is_cpu() || !is_ordered(graph->stream)) continue;
    if (!graph->lingers || graph->has_news) {
      has_launched = true;
      try {
        run(graph, {.is_for_barrier = true});
      } catch (...) {
        if (graph->scope->is_open) graph->scope->failure = std::current_exception();
      }
    }
    for (auto& call : graph->calls) call->has_missed_barrier = true;
  }
  return has_launched;
}

// A CUDA graph may read and write any memory that someone holds.
void before_graph_replay() {
  launch_before_barrier([](c10::Stream) { return true; });
  before_unseen_writes();
}

// What is launched during a capture does not run, so nothing from before may be left until then.
void before_graph_capture() {
  Locked locked;
  for (auto& graph : live_graphs()) run(graph, EVERYTHING);
  before_unseen_writes();
}

// Takes the place of PyTorch's GPU trace. That is a class with dozens of virtual functions, which vary
// with the version. So this copies the table of PyTorch's do-nothing one, and replaces three entries.
class BarrierTrace {
  using VTable = c10::impl::PyInterpreterVTable;
  using Entry = void (*)();
  static inline c10::impl::PyInterpreter interpreter{nullptr};
  static inline bool has_reported = false;

  // In the Itanium ABI, a pointer to a virtual function begins with its offset in the table, in bytes.
  // Its lowest bit may be set.
  template <class Method> static size_t index_of(Method method) {
    size_t offset;
    std::memcpy(&offset, &method, sizeof offset);
    return offset / sizeof(Entry);
  }

  // Each of the three is called with its stream's device as the current one.
  static bool is_on_current_device(c10::Stream stream) {
    return stream.device() == c10::impl::getDeviceGuardImpl(stream.device_type())->getDevice();
  }

  static bool has_handle(c10::Stream stream, uintptr_t handle) {
    return is_on_current_device(stream) && uintptr_t(stream.native_handle()) == handle;
  }

  // PyTorch reports this afterwards, so the event is recorded again behind the launches.
  static void on_event_record(const VTable*, c10::DeviceType, uintptr_t event, uintptr_t handle) {
    has_reported = true;
    std::optional<c10::Stream> found;
    bool has_launched = launch_before_barrier([&](c10::Stream stream) {
      bool is_same = has_handle(stream, handle);
      if (is_same) found = stream;
      return is_same;
    });
    if (!has_launched) return;
    Locked locked;  // which makes this second record no barrier
    void* own = (void*)event;
    c10::impl::getDeviceGuardImpl(found->device_type())
        ->record(&own, *found, found->device_index(), c10::EventFlag::PYTORCH_DEFAULT);
  }

  static void on_stream_synchronization(const VTable*, c10::DeviceType, uintptr_t handle) {
    launch_before_barrier([&](c10::Stream stream) { return has_handle(stream, handle); });
  }

  static void on_device_synchronization(const VTable*, c10::DeviceType) {
    launch_before_barrier(is_on_current_device);
  }

 public:
  // Unless another tool has the trace. It then records an event, to see that PyTorch reports it.
  static void install() {
    if (c10::impl::GPUTrace::haveState) return;
    interpreter.disarm();
    const Entry* idle = *reinterpret_cast<const Entry* const*>(interpreter.vtable_);
    static const Entry* object;  // whose only field is its table
    // The last of the trace's functions, and room for those that a later PyTorch adds behind it.
    size_t length = index_of(&VTable::trace_gpu_event_synchronization) + 16;
    auto* table = new std::vector<Entry>(idle, idle + length);
    table->at(index_of(&VTable::trace_gpu_event_record)) = Entry(on_event_record);
    table->at(index_of(&VTable::trace_gpu_stream_synchronization)) = Entry(on_stream_synchronization);
    table->at(index_of(&VTable::trace_gpu_device_synchronization)) = Entry(on_device_synchronization);
    object = table->data();
    interpreter.vtable_ = reinterpret_cast<const VTable*>(&object);
    c10::impl::GPUTrace::gpuTraceState = &interpreter;  // `set_trace` would shut out any later tool
    c10::impl::GPUTrace::haveState = true;
    c10::Event(at::kCUDA).record(current_stream(c10::impl::getDeviceGuardImpl(at::kCUDA)->getDevice()));
  }

  static bool works() { return has_reported && c10::impl::GPUTrace::get_trace() == &interpreter; }
};

void note_cuda_in_use() {
  Locked locked;
  if (is_cuda_initialized) return;
  BarrierTrace::install();
  is_cuda_initialized = true;
}

bool sees_barriers() { return !is_cuda_initialized || BarrierTrace::works(); }

}  // namespace
