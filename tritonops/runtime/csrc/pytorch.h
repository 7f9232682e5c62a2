// PyTorch's headers, and what differs between its versions.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/ScalarOps.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>
#include <c10/core/impl/GPUTrace.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <signal.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/Storage.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/library.h>

#include <deque>
#include <numeric>
#include <ranges>
#include <set>
#include <thread>

// From torch 2.14 on, a storage can report that someone wants to write to it.
#if __has_include(<c10/core/StorageMaterializer.h>)
#define HAS_MATERIALIZER 1
#else
#define HAS_MATERIALIZER 0
#endif

namespace {

namespace autograd = torch::autograd;
using at::Tensor;
using autograd::Edge;
using autograd::variable_list;
using c10::IValue;
using NodePointer = decltype(Edge::function);
using Tensors = c10::SmallVector<Tensor, 8>;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// Keys that PyTorch leaves unused. See torch_state.py.
constexpr auto RECORDER = c10::DispatchKey::DeferredInit;      // above autocast and autograd
constexpr auto SUBSTITUTE = c10::DispatchKey::CustomRNGKeyId;  // below them
constexpr auto PAUSED = c10::DispatchKey::Metal;               // a flag, when it is excluded

template <class Node, class Pointer = NodePointer, class... Arguments>
Pointer new_node(Arguments... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>)  // torch 2.11
    return Pointer(new Node(arguments...), [](auto* node) { deleteNode(node); });
  else return c10::make_intrusive<Node>(arguments...);
}

}  // namespace
