#include "recording.h"

#include "executor.h"
#include "program.h"

namespace tritonops {

namespace {

// In a model, a graph takes no more calls once it has this many since its last matmul.
constexpr size_t CALLS_SINCE_MATMUL_LIMIT = 64;
// A graph of this many calls ends where a matmul's result is read, and one of twice as many anywhere.
constexpr size_t LONG_GRAPH = 192;
constexpr size_t FUSED_FUNCTION_CALL_LIMIT = 4000;
// A scope that has this many graphs runs its oldest.
constexpr size_t GRAPH_LIMIT = 16;

// Whether the user holds a result of the graph, other than `except`, that lies in `owner`'s memory.
bool has_live_result_in(const Graph& graph, const Operand& owner, const Operand* except = nullptr) {
  for (const auto& call : graph.calls) {
    for (const OperandPointer& result : call->results) {
      if (result.get() != except && &result->memory_owner() == &owner && !result->user_tensor.expired()) {
        return true;
      }
    }
  }
  return false;
}

// To save a view is to save what it is a view of.
void mark_saved(Operand& operand) {
  operand.is_saved = true;
  if (operand.producer && operand.producer->metadata().is_view && operand.source) {
    mark_saved(*operand.source);
  }
}

// Advances PyTorch's generator of the device, with no launch.
uint64_t next_random_bits(c10::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  std::lock_guard guard(generator.mutex());
  if (device.is_cpu()) {
    return generator.get<at::CPUGeneratorImpl>()->random64();
  }
  uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);  // Philox's offset must be a multiple of 4.
  return generator.current_seed() * 0x9e3779b97f4a7c15 + offset;
}

// A random op's key is the sum of these two. See compiler/passes/randomness.py.
struct RandomKey {
  Tensor on_device;
  Tensor on_host;
};

// The key is made on the host, which costs no launch. But a CUDA graph would replay that key, so
// during a capture the device makes it.
RandomKey new_random_key(c10::Device device) {
  static auto& zeros = *new std::unordered_map<c10::Device, Tensor>;
  constexpr int64_t LOWEST_KEY = int64_t{1} << 52;
  c10::InferenceMode outside_inference(false);
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  HiddenModes hidden_modes;
  auto on_host = [](int64_t number) { return at::detail::scalar_tensor_static(number, at::kLong, at::kCPU); };
  if (is_capturing(current_stream(device))) {
    auto options = at::TensorOptions(at::kLong).device(device);
    return {at::randint(LOWEST_KEY, 2 * LOWEST_KEY, {}, options), on_host(0)};
  }
  uint64_t bits = next_random_bits(device);
  for (uint64_t factor : {0xbf58476d1ce4e5b9, 0x94d049bb133111eb}) {
    bits = (bits ^ (bits >> 29)) * factor;
  }
  if (!zeros.contains(device)) {
    zeros[device] = on_host(0).to(device);  // This copy waits, so every stream sees it at once.
  }
  return {zeros[device], on_host(LOWEST_KEY + static_cast<int64_t>(bits >> 12))};
}

}  // namespace

bool Recording::look_up(const OperatorInfo& op_info) {
  append_words(signature_.key, std::hash<c10::OperatorHandle>()(op_));
  state_.append_to(signature_.key);
  for (size_t n = 0; n < arguments_.size(); n++) {
    if (!signature_.add(arguments_[n], op_info.is_variable[n])) {
      return false;
    }
  }
  const std::vector<int64_t>& vocabularies = scope_.site->vocabularies;
  append_words(signature_.key, vocabularies.size());
  signature_.sizes.append(vocabularies.begin(), vocabularies.end());
  sized_ = scope_.policy->call_infos.find(signature_.key, signature_.sizes, [&] {
    const c10::OperatorName& name = op_.operator_name();
    py::object analyse = object_of(scope_.policy->python).attr("analyse");
    return analyse(name.name, name.overload_name, arguments_to_python(op_info, arguments_),
                   state_.to_python(), vocabularies);
  });
  return true;
}

