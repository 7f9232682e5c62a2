// A bounded cache whose keys are sequences of integers.
#pragma once
#include "locks.h"

namespace tritonops {

using Key = c10::SmallVector<int64_t, 48>;

template <class... Words>
void append_words(Key& key, Words... words) {
  key.append({static_cast<int64_t>(words)...});
}

// A word of a key whose highest byte says what it describes, and so what the next words mean.
template <class Tag>
int64_t tagged(Tag tag, int64_t low_bits = 0) {
  return (static_cast<int64_t>(tag) + 1) << 56 | low_bits;
}

inline size_t hash_of(const Key& key) {
  size_t hash = 0;
  for (int64_t word : key) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15 + (hash >> 29);
  }
  return hash;
}

// Any thread may use it. Entries are destroyed only after the lock has been let go, since that may
// take the GIL: so each `dropped` below is declared before its guard.
template <class Entry>
class Cache {
 public:
  std::shared_ptr<Entry> find(const Key& key) {
    size_t hash = hash_of(key);
    std::lock_guard guard(cache_lock);
    auto found = entries_.find(hash);
    bool is_there = found != entries_.end() && std::ranges::equal(found->second.key, key);
    return is_there ? found->second.entry : nullptr;
  }

  // It takes the place of any entry whose key has the same hash.
  void keep(const Key& key, std::shared_ptr<Entry> entry) {
    std::vector<std::shared_ptr<Entry>> dropped;
    std::lock_guard guard(cache_lock);
    if (entries_.size() >= ENTRY_LIMIT || words_ >= WORD_LIMIT) {
      drop_a_quarter(dropped);
    }
    Item& item = entries_[hash_of(key)];
    words_ += key.size() - item.key.size();
    item.key.assign(key.begin(), key.end());
    dropped.push_back(std::exchange(item.entry, std::move(entry)));
  }

  void clear() {
    Entries dropped;
    std::lock_guard guard(cache_lock);
    dropped.swap(entries_);
    words_ = 0;
  }

 private:
  // A `Key` has room for many words, so a lookup among those would touch more of the CPU's cache.
  struct Item {
    std::vector<int64_t> key;
    std::shared_ptr<Entry> entry;
  };
  using Entries = std::unordered_map<size_t, Item>;  // by the key's hash
  static constexpr size_t ENTRY_LIMIT = 2048;
  static constexpr size_t WORD_LIMIT = 2'000'000;

  // It goes by hash and not by age, so that a cycle of more keys than fit still finds most of them.
  void drop_a_quarter(std::vector<std::shared_ptr<Entry>>& dropped) {
    auto entry = entries_.begin();
    while (entry != entries_.end()) {
      turn_++;
      if (turn_ % 4 != 0) {
        ++entry;
        continue;
      }
      words_ -= entry->second.key.size();
      dropped.push_back(std::move(entry->second.entry));
      entry = entries_.erase(entry);
    }
  }

  Entries entries_;
  size_t words_ = 0;  // in all the keys
  size_t turn_ = 0;
};

}  // namespace tritonops
