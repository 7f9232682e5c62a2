#include "pytorch_internals.h"

#include "locks.h"

namespace tritonops {

// ---- Tensors and storages

int64_t owner_count(c10::StorageImpl* storage) {
  int64_t references = c10::raw::intrusive_ptr::use_count(storage);
  return storage->pyobj_slot()->load_pyobj() ? references - 1 : references;
}

bool is_sole_owner(const Tensor& tensor) {
  c10::StorageImpl* storage = storage_of(tensor);
  const auto* slot = storage->pyobj_slot();
  bool is_held_by_python = slot->load_pyobj() && !slot->has_unique_reference();
  return autograd::impl::is_tensor_stealable(tensor) && owner_count(storage) == 1 && !is_held_by_python;
}

bool has_python_subclass(const Tensor& tensor) {
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
  PyObject* object = impl_of(base)->pyobj_slot()->load_pyobj();
  return object && Py_TYPE(object) != reinterpret_cast<PyTypeObject*>(THPVariableClass);
}

Tensor alias_of(const Tensor& tensor, VersionCounter counter) {
  c10::InferenceMode outside_inference(false);
  c10::DispatchKeySet keys(c10::computeDispatchKey({}, {}, tensor.device()));
  c10::Storage storage = impl_of(tensor)->unsafe_storage();
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  impl_of(alias)->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  if (counter == VersionCounter::SHARED && !tensor.is_inference()) {
    impl_of(alias)->set_version_counter(impl_of(tensor)->version_counter());
  }
  return alias;
}

void take_version_counter(const Tensor& tensor, const Tensor& other) {
  c10::VariableVersion counter = impl_of(other)->version_counter();
  if (counter.current_version() < tensor._version()) {
    counter.set_version(tensor._version());
  }
  // Autograd rebuilds a view's node if the version is not the one that the view remembers.
  auto* view = autograd::impl::get_view_autograd_meta(tensor);
  if (view && view->has_bw_view()) {
    view->set_attr_version(counter.current_version());
  }
  impl_of(tensor)->set_version_counter(counter);
}

void force_dispatch_keys(c10::impl::LocalDispatchKeySet keys) {
  c10::impl::_force_tls_local_dispatch_key_set(keys);
}

// ---- Watched tensors

namespace {

// It adds no field, so a plain tensor can turn into one and back.
struct WatchedTensorImpl final : c10::TensorImpl {
  using TensorImpl::TensorImpl;

  bool has_storage() const override {
    before_tensor_access(this);
    return static_cast<bool>(storage_);
  }

