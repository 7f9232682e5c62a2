// Invariant: a call is deferred only in its scope's thread-local state, and only if
// capture/safety/thread_state.py lists that state. In any other, PyTorch makes the call.
//
// The guards that hide our own work from the thread's modes and hooks are here too.
#pragma once
#include "../base/python_calls.h"
#include "../launch/native_plan.h"

namespace tritonops {

// ---- Streams

c10::Stream current_stream(c10::Device device);

// The current stream of the current GPU. Asking for it initialises CUDA.
c10::Stream current_gpu_stream();

// The driver's function, or null if it has none.
void set_capture_test(StreamIsCapturing test);

// Whether a CUDA graph is capturing the stream.
bool is_capturing(c10::Stream stream);

// Later work on `waiter` comes after what `other` has been given so far.
void wait_for(c10::Stream waiter, c10::Stream other);

// ---- The thread's state

bool is_paused();

// Whether the forward of an `autograd.Function` is running.
bool is_in_autograd_function();

// How many pairs of saved-tensor hooks are pushed, even if they are hidden.
size_t saving_hook_count();

// Whether autograd would now hand a tensor that it saves to a hook.
bool has_active_saving_hooks();

// The thread-local state that decides whether calls may be deferred, and may share a graph.
struct ThreadState {
  static ThreadState current();

  bool operator==(const ThreadState&) const = default;

  // Whether this, the thread's present state, is sure to pass `check_state` in thread_state.py. Keep
  // the two in step. It need not look for tracers, since each has a mode or a key.
  bool is_ordinary() const;

  uint64_t included_keys = 0;
  size_t modes = 0;        // a hash of the dispatch modes' addresses, or 0 if there are none
  int backward_pass = -1;  // the engine's number for it, which is negative outside any
  bool is_printing = false;
  bool is_paused = false;
  bool detects_anomalies = false;
  bool has_forward_level = false;
  PyObject* saving_hook = nullptr;  // the innermost pack hook
  c10::StreamId stream = 0;
  bool in_cuda_graph = false;
};

// What a thread's state allows a scope that opens in it. As `ScopeState` in thread_state.py.
struct ScopeState {
  int refusal = 0;                  // the report's label for why the scope defers nothing, or 0
  PythonRef checkpoint{};           // the run of a checkpointed function that the scope is part of
  bool is_selective = false;        // that checkpoint caches the results of some ops
  bool is_only_checkpoint = false;  // no other will recompute these calls
};

// Hands over the functions of thread_state.py that have these names.
void set_state_functions(py::object check_state, py::object refusal_label, py::object kind_of_mode);

// Asks Python about the present state. The caller has the GIL.
ScopeState check_state();

// The report's label for why nothing is deferred in the present state, or 0.
int refusal_label();

// ---- Dispatch modes and saved-tensor hooks

// As in thread_state.py.
enum class ModeKind { UNKNOWN, WATCHING, SELECTIVE_CHECKPOINT };

bool has_mode(ModeKind kind);

// For when the kind of some class of modes has changed.
void forget_modes();

// Takes dispatch modes of some kinds off the stack, for a block. By default only those stay that watch.
class HiddenModes : NonCopyable {
 public:
  explicit HiddenModes(std::initializer_list<ModeKind> kinds = {ModeKind::UNKNOWN,
                                                                ModeKind::SELECTIVE_CHECKPOINT});
  ~HiddenModes();

 private:
  std::optional<c10::impl::TorchDispatchModeTLS> before_;
};

// In its block, autograd saves tensors as if there were no saved-tensor hooks.
class HiddenSavingHooks : NonCopyable {
 public:
  HiddenSavingHooks() : was_hidden_(at::SavedTensorDefaultHooks::set_tracing(true)) {}
  ~HiddenSavingHooks() { at::SavedTensorDefaultHooks::set_tracing(was_hidden_); }

 private:
  bool was_hidden_;
};

}  // namespace tritonops
