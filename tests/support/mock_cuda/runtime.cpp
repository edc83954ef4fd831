// The part of CUDA's runtime that torch uses. Any other function is left to the real runtime, which
// fails for want of a driver. Kernels that nvcc has compiled are launched, and do nothing.

#include <dlfcn.h>

#include <chrono>
#include <cstring>
#include <string>
#include <utility>

#include "machine.h"

using namespace mock;

namespace {

thread_local cudaError_t last_error;

cudaError_t result(cudaError_t error = static_cast<cudaError_t>(controls.fault)) {
  if (error) last_error = error;
  return error;
}

template <class T, class Value>
cudaError_t give(T* to, Value value) {
  if (to) *to = (T)value;
  return cudaSuccess;
}

struct Event {
  Stream* stream = nullptr;
  std::chrono::steady_clock::time_point recorded;
};

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

cudaError_t reach(cudaEvent_t handle) {
  Stream* const stream = event_of(handle).stream;
  return stream ? result(finish(*stream)) : result();
}

thread_local struct {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
} configuration;

int unsupported() { return cudaErrorNotSupported; }

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Errors and devices

cudaError_t cudaGetLastError() { return result(), std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return result(), last_error; }
const char* cudaGetErrorString(cudaError_t error) { return describe(error); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return give(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return give(device, std::max(current_device, 0)); }
cudaError_t cudaDeviceSynchronize() { return result(wait_for_device()); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, false); }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return result(cudaErrorInvalidDevice);
  current_device = device;
  use_device();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return give(value, attribute(which));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  *p = {"Mock CUDA device"};
  p->totalGlobalMem = size_t{1} << 36;
  p->l2CacheSize = 1 << 20;
  p->major = attribute(cudaDevAttrComputeCapabilityMajor);
  p->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p->warpSize = attribute(cudaDevAttrWarpSize);
  p->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  p->maxThreadsDim[0] = p->maxThreadsDim[1] = p->maxThreadsPerBlock;
  p->maxThreadsDim[2] = 64;
  p->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  for (int d = 0; d < 3; ++d) p->maxGridSize[d] = attribute(cudaDevAttrMaxGridDimX + d);
  p->regsPerMultiprocessor = p->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  p->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  return cudaSuccess;
}

// Torch asks for many of the driver's functions at once, and calls few.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  void* const found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(unsupported);
  return give(status, cudaDriverEntryPointSuccess);
}

// Memory

cudaError_t cudaMalloc(void** address, size_t bytes) { return result(allocate(address, bytes)); }
cudaError_t cudaFree(void* address) { return result(release(address)); }
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return give(address, std::calloc(bytes, 1));
}
cudaError_t cudaFreeHost(void* address) { return std::free(address), cudaSuccess; }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  use_device();
  *free = controls.free_bytes;
  *total = size_t{1} << 36;
  return result();
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  const int device = device_of(address);
  *found = {};
  if (device >= 0) *found = {cudaMemoryTypeDevice, device, const_cast<void*>(address)};
  return cudaSuccess;
}

// The host's memory counts as pageable: it is read at once, and writing it waits for the stream.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t handle) {
  Stream& stream = find(handle);
  Work copy = [=] { return std::memmove(to, from, bytes), cudaSuccess; };
  if (device_of(from) < 0) {
    copy = [=, staged = std::string(static_cast<const char*>(from), bytes)] {
      return std::memcpy(to, staged.data(), bytes), cudaSuccess;
    };
  }
  if (const cudaError_t error = enqueue(stream, copy)) return result(error);
  return device_of(to) < 0 ? result(finish(stream)) : cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return result(enqueue(find(stream), [=] { return std::memset(to, value, bytes), cudaSuccess; }));
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return give(least, 0), give(greatest, -3);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return give(stream, new_stream());
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return result(wait_for(find(stream))); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return result(finish(find(stream))); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t event, unsigned) { return reach(event); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return give(event, new Event);
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete &event_of(event), cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t event) { return reach(event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return reach(event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event_of(event) = {&find(stream), std::chrono::steady_clock::now()};
  return result();
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

// The host's time between the two records. It says nothing of a device.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto elapsed = event_of(end).recorded - event_of(start).recorded;
  return give(milliseconds, std::chrono::duration<float, std::milli>(elapsed).count());
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return give(mode, std::exchange(capture_mode, *mode));
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return result(begin_capture(find(stream), mode));
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return result(end_capture(find(stream), reinterpret_cast<Graph**>(graph)));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const Capture& capture = find(stream).capture;
  return give(status, !capture.graph      ? cudaStreamCaptureStatusNone
                      : capture.is_broken ? cudaStreamCaptureStatusInvalidated
                                          : cudaStreamCaptureStatusActive);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  const Capture& capture = find(stream).capture;
  give(id, capture.id), give(graph, capture.graph);
  give(nodes, nullptr), give(edges, nullptr), give(count, 0);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return give(count, reinterpret_cast<Graph*>(graph)->size());
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  return give(ready, new Graph(*reinterpret_cast<Graph*>(graph)));
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(ready, graph, flags);
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return delete reinterpret_cast<Graph*>(graph), cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  return delete reinterpret_cast<Graph*>(ready), cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  for (const Work& work : *reinterpret_cast<Graph*>(ready)) enqueue(find(stream), work);
  return result();
}

// Launches, and what nvcc's code calls for them

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t,
                             cudaStream_t stream) {
  return result(launch(stream, grid, block, nullptr));
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return give(kernel, stub); }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  configuration = {grid, block, shared_bytes, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  return give(stream, configuration.stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  use_device();
  *found = {};
  found->ptxVersion = found->binaryVersion = 10 * attribute(cudaDevAttrComputeCapabilityMajor);
  found->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return give(blocks, 4);
}

}  // extern "C"
#pragma GCC visibility pop
