// A call's values, and the guards of them that dispatch/guards.py tells apart.
#pragma once
#include "sizes.h"

namespace {

std::vector<double> number_classes;
std::atomic<int64_t> epoch;  // which advances when Triton's driver changes

int64_t class_of(double number) {
  return std::upper_bound(number_classes.begin(), number_classes.end(), number) - number_classes.begin();
}

// All of a tensor but its memory.
struct Layout {
  at::ScalarType dtype;
  c10::Device device;
  c10::DimVector sizes, strides;
  bool requires_grad = false;

  static Layout of(const Tensor& x) {
    return {x.scalar_type(), x.device(), c10::DimVector(x.sizes()), c10::DimVector(x.strides()),
            x.requires_grad()};
  }
};

struct Number {
  double real, imag;
  int64_t integer;
  bool is_integer;
};
struct Value {
  const Tensor* tensor;
  Number number;
  PyObject* object;
  const Layout* layout;  // of a tensor that is not read
};
using Values = c10::SmallVector<Value, 12>;

struct Guards {
  enum Tag : int64_t { TENSOR = 1, SEQUENCE, TEXT, TRUTH, INTEGER, INTEGER_CLASS, REAL, COMPLEX, CONSTANT };
  Key key;
  Values values;

  template <class... Words> void note(Words... words) { (key.push_back(int64_t(words)), ...); }

  Guards() {
    auto keys = c10::impl::tls_local_dispatch_key_set();  // autocast, inference mode, transforms
    note(keys.included_.raw_repr(), keys.excluded_.raw_repr(),
         epoch << 16 | at::globalContext().deterministicAlgorithms() << 9 | c10::GradMode::is_enabled() << 8 |
             int(c10::get_default_dtype_as_scalartype()));
  }

  bool add_tensor(const Tensor& tensor, PyObject* object = nullptr) {
    auto* impl = tensor.unsafeGetTensorImpl();
    if (impl->is_wrapped_number()) return add_number(item_of(tensor), false);
    if (!impl->has_storage() || impl->is_python_dispatch() || impl->is_nested() ||
        impl->has_symbolic_sizes_strides() || (impl->autograd_meta() && tensor._fw_grad(0).defined()))
      return false;
    auto* storage = impl->unsafe_storage().unsafeGetStorageImpl();
    auto address = intptr_t(storage->_mutable_data_ptr_no_checks().get());
    if (address) address += impl->storage_offset() * impl->itemsize();
    bool fills_storage = storage->nbytes() == impl->numel() * impl->itemsize();  // for diagonal_scatter
    auto sizes = impl->sizes(), strides = impl->strides();
    note(TENSOR << 48 | sizes.size() << 32 | int(tensor.scalar_type()) << 16 |
             (impl->device().index() & 255) << 8 | (address & 15) << 3 | !address << 2 | fills_storage << 1 |
             impl->requires_grad(),
         impl->key_set().raw_repr());
    for (size_t dim = 0; dim < sizes.size(); dim++) note(sizes[dim], strides[dim]);
    return values.push_back({&tensor, {}, object}), true;
  }

  bool add_number(const c10::Scalar& scalar, bool is_exact, PyObject* object = nullptr) {
    if (scalar.isSymbolic() || scalar.type() == at::kUInt64) return false;
    Number number = number_of(scalar);
    auto fact = [&](double x) { return is_exact ? c10::bit_cast<int64_t>(x) : class_of(x); };
    if (scalar.isComplex()) note(COMPLEX, fact(number.real), fact(number.imag));
    else if (scalar.isFloatingPoint()) note(REAL, fact(number.real));
    else if (scalar.isBoolean()) note(TRUTH, number.integer);
    // A larger integer may have been rounded into the next class.
    else if (is_exact || std::abs(number.real) >= 0x1p53) note(INTEGER, number.integer);
    else note(INTEGER_CLASS, fact(number.real));
    return values.push_back({nullptr, number, object}), true;
  }

  static Number number_of(const c10::Scalar& scalar) {
    if (scalar.isComplex()) return {scalar.toComplexDouble().real(), scalar.toComplexDouble().imag()};
    if (scalar.isFloatingPoint()) return {scalar.toDouble()};
    int64_t integer = scalar.toLong();
    return {double(integer), 0, integer, true};
  }

  bool add_constant(int64_t identity, PyObject* object = nullptr) {
    note(CONSTANT, identity);
    return values.push_back({nullptr, {}, object}), true;
  }

  bool add_text(std::string_view text, PyObject* object = nullptr) {
    note(TEXT, text.size()), key.append(text.begin(), text.end());
    return add_constant(0, object);
  }

  bool add(PyObject* object, bool is_exact) {
    if (THPVariable_CheckExact(object))
      return note(intptr_t(Py_TYPE(object))), add_tensor(THPVariable_Unpack(object), object);
    if (PyFloat_CheckExact(object)) return add_number(PyFloat_AS_DOUBLE(object), is_exact, object);
    if (PyBool_Check(object)) return add_number(object == Py_True, true, object);
    if (PyLong_CheckExact(object)) {
      int overflows;
      int64_t number = PyLong_AsLongLongAndOverflow(object, &overflows);
      return !overflows && add_number(number, is_exact, object);
    }
    if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) {
      note(SEQUENCE, Py_SIZE(object));
      for (Py_ssize_t n = 0; n < Py_SIZE(object); n++)
        if (!add(PySequence_Fast_GET_ITEM(object, n), is_exact)) return false;
      return true;
    }
    if (PyUnicode_CheckExact(object) && PyUnicode_IS_ASCII(object))
      return add_text({(char*)PyUnicode_DATA(object), size_t(PyUnicode_GET_LENGTH(object))}, object);
    if (PyComplex_CheckExact(object)) {
      c10::complex<double> number(PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object));
      return add_number(number, is_exact, object);
    }
    bool is_unique = object == Py_None || THPDtype_Check(object) || THPMemoryFormat_Check(object);
    return is_unique && add_constant(intptr_t(object), object);
  }

  // What the schema calls a Scalar counts by its class, and any other number by its value.
  bool add(const c10::IValue& value, bool is_exact) {
    if (value.isTensor()) return value.toTensor().defined() ? add_tensor(value.toTensor()) : add_constant(-1);
    if (value.isScalar()) return add_number(value.toScalar(), is_exact);
    if (value.isString()) return add_text(value.toStringView());
    if (value.isDevice()) return add_constant(std::hash<c10::Device>()(value.toDevice()));
    if (!value.isList()) return value.isNone() && add_constant(-1);
    note(SEQUENCE, value.toListRef().size());
    for (auto& item : value.toListRef())
      if (!add(item, is_exact)) return false;
    return true;
  }

  static c10::Scalar item_of(const Tensor& tensor) {
    if (!tensor.is_conj() && !tensor.is_neg()) {  // as Python's numbers arrive
      if (tensor.scalar_type() == at::kDouble) return *tensor.const_data_ptr<double>();
      if (tensor.scalar_type() == at::kLong) return *tensor.const_data_ptr<int64_t>();
    }
    return tensor.item();
  }
};

}  // namespace
