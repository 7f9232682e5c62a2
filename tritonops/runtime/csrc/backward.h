// The gradients of results that were computed together. See stages.py.
//
// Each result that someone can hold has a node of its own, a *stage*, with the edges that it would
// have in eager. A stage only puts its gradient aside, unless someone observes a stage below it.
// Each has a *collector* that leads to its inputs and runs last, and the first to run launches one
// kernel for all that has been put aside.
#pragma once
#include "checkpoint.h"

namespace {

bool has_hooks(autograd::Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
         !node.pre_hooks().empty() || !node.post_hooks().empty();
}

const autograd::GraphTask::ExecInfo* due(autograd::Node* node) {
  auto* all = autograd::get_current_graph_task_exec_info();
  auto found = all->find(node);
  return found == all->end() ? nullptr : &found->second;
}

// As in a plain `backward()`, and not in `autograd.grad`.
bool runs_every_node() {
  auto* all = autograd::get_current_graph_task_exec_info();
  return !all || all->empty();
}

bool is_asked_for(autograd::Node* node) { return !runs_every_node() && due(node) && due(node)->captures_; }
bool is_needed(autograd::Node* node) {
  return runs_every_node() || (due(node) && due(node)->should_execute());
}

// Its *values* are a region's inputs, and then its results.
struct Derivative {
  using Checks = std::vector<std::pair<int, std::vector<int>>>;
  struct Stage {
    std::vector<int> own, inputs, earlier;  // results, and the inputs and results that they read directly
    std::vector<int> below;                 // all the values that its gradient reaches
    Checks checks;                          // each value that eager would save, and for whose gradients
    bool saves;
    bool is_root = false;  // all other stages lead to it, so it collects for itself
  };
  std::vector<Stage> stages;
  std::vector<int> saved, borrowed;  // the values that backward reads: as eager would, and not
  std::vector<int> weights;          // as eager would, and checked only by their stages
  std::shared_ptr<Kernels> kernels;
  Held python;

  explicit Derivative(py::handle given) : python(hold(given)) {
    using Numbers = std::vector<int>;
    saved = field<Numbers>(given, "saved"), borrowed = field<Numbers>(given, "copy_on_write");
    weights = field<Numbers>(given, "weights");
    if (py::object own = given.attr("kernels"); !own.is_none())
      kernels = own.cast<std::shared_ptr<Kernels>>();
    for (auto x : given.attr("nodes"))
      stages.push_back({field<Numbers>(x, "outputs"), field<Numbers>(x, "inputs"), field<Numbers>(x, "earlier"),
                        field<Numbers>(x, "reachable"), field<Checks>(x, "checks"), field<bool>(x, "saves")});
    auto is_first = [](auto& stage) { return stage.earlier.empty(); };
    if (std::count_if(stages.begin(), stages.end(), is_first) == 1)
      std::find_if(stages.begin(), stages.end(), is_first)->is_root = true;
  }
};

struct Saved {
  std::vector<autograd::SavedVariable> tensors;  // for each value, and then what the kernels kept
  std::vector<std::unique_ptr<Claim>> claims;
  std::map<size_t, Tensor>
      aliases_overriding_unpack;    // borrowed tensors of which a hook kept only another alias
  Held region;                      // under a checkpoint
  std::map<int, Tensors> unpacked;  // by backward pass, in which a checkpoint gives each only once
};

class Backward : public std::enable_shared_from_this<Backward> {
  struct Version {
    c10::VariableVersion counter{c10::VariableVersion::DISABLED};
    uint32_t at;
  };
  struct Pass {
    Tensors waiting, ready;
  };  // gradients of results, and of inputs
  std::shared_ptr<const Derivative> derivative;
  std::vector<Layout> layouts;  // of the inputs
  c10::SmallVector<Number, 4> scalars;
  // A stage reads only those below it, which it keeps alive.
  c10::SmallVector<std::pair<autograd::Node*, uint32_t>, 8> edges;
  std::vector<Version> versions;
  std::map<int, Pass> passes;
  std::shared_ptr<Saved> saving = make_pooled<Saved>();  // until the stages take it over
  size_t kept_count = 0;