std::optional<Tensors> Recording::defer(Slot slot) {
  c10::Stream stream = choose_stream();
  if (scope_.graphs.size() >= GRAPH_LIMIT) {
    run_graph(scope_.graphs[0]);
  }
  materialise_unusable_inputs(stream);
  bool writes_at_once = metadata().writes && !can_write_wait();
  if (writes_at_once && !prepare_to_write_at_once()) {
    return std::nullopt;
  }
  must_run_at_once_ = writes_at_once;
  if (!is_worth_deferring() || !can_read_inputs() || !can_write_targets()) {
    return std::nullopt;
  }

  choose_graph(stream);
  TORCH_CHECK(graph_->calls.size() < FUSED_FUNCTION_CALL_LIMIT,
              "a function that makes over 4,000 calls cannot be fused: fuse its parts");
  auto call = std::make_unique<Call>(op_, sized_, scope_.site, state_);
  call->scalars = signature_.scalars;
  call->slot = slot;
  add_inputs(*call);
  add_node(*call);
  graph_->calls.push_back(std::move(call));
  Tensors results = add_results(*graph_->calls.back());

  graph_->has_matmul |= metadata().is_matmul;
  graph_->has_widening |= metadata().widens;
  graph_->calls_since_matmul = metadata().is_matmul ? 0 : graph_->calls_since_matmul + 1;
  graph_->logits.note_call(metadata(), signature_.tensors);
  if (must_run_at_once_) {
    run_graph(graph_);
  } else if (graph_->logits.outlives_scope()) {
    graph_->logits.outlive_scope();
  }
  return results;
}

Tensors Recording::make_with_own_key(Slot slot) {
  Tensors inputs;
  for (const Tensor* tensor : signature_.tensors) {
    materialise(impl_of(*tensor), &op_);
    inputs.push_back(*tensor);
  }
  RandomKey key = new_random_key(device());
  inputs.append({key.on_device, key.on_host});
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  NamedSaves named_saves;
  named_saves.begin_call(scope_.state.checkpoint, slot, inputs);
  return make_random_call(metadata(), inputs, signature_.scalars);
}

// ---- Whether the call can be deferred

// A fused function is one graph, even if some of its calls are on scalars on the CPU.
c10::Stream Recording::choose_stream() {
  c10::Stream stream = current_stream(device());
  if (!scope_.policy->is_function || scope_.graphs.empty()) {
    return stream;
  }
  Graph& first = *scope_.graphs[0];
  if (device().is_cpu()) {
    return first.stream;
  }
  if (first.stream.device().is_cpu()) {
    first.stream = stream;
  }
  return stream;
}

void Recording::materialise_unusable_inputs(c10::Stream stream) {
  for (int updated : metadata().updates) {
    materialise(impl_of(input(updated)), &op_);
    before_write(input(updated));
  }
  for (const Tensor* tensor : signature_.tensors) {
    const LazyTensor* lazy = find_lazy(*tensor);
    // A head begins a graph of its own, since that graph will outlive the scope.
    if (lazy && (metadata().is_head || !can_read_lazily(*tensor, *lazy, stream))) {
      materialise(impl_of(*tensor), &op_);
    }
  }
}

// Whether the call can join the graph of one of its lazy inputs.
bool Recording::can_read_lazily(const Tensor& tensor, const LazyTensor& lazy, c10::Stream stream) const {
  const Graph& graph = *lazy.graph();
  if (graph.logits.has_head() && scope_.is_in_own_function()) {
    return false;  // An `autograd.Function` may well save the logits.
  }
  bool has_equal_scope = graph.scope.get() == &scope_ ||
                         (graph.logits.has_closed_scope() && graph.scope->policy == scope_.policy &&
                          graph.scope->thread_state == scope_.thread_state);
  bool is_in_same_state =
      has_equal_scope && graph.stream == stream && graph.is_inference == c10::InferenceMode::is_enabled();

  size_t call_limit = lazy.operand->producer->metadata().is_matmul ? LONG_GRAPH : 2 * LONG_GRAPH;
  bool has_room = scope_.policy->is_function ||
                  (graph.calls_since_matmul < CALLS_SINCE_MATMUL_LIMIT && graph.calls.size() < call_limit);

  // A matmul does not share a graph with logits, and a write does not share one with a matmul.
  bool suits_graph = metadata().is_matmul ? !graph.logits.has_head() && !graph.logits.outlives_scope()
                                          : !metadata().overwrites_any() || !graph.has_matmul;
  if (!is_in_same_state || !has_room || !suits_graph || graph.is_running) {
    return false;
  }
  // The tensor's history may have been changed since, as by `detach_`.
  return autograd::impl::gradient_edge(tensor) == lazy.operand->edge;
}

