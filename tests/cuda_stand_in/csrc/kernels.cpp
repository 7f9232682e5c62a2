// Kernel launches. Triton's run on the simulator, as kernels.py has prepared them.
#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <vector>

#include "stand_in.h"

namespace stand_in {
namespace {

// The same as `Simulated` in kernels.py, which keeps it and all that it points to alive.
struct Simulated {
  const char* name;
  void (*map_memory)(uint64_t begin, uint64_t size);
  void (*run_grid)(void* request);
  const char* request;  // the simulator's, complete but for the arguments and the grid
  size_t request_size;
  size_t arguments_offset;
  size_t grid_offset;
  size_t error_offset;
  const uint64_t (*tables)[2];  // the address and size of each table of constants
  size_t table_count;
  const size_t* parameter_sizes;
  size_t parameter_count;
  size_t threads;
};

// A Triton module has one function, so this is the handle of both.
struct Function {
  int device;
  const Simulated* kernel = nullptr;
  bool is_loaded = true;
};

Function& function_of(void* handle) { return *static_cast<Function*>(handle); }

// The kernel can reach its own device's memory, and nothing else.
cudaError_t simulate(const Simulated& kernel, int device, std::array<unsigned, 3> grid,
                     const uint64_t* arguments) {
  for (auto [begin, allocation] : allocations) {
    if (allocation.place == device) {
      kernel.map_memory(begin, allocation.size);
    }
  }
  for (size_t n = 0; n < kernel.table_count; n++) {
    kernel.map_memory(kernel.tables[n][0], kernel.tables[n][1]);
  }
  std::vector<char> request(kernel.request, kernel.request + kernel.request_size);
  memcpy(&request[kernel.arguments_offset], &arguments, sizeof arguments);
  memcpy(&request[kernel.grid_offset], grid.data(), sizeof grid);
  kernel.run_grid(request.data());

  const char* error = &request[kernel.error_offset];
  if (!*error) {
    return cudaSuccess;
  }
  fprintf(stderr, "CUDA stand-in: %s: %s\n", kernel.name, error);
  return strstr(error, "device-side assert") ? cudaErrorAssert : cudaErrorIllegalAddress;
}

cudaError_t launch(const Function& function, std::array<unsigned, 3> grid, unsigned threads,
                   cudaStream_t handle, void** parameters) {
  std::lock_guard guard(mutex);
  Stream& stream = stream_of(handle);
  if (!has_context || function.device != current_device || stream.device != current_device) {
    return fail(cudaErrorInvalidResourceHandle, "a kernel or stream of another context");
  }
  if (!function.is_loaded || !function.kernel) {
    return fail(cudaErrorInvalidResourceHandle, "a kernel that Triton has not loaded");
  }
  if (threads != function.kernel->threads) {
    return fail(cudaErrorInvalidValue, "a block of another size than the kernel was built for");
  }
  std::vector<uint64_t> arguments(function.kernel->parameter_count);
  for (size_t n = 0; n < arguments.size(); n++) {
    memcpy(&arguments[n], parameters[n], function.kernel->parameter_sizes[n]);
  }
  return enqueue(stream, [=] {
    return simulate(*function.kernel, function.device, grid, arguments.data());
  });
}

}  // namespace

extern "C" {

// For kernels.py

std::atomic<void (*)(int device, void* stream)> on_launch;

void set_simulated(void* function, const void* kernel) {
  function_of(function).kernel = static_cast<const Simulated*>(kernel);
}

void find_no_more_memory() {}

// ATen registers its own kernels as it loads, but cannot launch them.

int unsupported(const char* name);

void** __cudaRegisterFatBinary(void*) { return new void*; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
int __cudaPushCallConfiguration() { return unsupported("one of ATen's own kernels"); }

// Triton's

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return CUresult(give(module, new Function{current_device}));
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return CUresult(give(function, module));
}

CUresult cuModuleUnload(CUmodule module) {
  function_of(module).is_loaded = false;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return CUresult(give(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0));
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** parameters, void**) {
  if (auto notify = on_launch.load()) {
    notify(current_device, stream);
  }
  return as_driver(
      [&] { return launch(function_of(function), {x, y, z}, threads, stream, parameters); });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, 1, 1, config->sharedMemBytes, config->hStream,
                        parameters, extra);
}

}  // extern "C"
}  // namespace stand_in
