#include "python_calls.h"

namespace tritonops {

PythonFunctions python;

namespace {

// Each attempt at a call into Python can itself be struck by an interrupt.
constexpr int ATTEMPT_LIMIT = 100;

constexpr std::array DEFERRED_SIGNALS{SIGINT, SIGALRM, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2};

// Only the main thread runs Python's handlers, so this needs no lock.
struct SignalState {
  unsigned long main_thread = 0;
  py::handle get_handler;
  py::handle set_handler;
  py::handle deferring_handler;
  bool is_deferring = false;
  std::array<bool, NSIG> is_pending{};
};
SignalState signals;

// The reference is never given up, since these objects are in use until the process ends.
py::handle leaked_attribute(py::handle object, const char* name) {
  return py::object(object.attr(name)).release();
}

void defer_signal(int signal, py::handle /*frame*/) {
  bool was_pending = std::exchange(signals.is_pending[signal], true);
  if (was_pending && signal == SIGINT) {
    signals.is_pending[SIGINT] = false;
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw py::error_already_set();
  }
}

// Setting a handler first runs those that are due. If one raises, that was an interrupt too.
void set_signal_handler(int signal, py::handle handler) {
  for (int attempt = 0; attempt < ATTEMPT_LIMIT; attempt++) {
    if (PyObject* previous = PyObject_CallFunction(signals.set_handler.ptr(), "iO", signal, handler.ptr())) {
      Py_DECREF(previous);
      return;
    }
    PyErr_Clear();
    signals.is_pending[SIGINT] = true;
  }
}

}  // namespace

PythonRef retain(py::handle object) {
  if (!object || object.is_none()) {
    return nullptr;
  }
  auto release = [](PyObject* retained) {
    if (Py_IsInitialized()) {
      py::gil_scoped_acquire gil;
      Py_DECREF(retained);
    }
  };
  return PythonRef(object.inc_ref().ptr(), release);
}

py::handle object_of(const PythonRef& reference) {
  return reference ? reference.get() : Py_None;
}

py::object owned_or_throw(PyObject* result) {
  if (!result) {
    python_error error;
    error.persist();  // It may be raised again on another thread.
    throw std::move(error);
  }
  return py::reinterpret_steal<py::object>(result);
}

py::object wrapped(const Tensor& tensor) {
  return owned_or_throw(THPVariable_Wrap(tensor));
}

Tensor unwrapped(py::handle object) {
  return object.is_none() ? Tensor() : object.cast<Tensor>();
}

Tensors unwrapped_each(py::handle objects) {
  Tensors tensors;
  for (py::handle object : objects) {
    tensors.push_back(unwrapped(object));
  }
  return tensors;
}

void connect_to_python(py::handle functions) {
  python = {
      .tensor_spec = leaked_attribute(functions, "tensor_spec"),
      .set_eval_frame = leaked_attribute(functions, "set_eval_frame"),
      .recover = leaked_attribute(functions, "recover"),
      .is_cuda_initialized = leaked_attribute(functions, "is_cuda_initialized"),
      .dynamo_callback = leaked_attribute(functions, "dynamo_callback"),
  };
  // The public module, `signal`, wraps these functions in Python code.
  py::module_ signal = py::module_::import("_signal");
  signals.get_handler = leaked_attribute(signal, "getsignal");
  signals.set_handler = leaked_attribute(signal, "signal");
  signals.deferring_handler = py::cpp_function(defer_signal).release();
  py::object main_thread = py::module_::import("threading").attr("main_thread")();
  signals.main_thread = field<unsigned long>(main_thread, "ident");
}

void adopt_main_thread_after_fork() {
  signals.main_thread = PyThread_get_thread_ident();
}

DeferredSignals::DeferredSignals() {
  if (PyThread_get_thread_ident() != signals.main_thread || signals.is_deferring) {
    return;
  }
  if (PyErr_CheckSignals() != 0) {
    throw py::error_already_set();
  }
  for (int signal : DEFERRED_SIGNALS) {
    py::object handler = signals.get_handler(signal);
    if (PyCallable_Check(handler.ptr())) {
      usual_.push_back({signal, handler});
    }
  }
  for (const UsualHandler& usual : usual_) {
    set_signal_handler(usual.signal, signals.deferring_handler);
    signals.is_deferring = true;
  }
}

DeferredSignals::~DeferredSignals() {
  if (usual_.empty()) {
    return;
  }
  for (const UsualHandler& usual : usual_) {
    set_signal_handler(usual.signal, usual.handler);
  }
  signals.is_deferring = false;
  for (int signal : DEFERRED_SIGNALS) {
    if (std::exchange(signals.is_pending[signal], false)) {
      PyErr_SetInterruptEx(signal);
    }
  }
}

PausedDynamo::PausedDynamo() : callback_(python.set_eval_frame(py::none())) {}

PausedDynamo::~PausedDynamo() {
  Py_XDECREF(PyObject_CallOneArg(python.set_eval_frame.ptr(), callback_.ptr()));
}

bool is_dynamo_on() {
  return !owned_or_throw(PyObject_CallNoArgs(python.dynamo_callback.ptr())).is_none();
}

void recover_from_interrupt(const py::error_already_set& interrupt, bool had_modes) {
  for (int attempt = 0; attempt < ATTEMPT_LIMIT; attempt++) {
    PyObject* result = PyObject_CallFunction(python.recover.ptr(), "Oi", interrupt.value().ptr(), had_modes);
    if (result) {
      Py_DECREF(result);
      return;
    }
    PyErr_Clear();
  }
}

const at::ThreadLocalState& pristine_state() {
  static const at::ThreadLocalState* state = [] {
    at::ThreadLocalState* of_new_thread = nullptr;
    std::thread([&] { of_new_thread = new at::ThreadLocalState(); }).join();
    return of_new_thread;
  }();
  return *state;
}

}  // namespace tritonops
