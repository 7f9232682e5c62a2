#include "replay.h"

#include "../safety/memory.h"

namespace tritonops {

namespace {

std::atomic<int64_t> kernels_launched = 0;

// ---- Triton's launch hooks

std::atomic<bool> has_launch_hook_function = false;

// Only their lengths are read, which needs no GIL. So a list that has been here is never freed.
std::array<std::atomic<PyObject*>, 2> launch_hook_lists{};

bool has_launch_hooks() {
  for (const std::atomic<PyObject*>& entry : launch_hook_lists) {
    PyObject* list = entry;
    if (list && Py_SIZE(list) > 0) {
      return true;
    }
  }
  return has_launch_hook_function;
}

// ---- Operands that may overlap. Python takes a closer look at any that come near each other.

int64_t address_of(const Value& value) {
  return reinterpret_cast<intptr_t>(value.tensor->const_data_ptr());
}

bool may_overlap(const NativeHazard& hazard, const Values& values) {
  int64_t distance = address_of(values[hazard.other]) - address_of(values[hazard.written]);
  bool is_near = hazard.nearest < distance && distance < hazard.farthest;
  return is_near && (distance != 0 || !hazard.may_coincide);
}

// What one member reads and writes element by element, as an op in place does, is one access.
bool is_same_access(const NativeAccess& a, const NativeAccess& b) {
  return a.begin == b.begin && a.member == b.member && a.walk == b.walk && !(a.is_written && b.is_written);
}

// Whether a range that is written meets any other. Here `begin` and `end` are addresses.
bool ranges_may_overlap(std::vector<NativeAccess> ranges) {
  std::ranges::sort(ranges, {}, &NativeAccess::begin);
  int64_t end_of_reads = INT64_MIN;
  int64_t end_of_writes = INT64_MIN;
  size_t next = 0;
  while (next < ranges.size()) {
    NativeAccess range = ranges[next++];
    while (next < ranges.size() && is_same_access(range, ranges[next])) {
      range.is_written |= ranges[next++].is_written;
    }
    if (range.begin < end_of_writes || (range.is_written && range.begin < end_of_reads)) {
      return true;
    }
    int64_t& end = range.is_written ? end_of_writes : end_of_reads;
    end = std::max(end, range.end);
  }
  return false;
}

bool members_may_overlap(NativePlan& plan, const Values& values) {
  std::vector<int64_t> addresses;
  addresses.reserve(plan.accesses.size());
  for (const NativeAccess& access : plan.accesses) {
    addresses.push_back(address_of(values[access.value]));
  }
  {
    std::lock_guard guard(cache_lock);
    if (addresses == plan.checked_addresses) {
      return false;
    }
  }
  std::vector<NativeAccess> ranges = plan.accesses;
  for (size_t n = 0; n < ranges.size(); n++) {
    ranges[n].begin += addresses[n];
    ranges[n].end += addresses[n];
  }
  if (ranges_may_overlap(std::move(ranges))) {
    return true;
  }
  std::lock_guard guard(cache_lock);
  plan.checked_addresses.swap(addresses);
  return false;
}

bool operands_may_overlap(NativePlan& plan, const Values& values) {
  for (const NativeHazard& hazard : plan.hazards) {
    if (may_overlap(hazard, values)) {
      return true;
    }
  }
  return !plan.accesses.empty() && members_may_overlap(plan, values);
}

// ---- Extras

Tensor allocate(const NativePlan& plan, const NativeExtra& extra) {
  return at::_ops::empty_strided::redispatch(plan.backend, c10::fromIntArrayRefUnchecked(extra.shape),
                                             c10::fromIntArrayRefUnchecked(extra.strides), extra.dtype, {},
                                             plan.device, {});
}

// A tensor that has a lifetime is left undefined until its first launch.
Value make_extra(const NativePlan& plan, const NativeExtra& extra, const Values& values,
                 NewTensors& new_tensors) {
  if (extra.kind == ExtraKind::TENSOR) {
    auto position = std::ssize(values);  // where this extra will go
    auto is_this = [&](const Lifetime& lifetime) { return lifetime.value == position; };
    bool has_lifetime = std::ranges::any_of(plan.lifetimes, is_this);
    Tensor& tensor = new_tensors.emplace_back(has_lifetime ? Tensor() : allocate(plan, extra));
    return {.tensor = &tensor, .owner = &tensor};
  }
  if (extra.kind == ExtraKind::SIZE) {
    return value_of(number_of(extra.size));
  }
  if (extra.kind == ExtraKind::CONSTANT) {
    return value_of(extra.number);
  }
  const Value& source = values[extra.value];
  return value_of(source.tensor ? number_of(item_of(*source.tensor)) : source.number);
}

// ---- Kernels

// The bits that the kernel is given. It reads a float32 from the lower half.
int64_t encode(const KernelParameter& parameter, const Values& values) {
  const Value& value = values[parameter.value];
  if (parameter.kind == ParameterKind::POINTER) {
    return address_of(value) + parameter.shift;
  }
  if (parameter.kind == ParameterKind::INT64) {
    return value.number.integer;
  }
  double part = parameter.is_imaginary ? value.number.imag : value.number.real;
  if (parameter.kind == ParameterKind::FLOAT64) {
    return c10::bit_cast<int64_t>(part);
  }
  return c10::bit_cast<int32_t>(static_cast<float>(part));
}

Tensor upload_table(const std::vector<int64_t>& cells, const std::string& tail, c10::Device device) {
  auto options = at::TensorOptions(at::kLong).pinned_memory(!device.is_cpu());
  Tensor host = at::empty(std::ssize(cells) + std::ssize(tail) / 8, options);
  int64_t* end_of_cells = std::copy(cells.begin(), cells.end(), host.mutable_data_ptr<int64_t>());
  tail.copy(reinterpret_cast<char*>(end_of_cells), tail.size());
  is_uploading_table = true;
  auto reset = c10::make_scope_exit([] { is_uploading_table = false; });
  return host.to(device, at::kLong, /*non_blocking=*/true);
}

Tensor table_for(const NativePlan& plan, KernelLaunch& launch, const Values& values, void* stream) {
  auto table = std::make_shared<UploadedTable>();
  table->stream = stream;
  table->cells.reserve(launch.table_cells.size());
  for (const KernelParameter& cell : launch.table_cells) {
    table->cells.push_back(encode(cell, values));
  }
  // This also keeps the old table alive, so that it is not freed under the lock.
  std::shared_ptr<UploadedTable> last;
  {
    std::lock_guard guard(cache_lock);
    last = launch.last_table;
  }
  if (last && last->stream == stream && last->cells == table->cells) {
    return last->tensor;
  }
  Tensor tensor = upload_table(table->cells, launch.table_tail, plan.device);
  table->tensor = tensor;
  std::lock_guard guard(cache_lock);
  launch.last_table.swap(table);
  return tensor;
}

using Pointers = c10::SmallVector<void*, 32>;

// For a simulator, which checks each access: the address and the size of each storage, and then null.
void list_storages(const Values& values, const Tensor& table, Pointers& storages) {
  auto add = [&](const Tensor* tensor) {
    if (tensor && tensor->defined() && tensor->storage().data()) {
      storages.push_back(const_cast<void*>(tensor->storage().data()));
      storages.push_back(reinterpret_cast<void*>(tensor->storage().nbytes()));
    }
  };
  for (const Value& value : values) {
    add(value.tensor);
  }
  add(&table);
  storages.push_back(nullptr);
}

// Gives the driver's error code.
int launch_kernel(const NativePlan& plan, KernelLaunch& launch, const Values& values, void* stream,
                  bool has_gil) {
  c10::SmallVector<int64_t, 32> arguments;
  Tensor table;
  if (!launch.table_cells.empty()) {
    table = table_for(plan, launch, values, stream);
    arguments.push_back(reinterpret_cast<intptr_t>(table.const_data_ptr()));
  }
  for (const KernelParameter& parameter : launch.parameters) {
    arguments.push_back(encode(parameter, values));
  }
  Pointers pointers;
  for (int64_t& argument : arguments) {
    pointers.push_back(&argument);
  }
  for (int64_t& constant : launch.constants) {
    pointers.push_back(&constant);
  }
  Pointers storages;
  if (plan.driver.shows_memory) {
    list_storages(values, table, storages);
  }
  ReleasedGil released(has_gil);  // The driver waits if its queue is full.
  return plan.driver.launch_kernel(launch.function, launch.programs, 1, 1, launch.threads, 1, 1,
                                   launch.shared_bytes, stream, pointers.data(),
                                   storages.empty() ? nullptr : storages.data());
}

// ---- Matmuls and convolutions, which PyTorch runs between our kernels

Tensor tensor_for(const StridedView& view, const Values& values) {
  const Tensor& base = *values[view.value].tensor;
  Tensor tensor = alias_of(base, VersionCounter::SEPARATE);
  impl_of(tensor)->set_sizes_and_strides(view.shape, view.strides, base.storage_offset() + view.start);
  return tensor;
}

// A gradient's call takes the layout that it is to give from `out`, which it does not read.
Tensor convolve(MatmulKind kind, const Window& window, c10::ArrayRef<Tensor> operands, const Tensor& out) {
  if (kind == MatmulKind::CONVOLUTION) {
    Tensor bias = operands.size() > 2 ? operands[2] : Tensor();
    return at::convolution(operands[0], operands[1], bias, window.stride, window.padding, window.dilation,
                           window.is_transposed, window.output_padding, window.groups);
  }
  bool is_for_input = kind == MatmulKind::CONVOLUTION_INPUT;
  const Tensor& input = is_for_input ? out : operands[1];
  const Tensor& weight = is_for_input ? operands[1] : out;
  auto [input_grad, weight_grad, bias_grad] = at::convolution_backward(
      operands[0], input, weight, std::nullopt, window.stride, window.padding, window.dilation,
      window.is_transposed, window.output_padding, window.groups, {is_for_input, !is_for_input, false});
  return is_for_input ? input_grad : weight_grad;
}

// PyTorch has no convolution that writes to given memory. So the plan's tensor, `base`, takes over
// the result's memory if that is laid out as its view `out` is. Otherwise the result is copied.
void store_convolution(const Tensor& base, const Tensor& out, const Tensor& result) {
  bool is_alike = out.storage_offset() == 0 && result.storage_offset() == 0 &&
                  result.storage().nbytes() == base.storage().nbytes();
  for (int64_t dim = 0; dim < result.dim(); dim++) {
    is_alike &= result.size(dim) == 1 || result.stride(dim) == out.stride(dim);
  }
  if (is_alike) {
    impl_of(base)->set_storage_keep_dtype(result.storage());
  } else {
    out.copy_(result);
  }
}

void launch_matmul(const MatmulLaunch& launch, const Values& values, bool has_gil) {
  ReleasedGil released(has_gil);
  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                    c10::autocast_dispatch_keyset);
  c10::SmallVector<Tensor, 3> operands;
  for (const StridedView& view : launch.operands) {
    operands.push_back(tensor_for(view, values));
  }
  Tensor out = tensor_for(launch.out, values);
  if (launch.window) {
    Tensor result = convolve(launch.kind, *launch.window, operands, out);
    store_convolution(*values[launch.out.value].tensor, out, result);
  } else if (launch.kind == MatmulKind::ADDMM) {
    at::addmm_out(out, operands[0], operands[1], operands[2]);
  } else if (launch.kind == MatmulKind::MM) {
    at::mm_out(out, operands[0], operands[1]);
  } else {
    at::bmm_out(out, operands[0], operands[1]);
  }
}

// ---- The launches

void allocate_for(int launch, const NativePlan& plan, const Values& values) {
  auto first_extra = std::ssize(values) - std::ssize(plan.extras);
  for (const Lifetime& lifetime : plan.lifetimes) {
    Tensor* owner = values[lifetime.value].owner;
    if (lifetime.first_launch == launch && lifetime.value >= first_extra && owner) {
      *owner = allocate(plan, plan.extras[lifetime.value - first_extra]);
    }
  }
}

void free_after(int launch, const NativePlan& plan, const Values& values) {
  for (const Lifetime& lifetime : plan.lifetimes) {
    Tensor* owner = values[lifetime.value].owner;
    if (lifetime.last_launch == launch && owner) {
      owner->reset();
    }
  }
}

// False if a launch failed while Python can still start again.
bool launch_all(NativePlan& plan, const Values& values, void* stream, bool has_gil) {
  for (int number = 0; number < std::ssize(plan.launches); number++) {
    allocate_for(number, plan, values);
    if (auto* kernel = std::get_if<KernelLaunch>(&plan.launches[number])) {
      int error = launch_kernel(plan, *kernel, values, stream, has_gil);
      // A launch can fail, for example on a thread with no CUDA context. Triton's launcher mends that, or
      // names the cause.
      if (error != 0 && (plan.is_repeatable || number == 0)) {
        return false;
      }
      TORCH_CHECK(error == 0, "tritonops: a kernel launch failed with error ", error);
      kernels_launched++;
    } else {
      launch_matmul(std::get<MatmulLaunch>(plan.launches[number]), values, has_gil);
    }
    free_after(number, plan, values);
  }
  return true;
}

}  // namespace

