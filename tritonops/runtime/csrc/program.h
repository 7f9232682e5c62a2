// How to run a graph, as Python has said. See programs.py.
#pragma once
#include "backward.h"

namespace {

struct Step {
  enum Kind { REPLAY, FILL_VIEW, REGION, PYTHON } kind;
  std::vector<int> calls;  // that it stands for
  std::vector<int> inputs, scalars, results, stored, dead;
  std::vector<int64_t> targets;
  std::shared_ptr<Kernels> kernels;
  std::shared_ptr<const Derivative> derivative;
  Held function;

  explicit Step(py::handle given)
      : kind(Kind(field<int>(given, "kind"))), function(hold(given.attr("function"))) {
    using Numbers = std::vector<int>;
    calls = field<Numbers>(given, "calls"), inputs = field<Numbers>(given, "inputs");
    scalars = field<Numbers>(given, "scalars"), results = field<Numbers>(given, "results");
    stored = field<Numbers>(given, "stored"), targets = field<std::vector<int64_t>>(given, "targets");
    dead = field<Numbers>(given, "dead");
    if (kind == REGION) kernels = field<std::shared_ptr<Kernels>>(given, "kernels");
    if (py::object own = given.attr("backward"); !own.is_none())
      derivative = std::make_shared<Derivative>(own);
  }
};

struct Program {
  std::vector<Step> steps;
  std::vector<std::array<int, 3>> labels;  // a call, its label, and that if its region has no plan
  Held python;

  explicit Program(py::handle given) : labels(field<decltype(labels)>(given, "labels")), python(hold(given)) {
    for (auto step : given.attr("steps")) steps.emplace_back(step);
  }
};

struct SizedProgram {
  std::shared_ptr<const Program> program;
  int64_t bytes_saved, bytes_spared;
  SizedProgram(std::shared_ptr<const Program> general, const Integers& sizes)
      : program(std::move(general)), bytes_saved(sizes[0]), bytes_spared(sizes[1]) {}
};

// What to defer, and how to run it. `fuse_model` and `fusing` share one, and each fused function has its own.
struct Policy {
  Held teacher;
  bool is_greedy;  // it takes all calls, as one region
  c10::DeviceType device;
  Answers<Lesson, SizedLesson> lessons;
  Answers<Program, SizedProgram> programs;
};

// A graph with its operands numbered, and what Python is told of it.
class Numbering {
  const Graph& graph;
  Key wiring;

  int number(Operand& operand) {
    if (operand.number >= 0) return operand.number;
    if (!operand.maker)
      for (Operand* other : operands)
        if (!other->maker && other->tensor.is_same(operand.tensor) && other->edge == operand.edge) {
          twins.push_back(&operand);
          return operand.number = other->number;
        }
    operands.push_back(&operand);
    return operand.number = operands.size() - 1;
  }

 public:
  enum { DROPPED, BY_TENSOR, BY_NODE };
  c10::SmallVector<Operand*, 32> operands, twins;
  c10::SmallVector<Tensor, 32> promised;  // for each operand, so that none is dropped meanwhile
  c10::SmallVector<int, 32> held;
  c10::SmallVector<Number, 16> scalars;
  bool has_node_hooks = false, has_observers = false;

  // The `first` operands are numbered before those that the calls name, and the `last` after.
  explicit Numbering(const Graph& own, c10::ArrayRef<Operand*> first = {}, c10::ArrayRef<Operand*> last = {})
      : graph(own) {
    for (Operand* operand : first) operands.push_back(operand), operand->number = operands.size() - 1;
    for (auto& call : graph.calls) {
      for (auto& input : call->inputs) wiring.push_back(number(*input));
      for (auto& result : call->results) number(*result);
      scalars.append(call->scalars.begin(), call->scalars.end());
    }
    for (Operand* operand : last) wiring.push_back(number(*operand));
    for (Operand* operand : operands) {
      promised.push_back(operand->maker ? operand->promise() : Tensor());
      held.push_back(promised.back().defined() ? BY_TENSOR : DROPPED);
    }
    find_observers();
    keep_needed_calls();
    wiring.append({int64_t(first.size()), int64_t(last.size())});
    for (Operand* operand : first) {
      const Tensor& x = operand->tensor;
      wiring.push_back(int64_t(x.requires_grad()) << 48 | kind_of(x.scalar_type(), x.device(), x.dim()));
    }
    if (last.empty()) wiring.append(held.begin(), held.end());
    leading = first.size(), returned.assign(last.begin(), last.end());
  }

