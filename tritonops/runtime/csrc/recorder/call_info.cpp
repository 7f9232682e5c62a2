#include "call_info.h"

namespace tritonops {

// ---- Schemas

namespace {

// These may write, or pass on, memory that their schemas say they only read.
constexpr std::array OPS_WITH_HIDDEN_WRITES{"batch_norm", "instance_norm", "_lazy_clone", "shallow_copy",
                                            "record_stream"};

// The kind of an argument, or of what it holds if it is a list or is optional.
c10::TypeKind element_kind(const c10::TypePtr& type) {
  return type->containedTypes().empty() ? type->kind() : element_kind(type->containedType(0));
}

OperatorInfo read_schema(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  auto name_has = [&](const char* part) { return name.find(part) != std::string::npos; };
  OperatorInfo info;
  bool is_convolution = name_has("::conv");  // Its window's sizes are a layer's own, and never vary.
  for (const c10::Argument& argument : op.schema().arguments()) {
    using Kind = c10::TypeKind;
    Kind kind = element_kind(argument.real_type());
    bool varies = kind == Kind::TensorType || kind == Kind::NumberType || kind == Kind::FloatType ||
                  kind == Kind::SymIntType;
    info.is_variable.push_back(varies && !is_convolution);
    info.is_dtype.push_back(kind == Kind::ScalarTypeType);
  }
  info.writes = op.schema().is_mutable();
  info.obeys_schema = std::ranges::none_of(OPS_WITH_HIDDEN_WRITES, name_has);
  info.is_index = name == "aten::index" && op.operator_name().overload_name == "Tensor";
  return info;
}

}  // namespace

OperatorInfo* operator_info(const c10::OperatorHandle& op) {
  thread_local std::unordered_map<c10::OperatorHandle, OperatorInfo> known;
  auto found = known.find(op);
  if (found != known.end()) {
    return &found->second;
  }
  const std::string& name = op.operator_name().name;
  if (!name.starts_with("aten::") && !name.starts_with("tritonops::")) {
    return nullptr;
  }
  return &known.emplace(op, read_schema(op)).first->second;
}

// ---- A call's state

CallState::CallState()
    : keys_(c10::impl::tls_local_dispatch_key_set()),
      has_gradients_(c10::GradMode::is_enabled() &&
                     !keys_.excluded_.has(c10::DispatchKey::AutogradFunctionality)),
      cpu_autocast_dtype_(at::autocast::get_autocast_dtype(at::kCPU)),
      gpu_autocast_dtype_(at::autocast::get_autocast_dtype(at::kCUDA)),
      default_dtype_(c10::get_default_dtype_as_scalartype()) {}

void CallState::apply() const {
  // The keys of dispatch modes stay as they are now, since the call's modes may have ended.
  c10::DispatchKeySet mode_keys = c10::impl::tls_local_dispatch_key_set().included_ & c10::python_ks;
  c10::impl::LocalDispatchKeySet keys = keys_;
  keys.included_ = (keys_.included_ - c10::python_ks) | mode_keys;
  force_dispatch_keys(keys);
  c10::GradMode::set_enabled(has_gradients_);
  at::autocast::set_autocast_dtype(at::kCPU, cpu_autocast_dtype_);
  at::autocast::set_autocast_dtype(at::kCUDA, gpu_autocast_dtype_);
  if (default_dtype_ != c10::get_default_dtype_as_scalartype()) {
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(default_dtype_));
  }
}

void CallState::append_to(Key& key) const {
  int64_t dtypes = static_cast<int64_t>(cpu_autocast_dtype_) << 16 |
                   static_cast<int64_t>(gpu_autocast_dtype_) << 8 | static_cast<int64_t>(default_dtype_);
  int64_t settings = driver_epoch << 32 | dtypes << 8 | static_cast<int64_t>(has_gradients_);
  append_words(key, keys_.included_.raw_repr(), keys_.excluded_.raw_repr(), settings);
}

py::tuple CallState::to_python() const {
  auto dtype_or_none = [&](c10::DispatchKey autocast_key, at::ScalarType dtype) {
    return keys_.excluded_.has(autocast_key) ? py::object(py::none()) : py::cast(dtype);
  };
  return py::make_tuple(has_gradients_, dtype_or_none(c10::DispatchKey::AutocastCPU, cpu_autocast_dtype_),
                        dtype_or_none(c10::DispatchKey::AutocastCUDA, gpu_autocast_dtype_), default_dtype_);
}

// ---- Python's answer