bool Recording::is_worth_deferring() const {
  // A scope that has closed takes only calls on its logits.
  Needs needs = scope_.is_open ? info().needs : Needs::LAZY_LOGITS;
  return has_input_for(needs);
}

bool Recording::has_input_for(Needs needs) const {
  if (needs == Needs::ANYTHING) {
    return true;
  }
  return std::ranges::any_of(signature_.tensors, [&](const Tensor* tensor) {
    const LazyTensor* lazy = find_lazy(*tensor);
    if (!lazy || needs == Needs::LAZY_INPUT) {
      return lazy != nullptr;
    }
    return needs == Needs::LAZY_WIDE ? lazy->graph()->has_widening : lazy->graph()->logits.has_head();
  });
}

bool Recording::can_read_inputs() const {
  for (size_t n = 0; n < input_count(); n++) {
    if (const LazyTensor* lazy = find_lazy(input(n))) {
      if (lazy->graph()->is_running) {
        return false;
      }
    } else if (!storage_of(input(n)) || storage_of(input(n))->nbytes() == 0) {
      return false;
    }
    if (metadata().saves_input[n] && input(n).is_inference()) {
      return false;  // PyTorch refuses to save it.
    }
  }
  if (metadata().is_view) {
    // A view with another dtype must begin at a whole element.
    size_t offset_bytes = input(0).storage_offset() * input(0).itemsize();
    return offset_bytes % c10::elementSize(sized_->results[0].dtype) == 0;
  }
  return true;
}

// A write to a few elements does not wait, since a later call in its graph would need them all.
bool Recording::can_write_wait() const {
  return can_overwrite(input(0)) && (!metadata().writes_by_index || find_lazy(input(0)));
}

// A write that cannot wait can still join the graph that computes its values, if that then runs at once.
// Such a write is to a view or by index, as into a cache of keys. False if PyTorch is to make it.
bool Recording::prepare_to_write_at_once() {
  const Tensor& target = input(0);
  bool has_history = target.requires_grad() || sized_->results[0].requires_grad;
  if (has_history || target.is_inference() != c10::InferenceMode::is_enabled()) {
    return false;
  }
  materialise(impl_of(target), &op_);
  before_write(target);
  c10::StorageImpl* storage = storage_of(target);
  if (find_lazy(target) || is_foreign(target) || is_shared_parameter(target) || has_our_write_hook(storage)) {
    return false;
  }
  for (size_t n = 1; n < input_count(); n++) {
    const LazyTensor* lazy = find_lazy(input(n));
    // A graph with logits puts off all that nobody has asked for.
    bool may_be_put_off =
        lazy && (lazy->graph()->logits.has_head() || lazy->graph()->logits.outlives_scope());
    if (may_be_put_off || storage_of(input(n)) == storage) {
      return false;
    }
  }
  return has_input_for(Needs::LAZY_INPUT);
}

bool Recording::can_write_targets() const {
  if (metadata().writes) {
    for (size_t n = 1; n < input_count(); n++) {
      if (metadata().saves_input[n] && input(n).is_same(input(0))) {
        return false;  // This is as in `x.mul_(x)`, whose backward raises.
      }
    }
  }
  for (int updated : metadata().updates) {
    auto is_target = [&](const Tensor* other) { return other->is_same(input(updated)); };
    if (!can_overwrite(input(updated)) || std::ranges::count_if(signature_.tensors, is_target) > 1) {
      return false;
    }
  }
  return true;
}

