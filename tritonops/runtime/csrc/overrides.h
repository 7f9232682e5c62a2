// ATen's calls, under the switch. The kernel has no state of its own, since a call may race its replacement.
#pragma once
#include "memory.h"

namespace {

struct Override {
  Table<Route> routes;
  std::vector<bool> is_exact;  // for each argument
  std::shared_ptr<OtherKernels> kernels;
};
// Of the device, and of SUBSTITUTE. An entry is never removed, and outlives Python.
auto* overrides = new std::unordered_map<c10::OperatorHandle, Override>[2];
thread_local bool is_listening;
thread_local std::shared_ptr<Route> new_route;

void take_sources(const Route& route, Values& values) {
  if (route.sources.empty()) return;
  Values taken;
  for (int n : route.sources) taken.push_back(values[n]);
  values.assign(taken.begin(), taken.end());
}

void push(const Result& result, const Values& values, c10::SmallVectorImpl<c10::IValue>& stack) {
  if (result.kind == 'v') stack.emplace_back(*values[result.value].tensor);
  if (result.kind == 't')
    for (auto& item : result.items) push(item, values, stack);
  if (result.kind != 'l') return;
  c10::List<Tensor> tensors;
  for (auto& item : result.items) tensors.push_back(*values[item.value].tensor);
  stack.emplace_back(std::move(tensors));
}

template <bool IS_SUBSTITUTE>
void route_aten(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  Override* own = (std::lock_guard(tables_lock), &overrides[IS_SUBSTITUTE].at(op));
  auto kernels = [&] { return std::lock_guard(tables_lock), own->kernels; };
  size_t count = own->is_exact.size();
  auto describe = [&](Guards& guards, c10::ArrayRef<c10::IValue> arguments) {
    for (size_t n = 0; n < count; n++)
      if (!guards.add(arguments[n], own->is_exact[n])) return false;
    return true;
  };
  Guards guards;
  bool is_known = !is_uploading && describe(guards, torch::jit::last(*stack, count));
  auto route = is_known ? own->routes.find(guards.key) : nullptr;
  if (route ? route->is_refusal : is_uploading) {
    if (route && route->counter) ++*route->counter;
    if (!IS_SUBSTITUTE)
      return (route ? route->kernels.get() : kernels().get())->atens->callBoxed(op, keys, stack);
    c10::impl::ExcludeDispatchKeyGuard plainly{c10::DispatchKeySet(SUBSTITUTE)};
    return op.redispatchBoxed(keys.remove(SUBSTITUTE), stack);
  }
  if (route) {
    c10::SmallVector<Tensor, 4> made;
    take_sources(*route, guards.values);
    for (size_t n = 0; trapped_count && n < count; n++)  // our launches take no mutable pointer
      if (auto* alias = op.schema().arguments()[n].alias_info(); alias && alias->isWrite())
        for_each_tensor(torch::jit::peek(*stack, n, count), before_write);
    if (replay(*route, guards.values, made, false)) {
      if (route->counter) ++*route->counter;
      c10::SmallVector<c10::IValue, 2> results;
      if (!op.schema().returns().empty()) push(route->result, guards.values, results);
      torch::jit::drop(*stack, count);
      for (auto& result : results) stack->push_back(std::move(result));
      return;
    }
  }
  auto arguments = torch::jit::last(*stack, count).vec();
  bool was_listening = std::exchange(is_listening, is_known && !route);
  auto reset = c10::make_scope_exit([&] { is_listening = was_listening, new_route = nullptr; });
  auto current = kernels();
  try {
    current->python.callBoxed(op, keys, stack);
  } catch (const c10::Error& error) {
    // Another thread has just turned the switch off, and nothing has run. PyTorch offers no way to ask first.
    if (!error.msg().starts_with("SafeKernelFunction has been invalidated")) throw;
    return is_listening = false, op.redispatchBoxed(keys, stack);
  }
  // Unless the call has changed its own guards, as by resizing `out`.
  if (Guards after; new_route && is_listening && describe(after, arguments) && after.key == guards.key)
    new_route->kernels = current, own->routes.keep(guards.key, std::move(new_route));
}

// Goes in front of the Python kernel that the overload has now, until the result is destroyed.
std::unique_ptr<torch::Library> take_over(const char* name, const char* overload, c10::DispatchKey key,
                                          std::optional<c10::SafeKernelFunction> atens,
                                          std::vector<bool> is_exact) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  auto kernels = std::make_shared<OtherKernels>(OtherKernels{atens, op.getComputedKernelForDispatchKey(key)});
  Override* own;
  {
    std::lock_guard held(tables_lock);
    own = &overrides[key == SUBSTITUTE].try_emplace(op, Override{{}, is_exact}).first->second;
    own->kernels.swap(kernels);
  }
  own->routes.clear();
  auto library = std::make_unique<torch::Library>(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  auto full_name = *overload ? std::string(name) + "." + overload : name;
  library->impl(full_name.c_str(), key == SUBSTITUTE
                                       ? torch::CppFunction::makeFromBoxedFunction<route_aten<true>>()
                                       : torch::CppFunction::makeFromBoxedFunction<route_aten<false>>());
  return library;
}

}  // namespace