  size_t count() const { return layouts.size(); }

  void save(size_t first, c10::ArrayRef<Operand*> values, size_t last) {
    saving->tensors.resize(values.size() + kept_count);
    for (int n : derivative->saved)
      if (first <= n && n < last)
        saving->tensors[n] = {n < count() ? values[n]->tensor : alias_of(values[n]->tensor), false};
    for (int n : derivative->weights)
      if (first <= n && n < last) {
        Tensor alias = alias_of(values[n]->tensor, false);
        if (!is_foreign(alias)) saving->claims.emplace_back(claim_for_alias(alias))->is_passive = true;
        saving->tensors[n] = {alias, false};
      }
    for (int n : derivative->borrowed)
      if (first <= n && n < last) borrow(n, values[n]->tensor);
  }

  void borrow(size_t place, const Tensor& tensor) {
    auto [alias, claim] = borrowed(tensor);
    int64_t owners = owner_count(alias);
    if (claim) claim->is_packed = has_saving_hooks();
    saving->claims.push_back(std::move(claim));
    saving->tensors[place] = {alias, false};
    // A write would move our alias to a copy, and leave the hook's behind.
    if (owner_count(alias) > owners) saving->aliases_overriding_unpack[place] = alias;
  }

  // What the kernels kept may lie in a result, which the user is free to write.
  void keep(size_t place, const Tensor& kept, c10::ArrayRef<Operand*> results) {
    for (Operand* result : results)
      if (kept.defined() && storage_of(result->tensor) == storage_of(kept)) return borrow(place, kept);
    saving->tensors[place] = {kept, false};
  }

  Tensors unpack(const std::shared_ptr<Saved>& saved) {
    if (!saved) return Tensors(edges.size() + kept_count);
    int pass = autograd::get_current_graph_task_id();
    bool is_shared = derivative->stages.size() > 1 && pass >= 0;
    if (Locked locked; is_shared && saved->unpacked.count(pass)) return saved->unpacked[pass];
    Tensors tensors;
    for (auto& each : saved->tensors) tensors.push_back(each.unpack());
    for (auto& [place, alias] : saved->aliases_overriding_unpack) tensors[place] = alias;
    if (!is_shared) return tensors;
    if (autograd::get_current_graph_task_keep_graph())
      autograd::Engine::get_default_engine().queue_callback([pass, weak = std::weak_ptr(saved)] {
        if (auto own = (Locked(), weak.lock())) Locked(), own->unpacked.erase(pass);
      });
    Locked locked;
    return saved->unpacked[pass] = tensors;
  }

  // If a checkpoint's recomputation did not have this region, it gave these and not the saved tensors.
  static Held recomputed_inputs(const std::shared_ptr<Saved>& saved) {
    if (!saved || !saved->region) return nullptr;
    py::gil_scoped_acquire gil;
    return hold(object_of(saved->region).attr("call_inputs"));
  }

