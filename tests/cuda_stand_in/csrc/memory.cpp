// Device and pinned memory, both of which are the host's, and copies.
#include <sys/mman.h>

#include <cstring>
#include <vector>

#include "stand_in.h"

namespace stand_in {

std::map<uintptr_t, Allocation>& allocations = *new std::map<uintptr_t, Allocation>;

int place_of(const void* pointer) {
  auto after = allocations.upper_bound(uintptr_t(pointer));
  if (after == allocations.begin()) {
    return PAGEABLE;
  }
  auto [begin, allocation] = *std::prev(after);
  return uintptr_t(pointer) < begin + allocation.size ? allocation.place : PAGEABLE;
}

namespace {

cudaError_t allocate(void** pointer, size_t size, int place) {
  std::lock_guard guard(mutex);
  has_context = true;
  if (cudaError_t error = check_unsafe_call("memory was allocated during a capture")) {
    return error;
  }
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*pointer == MAP_FAILED) {
    return fail(cudaErrorMemoryAllocation, "out of memory");
  }
  allocations[uintptr_t(*pointer)] = {size, place};
  return cudaSuccess;
}

// As in CUDA, this first waits for every device that could be using the memory.
cudaError_t release(void* pointer) {
  std::lock_guard guard(mutex);
  has_context = true;
  auto found = allocations.find(uintptr_t(pointer));
  if (found == allocations.end()) {
    return cudaSuccess;
  }
  if (cudaError_t error = check_unsafe_call("memory was freed during a capture")) {
    return error;
  }
  auto [size, place] = found->second;
  for (int device = 0; device < DEVICES; device++) {
    if (place == device || place == PINNED) {
      drain(device);
    }
  }
  munmap(pointer, size);
  allocations.erase(found);
  return cudaSuccess;
}

// Pageable memory is read at the call, since the caller may reuse it as soon as that returns.
Work copy_of(void* to, const void* from, size_t size) {
  if (place_of(from) == PAGEABLE) {
    auto bytes = static_cast<const char*>(from);
    return [to, staged = std::vector<char>(bytes, bytes + size)] {
      memcpy(to, staged.data(), staged.size());
      return cudaSuccess;
    };
  }
  return [=] {
    memmove(to, from, size);
    return cudaSuccess;
  };
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return allocate(pointer, size, current_device);
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return allocate(pointer, size, PINNED);
}

cudaError_t cudaFree(void* pointer) { return release(pointer); }

cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  std::lock_guard guard(mutex);
  int place = place_of(pointer);
  *attributes = {};
  if (place == PAGEABLE) {
    attributes->type = cudaMemoryTypeUnregistered;
  } else if (place == PINNED) {
    attributes->type = cudaMemoryTypeHost;
  } else {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = place;
  }
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  std::lock_guard guard(mutex);
  if (place_of(reinterpret_cast<void*>(pointer)) == PAGEABLE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return CUresult(give(static_cast<CUdeviceptr*>(value), pointer));
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t handle) {
  std::lock_guard guard(mutex);
  has_context = true;
  Stream& stream = stream_of(handle);
  if (stream.capture && (place_of(to) == PAGEABLE || place_of(from) == PAGEABLE)) {
    return invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported,
                      "a copy of pageable memory was captured");
  }
  if (cudaError_t error = enqueue(stream, copy_of(to, from, size))) {
    return error;
  }
  return place_of(to) == PAGEABLE ? finish(stream) : cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  if (cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr)) {
    return error;
  }
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t handle) {
  std::lock_guard guard(mutex);
  return enqueue(stream_of(handle), [=] {
    memset(to, value, size);
    return cudaSuccess;
  });
}

}  // extern "C"
}  // namespace stand_in