  const c10::Storage& storage() const override {
    before_tensor_access(this);
    TORCH_CHECK(storage_ || !key_set_.has(RECORDER),
                "tritonops: a tensor's memory was asked for during the launch that computes it");
    return storage_;
  }

  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& source) override {
    before_tensor_access(this);
    TensorImpl::shallow_copy_from(source);
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override {
    before_tensor_access(this);
    return TensorImpl::shallow_copy_and_detach(version, may_change);
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    before_tensor_access(this);
    return TensorImpl::shallow_copy_and_detach(std::move(version), may_change);
  }

  void release_resources() override {
    before_tensor_release(this);
    TensorImpl::release_resources();
  }

  // Pointers to protected members, which work on any `TensorImpl`.
  static auto key_set_member() { return &WatchedTensorImpl::key_set_; }
  static auto storage_member() { return &WatchedTensorImpl::storage_; }
  static auto offset_member() { return &WatchedTensorImpl::storage_offset_; }
};
static_assert(sizeof(WatchedTensorImpl) == sizeof(c10::TensorImpl));

// In the Itanium ABI, an object begins with the address of its vtable.
const void* vtable_of(const void* object) {
  const void* vtable = nullptr;
  std::memcpy(static_cast<void*>(&vtable), object, sizeof vtable);
  return vtable;
}

template <class Impl>
const void* vtable_of_class() {
  static const void* vtable =
      vtable_of(c10::make_intrusive<Impl>(c10::DispatchKeySet(), caffe2::TypeMeta(), std::nullopt).get());
  return vtable;
}

}  // namespace

Tensor new_watched_tensor(at::ScalarType dtype, c10::Device device) {
  c10::DispatchKeySet keys(c10::computeDispatchKey({}, {}, device));
  return at::detail::make_tensor<WatchedTensorImpl>(keys, c10::scalarTypeToTypeMeta(dtype), device);
}

void set_watched(const c10::TensorImpl* tensor, bool is_watched) {
  const void* plain = vtable_of_class<c10::TensorImpl>();
  const void* watched = vtable_of_class<WatchedTensorImpl>();
  const void* from = is_watched ? plain : watched;
  const void* to = is_watched ? watched : plain;
  if (vtable_of(tensor) == from) {
    void* object = const_cast<c10::TensorImpl*>(tensor);
    std::memcpy(object, static_cast<const void*>(&to), sizeof to);
  }
}

void set_key_set(const Tensor& tensor, c10::DispatchKeySet keys) {
  impl_of(tensor)->*WatchedTensorImpl::key_set_member() = keys;
}

void set_memory(const Tensor& tensor, c10::Storage storage, int64_t offset) {
  impl_of(tensor)->*WatchedTensorImpl::storage_member() = std::move(storage);
  impl_of(tensor)->*WatchedTensorImpl::offset_member() = offset;
}

// ---- Write hooks

#if TRITONOPS_HAS_MATERIALIZER

bool has_write_hook(c10::StorageImpl* storage) {
  return storage->has_materializer();
}

void set_write_hook(c10::StorageImpl* storage) {
  storage->clear_materializer();
  storage->set_materializer(on_write_hook);
}

void clear_write_hook(c10::StorageImpl* storage) {
  storage->clear_materializer();
}

#else

namespace {

// Before torch 2.13, only a copy-on-write storage reacts to a request for a pointer that can write:
// it asks its allocator for a copy. So the storage poses as one, and this allocator's "copy" is the
// storage's own memory.
class WriteHookAllocator final : public c10::Allocator {
 public:
  static void set(c10::StorageImpl* storage) {
    // Each use adds a reference, so PyTorch never takes one for the last.
    static auto* context = new c10::impl::cow::COWDeleterContext({nullptr, c10::detail::deleteNothing});
    if (in_use_.contains(storage)) {
      return;
    }
    if (spare_.empty()) {
      spare_.push_back(new WriteHookAllocator);
    }
    WriteHookAllocator* hook = spare_.back();
    in_use_[storage] = hook;
    spare_.pop_back();
    hook->storage_ = storage;
    hook->real_allocator_ = storage->allocator();
    hook->memory_ = std::move(storage->_mutable_data_ptr_no_checks());
    context->increment_refcount();
    storage->set_data_ptr_noswap(
        {hook->memory_.get(), context, c10::impl::cow::cow_deleter, hook->memory_.device()});
    storage->set_allocator(hook);
  }

  static void clear(c10::StorageImpl* storage) {
    auto entry = in_use_.extract(storage);
    if (!entry) {
      return;
    }
    WriteHookAllocator* hook = entry.mapped();
    // If the storage has let go of the memory, that is freed at the end of this function.
    c10::DataPtr memory = std::move(hook->memory_);
    if (has_write_hook(storage)) {
      storage->_mutable_data_ptr_no_checks().release_context();
      storage->set_data_ptr_noswap(std::move(memory));
    }
    storage->set_allocator(hook->real_allocator_);
    hook->storage_ = nullptr;
    spare_.push_back(hook);
  }

  c10::DataPtr allocate(size_t bytes) override {
    RecorderLock lock;
    // Once it is cleared, this object may be given to another storage.
    c10::StorageImpl* storage = storage_;
    c10::Allocator* real_allocator = real_allocator_;
    if (!storage) {
      return real_allocator->allocate(bytes);
    }
    clear(storage);
    on_write_hook(storage);
    clear(storage);  // The callback may have set the hook again.
    bool is_being_resized = bytes != storage->nbytes();
    if (is_being_resized) {
      return real_allocator->allocate(bytes);
    }
    c10::DataPtr& pointer = storage->_mutable_data_ptr_no_checks();
    return std::exchange(pointer, c10::DataPtr(pointer.get(), pointer.device()));
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    if (to != from) {
      real_allocator_->copy_data(to, from, bytes);
    }
  }

 private:
  // None is ever freed, since PyTorch goes on using one after it has fired. The calls that would pass
  // one on to another storage, `UntypedStorage.new` and `_lazy_clone`, clear the hook first.
  static inline auto& spare_ = *new std::vector<WriteHookAllocator*>;
  static inline auto& in_use_ = *new std::unordered_map<c10::StorageImpl*, WriteHookAllocator*>;