  // For each value: those that are `wanted`, of which the results stop the gradient.
  Tensors pull_back(FusedNode& node, const Tensors& grads, const Integers& wanted,
                    const std::vector<int>& reach) {
    Tensors gradients(edges.size());
    if (wanted.empty()) return gradients;
    auto saved = std::static_pointer_cast<Saved>(std::atomic_load(&node.saved));
    Tensors tensors = unpack(saved);
    Held call_inputs = recomputed_inputs(saved);
    if (call_inputs) tensors = Tensors(tensors.size());
    Values values;
    for (size_t n = 0; n < count(); n++)
      values.push_back(tensors[n].defined() ? value_of(tensors[n]) : value_of(layouts[n]));
    for (auto& scalar : scalars) values.push_back(value_of(scalar));
    for (auto& grad : grads) values.push_back(value_of(grad));
    for (size_t n = count(); n < tensors.size(); n++) values.push_back(value_of(tensors[n]));
    c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
    Trusted reading;
    bool uses_kernels = derivative->kernels && !c10::GradMode::is_enabled() && !call_inputs && !is_paused();
    auto found = uses_kernels ? derivative->kernels->run(values, wanted) : std::nullopt;
    if (!found)
      found = in_python(at::ThreadLocalState(), [&] {
        py::cpp_function connect([&](int n, const Tensor& x) {
          bool is_alive =
              std::ranges::count(reach, n) || std::ranges::count(wanted, n) || edges[n].first == &node;
          return with_edge(x, is_alive ? Edge(edges[n].first->getptr(), edges[n].second) : Edge());
        });
        py::object by_pytorch = object_of(derivative->python).attr("by_pytorch");
        py::tuple given = py::make_tuple(to_python(values), to_python(wanted), connect);
        return unwrapped_each(call_inputs ? by_pytorch(*given, object_of(call_inputs)) : by_pytorch(*given));
      });
    for (size_t n = 0; n < wanted.size(); n++) gradients[wanted[n]] = std::move((*found)[n]);
    return gradients;
  }

  void require_unchanged(FusedNode& node, const Derivative::Stage& stage) {
    TORCH_CHECK(!stage.saves || std::atomic_load(&node.saved), autograd::ERR_BACKWARD_TWICE);
    // A lone stage has saved these values themselves, and may compute any gradient from them.
    auto is_wanted = [&](int n) { return derivative->stages.size() == 1 || is_needed(edges[n].first); };
    for (auto& [n, ends] : stage.checks)
      TORCH_CHECK(
          !versions[n].counter.enabled() || versions[n].counter.current_version() == versions[n].at ||
              std::ranges::none_of(ends, is_wanted),
          "one of the variables needed for gradient computation has been modified by an inplace operation: "
          "a tensor of fused calls is at version ",
          versions[n].counter.current_version(), "; expected version ", versions[n].at, " instead.");
  }

  static void add(Tensor& total, Tensor term) {
    if (term.defined()) total = total.defined() ? total + term : std::move(term);
  }

  Pass& present_pass() {
    Locked locked;
    Pass& pass = passes[autograd::get_current_graph_task_id()];
    pass.waiting.resize(edges.size() - count()), pass.ready.resize(count());
    return pass;
  }

  bool is_observed(FusedNode& node, const Derivative::Stage& stage) {
    // Under `create_graph`, a later pass may yet ask for an earlier result's gradient.
    if (c10::GradMode::is_enabled() || !node.post_hooks().empty()) return true;
    return std::any_of(stage.below.begin(), stage.below.end(), [&](int n) {
      return n >= count() && (has_hooks(*edges[n].first) || is_asked_for(edges[n].first));
    });
  }

  variable_list run_stage(FusedNode& node, const Derivative::Stage& stage, variable_list&& given) {
    require_unchanged(node, stage);
    Tensors grads(edges.size() - count());
    variable_list outputs(node.num_outputs());
    bool has_any = false, is_alone = derivative->stages.size() == 1;
    for (int n : stage.own) has_any |= (grads[n - count()] = std::move(given[edges[n].second])).defined();
    if (!is_alone && (stage.is_root || !is_observed(node, stage))) {
      Pass& pass = present_pass();
      for (int n : stage.own) pass.waiting[n - count()] = std::move(grads[n - count()]);
      return stage.is_root ? collect(node, stage) : outputs;
    }
    if (!has_any) return outputs;
    Integers wanted;
    for (auto* some : {&stage.inputs, &stage.earlier})
      for (int n : *some)
        if (n >= count() || is_needed(edges[n].first)) wanted.push_back(n);
    Tensors gradients = pull_back(node, grads, wanted, stage.below);
    auto& targets = is_alone ? stage.inputs : stage.earlier;
    for (size_t n = 0; n < targets.size(); n++) outputs[n] = std::move(gradients[targets[n]]);
    if (!is_alone)
      for (int n : stage.inputs) add(present_pass().ready[n], std::move(gradients[n]));
    return outputs;
  }

