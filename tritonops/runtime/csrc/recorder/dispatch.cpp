#include "dispatch.h"

#include "../safety/barriers.h"
#include "program.h"
#include "recording.h"

namespace tritonops {

namespace {

// How PyTorch is to make a call that is not deferred.
struct EagerCall {
  SitePointer site;  // that counts it for the report, if it has a label
  int label = 0;
  PythonRef checkpoint;  // in which it has the slot
  Slot slot;
  bool is_hidden_from_selective_checkpoint = false;
};

// ---- Autocast

// Has autocast make its cast of some float32 arguments now. False if it made none.
bool cast_ahead(c10::Stack& stack, size_t argument_count, c10::function_ref<bool(const Tensor&)> is_chosen) {
  bool has_cast = false;
  for (size_t n = stack.size() - argument_count; n < stack.size(); n++) {
    Tensor tensor = stack[n].isTensor() ? stack[n].toTensor() : Tensor();
    if (!tensor.defined() || tensor.scalar_type() != at::kFloat || !is_chosen(tensor)) {
      continue;
    }
    c10::DeviceType device = tensor.device().type();
    stack[n] = at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
    has_cast |= !stack[n].toTensor().is_same(tensor);
  }
  return has_cast;
}

bool is_weight(const Tensor& tensor) {
  return tensor.requires_grad() && tensor.is_leaf();
}

// A weight's cast is not recorded, since autocast keeps one copy for all the calls in its block.
bool cast_weights(c10::Stack& stack, size_t argument_count) {
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  KnownWrites only_reading;
  return cast_ahead(stack, argument_count, is_weight);
}

// Before a matmul or attention that PyTorch makes. A recorded cast joins the kernel that computes its
// input. A selective checkpoint must not see a cast in one run only, so there all are recorded.
void cast_inputs(const Scope& scope, c10::Stack& stack, size_t argument_count) {
  cast_ahead(stack, argument_count, [&](const Tensor& tensor) {
    return scope.state.is_selective ? !is_weight(tensor) : find_lazy(tensor) != nullptr;
  });
}

// ---- Deciding whether to defer a call

// Outside any scope, a call on lazy logits is recorded in the scope that made them.
Scope* scope_for(c10::ArrayRef<IValue> arguments) {
  Scope* scope = current_scope;
  for (size_t n = 0; n < arguments.size() && !scope; n++) {
    for_each_tensor(arguments[n], [&](const Tensor& tensor) {
      const LazyTensor* lazy = find_lazy(tensor);
      if (lazy && lazy->graph()->logits.has_closed_scope()) {
        scope = lazy->graph()->scope.get();
      }
    });
  }
  return scope;
}

// Tells the report of a state that began inside a scope, such as a dispatch mode.
void report_other_state(Scope& scope, const ThreadState& present) {
  bool has_been_reported = std::exchange(scope.reported_state, present) == present;
  if (!has_been_reported && !present.is_ordinary()) {
    scope.site->count(refusal_label());
  }
}

// How the thread's state at one call stands to its scope.
struct Situation {
  bool is_off;             // the scope defers nothing, or the module is excluded
  bool has_state_changed;  // since the scope opened
  bool is_checkpointed;    // what the call saves goes to the scope's checkpoint
  bool is_in_function;     // an `autograd.Function`
};

// Nothing if PyTorch is to make the call, and neither the report nor a checkpoint needs its call info.
std::optional<Situation> situation_in(Scope& scope) {
  ThreadState present = ThreadState::current();
  Situation situation{
      .is_off = scope.state.refusal != 0 || scope.site->is_excluded,
      .has_state_changed = present != scope.thread_state,
      .is_checkpointed = scope.state.checkpoint && present.saving_hook == scope.thread_state.saving_hook,
      .is_in_function = scope.is_in_own_function(),
  };
  if (!scope.is_open && (situation.has_state_changed || situation.is_in_function)) {
    return std::nullopt;
  }
  if (scope.is_backward && c10::GradMode::is_enabled()) {
    return std::nullopt;  // A reentrant checkpoint's backward turns gradients on.
  }
  if (situation.has_state_changed && !situation.is_off) {
    report_other_state(scope, present);
  }
  // A checkpoint must be told of the same calls in both its runs, whether or not they are deferred.
  if (situation.is_checkpointed || scope.state.is_selective) {
    return situation;
  }
  // A model's report lists each call that a change of state left to PyTorch. A pause or a new mode has
  // been reported above, once for all its calls.
  bool should_report_call = !scope.policy->is_function && !scope.is_backward && !present.is_paused &&
                            present.modes == scope.thread_state.modes;
  if (situation.is_off || (situation.has_state_changed && !should_report_call)) {
    return std::nullopt;
  }
  return situation;
}

// A selective checkpoint decides about matmuls. It sees no other call that we could defer.
bool is_for_selective_checkpoint(const Scope& scope, const CallInfo& info) {
  return scope.state.is_selective && info.action == Action::DEFER &&
         (info.metadata.is_matmul || info.metadata.is_head);
}

// Under a checkpoint PyTorch makes random ops, so that a plain recomputation gets the same numbers. But
// that would store a wide stretch whole. There we use our own key, and the recomputation must follow.
bool choose_own_random_key(const Recording& recording, const Scope& scope, Situation situation, Slot slot) {
  if (!recording.metadata().is_random || !slot.exists()) {
    return false;
  }
  bool is_deferrable = !situation.is_off && !situation.has_state_changed && !situation.is_in_function;
  bool has_one_recomputation = scope.state.is_only_checkpoint && !scope.began_in_function;
  bool is_wanted = is_deferrable && has_one_recomputation && !recording.metadata().writes &&
                   recording.has_input_for(Needs::LAZY_WIDE);
  return choose_own_key(scope.state.checkpoint, slot, is_wanted);
}

std::optional<Tensors> defer_if_allowed(Recording& recording, Scope& scope, Situation situation,
                                        bool has_own_key, EagerCall& eager) {
  const CallInfo& info = recording.info();
  if (situation.is_off || is_for_selective_checkpoint(scope, info)) {
    return std::nullopt;
  }
  if (situation.has_state_changed) {
    eager.label = info.label_if_state_changed;
    return std::nullopt;
  }
  bool needs_pytorchs_randomness =
      info.metadata.is_random && !has_own_key && (scope.may_be_recomputed || situation.is_in_function);
  bool could_outlive_checkpoint = info.metadata.is_head && situation.is_checkpointed;
  if (needs_pytorchs_randomness || could_outlive_checkpoint) {
    eager.label = info.label_if_recomputed;
    return std::nullopt;
  }
  // The process's first use of CUDA may have come since the scope opened.
  if (!is_cuda_in_use() && recording.device().is_cuda()) {
    note_cuda_in_use();
  }
  if (!sees_barriers()) {
    return std::nullopt;
  }
  std::optional<Tensors> results = recording.defer(eager.slot);
  if (results && situation.is_in_function) {
    scope.site->has_autograd_function = true;
  }
  return results;
}

// For a call whose info says to defer it. Gives its results, or else fills in `eager`.
std::optional<Tensors> take_call(Recording& recording, Scope& scope, Situation situation, EagerCall& eager) {
  const CallInfo& info = recording.info();
  eager.is_hidden_from_selective_checkpoint =
      scope.state.is_selective && !is_for_selective_checkpoint(scope, info);
  if (situation.is_checkpointed && info.metadata.saves) {
    eager.checkpoint = scope.state.checkpoint;
    eager.slot = take_slot(scope.state.checkpoint);
    if (!eager.slot.exists()) {
      return std::nullopt;
    }
  }
  bool has_own_key = choose_own_random_key(recording, scope, situation, eager.slot);
  std::optional<Tensors> results = defer_if_allowed(recording, scope, situation, has_own_key, eager);
  if (!results && has_own_key) {
    return recording.make_with_own_key(eager.slot);
  }
  return results;
}

// Most of a model's calls can be turned away by their op alone, with no lock and no lookup.
bool is_surely_eager(const OperatorInfo& op_info, c10::ArrayRef<IValue> arguments) {
  const Scope* scope = current_scope;
  if (!scope || scope->policy->is_function) {
    return false;
  }
  bool is_first_lazy =
      !arguments.empty() && arguments[0].isTensor() && arguments[0].toTensor().key_set().has(RECORDER);
  bool lacks_lazy_input = op_info.always_needs_lazy_input && !is_first_lazy && !scope->state.is_selective;
  return op_info.is_never_deferred || lacks_lazy_input;
}

void push_returns(const OutputMetadata& metadata, Tensors& results, c10::Stack& stack) {
  auto next = std::make_move_iterator(results.begin());
  for (const Return& returned : metadata.returns) {
    if (returned.kind == ReturnKind::NONE) {
      stack.emplace_back(Tensor());
    } else if (returned.kind == ReturnKind::TENSOR) {
      stack.emplace_back(*next++);
    } else {
      stack.emplace_back(variable_list(next, next + returned.length));
      next += returned.length;
    }
  }
}

// What is to become of the call. DEFER means that it is done with, and its results are on the stack.
Action try_to_defer(const c10::OperatorHandle& op, OperatorInfo& op_info, c10::Stack& stack,
                    EagerCall& eager) {
  if (op_info.is_index) {
    RecorderLock lock;
    replace_mask_by_indices(stack);
  }
  size_t argument_count = op_info.argument_count();
  c10::ArrayRef<IValue> arguments = torch::jit::last(stack, argument_count);
  if (is_surely_eager(op_info, arguments)) {
    return Action::RUN;
  }
  RecorderLock lock;
  Scope* scope = scope_for(arguments);
  if (!scope) {
    return Action::RUN;
  }
  // Only its graph keeps a closed scope alive, and that may run meanwhile.
  std::shared_ptr<Scope> kept_alive = scope->is_open ? nullptr : scope->shared_from_this();
  std::optional<Situation> situation = situation_in(*scope);
  if (!situation) {
    return Action::RUN;
  }
  Recording recording(*scope, op, arguments);
  if (!recording.look_up(op_info)) {
    return Action::RUN;
  }
  const CallInfo& info = recording.info();
  op_info.is_never_deferred |= info.action == Action::NEVER;
  op_info.always_needs_lazy_input |= info.action == Action::DEFER && info.always_needs_lazy_input;
  if (info.is_autocast) {
    if (info.action == Action::DEFER && cast_weights(stack, argument_count)) {
      return try_to_defer(op, op_info, stack, eager);  // With other dtypes, it is another call.
    }
    if (info.action == Action::RUN || is_for_selective_checkpoint(*scope, info)) {
      cast_inputs(*scope, stack, argument_count);
    }
  }
  eager.label = situation->is_off ? 0 : info.label;
  std::optional<Tensors> results;
  if (info.action == Action::RETURN_INPUT) {
    results = Tensors{recording.input(info.metadata.returned_input.value())};
  } else if (info.action == Action::DEFER) {
    results = take_call(recording, *scope, *situation, eager);
  }
  if (results) {
    torch::jit::drop(stack, argument_count);
    push_returns(info.metadata, *results, stack);
    return Action::DEFER;
  }
  if (eager.label != 0) {
    eager.site = scope->site;
  }
  return info.action == Action::DEFER ? Action::RUN : info.action;
}

// ---- Having PyTorch make a call. `op_info` is null for an op that is neither ATen's nor ours.

c10::ArrayRef<IValue> arguments_on(const c10::Stack& stack, const c10::OperatorHandle& op,
                                   const OperatorInfo* op_info) {
  return torch::jit::last(stack, op_info ? op_info->argument_count() : op.schema().arguments().size());
}

bool is_written_argument(const c10::OperatorHandle& op, size_t index) {
  const c10::AliasInfo* alias = op.schema().arguments()[index].alias_info();
  return alias && alias->isWrite();
}

// Visits each tensor that the op's schema says it writes.
void for_each_written_tensor(const c10::OperatorHandle& op, const c10::Stack& stack,
                             c10::function_ref<void(const Tensor&)> visit) {
  c10::ArrayRef<IValue> arguments = torch::jit::last(stack, op.schema().arguments().size());
  for (size_t n = 0; n < arguments.size(); n++) {
    if (is_written_argument(op, n)) {
      for_each_tensor(arguments[n], visit);
    }
  }
}

// Afterwards, whatever the op reads has been computed, and whatever it may write has been read.
void prepare_arguments(const c10::OperatorHandle& op, const OperatorInfo* op_info,
                       c10::ArrayRef<IValue> arguments) {
  // The schemas of collectives do not say what they write.
  bool is_collective = !op_info && op.operator_name().name.find("c10d") != std::string::npos;
  bool declares_writes = !op_info || op_info->writes;
  bool may_hide_writes = !op_info || !op_info->obeys_schema;
  for (size_t n = 0; n < arguments.size(); n++) {
    bool is_written = is_collective || (declares_writes && is_written_argument(op, n));
    for_each_tensor(arguments[n], [&](const Tensor& tensor) {
      if (tensor.key_set().has(RECORDER)) {
        RecorderLock lock;
        materialise(impl_of(tensor), &op);
      }
      if (is_written) {
        before_write(tensor);
      } else if (may_hide_writes) {
        RecorderLock lock;
        run_readers(storage_of(tensor));
      }
    });
  }
}

Tensors tensors_among(c10::ArrayRef<IValue> arguments) {
  Tensors tensors;
  for (const IValue& argument : arguments) {
    for_each_tensor(argument, [&](const Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

void make_eagerly(const c10::OperatorHandle& op, const OperatorInfo* op_info, c10::DispatchKeySet keys,
                  c10::Stack* stack, const EagerCall& eager) {
  int64_t bytes_read = eager.label != 0 ? bytes_in(arguments_on(*stack, op, op_info)) : 0;
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  // A subclass may write to what it wraps, and a dispatch mode to anything.
  KnownWrites known_writes(op_info && op_info->obeys_schema && !op_info->writes &&
                           !has_mode(ModeKind::UNKNOWN));
  NamedSaves named_saves;
  if (eager.slot.exists()) {
    named_saves.begin_call(eager.checkpoint, eager.slot, tensors_among(arguments_on(*stack, op, op_info)));
  }
  std::optional<HiddenModes> hidden_modes;
  if (eager.is_hidden_from_selective_checkpoint) {
    hidden_modes.emplace({ModeKind::SELECTIVE_CHECKPOINT});
  }
  if (current_scope && current_scope->hides_from_profiler) {
    at::RecordFunctionGuard profiled(true);
    op.callBoxed(stack);
  } else if (hidden_modes) {
    op.callBoxed(stack);  // `keys` still has those of the modes.
  } else {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, RECORDER), stack);
  }
  if (eager.label != 0) {
    RecorderLock lock;
    int64_t bytes_written = bytes_in(torch::jit::last(*stack, op.schema().returns().size()));
    eager.site->count(eager.label, 1, bytes_read + bytes_written);
  }
}

// Eager's recomputation stops at its last saved tensor, and ours when its graphs have run. A write that
// comes in between, as to a counter, must not be made a second time. So the graphs run now, and the
// checkpoint stops the recomputation by raising.
void stop_before_late_write(Scope& scope, const c10::OperatorHandle& op, const c10::Stack& stack) {
  RecorderLock lock;
  bool writes_only_temporaries = true;
  for_each_written_tensor(op, stack, [&](const Tensor& target) {
    const LazyTensor* lazy = find_lazy(target);
    writes_only_temporaries &= lazy && !lazy->operand->is_in_input_memory();
  });
  if (writes_only_temporaries || !is_past_the_end(scope.state.checkpoint)) {
    return;
  }
  std::vector<GraphPointer> graphs = scope.graphs;  // Each leaves the scope's list as it runs.
  for (const GraphPointer& graph : graphs) {
    run_graph(graph);
  }
}

// ---- The kernels

void recorder_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  if (current_scope && current_scope->state.checkpoint && op.schema().is_mutable()) {
    stop_before_late_write(*current_scope, op, *stack);
  }
  OperatorInfo* op_info = operator_info(op);
  EagerCall eager;
  Action action = op_info ? try_to_defer(op, *op_info, *stack, eager) : Action::RUN;
  if (action == Action::DEFER) {
    return;
  }
  if (action == Action::DECOMPOSE) {
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    return;
  }
  if (action != Action::QUERY) {
    prepare_arguments(op, op_info, arguments_on(*stack, op, op_info));
    if (current_scope) {
      current_scope->has_deferred_all = false;
    }
  }
  make_eagerly(op, op_info, keys, stack, eager);
}

void redispatch_to_backend(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & below, stack);
}

// For an op that needs its first tensor's storage to have no hook of ours, in any thread and at any time.
void unhooked_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  Tensor tensor = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  RecorderLock lock;
  c10::StorageImpl* storage = tensor.has_storage() ? storage_of(tensor) : nullptr;
  if (op.operator_name().name == "aten::_lazy_clone") {
    release_storage(storage);  // That op sets a hook of its own.
  }
  bool had_hook = has_our_write_hook(storage);
  if (had_hook) {
    clear_write_hook(storage);
  }
  auto restore = c10::make_scope_exit([&] {
    if (had_hook) {
      set_write_hook(storage);
    }
  });
  redispatch_to_backend(op, keys, stack);
}

bool writes_a_list(const c10::OperatorHandle& op) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  for (size_t n = 0; n < arguments.size(); n++) {
    if (arguments[n].type()->kind() == c10::TypeKind::ListType && is_written_argument(op, n)) {
      return true;
    }
  }
  return false;
}

