// Streams, events, and the host's waits for them.
#include <atomic>
#include <chrono>

#include "stand_in.h"

namespace stand_in {

// For tests. While `is_busy` is set, a synchronisation blocks, and counts itself in `waiting`.
extern "C" {
std::atomic<int> is_busy;
std::atomic<int> waiting;
std::atomic<int> synchronisations;
}

namespace {

// A query says "not ready" so many times before the work runs. PyTorch's allocators poll at each
// allocation, so with few the streams would hardly lag.
constexpr int POLLS_BEFORE_PROGRESS = 64;

// These are never destroyed, since PyTorch's static destructors still call CUDA.
Queues& queues = *new Queues;
std::deque<Stream>& streams = *new std::deque<Stream>{{0, 0}, {1, 1}};

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

cudaError_t wait_until(const Clock& clock) {
  queues.run_until(clock);
  if (cudaError_t fault = queues.take_fault()) {
    return fail(fault, "earlier work faulted");
  }
  return cudaSuccess;
}

cudaError_t poll(const Clock& clock, int& polls) {
  if (!queues.has_reached(clock) && ++polls <= POLLS_BEFORE_PROGRESS) {
    return cudaErrorNotReady;
  }
  polls = 0;
  queues.run_until(clock);
  return cudaSuccess;
}

// Every synchronisation starts here, before it takes the mutex.
cudaError_t begin_synchronisation() {
  has_context = true;
  synchronisations++;
  waiting++;
  for (int ms = 0; is_busy && ms < 5000; ms++) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  waiting--;
  return is_busy ? fail(cudaErrorTimeout, "no other thread ran during a wait") : cudaSuccess;
}

cudaError_t check_host_may_observe(const Stream& stream) {
  if (stream.capture) {
    return invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported,
                      "a capturing stream was synchronised or queried");
  }
  return check_unsafe_call("a stream was synchronised or queried during a capture");
}

cudaError_t check_host_may_observe(const Event& event) {
  if (event.capture) {
    return invalidate(*event.capture, cudaErrorCapturedEvent,
                      "a captured event was synchronised or queried");
  }
  return check_unsafe_call("an event was synchronised or queried during a capture");
}

}  // namespace

Stream& stream_of(cudaStream_t handle, int device) {
  if (!handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread) {
    return streams[device];
  }
  return *reinterpret_cast<Stream*>(handle);
}

cudaError_t enqueue(Stream& stream, Work work) {
  if (!stream.capture) {
    queues.make_room(stream.id);
    queues.push(stream.id, stream.clock, std::move(work));
    return cudaSuccess;
  }
  if (stream.capture->is_invalidated) {
    return fail(cudaErrorStreamCaptureInvalidated, "work was added to an invalidated capture");
  }
  stream.capture->graph->push(stream.id, stream.captured_clock, std::move(work));
  return cudaSuccess;
}

cudaError_t finish(Stream& stream) { return wait_until(stream.clock); }

void drain(int device) {
  Clock all;
  for (const Stream& stream : streams) {
    if (stream.device == device) {
      merge(all, stream.clock);
    }
  }
  queues.run_until(all);
}

extern "C" {

cudaError_t cudaDeviceSynchronize() {
  if (cudaError_t error = begin_synchronisation()) {
    return error;
  }
  std::lock_guard guard(mutex);
  if (cudaError_t error = check_no_capture(current_device, "a capturing device was synchronised")) {
    return error;
  }
  drain(current_device);
  return wait_until({});
}

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  give(least, 0);
  return give(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int) {
  if (flags != cudaStreamNonBlocking) {
    return fail(cudaErrorNotSupported, "a stream that synchronises with the default stream");
  }
  std::lock_guard guard(mutex);
  streams.push_back({int(streams.size()), current_device});
  return give(handle, &streams.back());
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return give(priority, 0); }

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  if (cudaError_t error = begin_synchronisation()) {
    return error;
  }
  std::lock_guard guard(mutex);
  Stream& stream = stream_of(handle);
  if (cudaError_t error = check_host_may_observe(stream)) {
    return error;
  }
  return finish(stream);
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  std::lock_guard guard(mutex);
  Stream& stream = stream_of(handle);
  if (cudaError_t error = check_host_may_observe(stream)) {
    return error;
  }
  return poll(stream.clock, stream.polls);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event_handle, unsigned flags) {
  std::lock_guard guard(mutex);
  Stream& stream = stream_of(handle);
  const Event& event = event_of(event_handle);
  if (stream.capture && flags == cudaEventWaitExternal) {
    return fail(cudaErrorNotSupported, "an external event in a graph");
  }
  if (!event.is_recorded) {
    return cudaSuccess;
  }
  if (stream.capture || event.capture) {
    return wait_in_capture(stream, event);
  }
  merge(stream.clock, event.clock);
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
  return give(handle, new Event{current_device});
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  delete &event_of(handle);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream_handle, unsigned flags) {
  std::lock_guard guard(mutex);
  Event& event = event_of(handle);
  const Stream& stream = stream_of(stream_handle);
  if (event.device != stream.device) {
    return fail(cudaErrorInvalidResourceHandle, "an event was recorded on another device's stream");
  }
  if (stream.capture && flags == cudaEventRecordExternal) {
    return fail(cudaErrorNotSupported, "an external event in a graph");
  }
  event.is_recorded = true;
  event.clock = stream.capture ? stream.captured_clock : stream.clock;
  event.capture = stream.capture;
  event.time = std::chrono::steady_clock::now();
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  if (cudaError_t error = begin_synchronisation()) {
    return error;
  }
  std::lock_guard guard(mutex);
  const Event& event = event_of(handle);
  if (cudaError_t error = check_host_may_observe(event)) {
    return error;
  }
  return wait_until(event.clock);
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  std::lock_guard guard(mutex);
  Event& event = event_of(handle);
  if (cudaError_t error = check_host_may_observe(event)) {
    return error;
  }
  return poll(event.clock, event.polls);
}

// The time is that between the two calls on the host.
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  std::lock_guard guard(mutex);
  for (const Event* event : {&event_of(start), &event_of(end)}) {
    if (event->capture) {
      return invalidate(*event->capture, cudaErrorCapturedEvent, "a captured event was timed");
    }
    if (!queues.has_reached(event->clock)) {
      return cudaErrorNotReady;
    }
  }
  std::chrono::duration<float, std::milli> elapsed = event_of(end).time - event_of(start).time;
  return give(ms, elapsed.count());
}

// The driver API has the same handles.

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return as_driver([&] { return cudaEventCreateWithFlags(event, flags); });
}

CUresult cuEventDestroy(CUevent event) {
  return as_driver([&] { return cudaEventDestroy(event); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return as_driver([&] { return cudaEventRecord(event, stream); });
}

CUresult cuEventQuery(CUevent event) {
  return as_driver([&] { return cudaEventQuery(event); });
}

CUresult cuEventSynchronize(CUevent event) {
  return as_driver([&] { return cudaEventSynchronize(event); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return as_driver([&] { return cudaStreamWaitEvent(stream, event, flags); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return as_driver([&] { return cudaStreamSynchronize(stream); });
}

}  // extern "C"
}  // namespace stand_in
