// Stream capture, what CUDA refuses during it, and graphs. A graph is a set of queues.
#include <set>
#include <utility>

#include "stand_in.h"

namespace stand_in {
namespace {

std::set<Capture*>& open_captures = *new std::set<Capture*>;
unsigned long long last_capture_id;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

Queues* graph_of(void* handle) { return static_cast<Queues*>(handle); }

// The rule is in the documentation of cudaThreadExchangeStreamCaptureMode.
bool forbids_unsafe_calls(const Capture& capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) {
    return false;
  }
  if (capture.thread == std::this_thread::get_id()) {
    return capture.mode != cudaStreamCaptureModeRelaxed;
  }
  return capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
}

void join(Stream& stream, const std::shared_ptr<Capture>& capture) {
  stream.capture = capture;
  stream.captured_clock.clear();
  capture->streams[stream.id] = &stream;
}

cudaStreamCaptureStatus status_of(const Stream& stream) {
  if (!stream.capture) {
    return cudaStreamCaptureStatusNone;
  }
  return stream.capture->is_invalidated ? cudaStreamCaptureStatusInvalidated
                                        : cudaStreamCaptureStatusActive;
}

}  // namespace

cudaError_t invalidate(Capture& capture, cudaError_t error, const char* reason) {
  capture.is_invalidated = true;
  return fail(error, reason);
}

cudaError_t check_unsafe_call(const char* reason) {
  for (Capture* capture : open_captures) {
    if (forbids_unsafe_calls(*capture)) {
      return invalidate(*capture, cudaErrorStreamCaptureUnsupported, reason);
    }
  }
  return cudaSuccess;
}

cudaError_t check_no_capture(int device, const char* reason) {
  for (Capture* capture : open_captures) {
    if (capture->origin->device == device) {
      return invalidate(*capture, cudaErrorStreamCaptureUnsupported, reason);
    }
  }
  return check_unsafe_call(reason);
}

cudaError_t wait_in_capture(Stream& stream, const Event& event) {
  if (!event.capture) {
    return invalidate(*stream.capture, cudaErrorStreamCaptureIsolation,
                      "a capturing stream waited for an uncaptured event");
  }
  if (event.capture->has_ended) {
    return fail(cudaErrorCapturedEvent, "a stream waited for an event of a capture that has ended");
  }
  if (stream.is_default()) {
    return invalidate(*event.capture, cudaErrorStreamCaptureImplicit,
                      "the default stream waited for a captured event");
  }
  if (!stream.capture) {
    join(stream, event.capture);
  }
  if (stream.capture != event.capture) {
    event.capture->is_invalidated = true;
    return invalidate(*stream.capture, cudaErrorStreamCaptureMerge,
                      "a capturing stream waited for an event of another capture");
  }
  merge(stream.captured_clock, event.clock);
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  std::lock_guard guard(mutex);
  Stream& stream = stream_of(handle);
  if (stream.is_default()) {
    return fail(cudaErrorStreamCaptureUnsupported, "a capture began on the default stream");
  }
  if (stream.capture) {
    return fail(cudaErrorIllegalState, "a capture began on a capturing stream");
  }
  Capture capture{++last_capture_id, &stream, mode, std::this_thread::get_id(), new Queues};
  join(stream, std::make_shared<Capture>(capture));
  open_captures.insert(stream.capture.get());
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  std::lock_guard guard(mutex);
  Stream& stream = stream_of(handle);
  std::shared_ptr<Capture> capture = stream.capture;
  give(graph, nullptr);
  if (!capture) {
    return fail(cudaErrorIllegalState, "a capture ended on a stream that has none");
  }
  if (capture->origin != &stream) {
    return invalidate(*capture, cudaErrorStreamCaptureUnmatched,
                      "a capture ended on another stream than it began on");
  }
  if (capture->mode != cudaStreamCaptureModeRelaxed &&
      capture->thread != std::this_thread::get_id()) {
    return invalidate(*capture, cudaErrorStreamCaptureWrongThread,
                      "a capture ended on another thread than it began on");
  }

  capture->has_ended = true;
  open_captures.erase(capture.get());
  for (auto [id, member] : capture->streams) {
    member->capture = nullptr;
  }
  std::unique_ptr<Queues> captured(capture->graph);
  if (capture->is_invalidated) {
    return fail(cudaErrorStreamCaptureInvalidated, "an earlier error invalidated the capture");
  }
  if (stream.captured_clock != captured->end()) {
    return fail(cudaErrorStreamCaptureUnjoined, "a capture ended with work that was not joined");
  }
  return give(graph, captured.release());
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  std::lock_guard guard(mutex);
  return give(status, status_of(stream_of(handle)));
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  std::lock_guard guard(mutex);
  return CUresult(give(status, status_of(stream_of(handle))));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependencies) {
  std::lock_guard guard(mutex);
  const Stream& stream = stream_of(handle);
  if (stream.capture) {
    give(id, stream.capture->id);
    give(graph, stream.capture->graph);
  }
  give(dependencies, 0);
  return give(status, status_of(stream));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  std::lock_guard guard(mutex);
  *count = 0;
  for (auto [stream, tasks] : graph_of(graph)->end()) {
    *count += tasks;
  }
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  return give(executable, new Queues(*graph_of(graph)));
}

// A launch is one task of its stream. Within it, the seed orders the graph's branches.
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  std::lock_guard guard(mutex);
  Stream& stream = stream_of(handle);
  if (stream.capture) {
    return invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported,
                      "a graph was launched on a capturing stream");
  }
  return enqueue(stream, [graph = *graph_of(executable)]() mutable {
    graph.run_until(graph.end());
    return graph.take_fault();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph_of(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete graph_of(executable);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace stand_in
