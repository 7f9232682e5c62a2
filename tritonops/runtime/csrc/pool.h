// A graph frees its many small parts at once, which is more than malloc's own cache holds.
#pragma once
#include "pytorch.h"

namespace {

template <class T> struct Pool {
  using value_type = T;
  static constexpr size_t LIMIT = 256;  // of a thread's spare blocks

  Pool() = default;
  template <class Other> Pool(const Pool<Other>&) {}
  bool operator==(const Pool&) const = default;

  static T* allocate(size_t count) {
    Spare& own = spare;
    if (count > 1 || !own.first) return (T*)::operator new(count * sizeof(T));
    own.count--;
    return (T*)std::exchange(own.first, *(void**)own.first);
  }

  static void deallocate(T* block, size_t count) {
    Spare& own = spare;
#ifndef __SANITIZE_ADDRESS__
    if (count == 1 && own.count < LIMIT)
      return own.count++, void(*(void**)block = std::exchange(own.first, block));
#endif
    ::operator delete(block);
  }

 private:
  struct Spare {
    void* first = nullptr;
    size_t count = 0;
    ~Spare() {
      while (first) ::operator delete(std::exchange(first, *(void**)first));
      count = LIMIT;  // for blocks that are freed later still
    }
  };
  static inline thread_local Spare spare;
};

template <class T> struct Pooled {
  static void* operator new(size_t) { return Pool<T>::allocate(1); }
  static void operator delete(void* block) { Pool<T>::deallocate((T*)block, 1); }
};

template <class T, class... Arguments> std::shared_ptr<T> make_pooled(Arguments&&... arguments) {
  return std::allocate_shared<T>(Pool<T>(), std::forward<Arguments>(arguments)...);
}

template <class Key, class Entry>
using PooledMap =
    std::unordered_map<Key, Entry, std::hash<Key>, std::equal_to<Key>, Pool<std::pair<const Key, Entry>>>;

}  // namespace
