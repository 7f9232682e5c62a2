#include "thread_state.h"

#include "../launch/replay.h"
#include "barriers.h"

namespace tritonops {

namespace {

using ModeStack = c10::impl::TorchDispatchModeTLS;

StreamIsCapturing capture_test = nullptr;

struct StateFunctions {
  py::handle check_state;
  py::handle refusal_label;
  py::handle kind_of_mode;
};
StateFunctions state_functions;

struct ModeClass {
  ModeKind kind;
  PythonRef type;  // kept alive, since its address is the key
};
Cache<const ModeClass>& mode_classes = *new Cache<const ModeClass>;

PyObject* mode_at(int64_t depth) {
  return ModeStack::get_stack_at(depth)->ptr(getPyInterpreter());
}

ModeKind kind_of_mode_at(int64_t depth) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(mode_at(depth)));
  Key key{reinterpret_cast<intptr_t>(type)};
  if (auto known = mode_classes.find(key)) {
    return known->kind;
  }
  py::gil_scoped_acquire gil;
  PausedDynamo paused_dynamo;
  auto kind = static_cast<ModeKind>(state_functions.kind_of_mode(py::handle(type)).cast<int>());
  mode_classes.keep(key, std::make_shared<const ModeClass>(ModeClass{kind, retain(type)}));
  return kind;
}

bool has_unknown_keys() {
  using c10::DispatchKey;
  // A thread includes these always, or for any dispatch mode, or for us.
  constexpr c10::DispatchKeySet known({DispatchKey::BackendSelect, DispatchKey::ADInplaceOrView,
                                       DispatchKey::Python, DispatchKey::PythonTLSSnapshot, RECORDER,
                                       SUBSTITUTE});
  return (c10::impl::tls_local_dispatch_key_set().included_.raw_repr() & ~known.raw_repr()) != 0;
}

}  // namespace

// ---- Streams

c10::Stream current_stream(c10::Device device) {
  if (device.is_cpu()) {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

c10::Stream current_gpu_stream() {
  const auto* gpu = c10::impl::getDeviceGuardImpl(at::kCUDA);
  return gpu->getStream(gpu->getDevice());
}

void set_capture_test(StreamIsCapturing test) {
  capture_test = test;
}

bool is_capturing(c10::Stream stream) {
  bool is_default_stream = stream.id() == 0;  // No graph can capture that one.
  return !is_default_stream && capture_test && is_being_captured(capture_test, stream.native_handle());
}

void wait_for(c10::Stream waiter, c10::Stream other) {
  if (waiter == other) {
    return;
  }
  c10::Event done(other.device_type());
  done.record(other);
  done.block(waiter);
}

// ---- The thread's state

bool is_paused() {
  return c10::impl::tls_is_dispatch_key_excluded(PAUSED);
}

bool is_in_autograd_function() {
  // Besides inference mode, only such a forward turns forward-mode gradients off.
  return !c10::AutogradState::get_tls_state().get_fw_grad_mode() && !c10::InferenceMode::is_enabled();
}

size_t saving_hook_count() {
  return at::SavedTensorDefaultHooks::get_tls_state().stack.size();
}

bool has_active_saving_hooks() {
  const auto& hooks = at::SavedTensorDefaultHooks::get_tls_state();
  return !hooks.stack.empty() && !hooks.is_tracing;
}

ThreadState ThreadState::current() {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  ThreadState state{
      // Inference mode and the scope itself change these two keys, and neither makes another state.
      .included_keys = keys.included_.remove(c10::DispatchKey::ADInplaceOrView).add(RECORDER).raw_repr(),
      .backward_pass = autograd::get_current_graph_task_id(),
      // A tensor's `repr` excludes this key.
      .is_printing = keys.excluded_.has(c10::DispatchKey::FuncTorchDynamicLayerFrontMode),
      .is_paused = tritonops::is_paused(),
      .detects_anomalies = autograd::AnomalyMode::is_enabled(),
      .has_forward_level = autograd::ForwardADLevel::try_get_by_idx(0) != nullptr,
  };
  int64_t mode_count = ModeStack::stack_len();
  for (int64_t depth = 0; depth < mode_count; depth++) {
    state.modes = state.modes * 31 + reinterpret_cast<size_t>(mode_at(depth));
  }
  const auto& hooks = at::SavedTensorDefaultHooks::get_tls_state().stack;
  if (!hooks.empty()) {
    state.saving_hook = hooks.top().first.ptr(getPyInterpreter());
  }
  // We must not be the ones to initialise CUDA, since a later fork would then fail.
  if (is_cuda_in_use()) {
    c10::Stream stream = current_gpu_stream();
    state.stream = stream.id();
    state.in_cuda_graph = is_capturing(stream);
  }
  return state;
}

bool ThreadState::is_ordinary() const {
  return modes == 0 && !saving_hook && !is_paused && !detects_anomalies && !has_forward_level &&
         !has_unknown_keys() && sees_barriers();
}

void set_state_functions(py::object check_state, py::object refusal_label, py::object kind_of_mode) {
  state_functions = {check_state.release(), refusal_label.release(), kind_of_mode.release()};
}

ScopeState check_state() {
  py::object answer = state_functions.check_state(has_unknown_keys(), sees_barriers());
  return {
      .refusal = field<int>(answer, "refusal"),
      .checkpoint = retain(answer.attr("checkpoint")),
      .is_selective = field<bool>(answer, "is_selective"),
      .is_only_checkpoint = field<bool>(answer, "is_only_checkpoint"),
  };
}

int refusal_label() {
  py::gil_scoped_acquire gil;
  PausedDynamo paused_dynamo;
  return state_functions.refusal_label(has_unknown_keys(), sees_barriers()).cast<int>();
}

// ---- Dispatch modes

bool has_mode(ModeKind kind) {
  for (int64_t depth = 0; depth < ModeStack::stack_len(); depth++) {
    if (kind_of_mode_at(depth) == kind) {
      return true;
    }
  }
  return false;
}

void forget_modes() {
  mode_classes.clear();
}

HiddenModes::HiddenModes(std::initializer_list<ModeKind> kinds) {
  if (std::ranges::none_of(kinds, has_mode)) {
    return;
  }
  std::vector<std::shared_ptr<c10::impl::PyObject_TorchDispatchMode>> staying;
  for (int64_t depth = 0; depth < ModeStack::stack_len(); depth++) {
    if (!contains(kinds, kind_of_mode_at(depth))) {
      staying.push_back(ModeStack::get_stack_at(depth));
    }
  }
  before_ = ModeStack::get_state();
  ModeStack::set_state(ModeStack());
  for (const auto& mode : staying) {
    ModeStack::push_non_infra_mode_onto_stack(mode);
  }
}

HiddenModes::~HiddenModes() {
  if (before_) {
    ModeStack::set_state(std::move(*before_));
  }
}

}  // namespace tritonops
