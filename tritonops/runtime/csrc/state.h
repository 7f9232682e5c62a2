// The thread-local state that a call is made in, and guards that hide our own work from it.
//
// Invariant: a call is deferred only in its scope's state, and only if thread_state.py lists that state.
#pragma once
#include "route.h"

namespace {

using Modes = c10::impl::TorchDispatchModeTLS;

// What recorder/safety/thread_state.py hands over.
struct {
  py::handle judge, refusal_label, kind_of_mode;
} python_state;

IsCapturing stream_is_capturing;
std::atomic<bool> is_cuda_initialized;  // which asking for a stream must not cause, or a fork would fail
bool sees_barriers();

c10::Stream current_stream(c10::Device device) {
  if (device.is_cpu()) return c10::Stream(c10::Stream::DEFAULT, device);
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

bool is_capturing(c10::Stream stream) {
  int status = 0;
  return stream.id() && stream_is_capturing &&
         (stream_is_capturing(stream.native_handle(), &status) || status);
}

// Later work on `waiter` comes after what `other` has been given so far.
void wait_for(c10::Stream waiter, c10::Stream other) {
  if (waiter == other) return;
  c10::Event done(other.device_type());
  done.record(other);
  done.block(waiter);
}

bool is_paused() { return c10::impl::tls_is_dispatch_key_excluded(PAUSED); }

// Only an `autograd.Function` turns forward mode off, while its forward runs.
bool is_in_function() {
  return !c10::AutogradState::get_tls_state().get_fw_grad_mode() && !c10::InferenceMode::is_enabled();
}

bool has_saving_hooks() {
  auto& hooks = at::SavedTensorDefaultHooks::get_tls_state();
  return !hooks.stack.empty() && !hooks.is_tracing;
}

// The dispatch keys that a thread includes for us, or always, or for any dispatch mode.
bool has_unknown_keys() {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet known({DispatchKey::BackendSelect, DispatchKey::ADInplaceOrView,
                                       DispatchKey::Python, DispatchKey::PythonTLSSnapshot, RECORDER,
                                       SUBSTITUTE});
  return c10::impl::tls_local_dispatch_key_set().included_.raw_repr() & ~known.raw_repr();
}

struct Surroundings {
  uint64_t keys = c10::impl::tls_local_dispatch_key_set()
                      .included_.remove(c10::DispatchKey::ADInplaceOrView)
                      .add(RECORDER)
                      .raw_repr();
  size_t modes = 0;  // a hash of the dispatch modes' addresses
  int backward_pass = autograd::get_current_graph_task_id();
  bool is_printing = c10::impl::tls_is_dispatch_key_excluded(
      c10::DispatchKey::FuncTorchDynamicLayerFrontMode);  // as `repr` does
  bool paused = is_paused();
  bool detects_anomalies = autograd::AnomalyMode::is_enabled();
  bool has_forward_level = bool(autograd::ForwardADLevel::try_get_by_idx(0));
  PyObject* saving_hook = nullptr;
  c10::StreamId stream = 0;
  bool is_captured = false;

  Surroundings() {
    for (int64_t n = 0, count = Modes::stack_len(); n < count; n++) {
      modes = modes * 31 + size_t(Modes::get_stack_at(n)->ptr(getPyInterpreter()));
    }
    if (auto& hooks = at::SavedTensorDefaultHooks::get_tls_state().stack; !hooks.empty()) {
      saving_hook = hooks.top().first.ptr(getPyInterpreter());
    }
    if (!is_cuda_initialized) return;
    auto* gpu = c10::impl::getDeviceGuardImpl(at::kCUDA);
    c10::Stream current = gpu->getStream(gpu->getDevice());
    stream = current.id();
    is_captured = is_capturing(current);
  }

  bool operator==(const Surroundings&) const = default;

  // Whether this, the thread's present state, is sure to pass `_refusal` in thread_state.py. Keep the two in
  // step. Each tracer has a mode or a key.
  bool is_ordinary() const {
    return !modes && !saving_hook && !paused && !detects_anomalies && !has_forward_level &&
           !has_unknown_keys() && sees_barriers();
  }
};

// As `ModeKind` in thread_state.py.
enum class ModeKind { UNKNOWN, WATCHING, SELECTIVE_CHECKPOINT };

auto& mode_kinds = *new Table<const std::pair<ModeKind, Held>>;  // by class, which each keeps alive

ModeKind kind_of_mode(int64_t place_in_stack) {
  auto* type = (PyObject*)Py_TYPE(Modes::get_stack_at(place_in_stack)->ptr(getPyInterpreter()));
  Key key{intptr_t(type)};
  if (auto known = mode_kinds.find(key)) return known->first;
  py::gil_scoped_acquire gil;
  PausedDynamo paused;
  auto kind = ModeKind(python_state.kind_of_mode(py::handle(type)).cast<int>());
  mode_kinds.keep(key, std::make_shared<const std::pair<ModeKind, Held>>(kind, hold(type)));
  return kind;
}

bool has_mode(ModeKind kind) {
  for (int64_t n = 0; n < Modes::stack_len(); n++) {
    if (kind_of_mode(n) == kind) return true;
  }
  return false;
}

// Takes dispatch modes of some kinds off the stack, for a block. By default only those stay that watch.
class HiddenModes {
  std::optional<Modes> before;

 public:
  explicit HiddenModes(std::initializer_list<ModeKind> kinds = {ModeKind::UNKNOWN,
                                                                ModeKind::SELECTIVE_CHECKPOINT}) {
    if (std::ranges::none_of(kinds, has_mode)) return;
    std::vector<std::shared_ptr<c10::impl::PyObject_TorchDispatchMode>> staying;
    for (int64_t n = 0; n < Modes::stack_len(); n++) {
      if (!std::ranges::count(kinds, kind_of_mode(n))) staying.push_back(Modes::get_stack_at(n));
    }
    before = Modes::get_state();
    Modes::set_state(Modes());
    for (auto& mode : staying) Modes::push_non_infra_mode_onto_stack(mode);
  }
  ~HiddenModes() {
    if (before) Modes::set_state(std::move(*before));
  }
};

// In a block, autograd saves tensors as if there were no saved-tensor hooks.
class HiddenSavingHooks {
  bool before = at::SavedTensorDefaultHooks::set_tracing(true);

 public:
  ~HiddenSavingHooks() { at::SavedTensorDefaultHooks::set_tracing(before); }
};

}  // namespace
