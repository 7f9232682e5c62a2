// What Python has said of an ATen call: whether to defer it, and what it gives. See lessons.py.
#pragma once
#include "kernels.h"

namespace {

// What a schema says of its op's arguments. Only ATen's ops and ours are ever deferred.
struct Operator {
  std::vector<bool> is_variable;  // a scalar or a size, as opposed to a dimension or a dtype
  std::vector<bool> is_dtype;     // which the dispatcher holds as an integer
  bool writes, is_trusted;        // to write only what its schema says
  bool is_index;
  bool is_never_deferred = false, only_follows = false;  // by a model, as its lessons have said

  // Of an argument, or of what it holds if it is a list or is optional.
  static c10::TypeKind element_kind(const c10::TypePtr& type) {
    return type->containedTypes().empty() ? type->kind() : element_kind(type->containedType(0));
  }

  static Operator* of(const c10::OperatorHandle& op) {
    thread_local std::unordered_map<c10::OperatorHandle, Operator> known;
    if (auto found = known.find(op); found != known.end()) return &found->second;
    auto& name = op.operator_name().name;
    if (name.rfind("aten::", 0) && name.rfind("tritonops::", 0)) return nullptr;
    Operator& own = known[op];
    bool has_window = name.find("::conv") != name.npos;  // whose sizes are a layer's own, and never vary
    for (auto& argument : op.schema().arguments()) {
      using Kind = c10::TypeKind;
      auto kind = element_kind(argument.real_type());
      bool varies = kind == Kind::TensorType || kind == Kind::NumberType || kind == Kind::FloatType ||
                    kind == Kind::SymIntType;
      own.is_variable.push_back(varies && !has_window), own.is_dtype.push_back(kind == Kind::ScalarTypeType);
    }
    own.writes = op.schema().is_mutable(), own.is_trusted = true;
    own.is_index = name == "aten::index" && op.operator_name().overload_name == "Tensor";
    for (auto word : {"batch_norm", "instance_norm", "_lazy_clone", "shallow_copy", "record_stream"})
      own.is_trusted &= name.find(word) == name.npos;
    return &own;
  }
};

bool is_wrapped_number(const Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); }

template <class Visit> void for_each_tensor(const IValue& value, Visit visit) {
  if (value.isList())
    for (auto& item : value.toListRef()) for_each_tensor(item, visit);
  else if (value.isTensor() && value.toTensor().defined() && !is_wrapped_number(value.toTensor()))
    visit(value.toTensor());
}

int64_t bytes_in(c10::ArrayRef<IValue> values) {
  int64_t bytes = 0;
  for (auto& value : values)
    for_each_tensor(value, [&](const Tensor& x) {
      if (!is_plain(x)) return;
      int64_t own = x.itemsize();
      for (int dim = 0; dim < x.dim(); dim++) own *= x.stride(dim) ? x.size(dim) : 1;
      bytes += own;
    });
  return bytes;
}

// All outside its arguments that a call's meaning depends on.
struct CallState {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  bool has_gradients =
      c10::GradMode::is_enabled() && !keys.excluded_.has(c10::DispatchKey::AutogradFunctionality);
  at::ScalarType on_cpu = at::autocast::get_autocast_dtype(at::kCPU),
                 on_gpu = at::autocast::get_autocast_dtype(at::kCUDA);
  at::ScalarType default_dtype = c10::get_default_dtype_as_scalartype();

  void describe(Key& key) const {
    note(key, int64_t(keys.included_.raw_repr()), int64_t(keys.excluded_.raw_repr()),
         epoch << 32 | int(on_cpu) << 24 | int(on_gpu) << 16 | int(default_dtype) << 8 | has_gradients);
  }

  void apply() const {
    auto own = keys;  // but for those of dispatch modes, which may have ended
    auto present = c10::impl::tls_local_dispatch_key_set().included_;
    own.included_ = (keys.included_ - c10::python_ks) | (present & c10::python_ks);
    c10::impl::_force_tls_local_dispatch_key_set(own);
    c10::GradMode::set_enabled(has_gradients);
    at::autocast::set_autocast_dtype(at::kCPU, on_cpu), at::autocast::set_autocast_dtype(at::kCUDA, on_gpu);
    if (default_dtype != c10::get_default_dtype_as_scalartype())
      c10::set_default_dtype(c10::scalarTypeToTypeMeta(default_dtype));
  }

  py::tuple to_python() const {
    auto in_use = [&](auto key, auto dtype) {
      return keys.excluded_.has(key) ? py::object(py::none()) : py::cast(dtype);
    };
    return py::make_tuple(has_gradients, in_use(c10::DispatchKey::AutocastCPU, on_cpu),
                          in_use(c10::DispatchKey::AutocastCUDA, on_gpu), default_dtype);
  }
};

// A view that was made under `no_grad` requires a gradient and has no node, which only matters with
// gradients on. One whose base has been written may raise when asked for its node.
bool has_usual_history(const Tensor& x) {
  try {
    return !x.requires_grad() || !x.is_view() || autograd::impl::gradient_edge(x).is_valid() ||
           !c10::GradMode::is_enabled();
  } catch (const c10::Error&) {
    return false;
  }
}

// A call's arguments, taken apart.
struct Signature {
  Key key;
  Integers sizes;
  c10::SmallVector<const Tensor*, 4> tensors;
  c10::SmallVector<Number, 4> scalars;

