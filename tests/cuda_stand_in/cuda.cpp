// As much of CUDA's runtime and driver as PyTorch and Triton call. Work is done as soon as it is
// queued, unless its stream is being captured. What CUDA would refuse is refused.
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace {

constexpr int DEVICES = 2, PINNED = -1, PAGEABLE = -2;
constexpr size_t MEMORY = size_t(80) << 30;

using Work = std::function<int()>;
struct Graph { std::vector<Work> nodes; };
struct Stream { int device; Graph *capture; };
struct Function { int device; std::vector<int> parameter_sizes; };
struct Allocation { size_t size; int place; };

std::mutex lock;
auto &allocations = *new std::map<uintptr_t, Allocation>;  // which must outlive PyTorch's statics
std::atomic<int> captures;
thread_local int device;
thread_local bool has_context;  // a new thread has none until the runtime gives it one
thread_local cudaError_t last_error;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

cudaError_t fail(cudaError_t error, const char *why) {
  fprintf(stderr, "CUDA stand-in: %s\n", why);
  return last_error = error;
}

template <class Place, class Value> cudaError_t answer(Place *place, Value value) {
  if (place) *place = Place(value);
  return cudaSuccess;
}

template <class Place, class Value> CUresult reply(Place *place, Value value) {
  return CUresult(answer(place, value));
}

int visible_devices() {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? 0 : DEVICES;
}

int place_of(const void *pointer) {
  std::lock_guard held(lock);
  auto after = allocations.upper_bound(uintptr_t(pointer));
  if (after == allocations.begin()) return PAGEABLE;
  auto [begin, allocation] = *--after;
  return uintptr_t(pointer) < begin + allocation.size ? allocation.place : PAGEABLE;
}

cudaError_t unless_capturing() {
  has_context = true;
  if (!captures || capture_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  return fail(cudaErrorStreamCaptureUnsupported, "a call that is not allowed during a capture");
}

cudaError_t allocate(void **pointer, size_t size, int place) {
  if (auto error = unless_capturing()) return error;
  *pointer = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return last_error = cudaErrorMemoryAllocation;
  std::lock_guard held(lock);
  allocations[uintptr_t(*pointer)] = {size, place};
  return cudaSuccess;
}

cudaError_t release(void *pointer) {
  has_context = true;
  std::lock_guard held(lock);
  if (auto found = allocations.extract(uintptr_t(pointer))) munmap(pointer, found.mapped().size);
  return cudaSuccess;
}

Stream *created(cudaStream_t stream) { return uintptr_t(stream) > 2 ? (Stream *)stream : nullptr; }
Graph *capture_of(cudaStream_t stream) { return created(stream) ? created(stream)->capture : nullptr; }

cudaError_t queue(cudaStream_t stream, Work work) {
  if (Graph *graph = capture_of(stream)) return graph->nodes.push_back(work), cudaSuccess;
  return cudaError_t(work());
}

}  // namespace

extern "C" {

// For kernels.py, and for tests.
int (*run_kernel)(void *function, unsigned *grid_and_block, void *arguments, int device, void *stream);
std::atomic<int> is_busy, waiting, synchronisations;

void set_parameters(Function *function, int *sizes, int count) {
  function->parameter_sizes.assign(sizes, sizes + count);
}

int list_allocations(int place, uint64_t (*extents)[2], int most) {
  std::lock_guard held(lock);
  int count = 0;
  for (auto [begin, allocation] : allocations)
    if (allocation.place == place && count < most)
      extents[count][0] = begin, extents[count++][1] = allocation.size;
  return count;
}

int unsupported(const char *name) { return fail(cudaErrorNotSupported, name); }

// Devices

cudaError_t cudaGetDeviceCount(int *count) {
  return (*count = visible_devices()) ? cudaSuccess : cudaErrorNoDevice;
}
cudaError_t cudaGetDevice(int *index) { return answer(index, device); }
cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= visible_devices()) return last_error = cudaErrorInvalidDevice;
  return device = index, has_context = true, cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) { return answer(can, 0); }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return answer(free, *total = MEMORY); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *p, int) {
  *p = {};
  strcpy(p->name, "CUDA stand-in");
  p->major = 9, p->warpSize = 32, p->multiProcessorCount = 132, p->totalGlobalMem = MEMORY;
  p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048, p->l2CacheSize = 50 << 20;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->sharedMemPerBlock = 49152, p->sharedMemPerBlockOptin = 232448;
  p->sharedMemPerMultiprocessor = 233472;
  return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return reply(value, 9);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return reply(value, 32);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return reply(value, 132);
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return reply(value, 65536);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return reply(value, 232448);
    default: return reply(value, 0);
  }
}
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int index) {
  return cudaError_t(cuDeviceGetAttribute(value, CUdevice_attribute(which), index));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **entry, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *status) {
  *entry = strncmp(name, "cuLogs", 6) ? dlsym(RTLD_DEFAULT, name) : nullptr;  // as older drivers
  return answer(status, *entry ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}

CUresult cuInit(unsigned) { return visible_devices() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int *version) { return reply(version, CUDART_VERSION); }
CUresult cuDeviceGet(CUdevice *found, int index) { return reply(found, index); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice index) {
  return reply(context, intptr_t(index + 1));
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *, int *active) { return reply(active, 1); }
CUresult cuCtxGetCurrent(CUcontext *context) {
  return reply(context, intptr_t(has_context ? device + 1 : 0));
}
CUresult cuCtxSetCurrent(CUcontext context) { return CUresult(cudaSetDevice(intptr_t(context) - 1)); }

// Errors

cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  return last_error = cudaSuccess, error;
}
const char *cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorIllegalAddress ? "an illegal memory access" : "refused by the stand-in";
}
const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
CUresult cuGetErrorString(CUresult error, const char **text) {
  return reply(text, cudaGetErrorString(cudaError_t(error)));
}