// Only if nothing else can see the memory, and eager would raise no error now or in backward.
bool Recording::can_overwrite(const Tensor& target) const {
  if (target.is_view() || target.is_inference() != c10::InferenceMode::is_enabled()) {
    return false;
  }
  if (target.requires_grad() && (target.is_leaf() || !state_.has_gradients())) {
    return false;
  }
  if (const LazyTensor* lazy = find_lazy(target)) {
    Operand& operand = *lazy->operand;
    const Graph& graph = *lazy->graph();
    return !has_live_result_in(graph, operand.memory_owner(), &operand) && !operand.is_saved &&
           !operand.producer->metadata().is_view && !graph.logits.outlives_scope();
  }
  // The graphs that read the old contents will be merged with this call's.
  for (const ReadDependency* dependency : dependencies_on(storage_of(target))) {
    GraphPointer reader = merged_graph(dependency->reader);
    if (!reader || reader->scope.get() != &scope_ || reader->logits.outlives_scope() || reader->has_matmul) {
      return false;
    }
    if (dependency->operand->is_saved || has_live_result_in(*reader, *dependency->operand)) {
      return false;
    }
  }
  return owner_count(storage_of(target)) == 1 && !is_foreign(target) && target.is_non_overlapping_and_dense();
}

// ---- Deferring it

void Recording::choose_graph(c10::Stream stream) {
  for (const Tensor* tensor : signature_.tensors) {
    if (const LazyTensor* lazy = find_lazy(*tensor)) {
      join(lazy->graph());
    }
  }
  if (metadata().writes) {
    for (const ReadDependency* dependency : dependencies_on(storage_of(input(0)))) {
      join(dependency->reader.lock());
    }
  }
  if (scope_.policy->is_function && !scope_.graphs.empty()) {
    const GraphPointer& last = scope_.graphs.back();
    if (last->stream == stream && last->is_inference == c10::InferenceMode::is_enabled()) {
      join(last);
    }
  }
  if (!graph_) {
    graph_ = make_pooled<Graph>(scope_.shared_from_this(), stream);
    scope_.graphs.push_back(graph_);
  }
}

// The call goes into the first graph that it joins, and later ones are merged into that.
void Recording::join(const GraphPointer& other) {
  GraphPointer graph = merged_graph(other);  // This is a copy, since `other` may be in `scope_.graphs`.
  if (!graph_) {
    graph_ = std::move(graph);
  } else if (graph != graph_) {
    graph_->merge(*graph);
    std::erase(scope_.graphs, graph);
  }
}

void Recording::add_inputs(Call& call) {
  for (const Tensor* tensor : signature_.tensors) {
    call.inputs.push_back(operand_for(*tensor));
  }
  if (metadata().is_random) {
    RandomKey key = new_random_key(device());
    for (const Tensor* term : {&key.on_device, &key.on_host}) {
      call.inputs.push_back(make_pooled<Operand>());
      call.inputs.back()->tensor = *term;
    }
  }
  call.store_arguments(arguments_);
  for (size_t n = 0; n < call.inputs.size(); n++) {
    if (metadata().saves_input[n]) {
      mark_saved(*call.inputs[n]);
    }
  }
}

OperandPointer Recording::operand_for(const Tensor& tensor) {
  if (const LazyTensor* lazy = find_lazy(tensor)) {
    for (const OperandPointer& result : lazy->operand->producer->results) {
      if (result.get() == lazy->operand) {
        return result;
      }
    }
  }
  auto operand = make_pooled<Operand>();
  operand->tensor = tensor;
  operand->edge = autograd::impl::gradient_edge(tensor);
  // An optimiser's rule is captured, and must not copy the parameters that it is given.
  auto shares_storage = [&](const Tensor& argument) { return storage_of(argument) == storage_of(tensor); };
  bool is_function_argument = std::ranges::any_of(scope_.arguments, shares_storage);
  // A wide stretch needs all its matmuls in one graph, under FSDP too. We see that free the weight, and
  // the graph then runs.
  bool is_wide_matmul = metadata().is_matmul && (metadata().widens || graph_->has_widening);
  bool is_left_to_its_owner = !scope_.policy->is_function && !is_wide_matmul && is_shared_parameter(tensor);
  bool may_change_unseen =
      is_function_argument ? !can_hook_writes(tensor) : is_foreign(tensor) || is_left_to_its_owner;
  bool is_worth_copying = metadata().is_head || tensor.nbytes() <= SMALL_BYTES;
  if (!may_change_unseen) {
    depend_on_input(graph_, *operand);
  } else if (is_worth_copying && !metadata().is_view) {
    operand->tensor = copy_of(tensor);
  } else {
    must_run_at_once_ = true;
  }
  return operand;
}

