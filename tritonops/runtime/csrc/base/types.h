// Short names for PyTorch's types, and the dispatch keys that we use.
#pragma once
#include "prelude.h"

namespace tritonops {

namespace autograd = torch::autograd;
using at::Tensor;
using autograd::Edge;
using autograd::variable_list;
using c10::IValue;

using Tensors = c10::SmallVector<Tensor, 8>;
using Integers = c10::SmallVector<int64_t, 32>;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// PyTorch leaves these keys unused. See runtime/torch_state.py.
inline constexpr auto RECORDER = c10::DispatchKey::DeferredInit;      // above autocast and autograd
inline constexpr auto SUBSTITUTE = c10::DispatchKey::CustomRNGKeyId;  // below them
inline constexpr auto PAUSED = c10::DispatchKey::Metal;               // a flag, set by excluding it

// The base of guards, and of other objects whose destructor must run exactly once.
class NonCopyable {
 public:
  NonCopyable(const NonCopyable&) = delete;
  NonCopyable& operator=(const NonCopyable&) = delete;

 protected:
  NonCopyable() = default;
  ~NonCopyable() = default;
};

template <class Range, class Item>
bool contains(const Range& range, const Item& item) {
  return std::find(range.begin(), range.end(), item) != range.end();
}

}  // namespace tritonops
