#include "memory.h"

#include "../recorder/graph.h"
#include "barriers.h"

namespace tritonops {

namespace {

// We read a copy-on-write alias later than eager would have. If a barrier has passed meanwhile, the
// storage's owner may take that read to be over, and write on another stream. Such a write must wait.
struct LateRead {
  WeakStorage storage;
  c10::Stream stream;
};

// All four are under the lock. They outlive Python, whose last tensors may be in them.
auto& lazy_tensors = *new PooledMap<const c10::TensorImpl*, LazyTensor>;
auto& read_dependencies = *new PooledMap<c10::StorageImpl*, Dependencies>;
auto& late_reads = *new std::unordered_map<c10::StorageImpl*, LateRead>;
auto& exported_storages = *new std::unordered_map<c10::StorageImpl*, WeakStorage>;

std::atomic<size_t> write_hook_count = 0;

// The state of `KnownWrites`. The second flag is quicker to ask than the vector is.
constinit thread_local bool are_writes_known = false;
constinit thread_local bool has_fired_hooks = false;
thread_local std::vector<WeakStorage> fired_hooks;

// Sets or clears a storage's hook, after its dependencies or its late read have changed.
void update_write_hook(c10::StorageImpl* storage) {
  if (has_our_write_hook(storage)) {
    set_write_hook(storage);
  } else {
    clear_write_hook(storage);
  }
  write_hook_count.store(read_dependencies.size() + late_reads.size(), std::memory_order_relaxed);
}

void forget_late_read(c10::StorageImpl* storage) {
  // The entry's weak pointer keeps the `StorageImpl` allocated until its hook has been cleared.
  auto entry = late_reads.extract(storage);
  if (entry) {
    update_write_hook(storage);
  }
}

// `is_shared` says that someone else holds the storage, and so may write it.
void note_late_read(const c10::intrusive_ptr<c10::StorageImpl>& storage, c10::Stream stream, bool is_shared) {
  keep_memory_for(storage.get(), stream);
  if (!is_shared) {
    return;
  }
  std::vector<c10::StorageImpl*> freed;
  for (const auto& [address, read] : late_reads) {
    if (read.storage.expired()) {
      freed.push_back(address);
    }
  }
  std::ranges::for_each(freed, forget_late_read);
  late_reads.insert_or_assign(storage.get(), LateRead{WeakStorage(storage), stream});
}

void wait_for_late_read(c10::StorageImpl* storage) {
  auto found = late_reads.find(storage);
  if (found == late_reads.end()) {
    return;
  }
  c10::Stream reading_stream = found->second.stream;
  wait_for(current_stream(reading_stream.device()), reading_stream);
  forget_late_read(storage);
}

void before_storage_write(c10::StorageImpl* storage) {
  RecorderLock lock;
  run_readers(storage);
  c10::SmallVector<GraphPointer, 2> late_readers;
  for (ReadDependency* dependency : dependencies_on(storage)) {
    late_readers.push_back(merged_graph(dependency->late_reader));
  }
  for (const GraphPointer& graph : late_readers) {
    if (graph) {
      graph->logits.before_input_is_copied(storage);
    }
  }
  offload_readers_of(storage);
  ReadDependency::LastCopy last;
  for (ReadDependency* dependency : dependencies_on(storage)) {
    if (dependency->kind == DependencyKind::COPY_ON_WRITE) {
      dependency->copy_before_write(last);
    }
  }
  wait_for_late_read(storage);
}

int64_t live_alias_count(const Dependencies& dependencies) {
  return std::ranges::count_if(dependencies, &ReadDependency::is_for_live_alias);
}

std::unique_ptr<ReadDependency> depend_for_alias(DependencyKind kind, const Tensor& alias) {
  if (WRITE_HOOK_OWNS_MEMORY) {
    set_watched(impl_of(alias), true);  // We then see it die, in `before_tensor_release`.
  }
  return std::make_unique<ReadDependency>(kind, alias);
}

}  // namespace

// ---- Lazy tensors

const GraphPointer& LazyTensor::graph() const {
  return merged_graph(recorded_in);
}

LazyTensor* find_lazy(const Tensor& tensor) {
  if (!tensor.key_set().has(RECORDER)) {
    return nullptr;
  }
  auto found = lazy_tensors.find(impl_of(tensor));
  return found == lazy_tensors.end() ? nullptr : &found->second;
}

void mark_lazy(const Tensor& tensor, const GraphPointer& graph, Operand& operand) {
  set_watched(impl_of(tensor), true);
  // With this key, its calls reach the recorder from any thread, and outside any scope.
  set_key_set(tensor, tensor.key_set().add(RECORDER));
  lazy_tensors[impl_of(tensor)] = {graph, &operand};
}

void mark_materialised(const Tensor& tensor) {
  set_key_set(tensor, tensor.key_set().remove(RECORDER));
  set_watched(impl_of(tensor), false);
  // The entry may be the last to hold its graph, whose destructor can come back to this map.
  auto entry = lazy_tensors.extract(impl_of(tensor));
}

void materialise(const c10::TensorImpl* tensor, const c10::OperatorHandle* reader) {
  auto found = lazy_tensors.find(tensor);
  if (found != lazy_tensors.end()) {
    run_graph(found->second.recorded_in, {.tensor = tensor, .reader = reader});
  }
}

void before_tensor_access(const c10::TensorImpl* tensor) {
  if (are_writes_known && !tensor->key_set().has(RECORDER)) {
    return;
  }
  RecorderLock lock;
  materialise(tensor);
  c10::StorageImpl* storage = storage_of(tensor);
  if (!are_writes_known) {
    run_readers(storage);  // We cannot tell whether the caller will write.
  }
  if (!lazy_tensors.contains(tensor) && !read_dependencies.contains(storage)) {
    set_watched(tensor, false);
  }
}

void before_tensor_release(const c10::TensorImpl* tensor) {
  if (tensor->key_set().has(RECORDER)) {
    RecorderLock lock;
    auto entry = lazy_tensors.extract(tensor);  // As in `mark_materialised`.
  }
  // Where a hook keeps the memory alive, it must not outlast the alias that it was set for.
  if (WRITE_HOOK_OWNS_MEMORY && storage_of(tensor)) {
    RecorderLock lock;
    for (ReadDependency* dependency : dependencies_on(storage_of(tensor))) {
      if (dependency->is_for_alias() && target_of(dependency->tensor) == tensor) {
        dependency->withdraw();
      }
    }
  }
}

// ---- Read dependencies

ReadDependency::ReadDependency(DependencyKind kind, const Tensor& tensor)
    : storage_(weak_storage_of(tensor)),
      barriers_before_(barrier_count()),
      kind(kind),
      tensor(tensor.getIntrusivePtr()) {
  RecorderLock lock;
  read_dependencies[target_of(storage_)].push_back(this);
  update_write_hook(target_of(storage_));
}

ReadDependency::~ReadDependency() {
  withdraw();
}

void ReadDependency::withdraw() {
  RecorderLock lock;
  auto found = read_dependencies.find(target_of(storage_));
  if (found == read_dependencies.end() || !contains(found->second, this)) {
    return;
  }
  if (stream && !in_cuda_graph && barriers_before_ != barrier_count()) {
    if (c10::intrusive_ptr<c10::StorageImpl> storage = storage_.lock()) {
      bool has_our_alias = storage_of(target_of(tensor)) == storage.get();
      int64_t our_references = has_our_alias ? 2 : 1;  // The other one is `storage`.
      note_late_read(storage, *stream, owner_count(storage.get()) > our_references);
    }
  }
  Dependencies& all = found->second;
  all.erase(std::remove(all.begin(), all.end(), this), all.end());
  if (all.empty()) {
    read_dependencies.erase(found);
  }
  update_write_hook(target_of(storage_));
}

void ReadDependency::copy_before_write(LastCopy& last) {
  move_alias_to_copy(last);
  withdraw();
}

void ReadDependency::move_alias_to_copy(LastCopy& last) {
  Tensor alias(tensor.lock());
  if (!alias.defined()) {
    return;
  }
  if (!last.source.defined() || !have_same_elements(last.source, alias)) {
    last = {.source = alias_of(alias), .copy = copy_on_reading_stream(alias)};
  }
  impl_of(alias)->set_storage_keep_dtype(last.copy.storage());
  impl_of(alias)->set_storage_offset(0);
  impl_of(alias)->set_version_counter(c10::VariableVersion(version));
}

Tensor ReadDependency::copy_on_reading_stream(const Tensor& alias) const {
  if (!stream || in_cuda_graph) {
    return copy_of(alias);
  }
  c10::Stream writing_stream = current_stream(stream->device());
  c10::StreamGuard on_reading_stream(*stream);
  Tensor copy = copy_of(alias);
  wait_for(writing_stream, *stream);  // The write that is about to be made must come after the copy.
  if (is_packed) {
    // An offloading hook may be reading the memory on a stream that we do not know.
    c10::impl::getDeviceGuardImpl(stream->device_type())->synchronizeDevice(stream->device_index());
  }
  return copy;
}

Dependencies dependencies_on(c10::StorageImpl* storage) {
  auto found = read_dependencies.find(storage);
  return found == read_dependencies.end() ? Dependencies() : found->second;
}

void depend_on_input(const GraphPointer& graph, Operand& input) {
  input.dependency = std::make_unique<ReadDependency>(DependencyKind::GRAPH_INPUT, input.tensor);
  input.dependency->reader = graph;
  input.dependency->operand = &input;
  set_watched(impl_of(input.tensor), true);
}

std::unique_ptr<ReadDependency> register_own_alias(const Tensor& alias) {
  return depend_for_alias(DependencyKind::OWN_ALIAS, alias);
}

Snapshot copy_on_write(const Tensor& tensor) {
  if (is_foreign(tensor) || is_shared_parameter(tensor)) {
    return {copy_of(tensor), nullptr};
  }
  Tensor alias = alias_of(tensor);
  auto dependency = depend_for_alias(DependencyKind::COPY_ON_WRITE, alias);
  dependency->version = alias._version();
  if (!tensor.is_cpu()) {
    dependency->stream = current_stream(tensor.device());
    dependency->in_cuda_graph = is_capturing(*dependency->stream);
  }
  return {std::move(alias), std::move(dependency)};
}

// ---- Writes

bool is_any_write_hook_set() {
  return write_hook_count.load(std::memory_order_relaxed) > 0;
}

void on_write_hook(c10::StorageImpl* storage) {
  if (are_writes_known) {
    has_fired_hooks = true;
    fired_hooks.emplace_back(new_reference_to(storage));
  } else {
    before_storage_write(storage);
  }
}

void before_write(const Tensor& tensor) {
  if (is_any_write_hook_set()) {
    before_storage_write(storage_of(tensor));
  }
}

void run_readers(c10::StorageImpl* storage) {
  c10::SmallVector<GraphPointer, 2> readers;
  for (ReadDependency* dependency : dependencies_on(storage)) {
    readers.push_back(merged_graph(dependency->reader));
  }
  for (const GraphPointer& graph : readers) {
    if (graph && !graph->is_running) {
      run_graph(graph);
    }
  }
}

void release_storage(c10::StorageImpl* storage) {
  RecorderLock lock;
  before_storage_write(storage);
  for (ReadDependency* dependency : dependencies_on(storage)) {
    if (dependency->kind == DependencyKind::OWN_ALIAS) {
      dependency->withdraw();
    }
  }
}

void export_storage(const c10::Storage& storage) {
  RecorderLock lock;
  release_storage(impl_of(storage));
  std::erase_if(exported_storages, [](const auto& entry) { return entry.second.expired(); });
  exported_storages.emplace(impl_of(storage), storage.getWeakStorageImpl());
}

void before_unseen_writes() {
  if (!is_any_write_hook_set()) {
    return;
  }
  RecorderLock lock;
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> written;
  for (const auto& [storage, dependencies] : read_dependencies) {
    bool has_other_owner = owner_count(storage) > live_alias_count(dependencies);
    // If a CUDA graph reads it, each replay renews its contents, and a copy would go stale.
    bool in_cuda_graph = std::ranges::any_of(dependencies, &ReadDependency::in_cuda_graph);
    if (has_other_owner && !in_cuda_graph && storage->device_type() != at::kCPU) {
      written.push_back(new_reference_to(storage));
    }
  }
  for (const auto& storage : written) {
    before_storage_write(storage.get());
  }
  while (!late_reads.empty()) {
    before_storage_write(late_reads.begin()->first);
  }
}

KnownWrites::KnownWrites(bool are_known) : were_known_(std::exchange(are_writes_known, are_known)) {}

KnownWrites::~KnownWrites() {
  are_writes_known = were_known_;
  if (!std::exchange(has_fired_hooks, false)) {
    return;
  }
  RecorderLock lock;
  for (const WeakStorage& storage : std::exchange(fired_hooks, {})) {
    if (has_our_write_hook(target_of(storage))) {
      set_write_hook(target_of(storage));
    }
  }
}

// ---- What may be read later

bool has_our_write_hook(c10::StorageImpl* storage) {
  return read_dependencies.contains(storage) || late_reads.contains(storage);
}

bool can_hook_writes(const Tensor& tensor) {
  return !has_write_hook(storage_of(tensor)) || has_our_write_hook(storage_of(tensor));
}

bool is_foreign(const Tensor& tensor) {
  c10::StorageImpl* storage = storage_of(tensor);
  // NumPy's memory and a file's cannot be resized, and that of several processes has no allocator.
  bool is_pytorchs_own = storage->resizable() && storage->allocator();
  return !is_pytorchs_own || !can_hook_writes(tensor) || exported_storages.contains(storage);
}

bool is_shared_parameter(const Tensor& tensor) {
  c10::StorageImpl* storage = storage_of(tensor);
  if (!has_python_subclass(tensor) || owner_count(storage) == 1) {
    return false;
  }
  int64_t expected_owners = tensor.is_view() ? 2 : 1;  // A view's base owns the storage too.
  return owner_count(storage) - live_alias_count(dependencies_on(storage)) > expected_owners;
}

// ---- Copies

bool have_same_elements(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() && a.strides() == b.strides() &&
         a.storage_offset() == b.storage_offset();
}

void keep_memory_for(c10::StorageImpl* storage, c10::Stream stream) {
  clear_write_hook(storage);  // The allocator may not know a hooked pointer for its own.
  c10::impl::getDeviceGuardImpl(stream.device_type())->recordDataPtrOnStream(storage->data_ptr(), stream);
  update_write_hook(storage);
}

Tensor copy_of(const Tensor& tensor, std::optional<c10::Device> device) {
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  c10::InferenceMode outside_inference(false);
  HiddenModes hidden_modes;
  KnownWrites only_reading;
  auto span = static_cast<int64_t>(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1));
  Tensor flat = alias_of(tensor, VersionCounter::SEPARATE);
  impl_of(flat)->set_sizes_contiguous(span);
  Tensor copy = device ? flat.to(*device, flat.scalar_type(), /*non_blocking=*/true) : flat.clone();
  impl_of(copy)->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  return copy;
}

}  // namespace tritonops
