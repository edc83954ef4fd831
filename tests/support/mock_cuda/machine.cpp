#include "machine.h"

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

namespace mock {

Controls controls{0, 0, int64_t{1} << 36};
thread_local int current_device = -1;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

namespace {

struct Block {
  size_t bytes;
  int device;
};

struct State {
  std::recursive_mutex mutex;
  std::vector<Stream*> streams{new Stream{0}, new Stream{1}};  // the default ones come first
  std::map<const char*, Block> blocks;
  unsigned long long captures = 0;
};

// Never destroyed: torch calls CUDA while the process exits.
State& state() {
  static State& only = *new State;
  return only;
}

auto lock() { return std::unique_lock(state().mutex); }

cudaError_t fault() { return static_cast<cudaError_t>(controls.fault); }

cudaError_t refuse(cudaError_t error, const char* reason) {
  std::fprintf(stderr, "mock CUDA: %s\n", reason);
  return error;
}

// CUDA's rule for a call that may be unsafe while some stream is captured. A wait for the device is
// forbidden in every mode.
cudaError_t check_captures(const char* call, bool waits_for_device) {
  const auto held = lock();
  for (Stream* stream : state().streams) {
    Capture& capture = stream->capture;
    if (!capture.graph) continue;
    const bool is_own = capture.thread == std::this_thread::get_id();
    const bool is_strict = is_own ? capture.mode != cudaStreamCaptureModeRelaxed &&
                                        capture_mode != cudaStreamCaptureModeRelaxed
                                  : capture.mode == cudaStreamCaptureModeGlobal &&
                                        capture_mode == cudaStreamCaptureModeGlobal;
    if (is_strict || (waits_for_device && stream->device == current_device)) {
      capture.is_broken = true;
      return refuse(cudaErrorStreamCaptureUnsupported, call);
    }
  }
  return fault();
}

// Its addresses stay taken, so that a later use is a crash.
void* map(void* address, size_t bytes, int access) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  return mmap(address, bytes + 1, access, flags, -1, 0);
}

}  // namespace

int use_device() {
  if (current_device < 0) current_device = 0;
  controls.has_context[current_device] = true;
  return current_device;
}

Stream& find(void* handle) {
  if (!handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread) {
    const auto held = lock();
    return *state().streams[use_device()];
  }
  Stream& stream = *static_cast<Stream*>(handle);
  if (stream.is_destroyed) {
    refuse(cudaErrorInvalidResourceHandle, "a stream is used after it was destroyed");
    std::abort();
  }
  return stream;
}

Stream* new_stream() {
  const auto held = lock();
  return state().streams.emplace_back(new Stream{use_device()});
}

cudaError_t enqueue(Stream& stream, Work work) {
  const auto held = lock();
  if (fault()) return fault();
  if (!stream.capture.graph) {
    if (work && !controls.is_idle) stream.pending.push_back(std::move(work));
    return cudaSuccess;
  }
  if (stream.capture.is_broken) return cudaErrorStreamCaptureInvalidated;
  stream.capture.graph->push_back(std::move(work));
  return cudaSuccess;
}

cudaError_t launch(void* handle, dim3 grid, dim3 block, Work work) {
  Stream& stream = find(handle);
  if (stream.device != use_device()) {
    return refuse(cudaErrorInvalidResourceHandle, "a launch on another device's stream");
  }
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  if (!grid.x || !grid.y || grid.x > INT32_MAX || grid.y > 65535 || !threads || threads > 1024) {
    return refuse(cudaErrorInvalidConfiguration, "a launch with an illegal grid");
  }
  __atomic_add_fetch(&controls.launches, 1, __ATOMIC_RELAXED);
  return enqueue(stream, std::move(work));
}

cudaError_t finish(Stream& stream) {
  auto held = lock();
  while (!stream.pending.empty()) {
    const Work work = std::move(stream.pending.front());
    stream.pending.pop_front();
    held.unlock();  // the work may be Python's, and wait for the GIL
    if (const cudaError_t error = fault() ? fault() : work()) controls.fault = error;
    held.lock();
  }
  return fault();
}

cudaError_t wait_for(Stream& stream) {
  if (stream.capture.graph) {
    stream.capture.is_broken = true;
    return refuse(cudaErrorStreamCaptureUnsupported, "a wait for a stream that is captured");
  }
  if (const cudaError_t error = check_captures("a wait during a capture", false)) return error;
  return finish(stream);
}

cudaError_t wait_for_device() {
  ++controls.device_waits;
  const int device = use_device();
  if (const cudaError_t error = check_captures("a wait during a capture", true)) return error;
  const std::vector<Stream*> streams = (lock(), state().streams);
  for (Stream* stream : streams) {
    if (stream->device == device) finish(*stream);
  }
  return fault();
}

