// Python objects in C++, and calls into Python that leave the thread as they found it.
#pragma once
#include "types.h"

namespace tritonops {

// A reference to a Python object that any thread may drop, with or without the GIL. Null is None.
using PythonRef = std::shared_ptr<PyObject>;

PythonRef retain(py::handle object);
py::handle object_of(const PythonRef& reference);

// For the result of a function of Python's C API. Throws Python's error if it is null.
py::object owned_or_throw(PyObject* result);

py::object wrapped(const Tensor& tensor);

// None becomes an undefined tensor.
Tensor unwrapped(py::handle object);
Tensors unwrapped_each(py::handle objects);

// An attribute of a Python object. An enum of ours is read from an `IntEnum` with the same values.
template <class Field>
Field field(py::handle object, const char* name) {
  if constexpr (std::is_enum_v<Field> && !std::is_same_v<Field, at::ScalarType>) {
    return static_cast<Field>(object.attr(name).cast<int>());
  } else {
    return object.attr(name).cast<Field>();
  }
}

// An attribute that is a sequence of records, each of which `read` converts.
template <class Read>
auto list_field(py::handle object, const char* name, Read read) {
  std::vector<decltype(read(object))> records;
  for (py::handle item : object.attr(name)) {
    records.push_back(read(item));
  }
  return records;
}

// Python hands over the addresses of C functions and of counters as integers.
template <class Pointer>
Pointer address_field(py::handle object, const char* name) {
  return reinterpret_cast<Pointer>(field<intptr_t>(object, name));
}

template <class State>
State& state_in(PyObject* capsule) {
  return *static_cast<State*>(PyCapsule_GetPointer(capsule, nullptr));
}

// Its first argument is a capsule, which `state_in` opens.
using FastFunction = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);

// A Python function that owns some state, and has none of pybind11's cost for each call.
template <FastFunction FUNCTION, class State>
py::object fast_function(const char* name, std::unique_ptr<State> state) {
  // Python takes every kind of function under one type. A cast by way of this one raises no warning.
  using AnyFunction = void (*)();
  static PyMethodDef method{name, reinterpret_cast<PyCFunction>(reinterpret_cast<AnyFunction>(FUNCTION)),
                            METH_FASTCALL, nullptr};
  py::capsule capsule(state.release(), nullptr, [](PyObject* self) { delete &state_in<State>(self); });
  return owned_or_throw(PyCFunction_New(&method, capsule.ptr()));
}

// As `PythonFunctions` in native/module.py, which hands them over when it loads this module.
struct PythonFunctions {
  py::handle tensor_spec;
  py::handle set_eval_frame;
  py::handle recover;
  py::handle is_cuda_initialized;
  py::handle dynamo_callback;
};
extern PythonFunctions python;

void connect_to_python(py::handle functions);

// After a fork, the thread that forked is the one that runs Python's signal handlers.
void adopt_main_thread_after_fork();

// PyTorch's tracers abort the process if an exception strikes in the wrong place. So Python's signal
// handlers wait for the end of this guard's block. A second Ctrl-C does not wait.
class DeferredSignals : NonCopyable {
 public:
  DeferredSignals();
  ~DeferredSignals();

 private:
  struct UsualHandler {
    int signal;
    py::object handler;
  };
  c10::SmallVector<UsualHandler, 2> usual_;
};

// Dynamo would compile our own Python, when that is called from within a compiled function.
class PausedDynamo : NonCopyable {
 public:
  PausedDynamo();
  ~PausedDynamo();

 private:
  py::object callback_;
};

bool is_dynamo_on();

// An interrupt can strike between the halves of a context manager. This ends those that it left open.
void recover_from_interrupt(const py::error_already_set& interrupt, bool had_modes);

// Runs `body` with the GIL, in the given state. However it ends, the thread's state is restored.
template <class Body>
auto in_python(const at::ThreadLocalState& state, const Body& body) {
  py::gil_scoped_acquire gil;
  bool had_modes = c10::impl::TorchDispatchModeTLS::stack_len() > 0;
  at::ThreadLocalStateGuard in_state(state);
  PausedDynamo paused_dynamo;
  DeferredSignals deferred_signals;
  try {
    return body();
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) {
      recover_from_interrupt(error, had_modes);
    }
    throw;
  }
}

// The state of a new thread: no modes, no hooks and no autocast.
const at::ThreadLocalState& pristine_state();

// Runs `body` for an answer that will be cached. Ctrl-C also stops a compiler that `body` has
// started, and that failure must not be cached, so a signal that has come meanwhile is raised here.
template <class Body>
auto ask_python(const Body& body) {
  auto answer = in_python(pristine_state(), body);
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) {
    throw py::error_already_set();
  }
  return answer;
}

}  // namespace tritonops
