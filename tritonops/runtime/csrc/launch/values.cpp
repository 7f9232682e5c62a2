#include "values.h"

#include "../base/python_calls.h"

namespace tritonops {

namespace {

enum class GuardTag { TENSOR, SEQUENCE, TEXT, BOOL, INTEGER, INTEGER_CLASS, REAL, COMPLEX, CONSTANT };

// The identity of None, and of an undefined tensor, among the dispatcher's arguments.
constexpr int64_t NO_ARGUMENT = -1;

std::vector<double> number_class_bounds;

}  // namespace

Layout layout_of(const Tensor& tensor) {
  return {tensor.scalar_type(), tensor.device(), c10::DimVector(tensor.sizes()),
          c10::DimVector(tensor.strides()), tensor.requires_grad()};
}

Number number_of(const c10::Scalar& scalar) {
  if (scalar.isComplex()) {
    c10::complex<double> number = scalar.toComplexDouble();
    return {.real = number.real(), .imag = number.imag()};
  }
  if (scalar.isFloatingPoint()) {
    return {.real = scalar.toDouble()};
  }
  int64_t integer = scalar.toLong();
  return {.real = static_cast<double>(integer), .integer = integer, .is_integer = true};
}

c10::Scalar item_of(const Tensor& tensor) {
  // Python's numbers arrive as tensors of these dtypes. For them `item` would be a call of its own,
  // which the recorder would describe by calling this again.
  if (!tensor.is_conj() && !tensor.is_neg()) {
    switch (tensor.scalar_type()) {
      case at::kDouble:
        return *tensor.const_data_ptr<double>();
      case at::kLong:
        return *tensor.const_data_ptr<int64_t>();
      case at::kUInt64:
        return *static_cast<const uint64_t*>(tensor.const_data_ptr());
      case at::kBool:
        return *tensor.const_data_ptr<bool>();
      case at::kComplexDouble:
        return *tensor.const_data_ptr<c10::complex<double>>();
      default:
        break;
    }
  }
  return tensor.item();
}

Value value_of(const Tensor& tensor) {
  return tensor.defined() ? Value{.tensor = &tensor} : Value{.object = Py_None};
}

Value value_of(const Layout& layout) {
  return {.layout = &layout};
}

Value value_of(const Number& number) {
  return {.number = number};
}

Layout read_layout(py::handle spec) {
  return {field<at::ScalarType>(spec, "dtype"), field<c10::Device>(spec, "device"),
          c10::DimVector(field<std::vector<int64_t>>(spec, "shape")),
          c10::DimVector(field<std::vector<int64_t>>(spec, "strides"))};
}

Number read_number(py::handle object) {
  Guards guards;
  return guards.add(object.ptr(), Guards::Numbers::BY_VALUE) ? guards.values[0].number : Number{};
}

py::object to_python(const Number& number) {
  if (number.is_integer) {
    return py::int_(number.integer);
  }
  return py::float_(number.real);
}

py::object to_python(const Layout& layout) {
  return python.tensor_spec(layout.dtype, layout.device, to_python(layout.sizes), to_python(layout.strides),
                            layout.requires_grad);
}

py::tuple to_python(c10::IntArrayRef integers) {
  return py::cast(integers.vec());
}

py::tuple to_python(const Values& values) {
  py::list objects;
  for (const Value& value : values) {
    if (value.tensor) {
      objects.append(wrapped(*value.tensor));
    } else if (value.layout) {
      objects.append(to_python(*value.layout));
    } else if (value.object) {
      objects.append(py::none());
    } else {
      objects.append(to_python(value.number));
    }
  }
  return objects;
}

bool is_plain(const Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet usual_keys({DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::ADInplaceOrView,
                                            RECORDER, DispatchKey::AutogradCPU, DispatchKey::AutocastCPU,
                                            DispatchKey::AutocastCUDA});
  bool has_other_keys = (tensor.key_set().raw_repr() & ~usual_keys.raw_repr()) != 0;
  return !has_other_keys && !impl_of(tensor)->has_symbolic_sizes_strides() && !has_tangent(tensor);
}

void set_number_classes(std::vector<double> bounds) {
  number_class_bounds = std::move(bounds);
}

int64_t class_of(double number) {
  return std::ranges::upper_bound(number_class_bounds, number) - number_class_bounds.begin();
}

int64_t kind_bits(at::ScalarType dtype, c10::Device device, int64_t rank) {
  return rank << 32 | static_cast<int64_t>(dtype) << 16 | static_cast<int64_t>(device.type()) << 8 |
         static_cast<uint8_t>(device.index());
}

int64_t bits_of(const Number& number) {
  return number.is_integer ? number.integer : c10::bit_cast<int64_t>(number.real);
}

void append_layout(c10::SmallVectorImpl<int64_t>& words, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  for (int64_t size : sizes) {
    words.push_back(size);
  }
  for (int64_t stride : strides) {
    words.push_back(stride);
  }
}

Guards::Guards() {
  // The dispatch keys tell of autocast, inference mode and transforms.
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  int64_t is_deterministic = at::globalContext().deterministicAlgorithms();
  int64_t has_gradients = c10::GradMode::is_enabled();
  auto default_dtype = static_cast<int64_t>(c10::get_default_dtype_as_scalartype());
  int64_t settings = driver_epoch << 16 | is_deterministic << 9 | has_gradients << 8 | default_dtype;
  append_words(key, keys.included_.raw_repr(), keys.excluded_.raw_repr(), settings);
}

bool Guards::add(PyObject* object, Numbers numbers) {
  if (THPVariable_CheckExact(object)) {
    key.push_back(reinterpret_cast<intptr_t>(Py_TYPE(object)));
    return add_tensor(THPVariable_Unpack(object), object);
  }
  if (PyFloat_CheckExact(object)) {
    return add_number(PyFloat_AS_DOUBLE(object), numbers, object);
  }
  if (PyBool_Check(object)) {
    return add_number(object == Py_True, Numbers::BY_VALUE, object);
  }
  if (PyLong_CheckExact(object)) {
    int overflow = 0;
    int64_t integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0 && add_number(integer, numbers, object);
  }
  if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) {
    return add_sequence(object, numbers);
  }
  if (PyUnicode_CheckExact(object) && PyUnicode_IS_ASCII(object)) {
    std::string_view text(static_cast<const char*>(PyUnicode_DATA(object)), PyUnicode_GET_LENGTH(object));
    return add_text(text, object);
  }
  if (PyComplex_CheckExact(object)) {
    c10::complex<double> number(PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object));
    return add_number(number, numbers, object);
  }
  bool is_singleton = object == Py_None || THPDtype_Check(object) || THPMemoryFormat_Check(object);
  return is_singleton && add_constant(reinterpret_cast<intptr_t>(object), object);
}

