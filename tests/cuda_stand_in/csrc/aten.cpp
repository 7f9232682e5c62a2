// ATen's CUDA kernels, computed by its CPU kernels on the same memory.
//
// A call first learns the layouts of its outputs from a dry run on scratch memory, which is cached
// by the arguments' metadata. It allocates the outputs, and queues the real run on its stream. The
// queued work holds addresses and no tensors, so memory that is reused too early gives wrong values.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include <algorithm>
#include <set>
#include <sstream>
#include <unordered_map>

#include "stand_in.h"

namespace {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

// Tensors among a call's values

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor() && value.toTensor().defined()) {
    return function(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& element : value.toListRef()) {
    mapped.push_back(map_tensors(element, function));
  }
  return mapped;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> tensors;
  for (const IValue& value : values) {
    map_tensors(value, [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
  }
  return tensors;
}

// The values, with `tensors` in the places of their own.
Stack with_tensors(const Stack& values, const std::vector<Tensor>& tensors) {
  Stack replaced;
  auto next = tensors.begin();
  for (const IValue& value : values) {
    replaced.push_back(map_tensors(value, [&](const Tensor&) { return *next++; }));
  }
  return replaced;
}

// Layouts

struct Layout {
  caffe2::TypeMeta dtype;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  explicit Layout(const Tensor& tensor)
      : dtype(tensor.dtype()), sizes(tensor.sizes().vec()), strides(tensor.strides().vec()) {}
  bool operator==(const Layout&) const = default;
};

// A CPU tensor that views `storage` as `tensor` views its own.
Tensor view_like(const Tensor& tensor, c10::Storage storage) {
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  c10::TensorImpl* impl = view.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  impl->_set_conj(tensor.is_conj());
  impl->_set_neg(tensor.is_neg());
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    impl->set_wrapped_number(true);
  }
  return view;
}

// Views of one storage stay views of one storage, or ATen's checks for overlap would miss them.
std::vector<Tensor> views_like(const std::vector<Tensor>& tensors,
                               const std::function<c10::Storage(const Tensor&)>& make_storage) {
  std::map<c10::StorageImpl*, c10::Storage> storages;
  std::vector<Tensor> views;
  for (const Tensor& tensor : tensors) {
    c10::Storage& storage = storages[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) {
      storage = make_storage(tensor);
    }
    views.push_back(view_like(tensor, storage));
  }
  return views;
}

// The pages that a dry run does not touch cost nothing.
c10::Storage zeroed_storage(const Tensor& tensor) {
  size_t size = tensor.storage().nbytes();
  void* data = calloc(size, 1);
  return {{}, size, at::DataPtr(data, data, free, at::kCPU), c10::GetCPUAllocator(), true};
}

c10::Storage copied_storage(const Tensor& tensor) {
  c10::Storage storage = zeroed_storage(tensor);
  if (tensor.numel()) {
    memcpy(storage.mutable_data(), tensor.storage().data(), storage.nbytes());
  }
  return storage;
}

// A device's memory is not owned. A host tensor is copied, as a kernel's argument is.
c10::Storage storage_for_queue(const Tensor& tensor) {
  if (!tensor.is_cuda()) {
    return copied_storage(tensor);
  }
  void* data = const_cast<void*>(tensor.storage().data());
  return {{}, tensor.storage().nbytes(), at::DataPtr(data, at::kCPU)};
}

// Running on the CPU

// That of a new thread: no dispatch or function mode, autocast, inference mode, hook or profiler.
const at::ThreadLocalState& plain_state() {
  static const at::ThreadLocalState* state = [] {
    at::ThreadLocalState* made;
    std::thread([&] {
      at::AutoDispatchBelowADInplaceOrView below_autograd;
      made = new at::ThreadLocalState;
    }).join();
    return made;
  }();
  return *state;
}

std::optional<size_t> generator_position(const OperatorHandle& op) {
  return op.schema().argumentIndexWithName("generator");
}

// A random op gets a generator of its own, so that the host's is left alone.
Stack call_on_cpu(const OperatorHandle& op, Stack stack, uint64_t seed) {
  for (IValue& value : stack) {
    if (value.isDevice()) {
      value = at::Device(at::kCPU);
    }
  }
  if (auto position = generator_position(op)) {
    stack[*position] = at::detail::createCPUGenerator(seed);
  }
  op.callBoxed(stack);
  return stack;
}

// Takes numbers from the CUDA generator as ATen's kernels do. Under capture, the state points to
// device memory, which PyTorch fills before each replay.
at::PhiloxCudaState reserve_random_numbers(const OperatorHandle& op, const Stack& arguments) {
  auto position = generator_position(op);
  if (!position) {
    return {};
  }
  auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(
      arguments[*position].toOptional<at::Generator>(),
      at::cuda::detail::getDefaultCUDAGenerator());
  std::lock_guard guard(generator->mutex_);
  return generator->philox_cuda_state(4);
}

uint64_t seed_of(const at::PhiloxCudaState& state) {
  uint64_t seed = state.captured_ ? *state.seed_.ptr : state.seed_.val;
  uint64_t offset =
      state.captured_ ? *state.offset_.ptr + state.offset_intragraph_ : state.offset_.val;
  return c10::twang_mix64(c10::twang_mix64(seed) + offset);
}

// Dry runs

struct Result {
  Layout layout;
  std::optional<size_t> argument;  // its position among the tensor arguments, if it is one of them
};

struct OutputMetadata {
  std::vector<Layout> arguments;  // afterwards, since `out=` may be resized
  std::vector<Result> results;
  Stack returned;  // with empty tensors in the places of `results`
};

enum class Contents { ZEROS, ONES, REAL };

std::shared_ptr<OutputMetadata> dry_run(const OperatorHandle& op, const Stack& arguments,
                                        Contents contents) {
  std::vector<Tensor> scratch = views_like(tensors_in(arguments), [&](const Tensor& tensor) {
    bool is_copied = contents == Contents::REAL || !tensor.is_cuda();
    return is_copied ? copied_storage(tensor) : zeroed_storage(tensor);
  });
  std::vector<Tensor> tensors = tensors_in(arguments);

  at::ThreadLocalStateGuard plain(plain_state());
  for (size_t n = 0; n < tensors.size(); n++) {
    if (contents == Contents::ONES && tensors[n].is_cuda()) {
      scratch[n].fill_(1);
    }
  }
  Stack returned = call_on_cpu(op, with_tensors(arguments, scratch), 0);

  auto metadata = std::make_shared<OutputMetadata>();
  for (const Tensor& tensor : scratch) {
    metadata->arguments.emplace_back(tensor);
  }
  std::vector<Tensor> placeholders;
  for (const Tensor& tensor : tensors_in(returned)) {
    Result& result = metadata->results.emplace_back(Result{Layout(tensor)});
    for (size_t n = 0; n < scratch.size(); n++) {
      if (tensor.is_same(scratch[n])) {
        result.argument = n;
      }
    }
    placeholders.push_back(tensor.new_empty({0}));
  }
  metadata->returned = with_tensors(returned, placeholders);
  return metadata;
}

// Zeros are valid as indices and offsets, and ones as divisors, probabilities and assertions.
std::shared_ptr<OutputMetadata> dry_run_without_data(const OperatorHandle& op,
                                                     const Stack& arguments) {
  try {
    return dry_run(op, arguments, Contents::ZEROS);
  } catch (const std::exception&) {
    return dry_run(op, arguments, Contents::ONES);
  }
}

void describe(std::ostream& key, const IValue& value) {
  if (value.isList()) {
    key << '[';
    for (const IValue& element : value.toListRef()) {
      describe(key, element);
    }
    key << ']';
  } else if (value.isTensor()) {
    key << value.toTensor().defined();
  } else if (!value.isGenerator()) {
    key << value;
  }
  key << ',';
}

std::string cache_key(const OperatorHandle& op, const Stack& arguments) {
  std::ostringstream key;
  key << op.operator_name() << c10::get_default_dtype();
  for (const IValue& value : arguments) {
    describe(key, value);
  }
  std::map<c10::StorageImpl*, std::pair<size_t, int64_t>> first_views;  // position and offset
  for (const Tensor& tensor : tensors_in(arguments)) {
    key << tensor.dtype() << tensor.sizes() << tensor.strides() << tensor.is_cuda();
    key << tensor.unsafeGetTensorImpl()->is_wrapped_number();
    auto [first, is_new] = first_views.try_emplace(tensor.storage().unsafeGetStorageImpl(),
                                                   first_views.size(), tensor.storage_offset());
    auto [position, offset] = first->second;
    key << position << '+' << tensor.storage_offset() - offset;
  }
  return key.str();
}

bool is_mask(const Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

// Whether ATen's CUDA kernel waits for its stream, to learn a shape or a value.
bool needs_data(const OperatorHandle& op, const Stack& arguments) {
  if (op.schema().name() == "aten::index") {
    return std::ranges::any_of(tensors_in(arguments[1]), is_mask);
  }
  if (auto position = op.schema().argumentIndexWithName("output_size")) {
    if (!arguments[*position].isNone()) {
      return false;
    }
  }
  if (op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output)) {
    return true;
  }
  // Some have no tag, such as the `out=` overloads.
  static const std::set<std::string> untagged = {
      "aten::_unique", "aten::_unique2",  "aten::unique_dim",    "aten::unique_consecutive",
      "aten::nonzero", "aten::bincount",  "aten::masked_select", "aten::unique_dim_consecutive"};
  return untagged.contains(op.schema().name());
}

std::shared_ptr<OutputMetadata> output_metadata(const OperatorHandle& op, const Stack& arguments) {
  constexpr size_t MOST_CACHED = 1 << 16;
  static auto& cache = *new std::unordered_map<std::string, std::shared_ptr<OutputMetadata>>;

  if (needs_data(op, arguments)) {
    c10::cuda::getCurrentCUDAStream().synchronize();
    return dry_run(op, arguments, Contents::REAL);
  }
  std::string key = cache_key(op, arguments);
  {
    std::lock_guard guard(stand_in::mutex);
    if (auto found = cache.find(key); found != cache.end()) {
      return found->second;
    }
  }
  std::shared_ptr<OutputMetadata> metadata = dry_run_without_data(op, arguments);
  std::lock_guard guard(stand_in::mutex);
  if (cache.size() >= MOST_CACHED) {
    cache.clear();
  }
  cache[key] = metadata;
  return metadata;
}

// Queued calls

// Its tensors are on the CPU, and own none of the device's memory.
struct QueuedCall {
  OperatorHandle op;
  Stack arguments;
  std::vector<Tensor> results;
  std::vector<const void*> addresses;
  at::PhiloxCudaState random_state;

  cudaError_t run() const {
    for (const void* address : addresses) {
      if (stand_in::place_of(address) < 0) {
        return report(cudaErrorIllegalAddress, "its memory has been freed");
      }
    }
    try {
      compute();
    } catch (const c10::Error& error) {
      return report(cudaErrorAssert, error.what_without_backtrace());
    } catch (const std::exception& error) {
      return report(cudaErrorAssert, error.what());
    }
    return cudaSuccess;
  }

  void compute() const {
    at::ThreadLocalStateGuard plain(plain_state());
    // A CPU kernel may change its arguments' strides, and a graph runs this call again.
    std::vector<Tensor> views;
    for (const Tensor& tensor : tensors_in(arguments)) {
      views.push_back(view_like(tensor, tensor.storage()));
    }
    Stack returned = call_on_cpu(op, with_tensors(arguments, views), seed_of(random_state));
    std::vector<Tensor> computed = tensors_in(returned);
    for (size_t n = 0; n < results.size(); n++) {
      TORCH_CHECK(results[n].sizes() == computed.at(n).sizes(), "a result's shape has changed");
      if (!results[n].is_set_to(computed[n])) {
        results[n].copy_(computed[n].is_alias_of(results[n]) ? computed[n].clone() : computed[n]);
      }
    }
  }

  cudaError_t report(cudaError_t error, const char* reason) const {
    fprintf(stderr, "CUDA stand-in: %s: %s\n", op.schema().name().c_str(), reason);
    return error;
  }
};

void enqueue_call(const OperatorHandle& op, const Stack& arguments,
                  const std::vector<Tensor>& results) {
  std::vector<Tensor> tensors = tensors_in(arguments);
  size_t argument_count = tensors.size();
  tensors.insert(tensors.end(), results.begin(), results.end());
  std::vector<Tensor> views = views_like(tensors, storage_for_queue);

  auto call = std::make_shared<QueuedCall>(QueuedCall{op, with_tensors(arguments, views)});
  call->results.assign(views.begin() + argument_count, views.end());
  call->random_state = reserve_random_numbers(op, arguments);
  if (auto position = generator_position(op)) {
    call->arguments[*position] = IValue();  // to free a generator can take the GIL
  }
  for (const Tensor& tensor : tensors) {
    if (tensor.is_cuda() && tensor.numel()) {
      call->addresses.push_back(tensor.storage().data());
    }
  }

  c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  cudaError_t error;
  {
    std::lock_guard guard(stand_in::mutex);
    stand_in::has_context = true;
    error = stand_in::enqueue(stand_in::stream_of(stream.stream(), stream.device_index()),
                              [call] { return call->run(); });
  }
  C10_CUDA_CHECK(error);
}

// The kernels

// Only scalars and indices may be on the host.
at::Device device_of_call(const OperatorHandle& op, const Stack& arguments) {
  bool takes_indices = op.schema().name().find("index") != std::string::npos;
  std::optional<at::Device> device;
  for (const Tensor& tensor : tensors_in(arguments)) {
    if (tensor.is_cuda() || (tensor.dim() && !takes_indices)) {
      device = device.value_or(tensor.device());
      TORCH_CHECK(tensor.device() == *device,
                  "Expected all tensors to be on the same device, but found ", *device, " and ",
                  tensor.device());
    }
  }
  for (const IValue& value : arguments) {
    if (value.isDevice() && value.toDevice().is_cuda()) {
      return value.toDevice();
    }
  }
  return device.value_or(at::kCUDA);
}

// For each tensor argument, whether the op writes it.
std::vector<bool> written_tensors(const OperatorHandle& op, const Stack& arguments) {
  std::vector<bool> is_written;
  for (size_t n = 0; n < arguments.size(); n++) {
    const c10::AliasInfo* alias = op.schema().arguments()[n].alias_info();
    is_written.resize(is_written.size() + tensors_in(arguments[n]).size(),
                      alias && alias->isWrite());
  }
  return is_written;
}

void check_has_memory(const Tensor& tensor) {
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                   tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(!tensor.numel() || (tensor.storage().data() && needed <= tensor.storage().nbytes()),
              "The tensor has a non-zero number of elements, but its data is not allocated");
}

void prepare_for_writing(const Tensor& tensor, const Layout& layout) {
  TORCH_CHECK(tensor.is_cuda(), "Expected all tensors to be on the same device, but an output is on ",
              tensor.device());
  if (tensor.sizes() != at::IntArrayRef(layout.sizes)) {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    tensor.resize_(layout.sizes);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides);
  }
}

