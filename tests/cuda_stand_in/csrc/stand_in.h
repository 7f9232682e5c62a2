// As much of CUDA's runtime and driver as PyTorch and Triton call. This is what its files share.
//
// One mutex guards all state, and queued work runs with it held, on the thread that waits for it.
// That thread may hold the GIL or an allocator's lock, so work never calls Python or CUDA.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

namespace stand_in {

constexpr int DEVICES = 2;
extern std::mutex mutex;

// devices.cpp

extern thread_local int current_device;
extern thread_local bool has_context;  // a new thread has none until the runtime gives it one

// Prints the reason, and returns the error, which cudaGetLastError will then give.
cudaError_t fail(cudaError_t error, const char* reason);

// Makes a runtime call for the driver API, which leaves the runtime's last error alone.
CUresult as_driver(const std::function<cudaError_t()>& call);

// Fills an out parameter, unless it is null.
template <class Out, class Value>
cudaError_t give(Out* out, Value value) {
  if (out) {
    *out = Out(value);
  }
  return cudaSuccess;
}

// queues.cpp

using Work = std::function<cudaError_t()>;

// A vector clock: for each stream's id, how many of its tasks come before some point.
using Clock = std::map<int, size_t>;

void merge(Clock& into, const Clock& other);

// A queue of tasks for each stream. The devices have one such set, and so has each graph.
class Queues {
 public:
  // Adds a task that follows all of `clock`, and moves `clock` past it.
  void push(int stream, Clock& clock, Work work);
  // Runs a stream's oldest task if its queue is full.
  void make_room(int stream);
  // Runs what comes before `goal`, in the order that the seed picks.
  void run_until(const Clock& goal);
  bool has_reached(const Clock& goal);
  Clock end() const;
  // The first error of a task since the last call.
  cudaError_t take_fault();

 private:
  struct Task {
    Clock after;
    Work work;
  };
  struct Queue {
    size_t finished = 0;
    std::deque<Task> pending;
  };

  void advance(int stream, size_t count);

  std::map<int, Queue> queues_;
  cudaError_t fault_ = cudaSuccess;
};

// streams.cpp

struct Capture;

struct Stream {
  int id;
  int device;
  Clock clock;                       // what its next task follows
  std::shared_ptr<Capture> capture;  // if it is being captured
  Clock captured_clock;              // the same as `clock`, among the capture's tasks
  int polls = 0;

  bool is_default() const { return id < DEVICES; }
};

struct Event {
  int device;
  Clock clock;
  std::shared_ptr<Capture> capture;  // if it was last recorded in one, whose tasks `clock` counts
  std::chrono::steady_clock::time_point time;
  bool is_recorded = false;
  int polls = 0;
};

// A null handle is the device's default stream.
Stream& stream_of(cudaStream_t handle, int device = current_device);
cudaError_t enqueue(Stream& stream, Work work);
// Runs what a stream has queued, and reports any fault.
cudaError_t finish(Stream& stream);
// Runs what a device has queued, and leaves any fault to the next synchronisation.
void drain(int device);

// graphs.cpp

struct Capture {
  unsigned long long id;
  Stream* origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  Queues* graph;
  std::map<int, Stream*> streams;  // the origin, and those that joined
  bool is_invalidated = false;
  bool has_ended = false;
};

// As `fail`, and the capture can then only be ended.
cudaError_t invalidate(Capture& capture, cudaError_t error, const char* reason);
// Fails if a capture forbids this thread what CUDA names "potentially unsafe" calls.
cudaError_t check_unsafe_call(const char* reason);
// Fails if any of the device's streams is being captured, whatever the mode.
cudaError_t check_no_capture(int device, const char* reason);
cudaError_t wait_in_capture(Stream& stream, const Event& event);

// memory.cpp

constexpr int PINNED = -1;
constexpr int PAGEABLE = -2;

struct Allocation {
  size_t size;
  int place;  // a device, or PINNED
};

extern std::map<uintptr_t, Allocation>& allocations;

// A device, PINNED or PAGEABLE.
int place_of(const void* pointer);

}  // namespace stand_in
