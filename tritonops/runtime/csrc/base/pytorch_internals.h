// All that rests on PyTorch's insides, and all that differs between its versions.
//
// Read this unit first when a new PyTorch comes out. No other calls a function that PyTorch marks as
// unsafe, touches a protected member or a vtable, or asks which version it is built for.
// fusion/probes.py checks at run time that the tricks here still work. docs/recorder.md lists three
// more things that we infer from PyTorch's public state.
#pragma once
#include "types.h"

// From torch 2.13 on, a storage can report that someone wants to write to it.
#if __has_include(<c10/core/StorageMaterializer.h>)
#define TRITONOPS_HAS_MATERIALIZER 1
#else
#define TRITONOPS_HAS_MATERIALIZER 0
#endif

// These are from <ATen/autocast_mode.h>, which would bring in all of PyTorch's ops and double the
// time that the headers take. If one changes, the module fails to link.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API void set_autocast_dtype(DeviceType device_type, ScalarType dtype);
TORCH_API bool is_autocast_cache_enabled();
TORCH_API void set_autocast_cache_enabled(bool enabled);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace tritonops {

// ---- Tensors and storages. None of these materialises a lazy tensor or fires a write hook.

inline c10::TensorImpl* impl_of(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl();
}

inline c10::StorageImpl* impl_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl();
}

// Null for a lazy tensor that has no memory yet.
inline c10::StorageImpl* storage_of(const c10::TensorImpl* tensor) {
  return impl_of(tensor->unsafe_storage());
}

inline c10::StorageImpl* storage_of(const Tensor& tensor) {
  return storage_of(impl_of(tensor));
}

inline WeakStorage weak_storage_of(const Tensor& tensor) {
  return impl_of(tensor)->unsafe_storage().getWeakStorageImpl();
}

inline c10::intrusive_ptr<c10::StorageImpl> new_reference_to(c10::StorageImpl* storage) {
  return c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage);
}

// The object may have released its resources, but its memory stays while the weak pointer does.
template <class T, class Null>
T* target_of(const c10::weak_intrusive_ptr<T, Null>& pointer) {
  return pointer._unsafe_get_target();
}

inline intptr_t data_address_of(c10::StorageImpl* storage) {
  return reinterpret_cast<intptr_t>(storage->_mutable_data_ptr_no_checks().get());
}

// Whether PyTorch has made this tensor from a Python number.
inline bool is_wrapped_number(const Tensor& tensor) {
  return impl_of(tensor)->is_wrapped_number();
}

// Whether it has a gradient in forward mode.
inline bool has_tangent(const Tensor& tensor) {
  return impl_of(tensor)->autograd_meta() && tensor._fw_grad(0).defined();
}

// How many tensors share a storage. Python's object for the storage does not count, since that lasts
// as long as the storage does.
int64_t owner_count(c10::StorageImpl* storage);

// Whether this reference is the only way to the tensor's memory, from C++ or from Python.
bool is_sole_owner(const Tensor& tensor);

// Whether Python's object for the tensor, or for its base if it is a view, is of a subclass such as
// `nn.Parameter`.
bool has_python_subclass(const Tensor& tensor);

enum class VersionCounter { SHARED, SEPARATE };

// Another tensor on the same memory, with no history.
Tensor alias_of(const Tensor& tensor, VersionCounter counter = VersionCounter::SHARED);

// From now on `tensor` counts its versions with `other`, and its own version does not go back.
void take_version_counter(const Tensor& tensor, const Tensor& other);

void force_dispatch_keys(c10::impl::LocalDispatchKeySet keys);

// ---- Watched tensors
//
// Every way to a tensor's data pointer leads through virtual functions of its `TensorImpl`. A tensor
// is *watched* while its vtable is swapped for one that first calls `before_tensor_access`.

// It has no storage, and no sizes yet.
Tensor new_watched_tensor(at::ScalarType dtype, c10::Device device);

// This does nothing to a tensor whose `TensorImpl` is of someone else's subclass.
void set_watched(const c10::TensorImpl* tensor, bool is_watched);

void set_key_set(const Tensor& tensor, c10::DispatchKeySet keys);
void set_memory(const Tensor& tensor, c10::Storage storage, int64_t offset);

// Watched tensors call these two. They are defined in safety/memory.cpp.
void before_tensor_access(const c10::TensorImpl* tensor);
void before_tensor_release(const c10::TensorImpl* tensor);

// ---- Write hooks
//
// A storage's *write hook* fires when anyone asks the storage for a pointer that can write. It calls
// `on_write_hook` before the pointer is given out, and is clear afterwards.

// Before torch 2.13 the hook takes over the storage's data pointer. It then keeps the memory alive,
// and the device's allocator does not know the pointer for its own.
inline constexpr bool WRITE_HOOK_OWNS_MEMORY = !TRITONOPS_HAS_MATERIALIZER;

// This is also true for someone else's hook, as that of a copy-on-write storage.
bool has_write_hook(c10::StorageImpl* storage);
void set_write_hook(c10::StorageImpl* storage);
void clear_write_hook(c10::StorageImpl* storage);

// It is defined in safety/memory.cpp.
void on_write_hook(c10::StorageImpl* storage);

// ---- The GPU trace, through which PyTorch reports events and synchronisations

// False if another tool has the trace.
bool install_gpu_trace();
bool is_gpu_trace_ours();

// The trace calls these three, with the stream's device as the current one. They are defined in
// safety/barriers.cpp.
void after_event_record(uintptr_t event, uintptr_t stream_handle);
void on_stream_synchronization(uintptr_t stream_handle);
void on_device_synchronization();

// ---- Autograd

// A `std::shared_ptr` in torch 2.11, and a `c10::intrusive_ptr` later.
using NodePointer = decltype(Edge::function);

template <class Node, class Pointer = NodePointer, class... Arguments>
Pointer new_node(Arguments... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    return Pointer(new Node(arguments...), [](auto* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Node>(arguments...);
  }
}

// The tensor's node as it stands. Unlike `grad_fn()`, this does not bring a view's up to date.
inline autograd::Node* stored_grad_fn(const Tensor& tensor) {
  return autograd::impl::grad_fn_unsafe(tensor);
}

// The engine needs a node's number to be higher than those of all the nodes that it leads to.
uint64_t& topological_number(autograd::Node& node);

bool has_hooks(autograd::Node& node);

// In a backward pass: whether `autograd.grad` is to return the gradient that reaches this node.
bool is_gradient_requested(autograd::Node* node);

// In a backward pass: whether it needs the gradient that reaches this node.
bool is_needed_by_pass(autograd::Node* node);

}  // namespace tritonops
