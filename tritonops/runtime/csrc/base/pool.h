// An allocator that keeps freed blocks on a list for each type and thread.
//
// A graph frees its many small parts at once, which is more than malloc's own cache holds.
#pragma once
#include "types.h"

namespace tritonops {

// A free block holds the address of the next one.
struct FreeBlock {
  FreeBlock* next;
};

struct FreeList {
  FreeBlock* first = nullptr;
  ptrdiff_t length = 0;

  void push(void* block) {
    first = ::new (block) FreeBlock{first};
    length++;
  }

  void* pop() {
    FreeBlock* block = first;
    first = block->next;
    length--;
    return block;
  }
};

template <class T>
class Pool {
 public:
  using value_type = T;

  Pool() = default;
  template <class Other>
  Pool(const Pool<Other>& /*other*/) {}
  bool operator==(const Pool&) const = default;

  static T* allocate(size_t count) {
    FreeList& list = free_list_;
    if (count > 1 || !list.first) {
      return std::allocator<T>().allocate(count);
    }
    return static_cast<T*>(list.pop());
  }

  static void deallocate(T* block, size_t count) {
    FreeList& list = free_list_;
    if (count > 1 || list.length >= LENGTH_LIMIT) {
      std::allocator<T>().deallocate(block, count);
      return;
    }
    thread_local EmptyAtThreadExit cleanup;
    list.push(static_cast<void*>(block));
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr ptrdiff_t LENGTH_LIMIT = 0;  // The sanitizer must see each block being freed.
#else
  static constexpr ptrdiff_t LENGTH_LIMIT = 256;
#endif

  struct EmptyAtThreadExit {
    ~EmptyAtThreadExit() {
      while (free_list_.first) {
        std::allocator<T>().deallocate(static_cast<T*>(free_list_.pop()), 1);
      }
      // The list now counts as full, so it keeps none of the blocks that are freed later still.
      free_list_.length = LENGTH_LIMIT;
    }
  };

  static inline constinit thread_local FreeList free_list_;
};

// The base of a class whose objects `new` takes from the pool.
template <class T>
struct Pooled {
  static void* operator new(size_t /*bytes*/) { return Pool<T>::allocate(1); }
  static void operator delete(void* block) { Pool<T>::deallocate(static_cast<T*>(block), 1); }

 private:
  friend T;
  Pooled() = default;
};

template <class T, class... Arguments>
std::shared_ptr<T> make_pooled(Arguments&&... arguments) {
  return std::allocate_shared<T>(Pool<T>(), std::forward<Arguments>(arguments)...);
}

template <class Key, class Entry>
using PooledMap =
    std::unordered_map<Key, Entry, std::hash<Key>, std::equal_to<Key>, Pool<std::pair<const Key, Entry>>>;

}  // namespace tritonops