namespace {

std::atomic<int64_t> next_call_serial = 0;

Return read_return(py::handle given) {
  return {.kind = field<ReturnKind>(given, "kind"), .length = field<int>(given, "length")};
}

ResultKind read_result_kind(py::handle given) {
  return {
      .dtype = field<at::ScalarType>(given, "dtype"),
      .device = field<c10::Device>(given, "device"),
      .rank = field<int>(given, "rank"),
      .requires_grad = field<bool>(given, "requires_grad"),
  };
}

// It is None unless the result is a view that autograd tracks.
std::optional<autograd::CreationMeta> read_view_creation(py::handle given) {
  if (given.is_none()) {
    return std::nullopt;
  }
  return static_cast<autograd::CreationMeta>(given.cast<int>());
}

OutputMetadata read_metadata(py::handle given) {
  return {
      .python = retain(given),
      .serial = field<int64_t>(given, "serial"),
      .results = list_field(given, "results", read_result_kind),
      .returns = list_field(given, "returns", read_return),
      .returned_input = field<std::optional<int>>(given, "returned_input"),
      .is_view = field<bool>(given, "is_view"),
      .view_creation = read_view_creation(given.attr("view_creation")),
      .writes = field<bool>(given, "writes"),
      .writes_by_index = field<bool>(given, "writes_by_index"),
      .updates = field<std::vector<int>>(given, "updates"),
      .is_random = field<bool>(given, "is_random"),
      .gets_gradient = field<std::vector<bool>>(given, "gets_gradient"),
      .saves_input = field<std::vector<bool>>(given, "saves_input"),
      .saves_result = field<std::vector<bool>>(given, "saves_result"),
      .saves = field<bool>(given, "saves"),
      .is_head = field<bool>(given, "is_head"),
      .is_matmul = field<bool>(given, "is_matmul"),
      .widens = field<bool>(given, "widens"),
  };
}

}  // namespace

std::optional<int> OutputMetadata::input_overwritten_by(size_t result) const {
  size_t first_update = results.size() - updates.size();
  if (result >= first_update) {
    return updates[result - first_update];
  }
  return writes ? std::optional(0) : std::nullopt;
}

bool OutputMetadata::overwrites(size_t input) const {
  return (writes && input == 0) || contains(updates, static_cast<int>(input));
}

CallInfo::CallInfo(py::handle answer)
    : action(field<Action>(answer, "action")),
      label(field<int>(answer, "label")),
      is_autocast(field<bool>(answer, "is_autocast")) {
  py::object given = answer.attr("metadata");
  if (given.is_none()) {
    return;
  }
  metadata = read_metadata(given);
  needs = field<Needs>(answer, "needs");
  always_needs_lazy_input = field<bool>(answer, "always_needs_lazy_input");
  label_if_state_changed = field<int>(answer, "label_if_state_changed");
  label_if_recomputed = field<int>(answer, "label_if_recomputed");
}

SizedCallInfo::SizedCallInfo(std::shared_ptr<const CallInfo> general, const Integers& outputs)
    : info(std::move(general)), serial(next_call_serial++) {
  if (info->action != Action::DEFER) {
    return;
  }
  // For each result, the size program gives its sizes, its strides and its offset.
  const int64_t* next = outputs.data();
  auto take = [&](int count) {
    const int64_t* first = std::exchange(next, next + count);
    return c10::DimVector(first, next);
  };
  results.reserve(info->metadata.results.size());
  for (const ResultKind& kind : info->metadata.results) {
    c10::DimVector sizes = take(kind.rank);
    c10::DimVector strides = take(kind.rank);
    results.push_back({kind.dtype, kind.device, sizes, strides, kind.requires_grad});
    view_offsets.push_back(*next++);
  }
}

// ---- A call's arguments

namespace {

enum class ArgumentTag {
  TENSOR,
  TENSOR_WITH_GRADIENT,
  VARIABLE_INTEGER,
  VARIABLE_FLOAT,
  INTEGER,
  BOOL,
  LIST,
  STRING,
  DEVICE,
  NONE,
};

constexpr int64_t CLASS_OF_NAN = -1;

py::object argument_to_python(const IValue& argument, bool is_variable) {
  if (argument.isTensor() && argument.toTensor().defined()) {
    const Tensor& tensor = argument.toTensor();
    if (is_wrapped_number(tensor)) {
      return argument_to_python(item_of(tensor), /*is_variable=*/true);
    }
    return to_python(layout_of(tensor));
  }
  if (argument.isList()) {
    py::list items;
    for (const IValue& item : argument.toListRef()) {
      items.append(argument_to_python(item, is_variable));
    }
    return items;
  }
  if (argument.isInt()) {
    return is_variable ? py::object(py::int_(argument.toInt())) : py::make_tuple(argument.toInt());
  }
  if (argument.isDouble()) {
    return py::float_(argument.toDouble());
  }
  if (argument.isBool()) {
    return py::bool_(argument.toBool());
  }
  if (argument.isString()) {
    return py::str(argument.toStringRef());
  }
  return argument.isDevice() ? py::cast(argument.toDevice()) : py::none();
}

}  // namespace

