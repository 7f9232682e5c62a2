// What Python has worked out for some sizes, made to serve for others. See sizes.py.
#pragma once
#include "python.h"

namespace {

using Key = c10::SmallVector<int64_t, 48>;
using Integers = c10::SmallVector<int64_t, 32>;

template <class... Words> void note(Key& key, Words... words) { (key.push_back(int64_t(words)), ...); }

struct KeyHash {
  size_t operator()(const Key& key) const {
    size_t hash = 0;
    for (auto word : key) hash = (hash ^ word) * 0x9e3779b97f4a7c15 + (hash >> 29);
    return hash;
  }
};

// Held for a lookup or a swap, and never while anything is waited for.
struct SpinLock {
  std::atomic<bool> is_held;
  void lock() {
    while (is_held.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { is_held.store(false, std::memory_order_release); }
} tables_lock;

// When it is full it drops a quarter, by hash, so that a cycle of more keys still finds most of them.
template <class Entry> class Table {
  static constexpr size_t ENTRY_LIMIT = 2048, WORD_LIMIT = 2'000'000;
  std::unordered_map<Key, std::shared_ptr<Entry>, KeyHash> entries;
  size_t words = 0, turn = 0;

 public:
  std::shared_ptr<Entry> find(const Key& key) {
    std::lock_guard held(tables_lock);
    auto found = entries.find(key);
    return found == entries.end() ? nullptr : found->second;
  }

  void keep(const Key& key, std::shared_ptr<Entry> entry) {
    std::vector<std::shared_ptr<Entry>> dropped;  // after the lock is let go, since that may take the GIL
    std::lock_guard held(tables_lock);
    if (entries.size() >= ENTRY_LIMIT || words >= WORD_LIMIT)
      for (auto each = entries.begin(); each != entries.end();) {
        if (++turn % 4) {
          ++each;
          continue;
        }
        words -= each->first.size();
        dropped.push_back(std::move(each->second));
        each = entries.erase(each);
      }
    auto [place, is_new] = entries.try_emplace(key);
    words += is_new * key.size();
    dropped.push_back(std::exchange(place->second, std::move(entry)));
  }

  void clear() {
    decltype(entries) dropped;
    std::lock_guard held(tables_lock);
    dropped.swap(entries), words = 0;
  }
};

// Straight-line arithmetic with guards. Its registers are its inputs, its constants and its steps.
class SizeProgram {
  using Wide = __int128;  // for the multipliers that stand for 64-bit divisions
  std::vector<Wide> constants;
  std::vector<std::tuple<char, int, int>> steps;
  std::vector<int> outputs;

  static bool apply(char op, Wide a, Wide b, Wide& result) {
    switch (op) {
      case '+': return !__builtin_add_overflow(a, b, &result);
      case '-': return !__builtin_sub_overflow(a, b, &result);
      case '*': return !__builtin_mul_overflow(a, b, &result);
      case '/': return b && (result = a / b - (a % b && (a < 0) != (b < 0)), true);
      case '^': return 0 <= a && a < 127 && (result = Wide(1) << a, true);
      case 'g':
        return a == int64_t(a) && b == int64_t(b) && (result = std::gcd(int64_t(a), int64_t(b)), true);
      case 'b':
        for (result = 0; a; a /= 2) result++;
        return true;
      case '<': return a < b;
      case '[': return a <= b;
      case '=': return a == b;
      default: return a != b;
    }
  }

 public:
  explicit SizeProgram(py::handle given)
      : steps(field<decltype(steps)>(given, "steps")), outputs(field<std::vector<int>>(given, "outputs")) {
    for (auto [high, low] : field<std::vector<std::pair<int64_t, uint64_t>>>(given, "constants"))
      constants.push_back(high * (Wide(1) << 64) + low);
  }

  // False if a guard fails.
  bool evaluate(const Integers& inputs, Integers& results) const {
    c10::SmallVector<Wide, 256> registers(inputs.begin(), inputs.end());
    registers.append(constants.begin(), constants.end());
    for (auto [op, a, b] : steps) {
      Wide result = 0;
      if (!apply(op, registers[a], registers[b], result)) return false;
      registers.push_back(result);
    }
    for (int n : outputs) results.push_back(int64_t(registers[n]));
    return true;
  }
};

// A `General` answer holds wherever its size program's guards do. A `Sized` one is for one call.
template <class General, class Sized> class Answers {
  static constexpr size_t VARIANT_LIMIT = 128;
  struct Variant {
    SizeProgram sizes;
    std::shared_ptr<const General> answer;
  };
  using Variants = std::vector<std::shared_ptr<Variant>>;
  Table<const Variants> general;
  Table<const Sized> sized;

 public:
  // The key has no sizes in it, and is used up.
  template <class Teach> std::shared_ptr<const Sized> find(Key& key, const Integers& sizes, Teach teach) {
    size_t length = key.size();
    key.append(sizes.begin(), sizes.end());
    auto describe = [&](Key& own, Integers& inputs) {
      own.assign(key.begin(), key.begin() + length), inputs = sizes;
    };
    return find_exact(key, describe, teach);
  }

  // `describe` gives the call's key without its sizes, and the sizes. `teach` gives Python's answer.
  template <class Describe, class Teach>
  std::shared_ptr<const Sized> find_exact(const Key& exact, Describe describe, Teach teach) {
    if (auto known = sized.find(exact)) return known;
    Key key;
    Integers inputs, outputs;
    describe(key, inputs);
    auto known = general.find(key);
    Variants variants = known ? *known : Variants();
    auto holds = [&](auto& variant) { return variant->sizes.evaluate(inputs, outputs); };
    auto found = std::find_if(variants.begin(), variants.end(), holds);
    if (found == variants.end()) {
      found = variants.insert(variants.begin(), ask_python([&] {
                                py::object answer = teach();
                                return std::make_shared<Variant>(Variant{SizeProgram(answer.attr("sizes")),
                                                                         std::make_shared<General>(answer)});
                              }));
      TORCH_INTERNAL_ASSERT(holds(*found), "tritonops: guards that fail for their own call");
      if (variants.size() > VARIANT_LIMIT) variants.pop_back();
      general.keep(key, std::make_shared<Variants>(variants));
    }
    auto fitted = std::make_shared<const Sized>((*found)->answer, outputs);
    return sized.keep(exact, fitted), fitted;
  }
};

}  // namespace