bool Guards::add(const IValue& value, Numbers numbers) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? add_tensor(value.toTensor()) : add_constant(NO_ARGUMENT);
  }
  if (value.isScalar()) {
    return add_number(value.toScalar(), numbers);
  }
  if (value.isString()) {
    return add_text(value.toStringView());
  }
  if (value.isDevice()) {
    return add_constant(static_cast<int64_t>(std::hash<c10::Device>()(value.toDevice())));
  }
  if (value.isList()) {
    begin_sequence(value.toListRef().size());
    return std::ranges::all_of(value.toListRef(), [&](const IValue& item) { return add(item, numbers); });
  }
  return value.isNone() && add_constant(NO_ARGUMENT);
}

void Guards::begin_sequence(size_t length) {
  append_words(key, tagged(GuardTag::SEQUENCE), length);
}

bool Guards::add_sequence(PyObject* sequence, Numbers numbers) {
  begin_sequence(Py_SIZE(sequence));
  for (Py_ssize_t n = 0; n < Py_SIZE(sequence); n++) {
    if (!add(PySequence_Fast_GET_ITEM(sequence, n), numbers)) {
      return false;
    }
  }
  return true;
}

bool Guards::add_tensor(const Tensor& tensor, PyObject* object) {
  if (is_wrapped_number(tensor)) {
    return add_number(item_of(tensor), Numbers::BY_CLASS);
  }
  c10::TensorImpl* impl = impl_of(tensor);
  if (!impl->has_storage() || impl->is_python_dispatch() || impl->is_nested() ||
      impl->has_symbolic_sizes_strides() || has_tangent(tensor)) {
    return false;
  }
  c10::StorageImpl* storage = storage_of(impl);
  auto itemsize = static_cast<int64_t>(impl->itemsize());
  intptr_t address = data_address_of(storage);
  if (address != 0) {
    address += impl->storage_offset() * itemsize;
  }
  c10::IntArrayRef sizes = impl->sizes();
  c10::IntArrayRef strides = impl->strides();
  int64_t misalignment = address & 15;
  int64_t has_no_memory = address == 0;
  // The strides of `diagonal_scatter`'s result depend on this.
  int64_t fills_storage = static_cast<int64_t>(storage->nbytes()) == impl->numel() * itemsize;
  int64_t requires_grad = impl->requires_grad();
  int64_t flags = misalignment << 3 | has_no_memory << 2 | fills_storage << 1 | requires_grad;
  int64_t kind = kind_bits(tensor.scalar_type(), impl->device(), std::ssize(sizes));
  append_words(key, tagged(GuardTag::TENSOR, flags << 48 | kind), impl->key_set().raw_repr());
  append_layout(key, sizes, strides);
  values.push_back({.tensor = &tensor, .object = object});
  return true;
}

bool Guards::add_number(const c10::Scalar& scalar, Numbers numbers, PyObject* object) {
  if (scalar.isSymbolic() || scalar.type() == at::kUInt64) {
    return false;
  }
  Number number = number_of(scalar);
  bool is_by_value = numbers == Numbers::BY_VALUE;
  auto word_for = [&](double part) { return is_by_value ? c10::bit_cast<int64_t>(part) : class_of(part); };
  // As a double, such an integer may have been rounded into the next class.
  bool is_large = std::abs(number.real) >= 0x1p53;
  if (scalar.isComplex()) {
    append_words(key, tagged(GuardTag::COMPLEX), word_for(number.real), word_for(number.imag));
  } else if (scalar.isFloatingPoint()) {
    append_words(key, tagged(GuardTag::REAL), word_for(number.real));
  } else if (scalar.isBoolean()) {
    append_words(key, tagged(GuardTag::BOOL), number.integer);
  } else if (is_by_value || is_large) {
    append_words(key, tagged(GuardTag::INTEGER), number.integer);
  } else {
    append_words(key, tagged(GuardTag::INTEGER_CLASS), class_of(number.real));
  }
  values.push_back({.number = number, .object = object});
  return true;
}

bool Guards::add_constant(int64_t identity, PyObject* object) {
  append_words(key, tagged(GuardTag::CONSTANT), identity);
  values.push_back({.object = object});
  return true;
}

bool Guards::add_text(std::string_view text, PyObject* object) {
  append_words(key, tagged(GuardTag::TEXT), text.size());
  key.append(text.begin(), text.end());
  return add_constant(0, object);
}

}  // namespace tritonops