bool has_usual_history(const Tensor& tensor) {
  // A view that was made under `no_grad` requires a gradient and has no node, which only matters with
  // gradients on. One whose base has been written may raise when it is asked for its node.
  try {
    return !tensor.requires_grad() || !tensor.is_view() || autograd::impl::gradient_edge(tensor).is_valid() ||
           !c10::GradMode::is_enabled();
  } catch (const c10::Error&) {
    return false;
  }
}

int64_t bytes_in(c10::ArrayRef<IValue> values) {
  int64_t total = 0;
  auto add = [&](const Tensor& tensor) {
    if (!is_plain(tensor)) {
      return;
    }
    auto bytes = static_cast<int64_t>(tensor.itemsize());
    for (int64_t dim = 0; dim < tensor.dim(); dim++) {
      bool is_broadcast = tensor.stride(dim) == 0;
      bytes *= is_broadcast ? 1 : tensor.size(dim);
    }
    total += bytes;
  };
  for (const IValue& value : values) {
    for_each_tensor(value, add);
  }
  return total;
}

bool Signature::add(const IValue& argument, bool is_variable) {
  if (argument.isTensor() && argument.toTensor().defined()) {
    return add_tensor(argument.toTensor());
  }
  if (argument.isList()) {
    c10::ArrayRef<IValue> items = argument.toListRef();
    append_words(key, tagged(ArgumentTag::LIST), items.size());
    return std::ranges::all_of(items, [&](const IValue& item) { return add(item, is_variable); });
  }
  if (argument.isDouble() || (argument.isInt() && is_variable)) {
    add_scalar(number_of(argument.toScalar()));
  } else if (argument.isInt()) {
    append_words(key, tagged(ArgumentTag::INTEGER), argument.toInt());
  } else if (argument.isBool()) {
    append_words(key, tagged(ArgumentTag::BOOL), argument.toBool());
  } else if (argument.isString()) {
    std::string_view text = argument.toStringView();
    append_words(key, tagged(ArgumentTag::STRING), text.size());
    key.append(text.begin(), text.end());
  } else if (argument.isDevice()) {
    key.push_back(tagged(ArgumentTag::DEVICE, kind_bits({}, argument.toDevice(), 0)));
  } else if (argument.isNone() || argument.isTensor()) {
    key.push_back(tagged(ArgumentTag::NONE));
  } else {
    return false;
  }
  return true;
}

bool Signature::add_tensor(const Tensor& tensor) {
  if (is_wrapped_number(tensor)) {
    bool fits_int64 = tensor.scalar_type() != at::kUInt64;
    return fits_int64 && add(IValue(item_of(tensor)), /*is_variable=*/true);
  }
  if (!is_plain(tensor) || !has_usual_history(tensor)) {
    return false;
  }
  ArgumentTag tag = tensor.requires_grad() ? ArgumentTag::TENSOR_WITH_GRADIENT : ArgumentTag::TENSOR;
  key.push_back(tagged(tag, kind_bits(tensor.scalar_type(), tensor.device(), tensor.dim())));
  append_layout(sizes, tensor.sizes(), tensor.strides());
  tensors.push_back(&tensor);
  return true;
}

void Signature::add_scalar(const Number& number) {
  ArgumentTag tag = number.is_integer ? ArgumentTag::VARIABLE_INTEGER : ArgumentTag::VARIABLE_FLOAT;
  append_words(key, tagged(tag), std::isnan(number.real) ? CLASS_OF_NAN : class_of(number.real));
  sizes.push_back(bits_of(number));
  scalars.push_back(number);
}

py::list arguments_to_python(const OperatorInfo& op, c10::ArrayRef<IValue> arguments) {
  py::list objects;
  for (size_t n = 0; n < arguments.size(); n++) {
    if (op.is_dtype[n] && arguments[n].isInt()) {
      objects.append(arguments[n].toScalarType());
    } else {
      objects.append(argument_to_python(arguments[n], op.is_variable[n]));
    }
  }
  return objects;
}

}  // namespace tritonops
