// Keys for random ops. See randomness.py.
#pragma once
#include "graph.h"

namespace {

// Two terms of a key for random ops, from PyTorch's generator of the device. The one on the host
// costs no launch. But a CUDA graph would replay it, so there the device draws.
std::array<Tensor, 2> draw_key(c10::Device device) {
  static auto& zeros = *new std::unordered_map<c10::Device, Tensor>;
  constexpr int64_t KEYS = int64_t(1) << 52;
  c10::InferenceMode normal(false);
  c10::impl::ExcludeDispatchKeyGuard unrecorded(RECORDER);
  HiddenModes hidden_modes;
  auto options = at::TensorOptions(at::kLong).device(device);
  auto on_host = [](int64_t number) { return at::detail::scalar_tensor_static(number, at::kLong, at::kCPU); };
  if (is_capturing(current_stream(device))) return {at::randint(KEYS, 2 * KEYS, {}, options), on_host(0)};
  at::Generator generator = at::globalContext().defaultGenerator(device);
  uint64_t mixed;
  if (std::lock_guard held(generator.mutex()); device.is_cpu()) {
    mixed = generator.get<at::CPUGeneratorImpl>()->random64();
  } else {
    mixed = generator.current_seed() * 0x9e3779b97f4a7c15 + generator.get_offset();
    generator.set_offset(generator.get_offset() + 4);
  }
  for (uint64_t factor : {0xbf58476d1ce4e5b9, 0x94d049bb133111eb}) mixed = (mixed ^ mixed >> 29) * factor;
  if (!zeros.count(device)) zeros[device] = on_host(0).to(device);  // a copy that every stream sees at once
  return {zeros[device], on_host(KEYS + (mixed >> 12))};
}

}  // namespace