  void ask(const Demand& demand) {
    for (size_t n = 0; n < operands.size(); n++)
      if (demand.is_for_all ? held[n] : promised[n].unsafeGetTensorImpl() == demand.tensor)
        asked.push_back(n);
    reader = demand.reader;
    wiring.append(asked.begin(), asked.end());
    note(wiring, asked.size(), reader ? std::hash<c10::OperatorHandle>()(*reader) : 0);
  }

  ~Numbering() {
    for (auto* some : {&operands, &twins})
      for (Operand* operand : *some) operand->number = -1;
  }

  std::shared_ptr<const SizedProgram> program(Policy& policy) const {
    auto for_each_layout = [&](bool only_loose, auto visit) {
      for (size_t n = 0; n < operands.size(); n++)
        if (Operand& x = *operands[n]; x.maker && !only_loose) visit(x.layout->sizes, x.layout->strides);
        else if (!x.maker && (!only_loose || !returned.empty())) visit(x.tensor.sizes(), x.tensor.strides());
    };
    Key exact = wiring;
    for (auto& call : graph.calls) exact.push_back(call->sized->serial);
    // A lesson's serial tells the sizes of all that its call touches. No call need touch an argument.
    for_each_layout(true, [&](c10::IntArrayRef sizes, c10::IntArrayRef strides) {
      exact.append(sizes.begin(), sizes.end()), exact.append(strides.begin(), strides.end());
    });
    auto describe = [&](Key& key, Integers& integers) {
      key = wiring, key.push_back(epoch);
      for (auto& call : graph.calls) key.push_back(call->lesson().serial);
      for_each_layout(
          false, [&](c10::IntArrayRef sizes, c10::IntArrayRef strides) { append(integers, sizes, strides); });
      for (auto& scalar : scalars) integers.push_back(bits_of(scalar));
    };
    return policy.programs.find_exact(exact, describe, [&] { return teach(policy); });
  }

 private:
  size_t leading;
  std::vector<Operand*> returned;
  std::vector<int> asked;
  const c10::OperatorHandle* reader = nullptr;

  // A node that has hooks, or that more refers to than its tensors and this graph, needs its gradient.
  void find_observers() {
    c10::SmallVector<int, 32> references(operands.size());
    for (auto& call : graph.calls)
      if (call->node)
        for (size_t n = 0; n < call->inputs.size(); n++)
          if (auto& edge = call->fused_node().next_edge(n); edge.is_valid() && edge == call->inputs[n]->edge)
            references[call->inputs[n]->number]++;
    for (auto& call : graph.calls) {
      if (!call->node) continue;
      int64_t expected = 1;
      for (auto& result : call->results) {
        const Tensor& tensor = promised[result->number];
        expected += references[result->number] + (result->edge.function == call->node);
        expected += tensor.defined() && autograd::impl::grad_fn_unsafe(tensor) == call->node.get();
      }
      has_node_hooks |= !call->node->post_hooks().empty();
      if (call->node.use_count() <= expected && !has_hooks(*call->node)) continue;
      has_observers = call->is_observed = true;
      for (auto& result : call->results)
        if (result->edge.is_valid() && !held[result->number]) held[result->number] = BY_NODE;
    }
  }

  // A checkpoint's recomputation must make each call that forward saved for, even if it drops the result.
  void keep_needed_calls() {
    if (!graph.scope->checkpoint) return;
    c10::SmallVector<bool, 64> is_read(operands.size());
    for (auto& call : graph.calls | std::views::reverse) {
      auto is_used = [&](auto& result) { return held[result->number] || is_read[result->number]; };
      if (std::ranges::none_of(call->results, is_used)) {
        if (call->slot.need == Slot::NOTHING) continue;
        held[call->results[0]->number] = BY_NODE;
      }
      for (auto& input : call->inputs) is_read[input->number] = true;
    }
  }

  py::object teach(Policy& policy) const {
    auto numbers = [](auto& some) {
      Integers own;
      for (auto& operand : some) own.push_back(operand->number);
      return to_python(own);
    };
    py::list calls, specs, given;
    for (auto& call : graph.calls)
      calls.append(
          py::make_tuple(object_of(call->lesson().outcome), numbers(call->inputs), numbers(call->results)));
    for (Operand* x : operands) {
      Layout layout = x->maker ? *x->layout : Layout::of(x->tensor);
      layout.requires_grad = x->edge.is_valid();
      specs.append(to_python(layout));
    }
    for (auto& scalar : scalars) given.append(to_python(scalar));
    py::handle teacher = object_of(policy.teacher);
    if (!returned.empty()) return teacher.attr("capture")(calls, specs, given, leading, numbers(returned));
    return teacher.attr("program")(calls, specs, given, std::vector<int>(held.begin(), held.end()), asked,
                                   reader ? reader->operator_name().name : "");
  }
};

}  // namespace
