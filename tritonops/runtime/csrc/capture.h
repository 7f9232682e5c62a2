// A fused function's graph, for Python to run in its own way: into `out=`, over lists or by chunks.
#pragma once
#include "scope.h"

namespace {

// Records a function's calls, and runs none if they make one graph. Gives its result, the graph's
// program, values and results' specs, and whether it has kept a tensor that it computed. Or else the result
// alone.
py::tuple capture(const std::shared_ptr<Place>& place, py::handle function, py::tuple args, py::dict kwargs,
                  py::function flatten, bool in_any_state) {
  c10::SmallVector<Tensor, 6> tensors;
  if (can_join_function() || is_dynamo_on() ||
      !take_arguments(tensors, place->policy->device, args.ptr(), kwargs.ptr()))
    return py::make_tuple(call(function.ptr(), args.ptr(), kwargs.ptr()));
  for (auto& tensor : tensors) Locked(), fulfil(tensor.unsafeGetTensorImpl());
  OpenScope own(place, in_any_state);
  Scope& scope = *own.scope;
  scope.arguments = tensors;
  py::object result = call(function.ptr(), args.ptr(), kwargs.ptr());
  py::object flat = flatten(result), program, structure = flat[py::int_(1)];
  Locked locked;
  GraphPointer graph =
      scope.graphs.empty() ? make_pooled<Graph>(own.scope, current_stream(at::kCPU)) : scope.graphs[0];
  py::list values;
  if (scope.is_whole && !scope.refusal && scope.graphs.size() <= 1) {
    std::deque<Operand> loose;
    std::vector<Operand*> first, last;
    auto as_input = [&](const Tensor& x) {
      Operand& input = loose.emplace_back();
      input.tensor = x, input.edge = autograd::impl::gradient_edge(x);
      return &input;
    };
    for (auto& tensor : tensors) first.push_back(as_input(tensor));
    bool is_capturable = true;
    for (auto& x : unwrapped_each(flat[py::int_(0)])) {
      Promise* promise = promise_of(x);
      is_capturable &= !promise || (whole(promise->graph) == graph &&
                                    promise->operand->edge == autograd::impl::gradient_edge(x));
      last.push_back(promise ? promise->operand : as_input(x));
    }
    for (auto& each : graph->calls)
      for (size_t n = 0; n < each->inputs.size(); n++)
        is_capturable &= !each->overwrites(n) || each->inputs[n]->memory().maker;
    Numbering numbering(*graph, first, last);
    // The caller may put other tensors in the arguments' places, which an alias such as `.data` would miss.
    for (Operand* other : c10::ArrayRef<Operand*>(numbering.operands).slice(first.size()))
      for (auto& tensor : tensors)
        is_capturable &= other->maker || storage_of(other->tensor) != storage_of(tensor);
    if (is_capturable && !numbering.has_observers) {
      program =
          py::reinterpret_borrow<py::object>(object_of(numbering.program(*scope.policy)->program->python));
      for (int n : program.attr("inputs").cast<std::vector<int>>())
        values.append(wrapped(with_edge(numbering.operands[n]->tensor, numbering.operands[n]->edge)));
      for (int n : program.attr("scalars").cast<std::vector<int>>())
        values.append(to_python(numbering.scalars[n]));
    }
  }
  if (!program) return own.run_all(), py::make_tuple(result);
  py::list specs;
  for (auto x : flat[py::int_(0)]) specs.append(to_python(Layout::of(unwrapped(x))));
  result = flat = py::object();
  bool keeps = false;
  for (auto& each : graph->calls)
    for (auto& operand : each->results) keeps |= !operand->promised.expired();
  if (keeps) own.run_all();
  return py::make_tuple(program, py::tuple(values), structure, specs, keeps);
}

}  // namespace
