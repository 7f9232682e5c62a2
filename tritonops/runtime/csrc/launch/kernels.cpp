#include "kernels.h"

#include "replay.h"

namespace tritonops {

// ---- Size programs

SizeProgram::SizeProgram(py::handle program) : outputs_(field<std::vector<int>>(program, "outputs")) {
  for (py::handle step : program.attr("steps")) {
    auto opcode = static_cast<Opcode>(field<char>(step, "opcode"));
    instructions_.push_back({opcode, field<int>(step, "first"), field<int>(step, "second")});
  }
  for (py::handle constant : program.attr("constants")) {
    Wide high = field<int64_t>(constant, "high");
    constants_.push_back(high * (Wide{1} << 64) + field<uint64_t>(constant, "low"));
  }
}

std::optional<SizeProgram::Wide> SizeProgram::apply(Opcode opcode, Wide a, Wide b) {
  Wide result = 0;
  bool holds = true;
  switch (opcode) {
    case Opcode::ADD:
      holds = !__builtin_add_overflow(a, b, &result);
      break;
    case Opcode::SUBTRACT:
      holds = !__builtin_sub_overflow(a, b, &result);
      break;
    case Opcode::MULTIPLY:
      holds = !__builtin_mul_overflow(a, b, &result);
      break;
    case Opcode::FLOOR_DIVIDE:
      holds = b != 0;
      if (holds) {
        // C++ rounds towards zero, and Python downwards.
        bool was_rounded_up = a % b != 0 && (a < 0) != (b < 0);
        result = was_rounded_up ? a / b - 1 : a / b;
      }
      break;
    case Opcode::POWER_OF_TWO:
      holds = 0 <= a && a < 127;
      if (holds) {
        result = Wide{1} << a;
      }
      break;
    case Opcode::GCD:
      holds = a == static_cast<int64_t>(a) && b == static_cast<int64_t>(b);
      if (holds) {
        result = std::gcd(static_cast<int64_t>(a), static_cast<int64_t>(b));
      }
      break;
    case Opcode::BIT_LENGTH:
      for (Wide rest = a; rest != 0; rest /= 2) {
        result++;
      }
      break;
    case Opcode::REQUIRE_LESS:
      holds = a < b;
      break;
    case Opcode::REQUIRE_LESS_OR_EQUAL:
      holds = a <= b;
      break;
    case Opcode::REQUIRE_EQUAL:
      holds = a == b;
      break;
    case Opcode::REQUIRE_UNEQUAL:
      holds = a != b;
      break;
    default:
      TORCH_INTERNAL_ASSERT(false, "tritonops: a size program has an unknown instruction");
  }
  return holds ? std::optional(result) : std::nullopt;
}

bool SizeProgram::evaluate(const Integers& inputs, Integers& outputs) const {
  c10::SmallVector<Wide, 256> registers(inputs.begin(), inputs.end());
  registers.append(constants_.begin(), constants_.end());
  for (const Instruction& instruction : instructions_) {
    std::optional<Wide> result =
        apply(instruction.opcode, registers[instruction.first], registers[instruction.second]);
    if (!result) {
      return false;
    }
    registers.push_back(*result);
  }
  for (int output : outputs_) {
    outputs.push_back(static_cast<int64_t>(registers[output]));
  }
  return true;
}

// ---- Kernels

namespace {

enum class ValueTag { TENSOR, LAYOUT, NONE, INTEGER, FLOAT };

// Adds what a plan is specialised on to `key`, and what its size program reads to `sizes`. False for
// a value that no plan takes.
bool describe_value(const Value& value, Key& key, Integers& sizes) {
  if (value.tensor) {
    const Tensor& tensor = *value.tensor;
    if (!is_plain(tensor)) {
      return false;
    }
    bool is_lazy = tensor.key_set().has(RECORDER);
    TORCH_CHECK(tensor.numel() == 0 || is_lazy || storage_of(tensor)->nbytes() > 0,
                "tritonops: fused calls need a tensor of shape ", tensor.sizes(),
                " whose storage has been freed");
    int64_t misalignment = reinterpret_cast<intptr_t>(tensor.const_data_ptr()) & 15;
    int64_t kind = kind_bits(tensor.scalar_type(), tensor.device(), tensor.dim());
    key.push_back(tagged(ValueTag::TENSOR, misalignment << 48 | kind));
    append_layout(sizes, tensor.sizes(), tensor.strides());
  } else if (value.layout) {
    const Layout& layout = *value.layout;
    key.push_back(tagged(ValueTag::LAYOUT, kind_bits(layout.dtype, layout.device, std::ssize(layout.sizes))));
    append_layout(sizes, layout.sizes, layout.strides);
  } else if (value.object) {
    key.push_back(tagged(ValueTag::NONE));
  } else {
    key.push_back(tagged(value.number.is_integer ? ValueTag::INTEGER : ValueTag::FLOAT));
    sizes.push_back(bits_of(value.number));
  }
  return true;
}

Tensors results_of(const NativePlan& plan, const Values& values) {
  Tensors results;
  for (const PlanResult& item : plan.result.items) {
    results.push_back(item.form == ResultForm::NONE ? Tensor() : *values[item.value].tensor);
  }
  return results;
}

}  // namespace

Kernels::PlanForManySizes::PlanForManySizes(py::handle answer)
    : is_refused(field<bool>(answer, "is_refused")) {
  py::object given = answer.attr("native_plan");
  if (!given.is_none()) {
    native_plan = read_native_plan(given);
  }
}

Kernels::PlanForOneSize::PlanForOneSize(const std::shared_ptr<const PlanForManySizes>& general,
                                        const Integers& outputs)
    : is_refused(general->is_refused) {
  if (general->native_plan) {
    fill_in_sizes(native_plan.emplace(*general->native_plan), outputs);
  }
}

Kernels::Kernels(py::handle op) : op_(retain(op)) {}

std::optional<Tensors> Kernels::run(Values& values, c10::IntArrayRef options) {
  Key key;
  Integers sizes;
  append_words(key, driver_epoch.load(), at::globalContext().deterministicAlgorithms(), options.size());
  key.append(options.begin(), options.end());
  for (const Value& value : values) {
    if (!describe_value(value, key, sizes)) {
      return std::nullopt;
    }
  }
  auto call_op = [&](const char* method) {
    return object_of(op_).attr(method)(to_python(values), to_python(options));
  };
  auto plan = plans_.find(key, sizes, [&] { return call_op("plan_for_many_sizes"); });
  if (plan->is_refused) {
    return std::nullopt;
  }
  if (std::optional<NativePlan>& native_plan = plan->native_plan) {
    NewTensors new_tensors;
    auto drop_extras = c10::make_scope_exit([&values, count = values.size()] { values.resize(count); });
    if (replay(*native_plan, values, new_tensors, PyGILState_Check())) {
      return results_of(*native_plan, values);
    }
  }
  return in_python(at::ThreadLocalState(), [&] { return unwrapped_each(call_op("run")); });
}

py::object Kernels::run_for_python(const py::tuple& given, const std::vector<int64_t>& options) {
  Values values;
  std::deque<Layout> layouts;  // The values point into it, and a deque does not move its items.
  for (py::handle object : given) {
    if (THPVariable_Check(object.ptr())) {
      values.push_back(value_of(THPVariable_Unpack(object.ptr())));
    } else if (PyTuple_Check(object.ptr())) {
      values.push_back(value_of(layouts.emplace_back(read_layout(object))));
    } else if (object.is_none()) {
      values.push_back({.object = Py_None});
    } else {
      values.push_back(value_of(read_number(object)));
    }
  }
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  std::optional<Tensors> results = run(values, options);
  if (!results) {
    return py::none();
  }
  return py::tuple(py::cast(variable_list(results->begin(), results->end())));
}

}  // namespace tritonops
