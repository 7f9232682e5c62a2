// Devices, their contexts, and errors.
#include <dlfcn.h>
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "stand_in.h"

namespace stand_in {

std::mutex mutex;
thread_local int current_device;
thread_local bool has_context;

namespace {

constexpr size_t MEMORY = size_t(80) << 30;
constexpr int MULTIPROCESSORS = 132;
constexpr int REGISTERS = 65536;
constexpr int MOST_SHARED_BYTES = 232448;

thread_local cudaError_t last_error;

int visible_devices() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? 0 : DEVICES;
}

// Otherwise a child could inherit the mutex from a thread that it does not have.
__attribute__((constructor)) void hold_mutex_across_fork() {
  auto lock = [] { mutex.lock(); };
  auto unlock = [] { mutex.unlock(); };
  pthread_atfork(lock, unlock, unlock);
}

}  // namespace

cudaError_t fail(cudaError_t error, const char* reason) {
  fprintf(stderr, "CUDA stand-in: %s\n", reason);
  last_error = error;
  return error;
}

CUresult as_driver(const std::function<cudaError_t()>& call) {
  cudaError_t earlier = last_error;
  cudaError_t error = call();
  last_error = earlier;
  return CUresult(error);
}

extern "C" {

// build.py sends here every call that these files do not define.
// The profiler asks for this, and goes on without device activities if the driver says no.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

int unsupported(const char* name) { return fail(cudaErrorNotSupported, name); }

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_devices();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* index) { return give(index, current_device); }

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= visible_devices()) {
    return fail(cudaErrorInvalidDevice, "no such device");
  }
  current_device = index;
  has_context = true;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }

cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  give(free, MEMORY);
  return give(total, MEMORY);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  strcpy(properties->name, "CUDA stand-in");
  properties->major = 9;
  properties->warpSize = 32;
  properties->multiProcessorCount = MULTIPROCESSORS;
  properties->totalGlobalMem = MEMORY;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->l2CacheSize = 50 << 20;
  properties->memoryBusWidth = 5120;
  properties->regsPerBlock = REGISTERS;
  properties->regsPerMultiprocessor = REGISTERS;
  properties->sharedMemPerBlock = 49152;
  properties->sharedMemPerBlockOptin = MOST_SHARED_BYTES;
  properties->sharedMemPerMultiprocessor = 233472;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
      return give(value, 9);
    case cudaDevAttrWarpSize:
      return give(value, 32);
    case cudaDevAttrMultiProcessorCount:
      return give(value, MULTIPROCESSORS);
    case cudaDevAttrMaxRegistersPerBlock:
      return give(value, REGISTERS);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return give(value, MOST_SHARED_BYTES);
    case cudaDevAttrClockRate:
      return give(value, 1'980'000);  // in kHz, as the next is
    case cudaDevAttrMemoryClockRate:
      return give(value, 2'619'000);
    default:
      return give(value, 0);
  }
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** entry, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  bool is_log_call = strncmp(name, "cuLogs", 6) == 0;  // which older drivers lack too
  *entry = is_log_call ? nullptr : dlsym(RTLD_DEFAULT, name);
  return give(status, *entry ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}

CUresult cuInit(unsigned) { return visible_devices() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }

CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }

CUresult cuDeviceGet(CUdevice* device, int index) { return CUresult(give(device, index)); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(which), device));
}

// A context's handle is its device's index plus one.

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return CUresult(give(context, intptr_t(device + 1)));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* is_active) {
  return CUresult(give(is_active, 1));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return CUresult(give(context, intptr_t(has_context ? current_device + 1 : 0)));
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return as_driver([&] { return cudaSetDevice(intptr_t(context) - 1); });
}

// Errors

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorIllegalAddress:
      return "an illegal memory access";
    case cudaErrorAssert:
      return "device-side assert triggered";
    case cudaErrorStreamCaptureUnsupported:
      return "not permitted during a capture";
    case cudaErrorStreamCaptureInvalidated:
      return "the capture was invalidated";
    case cudaErrorStreamCaptureMerge:
      return "two captures would merge";
    case cudaErrorStreamCaptureUnjoined:
      return "the capture has unjoined work";
    case cudaErrorStreamCaptureIsolation:
      return "a capture would depend on uncaptured work";
    case cudaErrorStreamCaptureImplicit:
      return "the default stream would depend on a capture";
    case cudaErrorCapturedEvent:
      return "not permitted on a captured event";
    default:
      return "refused by the stand-in";
  }
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  return CUresult(give(text, cudaGetErrorString(cudaError_t(error))));
}

}  // extern "C"
}  // namespace stand_in