// Memory

cudaError_t cudaMalloc(void **pointer, size_t size) { return allocate(pointer, size, device); }
cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned) { return allocate(pointer, size, PINNED); }
cudaError_t cudaFree(void *pointer) { return release(pointer); }
cudaError_t cudaFreeHost(void *pointer) { return release(pointer); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *found, const void *pointer) {
  int place = place_of(pointer);
  *found = {};
  found->device = place < 0 ? 0 : place;
  found->type = place >= 0 ? cudaMemoryTypeDevice
                           : place == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute, CUdeviceptr pointer) {
  if (place_of((void *)pointer) == PAGEABLE) return CUDA_ERROR_INVALID_VALUE;
  return reply((CUdeviceptr *)value, pointer);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  has_context = true;
  if (capture_of(stream) && (place_of(to) == PAGEABLE || place_of(from) == PAGEABLE))
    return fail(cudaErrorStreamCaptureUnsupported, "a captured copy of pageable memory");
  return queue(stream, [=] { return memmove(to, from, size), 0; });
}
cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind kind) {
  if (auto error = cudaDeviceSynchronize()) return error;
  return cudaMemcpyAsync(to, from, size, kind, 0);
}
cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  return queue(stream, [=] { return memset(to, value, size), 0; });
}

// Streams and events

cudaError_t cudaDeviceSynchronize() {
  if (auto error = unless_capturing()) return error;
  synchronisations++, waiting++;
  for (int ms = 0; is_busy && ms < 5000; ms++) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  waiting--;
  return is_busy ? fail(cudaErrorTimeout, "no other thread ran during a wait") : cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaDeviceSynchronize(); }
cudaError_t cudaStreamQuery(cudaStream_t) { return unless_capturing(); }
cudaError_t cudaEventQuery(cudaEvent_t) { return unless_capturing(); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  return answer(least, 0), answer(greatest, -5);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
  return answer(stream, new Stream{device});
}
cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) { return answer(priority, 0); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }

using Clock = std::chrono::steady_clock;
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
  return answer(event, new Clock::time_point);
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  return answer((Clock::time_point *)event, Clock::now());
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
  auto elapsed = *(Clock::time_point *)end - *(Clock::time_point *)start;
  return answer(ms, std::chrono::duration<float, std::milli>(elapsed).count());
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete (Clock::time_point *)event, cudaSuccess; }

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  return std::swap(*mode, capture_mode), cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  return captures++, answer(&created(stream)->capture, new Graph);
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  answer(graph, capture_of(stream));
  return captures--, answer(&created(stream)->capture, nullptr);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  return answer(status, capture_of(stream) != nullptr);
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  return reply(status, capture_of(stream) != nullptr);
}
cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id, cudaGraph_t *graph,
#if CUDART_VERSION >= 13000
    const cudaGraphNode_t **, const cudaGraphEdgeData **, size_t *dependencies
#else
    const cudaGraphNode_t **, size_t *dependencies
#endif
) {
  answer(id, uintptr_t(capture_of(stream))), answer(graph, capture_of(stream));
  return answer(dependencies, 0), cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *count) {
  return answer(count, ((Graph *)graph)->nodes.size());
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long) {
  return answer(ready, graph);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  for (auto &work : ((Graph *)graph)->nodes)
    if (int error = work()) return cudaError_t(error);
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

// Kernels. ATen registers its own as it loads, but cannot launch them.

void **__cudaRegisterFatBinary(void *) { return new void *; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
int __cudaPushCallConfiguration() { return unsupported("one of ATen's own kernels"); }

CUresult cuModuleLoadData(CUmodule *module, const void *) { return reply(module, new Function{device}); }
CUresult cuModuleGetFunction(CUfunction *found, CUmodule module, const char *) { return reply(found, module); }
CUresult cuModuleUnload(CUmodule module) { return reply(&((Function *)module)->device, PAGEABLE); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction) {
  return reply(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuLaunchKernel(CUfunction handle, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned,
                        unsigned, unsigned, CUstream stream, void **parameters, void **) {
  Function *function = (Function *)handle;
  if (!has_context || function->device != device || (created(stream) && created(stream)->device != device))
    return CUresult(fail(cudaErrorInvalidResourceHandle, "a kernel or stream of another context"));
  std::vector<uint64_t> arguments;
  for (int size : function->parameter_sizes) memcpy(&arguments.emplace_back(), *parameters++, size);
  return CUresult(queue(stream, [=]() mutable {
    unsigned shape[] = {x, y, z, threads};
    return run_kernel(function, shape, arguments.data(), function->device, stream);
  }));
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, 1, 1,
                        c->sharedMemBytes, c->hStream, parameters, extra);
}

}  // extern "C"