cudaError_t begin_capture(Stream& stream, cudaStreamCaptureMode mode) {
  const auto held = lock();
  stream.capture = {new Graph, mode, std::this_thread::get_id(), ++state().captures, false};
  return cudaSuccess;
}

cudaError_t end_capture(Stream& stream, Graph** graph) {
  const auto held = lock();
  const bool is_broken = stream.capture.is_broken;
  *graph = is_broken ? nullptr : stream.capture.graph;
  stream.capture = {};
  return is_broken ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t allocate(void** address, size_t bytes) {
  const int device = use_device();
  if (const cudaError_t error = check_captures("cudaMalloc during a capture", false)) return error;
  const auto held = lock();
  if (static_cast<int64_t>(bytes) > controls.free_bytes) return cudaErrorMemoryAllocation;
  *address = map(nullptr, bytes, PROT_READ | PROT_WRITE);
  if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
  state().blocks[static_cast<char*>(*address)] = {bytes, device};
  controls.free_bytes -= bytes;
  return cudaSuccess;
}

cudaError_t release(void* address) {
  use_device();
  if (!address) return cudaSuccess;
  if (const cudaError_t error = wait_for_device()) return error;
  const auto held = lock();
  const auto block = state().blocks.extract(static_cast<char*>(address));
  if (!block) return refuse(cudaErrorInvalidValue, "cudaFree of an unknown address");
  map(address, block.mapped().bytes, PROT_NONE);
  controls.free_bytes += block.mapped().bytes;
  return cudaSuccess;
}

int device_of(const void* address) {
  const auto held = lock();
  auto block = state().blocks.upper_bound(static_cast<const char*>(address));
  if (block == state().blocks.begin()) return -1;
  --block;
  return address < block->first + block->second.bytes ? block->second.device : -1;
}

int attribute(int which) {
  static const std::map<int, int>& values = *new std::map<int, int>{
      {cudaDevAttrComputeCapabilityMajor, 9},
      {cudaDevAttrMultiProcessorCount, 132},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrMaxBlocksPerMultiprocessor, 32},
      {cudaDevAttrMaxGridDimX, INT32_MAX},
      {cudaDevAttrMaxGridDimY, 65535},
      {cudaDevAttrMaxGridDimZ, 65535},
      {cudaDevAttrMaxRegistersPerBlock, 65536},
      {cudaDevAttrMaxRegistersPerMultiprocessor, 65536},
      {cudaDevAttrMaxSharedMemoryPerBlock, 49152},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, 232448},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 233472},
      {cudaDevAttrClockRate, 1000000},
      {cudaDevAttrMemoryClockRate, 1000000},
      {cudaDevAttrGlobalMemoryBusWidth, 5120},
  };
  const auto found = values.find(which);
  return found == values.end() ? 0 : found->second;
}

const char* describe(int error) {
  static const std::map<int, const char*>& texts = *new std::map<int, const char*>{
      {cudaSuccess, "no error"},
      {cudaErrorMemoryAllocation, "out of memory"},
      {cudaErrorInvalidConfiguration, "invalid configuration argument"},
      {cudaErrorInvalidResourceHandle, "invalid resource handle"},
      {cudaErrorAssert, "device-side assert triggered"},
      {cudaErrorMisalignedAddress, "misaligned address"},
      {cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing"},
      {cudaErrorStreamCaptureInvalidated,
       "operation failed due to a previous error during capture"},
  };
  const auto found = texts.find(error);
  return found == texts.end() ? "an error of the mock" : found->second;
}

// For the tests

MOCK_EXPORT Controls* mock_controls() { return &controls; }
MOCK_EXPORT const char* mock_describe(int error) { return describe(error); }
MOCK_EXPORT int mock_finish(void* stream) { return finish(find(stream)); }

// Queues function(key). It counts as a launch if it has a grid.
MOCK_EXPORT int mock_enqueue(void* stream, int64_t grid, int (*function)(int64_t), int64_t key) {
  const Work work = [=] { return static_cast<cudaError_t>(function(key)); };
  return grid < 0 ? enqueue(find(stream), work) : launch(stream, dim3(grid), dim3(1), work);
}

// For the CUDA kernels that are compiled for the host.
MOCK_EXPORT int mock_launch(void* stream, uint32_t grid_x, uint32_t grid_y, uint32_t threads,
                            const std::function<int()>& kernel) {
  const auto work = [=] { return static_cast<cudaError_t>(kernel()); };
  return launch(stream, dim3(grid_x, grid_y), dim3(threads), controls.is_idle ? Work() : work);
}

}  // namespace mock
