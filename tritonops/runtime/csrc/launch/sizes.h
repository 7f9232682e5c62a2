// What Python has worked out for some sizes, made to serve for others. See sizes/program.py.
#pragma once
#include "../base/cache.h"
#include "../base/python_calls.h"

namespace tritonops {

// Straight-line arithmetic with guards. Its registers hold its inputs, then its constants, and then
// the result of each instruction. It is defined in kernels.cpp.
class SizeProgram {
 public:
  explicit SizeProgram(py::handle program);

  // Appends the outputs, or gives false if a guard fails.
  bool evaluate(const Integers& inputs, Integers& outputs) const;

 private:
  // The multipliers that stand for 64-bit divisions do not fit in 64 bits.
  using Wide = __int128;

  // Each is the character by which sizes/program.py names it.
  enum class Opcode : char {
    ADD = '+',
    SUBTRACT = '-',
    MULTIPLY = '*',
    FLOOR_DIVIDE = '/',
    POWER_OF_TWO = '^',
    GCD = 'g',
    BIT_LENGTH = 'b',
    REQUIRE_LESS = '<',
    REQUIRE_LESS_OR_EQUAL = '[',
    REQUIRE_EQUAL = '=',
    REQUIRE_UNEQUAL = '!',
  };

  struct Instruction {
    Opcode opcode;
    int first;  // the registers of its operands
    int second;
  };

  // Nothing if a guard fails, or the result is out of range.
  static std::optional<Wide> apply(Opcode opcode, Wide a, Wide b);

  std::vector<Wide> constants_;
  std::vector<Instruction> instructions_;
  std::vector<int> outputs_;
};

// Python's answers, of which each serves many sizes.
//
// A `General` is read from an answer, and holds wherever the guards of the answer's size program do.
// A `Sized` is made from that and the program's outputs, and is for one call.
template <class General, class Sized>
class SizedCache {
 public:
  // `key` has no sizes in it, and is used up. `ask` gives Python's answer, and runs with the GIL.
  template <class Ask>
  std::shared_ptr<const Sized> find(Key& key, const Integers& sizes, const Ask& ask) {
    size_t length = key.size();
    key.append(sizes.begin(), sizes.end());
    auto describe = [&](Key& general_key, Integers& inputs) {
      general_key.assign(key.begin(), key.begin() + length);
      inputs = sizes;
    };
    return find_exact(key, describe, ask);
  }

  // `exact_key` tells the sizes too. Only on a miss, `describe` gives a key without them, and them.
  template <class Describe, class Ask>
  std::shared_ptr<const Sized> find_exact(const Key& exact_key, const Describe& describe, const Ask& ask) {
    if (auto known = sized_.find(exact_key)) {
      return known;
    }
    Key key;
    Integers inputs;
    Integers outputs;
    describe(key, inputs);
    std::shared_ptr<const General> general = find_general(key, inputs, outputs, ask);
    auto sized = std::make_shared<const Sized>(general, outputs);
    sized_.keep(exact_key, sized);
    return sized;
  }

 private:
  static constexpr size_t VARIANT_LIMIT = 128;

  struct Variant {
    SizeProgram sizes;
    std::shared_ptr<const General> answer;

    explicit Variant(py::handle given)
        : sizes(given.attr("sizes")), answer(std::make_shared<General>(given)) {}
  };
  using Variants = std::vector<std::shared_ptr<Variant>>;  // newest first

  template <class Ask>
  std::shared_ptr<const General> find_general(const Key& key, const Integers& inputs, Integers& outputs,
                                              const Ask& ask) {
    auto known = general_.find(key);
    Variants variants = known ? *known : Variants();
    for (const auto& variant : variants) {
      if (variant->sizes.evaluate(inputs, outputs)) {
        return variant->answer;
      }
    }
    auto variant = ask_python([&] { return std::make_shared<Variant>(ask()); });
    bool holds = variant->sizes.evaluate(inputs, outputs);
    TORCH_INTERNAL_ASSERT(holds, "tritonops: guards that fail for their own call");
    variants.insert(variants.begin(), variant);
    if (variants.size() > VARIANT_LIMIT) {
      variants.pop_back();
    }
    general_.keep(key, std::make_shared<Variants>(std::move(variants)));
    return variant->answer;
  }

  Cache<const Variants> general_;
  Cache<const Sized> sized_;
};

}  // namespace tritonops
