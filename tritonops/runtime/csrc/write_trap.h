// Being told when anyone asks a storage for a pointer that can write.
#pragma once
#include "graph.h"

namespace {

// It is called before the pointer is given out. The trap is clear afterwards.
void on_trap(c10::StorageImpl* storage);

#if HAS_MATERIALIZER

bool has_trap(c10::StorageImpl* storage) { return storage->has_materializer(); }

void clear_trap(c10::StorageImpl* storage) { storage->clear_materializer(); }

void set_trap(c10::StorageImpl* storage) {
  storage->clear_materializer();
  storage->set_materializer(on_trap);
}

#else

// Before torch 2.14, only a copy-on-write storage reacts to such a request: it asks its allocator for a
// copy. So the storage poses as one, and this allocator's "copy" is the storage's own memory.
class TrapAllocator final : public c10::Allocator {
  // None is freed, since PyTorch goes on using one after it has fired. The calls that would pass one on to
  // another storage, `UntypedStorage.new` and `_lazy_clone`, clear the trap first.
  static inline auto& spare = *new std::vector<TrapAllocator*>;
  static inline auto& in_use = *new std::unordered_map<c10::StorageImpl*, TrapAllocator*>;
  c10::StorageImpl* storage = nullptr;
  c10::Allocator* allocator = nullptr;
  c10::DataPtr memory;

 public:
  static void set(c10::StorageImpl* storage) {
    // Each use adds a reference, so PyTorch never takes one for the last.
    static auto* context = new c10::impl::cow::COWDeleterContext({nullptr, c10::detail::deleteNothing});
    if (in_use.count(storage)) return;
    if (spare.empty()) spare.push_back(new TrapAllocator);
    TrapAllocator* trap = in_use[storage] = spare.back();
    spare.pop_back();
    trap->storage = storage;
    trap->allocator = storage->allocator();
    trap->memory = std::move(storage->_mutable_data_ptr_no_checks());
    context->increment_refcount();
    storage->set_data_ptr_noswap(
        {trap->memory.get(), context, c10::impl::cow::cow_deleter, trap->memory.device()});
    storage->set_allocator(trap);
  }

  static void clear(c10::StorageImpl* storage) {
    auto entry = in_use.extract(storage);
    if (!entry) return;
    TrapAllocator* trap = entry.mapped();
    c10::DataPtr memory = std::move(trap->memory);  // which is freed here if the storage has let go of it
    if (has_cow_pointer(storage)) {
      storage->_mutable_data_ptr_no_checks().release_context();
      storage->set_data_ptr_noswap(std::move(memory));
    }
    storage->set_allocator(trap->allocator);
    trap->storage = nullptr;
    spare.push_back(trap);
  }

  static bool has_cow_pointer(c10::StorageImpl* storage) {
    return c10::impl::cow::is_cow_data_ptr(storage->_mutable_data_ptr_no_checks());
  }

  c10::DataPtr allocate(size_t bytes) override;
  void copy_data(void* to, const void* from, size_t bytes) const override {
    if (to != from) allocator->copy_data(to, from, bytes);
  }
};

bool has_trap(c10::StorageImpl* storage) { return TrapAllocator::has_cow_pointer(storage); }
void clear_trap(c10::StorageImpl* storage) { TrapAllocator::clear(storage); }
void set_trap(c10::StorageImpl* storage) { TrapAllocator::set(storage); }

c10::DataPtr TrapAllocator::allocate(size_t bytes) {
  Locked locked;
  c10::StorageImpl* own = storage;
  c10::Allocator* real = allocator;
  if (!own) return real->allocate(bytes);
  clear(own);
  on_trap(own);
  clear(own);
  if (bytes != own->nbytes()) return real->allocate(bytes);  // it is being resized
  c10::DataPtr& pointer = own->_mutable_data_ptr_no_checks();
  return std::exchange(pointer, c10::DataPtr(pointer.get(), pointer.device()));
}

#endif

}  // namespace