  variable_list collect(FusedNode& node, const Derivative::Stage& stage) {
    Pass& pass = present_pass();
    Tensors grads = std::exchange(pass.waiting, Tensors(pass.waiting.size()));
    variable_list outputs;
    Integers wanted;
    for (auto& each : derivative->stages)
      if (std::any_of(each.own.begin(), each.own.end(), [&](int n) { return grads[n - count()].defined(); }))
        for (int n : each.below)
          if (n < count() && is_needed(edges[n].first)) wanted.push_back(n);
    std::sort(wanted.begin(), wanted.end());
    wanted.erase(std::unique(wanted.begin(), wanted.end()), wanted.end());
    Tensors gradients = pull_back(node, grads, wanted, stage.below);
    for (int n : wanted) add(pass.ready[n], std::move(gradients[n]));
    for (int n : stage.inputs) outputs.push_back(std::move(pass.ready[n]));
    if (Locked locked;
        std::none_of(pass.ready.begin(), pass.ready.end(), [](auto& x) { return x.defined(); }))
      passes.erase(autograd::get_current_graph_task_id());
    return outputs;
  }

 public:
  // Before the launch, which may overwrite an input.
  Backward(std::shared_ptr<const Derivative> own, c10::ArrayRef<Operand*> values, size_t inputs,
           c10::ArrayRef<Number> numbers, Held region = nullptr)
      : derivative(std::move(own)), scalars(numbers.begin(), numbers.end()) {
    saving->region = std::move(region);
    layouts.reserve(inputs);
    for (size_t n = 0; n < inputs; n++) layouts.push_back(Layout::of(values[n]->tensor));
    for (auto* value : values) edges.emplace_back(value->edge.function.get(), value->edge.input_nr);
    save(0, values, inputs);
  }

  // After it, when the results have their tensors.
  void attach(c10::ArrayRef<Operand*> values, c10::ArrayRef<Tensor> kept) {
    auto node_of = [&](auto& stage) -> FusedNode& {
      return static_cast<FusedNode&>(*edges[stage.own[0]].first);
    };
    uint64_t earliest = UINT64_MAX;
    for (auto& stage : derivative->stages) earliest = std::min(earliest, node_of(stage).sequence_nr());
    bool has_hook = !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();  // then eager checks nothing
    versions.resize(values.size());
    for (auto& stage : derivative->stages) {
      FusedNode& node = node_of(stage);
      autograd::edge_list to_inputs, to_earlier;
      for (int n : stage.inputs) to_inputs.push_back(values[n]->edge);
      for (int n : stage.earlier) to_earlier.push_back(values[n]->edge);
      if (!stage.is_root && !stage.inputs.empty()) {
        NodePointer own = new_node<FusedNode>(&node, earliest - bool(earliest));
        auto& collector = static_cast<FusedNode&>(*own);
        collector.add_input_metadata(values[stage.own[0]]->tensor);  // for its device and stream
        collector.next_edges() = std::move(to_inputs), collector.saved = saving;
        collector.backward = [self = shared_from_this(), &stage](auto& node, auto&&) {
          return self->collect(node, stage);
        };
        to_earlier.emplace_back(std::move(own), 0);
      }
      node.next_edges() = std::move(to_earlier.empty() ? to_inputs : to_earlier), node.saved = saving;
      node.backward = [self = shared_from_this(), &stage](auto& node, auto&& grads) {
        return self->run_stage(node, stage, std::move(grads));
      };
      for (auto& [n, ends] : stage.checks)
        if (auto& counter = values[n]->tensor.unsafeGetTensorImpl()->version_counter();
            counter.enabled() && !has_hook)
          versions[n] = {counter, counter.current_version()};
    }
    auto handed_over = c10::make_scope_exit([&] { saving = nullptr; });
    kept_count = kept.size();
    save(count(), values, values.size());
    for (size_t n = 0; n < kept.size(); n++) keep(values.size() + n, kept[n], values.slice(count()));
  }
};

}  // namespace