// The GPU kernels of PyTorch's foreach ops and fused optimisers write through constant pointers, which
// fire no write hook. So we go by their schemas, in any thread and at any time.
void list_writer_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  if (is_any_write_hook_set()) {
    for_each_written_tensor(op, *stack, [](const Tensor& tensor) { before_write(tensor); });
  }
  redispatch_to_backend(op, keys, stack);
}

void register_list_writers(torch::Library& aten) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && name.getNamespace() == "aten" && writes_a_list(*op)) {
      aten.impl(c10::toString(name).c_str(),
                torch::CppFunction::makeFromBoxedFunction<&list_writer_kernel>());
    }
  }
}

}  // namespace

void install_recorder() {
  // A library's kernels last as long as it does, so these two are never destroyed.
  auto* all_ops = new torch::Library(torch::Library::IMPL, "_", RECORDER, __FILE__, __LINE__);
  all_ops->fallback(torch::CppFunction::makeFromBoxedFunction<&recorder_kernel>());
  auto* aten =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  aten->impl("_lazy_clone", torch::CppFunction::makeFromBoxedFunction<&unhooked_kernel>());
  register_list_writers(*aten);
  if (WRITE_HOOK_OWNS_MEMORY) {
    // The allocator would not know a hooked pointer for its own, and would ignore the call.
    aten->impl("record_stream", torch::CppFunction::makeFromBoxedFunction<&unhooked_kernel>());
  }
}

}  // namespace tritonops