// Those that go through `multi_tensor_apply` ask for constant pointers only, even to write.
bool asks_for_mutable_pointers(const OperatorHandle& op) {
  const std::string& name = op.schema().name();
  return name.find("_foreach_") == std::string::npos && !name.starts_with("aten::_fused_");
}

void queued_kernel(const OperatorHandle& op, Stack* stack) {
  size_t count = op.schema().arguments().size();
  Stack arguments = torch::jit::pop(*stack, count);
  c10::cuda::CUDAGuard device_guard(device_of_call(op, arguments));
  at::Device device = device_guard.current_device();
  std::vector<Tensor> tensors = tensors_in(arguments);
  std::ranges::for_each(tensors, check_has_memory);

  std::shared_ptr<OutputMetadata> metadata = output_metadata(op, arguments);
  std::vector<bool> is_written = written_tensors(op, arguments);
  for (size_t n = 0; n < tensors.size(); n++) {
    if (is_written[n]) {
      prepare_for_writing(tensors[n], metadata->arguments[n]);
      if (asks_for_mutable_pointers(op)) {
        tensors[n].mutable_data_ptr();  // which ends copy-on-write
      }
    }
  }
  std::vector<Tensor> results;
  for (const auto& [layout, argument] : metadata->results) {
    if (argument) {
      results.push_back(tensors[*argument]);
    } else {
      at::ScalarType dtype = layout.dtype.toScalarType();
      results.push_back(at::detail::empty_strided_cuda(layout.sizes, layout.strides, dtype, device));
    }
  }

  enqueue_call(op, arguments, results);
  for (IValue& value : with_tensors(metadata->returned, results)) {
    stack->push_back(std::move(value));
  }
}

void copy_kernel(const OperatorHandle& op, Stack* stack) {
  const Tensor& target = torch::jit::peek(*stack, 0, 3).toTensor();
  const Tensor& source = torch::jit::peek(*stack, 1, 3).toTensor();
  if (target.device() == source.device() && !source._is_zerotensor()) {
    queued_kernel(op, stack);
  } else {
    // One kernel serves all backends, so this is ATen's own code for a transfer.
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

// For aten.py. The name includes the overload's, as in "add.Tensor".
extern "C" void replace_cuda_kernel(const char* name) {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  plain_state();
  IgnoreWarnings ignore;  // that a kernel is being overridden
  c10::WarningUtils::WarningHandlerGuard warnings(&ignore);
  if (std::string_view(name) == "copy_") {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<copy_kernel>());
  } else {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<queued_kernel>());
  }
}
