// Direct calls of an op, replayed with no Python. One that needs a closer look, or would fail, is a miss.
#pragma once
#include "lists.h"
#include "scope.h"

namespace {

struct FastPath {
  Table<Route> routes;
  bool knows_members = false;  // it is a list op's, and has been taught lists of one
  size_t last_joined = 0;      // a hash, so that a list is kept once it has stopped changing

  static bool describe(Guards& guards, PyObject* values, PyObject* options) {
    if (c10::impl::TorchDispatchModeTLS::stack_len() || !guards.add(values, false)) return false;
    size_t count = guards.values.size();
    if (!guards.add(options, true)) return false;
    return guards.values.resize(count), true;
  }
};

PyObject* to_python(const Result& result, const Values& values) {
  if (result.kind == 'v') return checked(THPVariable_Wrap(*values[result.value].tensor));
  if (result.kind == 'n') Py_RETURN_NONE;
  auto sequence = py::reinterpret_steal<py::object>(
      checked((result.kind == 't' ? PyTuple_New : PyList_New)(result.items.size())));
  for (size_t n = 0; n < result.items.size(); n++)
    PySequence_Fast_ITEMS(sequence.ptr())[n] = to_python(result.items[n], values);
  return sequence.release().ptr();
}

// As `Differentiated` in dispatch/gradients.py. The results are made before it is applied.
struct Differentiated : torch::autograd::Function<Differentiated> {
  struct Call : torch::CustomClassHolder {
    Held op, options;
    std::vector<Held> others;  // the values, or null for a tensor
    bool fills_grads;
    variable_list results;
  };

  static variable_list forward(torch::autograd::AutogradContext* context, at::TensorList tensors,
                               c10::intrusive_ptr<Call> call) {
    variable_list results = std::move(call->results);
    context->set_materialize_grads(call->fills_grads);
    context->save_for_backward(tensors.vec());
    context->saved_data["call"] = c10::IValue::make_capsule(std::move(call));
    return results;
  }

  static variable_list backward(torch::autograd::AutogradContext* context, variable_list grads) {
    auto call = c10::static_intrusive_pointer_cast<Call>(context->saved_data["call"].toCapsule());
    variable_list saved = context->get_saved_variables(), found;
    py::gil_scoped_acquire gil;
    py::list values, given, needs;
    size_t next = 0;
    for (auto& other : call->others) {
      needs.append(!other && context->needs_input_grad(next));
      values.append(other ? py::reinterpret_borrow<py::object>(other.get()) : wrapped(saved[next++]));
    }
    for (auto& grad : grads) given.append(wrapped(grad));
    auto gradients = py::reinterpret_steal<py::list>(
        checked(PyObject_CallMethod(call->op.get(), "backward", "OOOO", py::tuple(values).ptr(),
                                    call->options.get(), py::tuple(given).ptr(), needs.ptr())));
    for (size_t n = 0; n < call->others.size(); n++)
      if (!call->others[n])
        found.push_back(gradients[n].is_none() ? Tensor() : THPVariable_Unpack(gradients[n].ptr()));
    return found.emplace_back(), found;
  }
};

void track(const std::shared_ptr<Route>& route, PyObject* op, PyObject* options, Values& values, size_t count,
           variable_list& results) {
  auto call = c10::make_intrusive<Differentiated::Call>();
  call->op = hold(op), call->options = hold(options), call->fills_grads = route->fills_grads;
  static const Held none(Py_None, [](PyObject*) {});
  c10::SmallVector<Tensor, 6> tensors;
  for (size_t n = 0; n < count; n++) {
    if (values[n].tensor) tensors.push_back(*values[n].tensor);
    call->others.push_back(values[n].tensor              ? nullptr
                           : values[n].object == Py_None ? none
                                                         : hold(values[n].object));
  }
  auto places = route->result.kind == 'v' ? c10::ArrayRef(route->result) : c10::ArrayRef(route->result.items);
  for (auto& place : places) call->results.push_back(*values[place.value].tensor);
  results = Differentiated::apply(at::TensorList(tensors), std::move(call));
  for (size_t n = 0; n < places.size(); n++) values[places[n].value].tensor = &results[n];
}

// fast_path(op, values, options): the results, or NotImplemented for a miss.
PyObject* call_fast_path(PyObject* capsule, PyObject* const* args, Py_ssize_t) {
  HANDLE_TH_ERRORS
  FastPath& fast_path = *(FastPath*)PyCapsule_GetPointer(capsule, nullptr);
  Guards guards;
  // There it gives way to PyTorch's op. A look at its tensors would run what has been deferred.
  if (is_in_fused_function()) Py_RETURN_NOTIMPLEMENTED;
  if (!fast_path.describe(guards, args[1], args[2])) Py_RETURN_NOTIMPLEMENTED;
  auto route = fast_path.routes.find(guards.key);
  if (!route && fast_path.knows_members) {
    route = route_by_members(fast_path.routes, args[1], args[2], guards.values.size());
    size_t hash = KeyHash()(guards.key);
    if (route && std::exchange(fast_path.last_joined, hash) == hash) fast_path.routes.keep(guards.key, route);
  }
  if (!route) Py_RETURN_NOTIMPLEMENTED;
  if (route->is_refusal) {
    static PyObject* fall_back = PyUnicode_InternFromString("fall_back");
    c10::impl::IncludeDispatchKeyGuard substituting(route->substitutes ? c10::DispatchKeySet(SUBSTITUTE)
                                                                       : c10::DispatchKeySet());
    return PyObject_VectorcallMethod(fall_back, args, 3, nullptr);
  }
  c10::SmallVector<Tensor, 4> made;
  variable_list tracked;
  size_t count = guards.values.size();
  if (!replay(*route, guards.values, made, true)) Py_RETURN_NOTIMPLEMENTED;
  if (route->has_gradient) track(route, args[0], args[2], guards.values, count, tracked);
  return to_python(route->result, guards.values);
  END_HANDLE_TH_ERRORS
}

FastPath& fast_path_of(py::handle function) {
  return *(FastPath*)PyCapsule_GetPointer(PyCFunction_GET_SELF(function.ptr()), nullptr);
}

}  // namespace
