// The launches for one graph of the IR, at any sizes. See sized_op.py.
#pragma once
#include "route.h"

namespace {

// Dense memory on a device, with no lazy bits, wrapper or tangent.
bool is_plain(const Tensor& tensor) {
  using c10::DispatchKey;
  using c10::DispatchKeySet;
  constexpr auto usual =
      DispatchKeySet({DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::ADInplaceOrView, RECORDER,
                      DispatchKey::AutogradCPU, DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA});
  auto* impl = tensor.unsafeGetTensorImpl();
  return !(impl->key_set().raw_repr() & ~usual.raw_repr()) && !impl->has_symbolic_sizes_strides() &&
         !(impl->autograd_meta() && tensor._fw_grad(0).defined());
}

int64_t kind_of(at::ScalarType dtype, c10::Device device, int64_t rank) {
  return rank << 32 | int(dtype) << 16 | int(device.type()) << 8 | (device.index() & 255);
}

// A size program reads a float by its bits, and can only ask whether they are the same.
int64_t bits_of(const Number& number) {
  return number.is_integer ? number.integer : c10::bit_cast<int64_t>(number.real);
}

void append(Integers& integers, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  for (auto size : sizes) integers.push_back(size);
  for (auto stride : strides) integers.push_back(stride);
}

py::object to_python(const Number& number) {
  return number.is_integer ? py::object(py::int_(number.integer)) : py::float_(number.real);
}

py::tuple to_python(c10::IntArrayRef integers) { return py::cast(integers.vec()); }

py::object to_python(const Layout& layout) {
  return python.tensor_spec(layout.dtype, layout.device, to_python(layout.sizes), to_python(layout.strides),
                            layout.requires_grad);
}

Value value_of(const Tensor& tensor) {
  return tensor.defined() ? Value{&tensor} : Value{nullptr, {}, Py_None};
}
Value value_of(const Layout& layout) { return {nullptr, {}, nullptr, &layout}; }
Value value_of(const Number& number) { return {nullptr, number}; }

py::tuple to_python(const Values& values) {
  py::list objects;
  for (auto& [tensor, number, object, layout] : values)
    objects.append(tensor   ? wrapped(*tensor)
                   : layout ? to_python(*layout)
                   : object ? py::none()
                            : to_python(number));
  return objects;
}

class Kernels {
  struct General {
    bool is_refused;
    std::shared_ptr<Route> route;  // with an output's number for each size. None if only Python can launch
    explicit General(py::handle answer) : is_refused(field<bool>(answer, "is_refused")) {
      if (py::object given = answer.attr("native_plan"); !given.is_none()) route = route_from(given);
    }
  };

  struct Sized {
    bool is_refused;
    mutable std::optional<Route> route;
    Sized(const std::shared_ptr<const General>& general, const Integers& sizes)
        : is_refused(general->is_refused) {
      if (!general->route) return;
      auto fill = [&](std::vector<int64_t>& slots) {
        for (auto& slot : slots) slot = sizes[slot];
      };
      route = *general->route;
      for (auto& extra : route->extras) fill(extra.shape), fill(extra.strides);
      for (auto& launch : route->launches) {
        if (launch.function) launch.programs = sizes[launch.programs], fill(launch.constants);
        for (auto& matrix : launch.matrices)
          matrix.start = sizes[matrix.start], fill(matrix.shape), fill(matrix.strides);
      }
    }
  };

  Held op;
  Answers<General, Sized> answers;

  static bool describe(const Values& values, Key& key, Integers& sizes) {
    key.push_back(epoch << 1 | at::globalContext().deterministicAlgorithms());
    for (auto& [tensor, number, object, layout] : values) {
      if (tensor) {
        if (!is_plain(*tensor)) return false;
        TORCH_CHECK(!tensor->numel() || tensor->unsafeGetTensorImpl()->unsafe_storage().nbytes() ||
                        tensor->key_set().has(RECORDER),
                    "tritonops: fused calls need a tensor of shape ", tensor->sizes(),
                    " whose storage has been freed");
        int64_t misalignment = intptr_t(tensor->const_data_ptr()) & 15;
        key.push_back(misalignment << 48 | kind_of(tensor->scalar_type(), tensor->device(), tensor->dim()));
        append(sizes, tensor->sizes(), tensor->strides());
      } else if (layout) {
        key.push_back(16L << 48 | kind_of(layout->dtype, layout->device, layout->sizes.size()));
        append(sizes, layout->sizes, layout->strides);
      } else {
        key.push_back(object ? -1 : -2 - number.is_integer);
        if (!object) sizes.push_back(bits_of(number));
      }
    }
    return true;
  }

 public:
  explicit Kernels(py::handle op) : op(hold(op)) {}

  // What the plan returns, or nothing if there is none. `options` are the planner's.
  std::optional<Tensors> run(Values& values, c10::IntArrayRef options = {}) {
    Key key(options.begin(), options.end());
    Integers sizes;
    key.push_back(INT64_MIN);
    if (!describe(values, key, sizes)) return {};
    auto known = answers.find(
        key, sizes, [&] { return object_of(op).attr("plan_for_many_sizes")(to_python(values), to_python(options)); });
    if (known->is_refused) return {};
    size_t count = values.size();
    c10::SmallVector<Tensor, 4> made;
    auto restore = c10::make_scope_exit([&] { values.resize(count); });
    if (known->route && replay(*known->route, values, made, PyGILState_Check())) {
      Tensors results;
      for (auto& item : known->route->result.items)
        results.push_back(item.kind == 'n' ? Tensor() : *values[item.value].tensor);
      return results;
    }
    values.resize(count);
    return in_python(at::ThreadLocalState(), [&] {
      return unwrapped_each(object_of(op).attr("run")(to_python(values), to_python(options)));
    });
  }
};

}  // namespace