  c10::StorageImpl* storage_ = nullptr;
  c10::Allocator* real_allocator_ = nullptr;
  c10::DataPtr memory_;
};

}  // namespace

bool has_write_hook(c10::StorageImpl* storage) {
  return c10::impl::cow::is_cow_data_ptr(storage->_mutable_data_ptr_no_checks());
}

void set_write_hook(c10::StorageImpl* storage) {
  WriteHookAllocator::set(storage);
}

void clear_write_hook(c10::StorageImpl* storage) {
  WriteHookAllocator::clear(storage);
}

#endif

// ---- The GPU trace
//
// The trace is an object with dozens of virtual functions, which vary with the version. So we copy
// the vtable of PyTorch's do-nothing one, and replace three entries.

namespace {

using Trace = c10::impl::PyInterpreterVTable;
using VtableEntry = void (*)();

c10::impl::PyInterpreter trace_owner{nullptr};

// In the Itanium ABI, a pointer to a virtual function begins with its offset in the vtable, in
// bytes. Its lowest bit may be set.
template <class Method>
size_t vtable_index_of(Method method) {
  size_t offset = 0;
  std::memcpy(&offset, static_cast<const void*>(&method), sizeof offset);
  return offset / sizeof(VtableEntry);
}

void trace_event_record(const Trace* /*self*/, c10::DeviceType /*type*/, uintptr_t event, uintptr_t stream) {
  after_event_record(event, stream);
}

void trace_stream_synchronization(const Trace* /*self*/, c10::DeviceType /*type*/, uintptr_t stream) {
  on_stream_synchronization(stream);
}

void trace_device_synchronization(const Trace* /*self*/, c10::DeviceType /*type*/) {
  on_device_synchronization();
}

const VtableEntry* new_trace_vtable(const Trace* idle_trace) {
  const auto* idle = static_cast<const VtableEntry*>(vtable_of(idle_trace));
  // Up to the last of the trace's functions, with room for those that a later PyTorch adds behind it.
  size_t length = vtable_index_of(&Trace::trace_gpu_event_synchronization) + 16;
  auto& vtable = *new std::vector<VtableEntry>(idle, idle + length);
  auto replace = [&](auto method, auto* function) {
    vtable.at(vtable_index_of(method)) = reinterpret_cast<VtableEntry>(function);
  };
  replace(&Trace::trace_gpu_event_record, trace_event_record);
  replace(&Trace::trace_gpu_stream_synchronization, trace_stream_synchronization);
  replace(&Trace::trace_gpu_device_synchronization, trace_device_synchronization);
  return vtable.data();
}

}  // namespace

bool install_gpu_trace() {
  if (c10::impl::GPUTrace::haveState) {
    return false;
  }
  trace_owner.disarm();  // This points it at the do-nothing trace.
  // A trace's only field is the address of its vtable, so this variable can stand for one.
  static const VtableEntry* trace = nullptr;
  trace = new_trace_vtable(trace_owner.vtable_);
  trace_owner.vtable_ = reinterpret_cast<const Trace*>(&trace);
  // `GPUTrace::set_trace` works only once, and so would shut out any later tool.
  c10::impl::GPUTrace::gpuTraceState = &trace_owner;
  c10::impl::GPUTrace::haveState = true;
  return true;
}

bool is_gpu_trace_ours() {
  return c10::impl::GPUTrace::get_trace() == &trace_owner;
}

// ---- Autograd

namespace {

struct NodeMembers : autograd::Node {
  static auto topological_number_member() { return &NodeMembers::topological_nr_; }
};

// As in a plain `backward()`, and not in `autograd.grad`.
bool pass_runs_every_node() {
  const auto* nodes = autograd::get_current_graph_task_exec_info();
  return !nodes || nodes->empty();
}

// For a pass that runs only some nodes. Null if it does not reach this one.
const autograd::GraphTask::ExecInfo* exec_info_of(autograd::Node* node) {
  const auto* nodes = autograd::get_current_graph_task_exec_info();
  auto found = nodes->find(node);
  return found == nodes->end() ? nullptr : &found->second;
}

}  // namespace

uint64_t& topological_number(autograd::Node& node) {
  return node.*NodeMembers::topological_number_member();
}

bool has_hooks(autograd::Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
         !node.pre_hooks().empty() || !node.post_hooks().empty();
}

bool is_gradient_requested(autograd::Node* node) {
  if (pass_runs_every_node()) {
    return false;
  }
  const auto* info = exec_info_of(node);
  return info && info->captures_;
}

bool is_needed_by_pass(autograd::Node* node) {
  if (pass_runs_every_node()) {
    return true;
  }
  const auto* info = exec_info_of(node);
  return info && info->should_execute();
}

}  // namespace tritonops