  // False if no graph can hold it.
  bool add(const IValue& value, bool is_variable) {
    if (value.isTensor() && value.toTensor().defined()) {
      const Tensor& x = value.toTensor();
      if (is_wrapped_number(x)) return add(IValue(Guards::item_of(x)), true);
      if (!is_plain(x) || !has_usual_history(x)) return false;
      key.push_back((1L + x.requires_grad()) << 48 | kind_of(x.scalar_type(), x.device(), x.dim()));
      append(sizes, x.sizes(), x.strides());
      tensors.push_back(&x);
    } else if (value.isDouble() || (value.isInt() && is_variable)) {
      scalars.push_back(Guards::number_of(value.toScalar()));
      note(key, -1 - value.isInt(), std::isnan(scalars.back().real) ? -1 : class_of(scalars.back().real));
      sizes.push_back(bits_of(scalars.back()));
    } else if (value.isList()) {
      note(key, -3, int64_t(value.toListRef().size()));
      for (auto& item : value.toListRef())
        if (!add(item, is_variable)) return false;
    } else if (value.isInt() || value.isBool()) {
      note(key, -4 - value.isInt(), value.isInt() ? value.toInt() : value.toBool());
    } else if (value.isString()) {
      note(key, -6, int64_t(value.toStringView().size()));
      key.append(value.toStringView().begin(), value.toStringView().end());
    } else if (value.isDevice()) {
      note(key, -7, kind_of({}, value.toDevice(), 0));
    } else {
      key.push_back(-8);
      return value.isNone() || value.isTensor();
    }
    return true;
  }
};

// For Python, with a spec for each tensor, and a constant integer in a tuple of its own.
py::object described(const IValue& value, bool is_variable) {
  if (value.isTensor() && value.toTensor().defined()) {
    const Tensor& x = value.toTensor();
    return is_wrapped_number(x) ? described(Guards::item_of(x), true) : to_python(Layout::of(x));
  }
  if (value.isList()) {
    py::list items;
    for (auto& item : value.toListRef()) items.append(described(item, is_variable));
    return items;
  }
  if (value.isInt()) return is_variable ? py::object(py::int_(value.toInt())) : py::make_tuple(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isString()) return py::str(value.toStringRef());
  return value.isDevice() ? py::cast(value.toDevice()) : py::none();
}

// The fields are those of `Lesson` and `Outcome` in Python.
struct Lesson {
  enum Action { NEVER, RUN, ASK, RETURN_INPUT, DECOMPOSE, DEFER } action;
  enum Joins { ANYTHING, A_GRAPH, LOGITS } joins;
  int label, label_if_apart, label_if_recomputed, same;
  int64_t serial;
  Held outcome;
  bool always_follows, is_autocast, is_head, is_matmul, is_view, is_tracked_view, writes, draws;
  bool saves = false;  // tensors for backward, when PyTorch makes the call
  autograd::CreationMeta creation;
  std::vector<int> returns, updates;
  std::vector<bool> flows, saves_input, saves_result;
  std::vector<Layout> results;  // with no sizes yet

  explicit Lesson(py::handle answer)
      : action(Action(field<int>(answer, "action"))), label(field<int>(answer, "label")) {
    is_autocast = field<bool>(answer, "is_autocast");
    py::object own = answer.attr("metadata");
    if (own.is_none()) return;
    outcome = hold(own), serial = field<int64_t>(own, "serial"), same = field<std::optional<int>>(own, "returned_input").value_or(-1);
    joins = Joins(field<int>(answer, "needs")), always_follows = field<bool>(answer, "always_needs_lazy_input");
    label_if_apart = field<int>(answer, "label_if_state_changed"), updates = field<std::vector<int>>(own, "updates");
    is_head = field<bool>(own, "is_head"), is_matmul = field<bool>(own, "is_matmul");
    is_view = field<bool>(own, "is_view");
    saves = field<bool>(own, "saves");
    label_if_recomputed = field<int>(answer, "label_if_recomputed");
    writes = field<bool>(own, "writes"), draws = field<bool>(own, "is_random");
    is_tracked_view = field<std::optional<int>>(own, "view_creation").value_or(-1) >= 0,
    creation = autograd::CreationMeta(field<std::optional<int>>(own, "view_creation").value_or(-1));
    for (auto x : own.attr("returns")) returns.push_back(field<int>(x, "kind") == 2 ? field<int>(x, "length") : field<int>(x, "kind") - 2);
    flows = field<std::vector<bool>>(own, "gets_gradient");
    saves_input = field<std::vector<bool>>(own, "saves_input"),
    saves_result = field<std::vector<bool>>(own, "saves_result");
    for (auto kind : own.attr("results")) {
      c10::DimVector sizes(field<int>(kind, "rank"));
      results.push_back({field<at::ScalarType>(kind, "dtype"), field<c10::Device>(kind, "device"), sizes,
                         sizes, field<bool>(kind, "requires_grad")});
    }
  }
};

struct SizedLesson {
  static inline std::atomic<int64_t> count;
  std::shared_ptr<const Lesson> lesson;
  int64_t serial = count++;
  std::vector<Layout> results;
  c10::SmallVector<int64_t, 1> offsets;  // of views, in bytes from their source's

  SizedLesson(std::shared_ptr<const Lesson> general, const Integers& sizes) : lesson(std::move(general)) {
    if (lesson->action != Lesson::DEFER) return;
    auto next = sizes.begin();
    for (auto& layout : results = lesson->results) {
      for (auto& size : layout.sizes) size = *next++;
      for (auto& stride : layout.strides) stride = *next++;
      offsets.push_back(*next++);
    }
  }
};

}  // namespace