bool is_being_captured(StreamIsCapturing is_capturing, void* stream) {
  int status = 0;
  return is_capturing(stream, &status) != 0 || status != 0;
}

bool replay(NativePlan& plan, Values& values, NewTensors& new_tensors, bool has_gil) {
  if (has_launch_hooks() || operands_may_overlap(plan, values)) {
    return false;
  }
  c10::OptionalDeviceGuard on_device;
  void* stream = nullptr;
  if (!plan.device.is_cpu()) {
    on_device.reset_device(plan.device);
    stream = c10::impl::getDeviceGuardImpl(plan.device.type())->getStream(plan.device).native_handle();
    // A CUDA graph needs a list's table for as long as it lasts, and only Python keeps that alive.
    if (plan.driver.is_capturing && is_being_captured(plan.driver.is_capturing, stream)) {
      return false;
    }
  }
  for (int written : plan.written) {
    before_write(*values[written].tensor);
  }
  new_tensors.reserve(plan.extras.size());  // The values point into it, so it must not move.
  for (const NativeExtra& extra : plan.extras) {
    values.push_back(make_extra(plan, extra, values, new_tensors));
  }
  if (!launch_all(plan, values, stream, has_gil)) {
    return false;
  }
  for (int written : plan.written) {
    impl_of(*values[written].tensor)->bump_version();
  }
  return true;
}

int64_t launch_count() {
  return kernels_launched;
}

void set_launch_hooks(const py::list& hooks) {
  has_launch_hook_function = false;
  for (size_t n = 0; n < launch_hook_lists.size(); n++) {
    py::object hook = hooks[n];
    if (PyList_Check(hook.ptr()) && launch_hook_lists[n] != hook.ptr()) {
      launch_hook_lists[n] = hook.release().ptr();
    } else if (PyCallable_Check(hook.ptr())) {
      has_launch_hook_function = true;
    }
  }
}

}  // namespace tritonops
