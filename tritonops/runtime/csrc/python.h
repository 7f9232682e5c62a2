// Calls into Python, which leave the thread as they found it however they end.
#pragma once
#include "pytorch.h"

namespace {

// A Python object that any thread may drop.
using Held = std::shared_ptr<PyObject>;

Held hold(py::handle object) {
  if (!object || object.is_none()) return nullptr;
  return Held(object.inc_ref().ptr(), [](PyObject* held) {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    Py_DECREF(held);
  });
}

py::handle object_of(const Held& held) { return held ? held.get() : Py_None; }

PyObject* checked(PyObject* object) {
  if (object) return object;
  python_error error;
  error.persist();  // it may be raised again on another thread
  throw error;
}

py::object wrapped(const Tensor& tensor) {
  return py::reinterpret_steal<py::object>(checked(THPVariable_Wrap(tensor)));
}
Tensor unwrapped(py::handle object) { return object.is_none() ? Tensor() : object.cast<Tensor>(); }

Tensors unwrapped_each(py::handle objects) {
  Tensors tensors;
  for (auto object : objects) tensors.push_back(unwrapped(object));
  return tensors;
}

template <class Field> Field field(py::handle object, const char* name) {
  return object.attr(name).cast<Field>();
}

// What native/module.py hands over when it loads this module.
struct {
  py::handle tensor_spec, set_eval_frame, recover, is_cuda_initialized, dynamo_callback;
  py::handle get_signal, set_signal, note_signal;
  unsigned long main_thread;
} python;

// PyTorch's tracers abort the process if an exception strikes in the wrong place. So Python's signal
// handlers wait for the end of the block. A second Ctrl-C does not.
class HeldSignals {
  static constexpr int SIGNALS[] = {SIGINT, SIGALRM, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2};
  static inline bool is_held, has_come[NSIG];  // only the main thread runs Python's handlers
  c10::SmallVector<std::pair<int, py::object>, 2> usual;

  // Setting a handler first runs those that are due. If one raises, that was an interrupt too.
  static void set_handler(int signal, py::handle handler) {
    for (int attempt = 0; attempt < 100; attempt++) {
      if (py::reinterpret_steal<py::object>(
              PyObject_CallFunction(python.set_signal.ptr(), "iO", signal, handler.ptr())))
        return;
      PyErr_Clear(), has_come[SIGINT] = true;
    }
  }

 public:
  static void note(int signal, py::handle) {
    if (!std::exchange(has_come[signal], true) || signal != SIGINT) return;
    has_come[SIGINT] = false, PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw py::error_already_set();
  }

  HeldSignals() {
    if (PyThread_get_thread_ident() != python.main_thread || is_held) return;
    if (PyErr_CheckSignals()) throw py::error_already_set();
    for (int signal : SIGNALS)
      if (py::object handler = python.get_signal(signal); PyCallable_Check(handler.ptr()))
        usual.emplace_back(signal, handler);
    for (auto& [signal, handler] : usual) set_handler(signal, python.note_signal), is_held = true;
  }

  ~HeldSignals() {
    if (usual.empty()) return;
    for (auto& [signal, handler] : usual) set_handler(signal, handler);
    is_held = false;
    for (int signal : SIGNALS)
      if (std::exchange(has_come[signal], false)) PyErr_SetInterruptEx(signal);
  }
};

// Dynamo would compile our own Python, when that is called from within a compiled function.
class PausedDynamo {
  py::object callback = python.set_eval_frame(py::none());

 public:
  ~PausedDynamo() { Py_XDECREF(PyObject_CallOneArg(python.set_eval_frame.ptr(), callback.ptr())); }
};

// `body` runs with the GIL, in the given state.
template <class Body> auto in_python(const at::ThreadLocalState& state, Body body) {
  py::gil_scoped_acquire gil;
  bool has_modes = c10::impl::TorchDispatchModeTLS::stack_len();
  at::ThreadLocalStateGuard restored(state);
  PausedDynamo paused;
  HeldSignals held;
  try {
    return body();
  } catch (py::error_already_set& error) {
    if (error.matches(PyExc_Exception)) throw;
    // An interrupt can strike between a context manager's halves. It can strike this call too.
    for (int attempt = 0; attempt < 100; attempt++) {
      PyObject* done = PyObject_CallFunction(python.recover.ptr(), "Oi", error.value().ptr(), has_modes);
      if (done) {
        Py_DECREF(done);
        break;
      }
      PyErr_Clear();
    }
    throw;
  }
}

// That of a new thread: no modes, no hooks and no autocast.
const at::ThreadLocalState& pristine_state() {
  static const auto* state = [] {
    at::ThreadLocalState* made;
    std::thread([&] { made = new at::ThreadLocalState(); }).join();
    return made;
  }();
  return *state;
}

// For an answer that will be kept. Ctrl-C also stops a compiler, whose failure must not be kept.
template <class Body> auto ask_python(Body body) {
  auto answer = in_python(pristine_state(), body);
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw py::error_already_set();
  return answer;
}

}  // namespace