void Recording::add_node(Call& call) const {
  if (std::ranges::none_of(sized_->results, &Layout::requires_grad)) {
    return;
  }
  // This number is for the accumulators, which must run before any earlier node. See backward.h.
  at::sequence_number::get_and_increment();
  call.node = new_node<FusedNode>();
  call.node->next_edges().reserve(call.inputs.size());
  for (size_t n = 0; n < call.inputs.size(); n++) {
    call.node->add_next_edge(metadata().gets_gradient[n] ? call.inputs[n]->edge : Edge());
  }
  call.fused_node().leave_room_below();
  call.fused_node().graph = graph_;
}

Tensors Recording::add_results(Call& call) {
  Tensors tensors;
  for (size_t n = 0; n < sized_->results.size(); n++) {
    Operand& result = *call.results.emplace_back(make_pooled<Operand>());
    std::optional<int> target = metadata().input_overwritten_by(n);
    const Tensor& tensor = tensors.emplace_back(target ? overwrite(input(*target)) : new_result(n));
    result.producer = &call;
    result.layout = &sized_->results[n];
    result.is_saved = metadata().saves_result[n];
    result.user_tensor = WeakTensor(tensor.getIntrusivePtr());
    if (target || metadata().is_view) {
      result.source = call.inputs[target.value_or(0)].get();
    }
    mark_lazy(tensor, graph_, result);
    if (!result.layout->requires_grad) {
      if (call.node) {
        call.node->add_input_metadata(autograd::Node::undefined_input());
      }
      continue;
    }
    result.edge = {call.node, call.node->add_input_metadata(tensor)};
    if (metadata().writes) {
      autograd::impl::rebase_history(tensor, result.edge);
    } else {
      autograd::impl::set_gradient_edge(tensor, result.edge);
    }
  }
  return tensors;
}

// A tensor with the result's layout, and no memory.
Tensor Recording::new_result(size_t index) const {
  const Layout& layout = sized_->results[index];
  Tensor tensor = new_watched_tensor(layout.dtype, layout.device);
  if (!metadata().is_view) {
    impl_of(tensor)->set_sizes_and_strides(layout.sizes, layout.strides);
    return tensor;
  }
  const Tensor& source = input(0);
  int64_t offset_bytes = source.storage_offset() * source.element_size() + sized_->view_offsets[index];
  impl_of(tensor)->set_sizes_and_strides(layout.sizes, layout.strides, offset_bytes / tensor.element_size());
  set_key_set(tensor, source.key_set());
  impl_of(tensor)->set_version_counter(impl_of(source)->version_counter());
  std::optional<autograd::CreationMeta> creation = metadata().view_creation;
  if (!creation) {
    return tensor;
  }
  if (c10::InferenceMode::is_enabled()) {
    creation = autograd::CreationMeta::INFERENCE_MODE;
  }
  return autograd::as_view(source, tensor, /*is_bw_differentiable=*/true, /*is_fw_differentiable=*/true,
                           nullptr, nullptr, *creation);
}

// The target itself becomes the lazy tensor. Calls that read its old contents get an alias instead.
Tensor Recording::overwrite(const Tensor& target) const {
  if (const LazyTensor* lazy = find_lazy(target)) {
    lazy->operand->user_tensor.reset();
  } else {
    Tensor old_contents = alias_of(target);
    for (const ReadDependency* dependency : dependencies_on(storage_of(target))) {
      dependency->operand->tensor = old_contents;
    }
  }
  if (metadata().writes && !target.is_inference()) {
    impl_of(target)->bump_version();
  }
  return target;
}

}  // namespace tritonops
