// A call's values, as a plan takes them, and the guards by which its plan is looked up.
#pragma once
#include "../base/cache.h"
#include "../base/pytorch_internals.h"

namespace tritonops {

// It is part of every cache's key, and advances when Triton's driver changes.
inline constinit std::atomic<int64_t> driver_epoch = 0;

// All of a tensor but its memory. Python calls it a `TensorSpec`.
struct Layout {
  at::ScalarType dtype;
  c10::Device device;
  c10::DimVector sizes;
  c10::DimVector strides;
  bool requires_grad = false;
};

struct Number {
  double real = 0;
  double imag = 0;
  int64_t integer = 0;
  bool is_integer = false;
};

// A tensor, a number, the layout of a tensor that is not read, or a constant such as None. It owns
// nothing, so what it points at must outlive it.
struct Value {
  const Tensor* tensor = nullptr;
  Tensor* owner = nullptr;  // the same tensor, if a plan may free it after its last use
  Number number{};
  PyObject* object = nullptr;  // that it was given as, if any
  const Layout* layout = nullptr;
};
using Values = c10::SmallVector<Value, 12>;

Layout layout_of(const Tensor& tensor);
Number number_of(const c10::Scalar& scalar);
c10::Scalar item_of(const Tensor& tensor);

// An undefined tensor becomes None.
Value value_of(const Tensor& tensor);
Value value_of(const Layout& layout);
Value value_of(const Number& number);

Layout read_layout(py::handle spec);
Number read_number(py::handle object);

py::object to_python(const Number& number);
py::object to_python(const Layout& layout);
py::tuple to_python(c10::IntArrayRef integers);
py::tuple to_python(const Values& values);

// Whether it is dense memory on a device, with no conjugate or negative bit, wrapper or tangent.
bool is_plain(const Tensor& tensor);

// Visits a tensor, or each one in a list. A Python number in a tensor's place does not count.
template <class Visit>
void for_each_tensor(const IValue& value, const Visit& visit) {
  if (value.isList()) {
    for (const IValue& item : value.toListRef()) {
      for_each_tensor(item, visit);
    }
  } else if (value.isTensor() && value.toTensor().defined() && !is_wrapped_number(value.toTensor())) {
    visit(value.toTensor());
  }
}

// Numbers between the same two bounds are of one class, and share a plan. See runtime/scalars.py.
void set_number_classes(std::vector<double> bounds);
int64_t class_of(double number);

// These three things in the lowest 48 bits of a word, for a key.
int64_t kind_bits(at::ScalarType dtype, c10::Device device, int64_t rank);

// A size program reads a float by its bits, and can only ask whether they are the same.
int64_t bits_of(const Number& number);

void append_layout(c10::SmallVectorImpl<int64_t>& words, c10::IntArrayRef sizes, c10::IntArrayRef strides);

// Collects a call's values, and a key that differs wherever dispatch/guards.py tells two calls from
// each other. The key begins with the thread's state.
class Guards {
 public:
  enum class Numbers { BY_CLASS, BY_VALUE };

  Guards();

  // Each gives false for an argument that only Python can handle. A sequence adds each of its items.
  bool add(PyObject* object, Numbers numbers);
  bool add(const IValue& value, Numbers numbers);

  // For a caller that adds the items itself.
  void begin_sequence(size_t length);

  Key key;
  Values values;

 private:
  bool add_tensor(const Tensor& tensor, PyObject* object = nullptr);
  bool add_number(const c10::Scalar& scalar, Numbers numbers, PyObject* object = nullptr);
  bool add_constant(int64_t identity, PyObject* object = nullptr);
  bool add_text(std::string_view text, PyObject* object = nullptr);
  bool add_sequence(PyObject* sequence, Numbers numbers);
};

}  // namespace tritonops
