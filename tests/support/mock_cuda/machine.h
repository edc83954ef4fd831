// The machine behind the mock: two GPUs whose memory is the host's, their streams, and capture.
//
// Work on a stream is done as late as CUDA allows: when the host, or another stream, waits for it.
// So work on the wrong stream, or memory that is freed too early, gives wrong values.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#define MOCK_EXPORT extern "C" __attribute__((visibility("default")))

namespace mock {

constexpr int kDevices = 2;

// An error leaves the machine unusable, as a device-side assert does.
using Work = std::function<cudaError_t()>;
using Graph = std::vector<Work>;

struct Capture {
  Graph* graph = nullptr;  // null unless one is under way
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  unsigned long long id;
  bool is_broken;
};

struct Stream {
  int device;
  std::deque<Work> pending;
  Capture capture;
  bool is_destroyed = false;
};

// Which __init__.py reads and sets.
struct Controls {
  int64_t launches;
  int64_t device_waits;  // of the host, for a whole device
  int64_t free_bytes;    // of both devices together
  int64_t fault;         // the error that has left the machine unusable, or 0
  int64_t is_idle;       // launches are checked and counted, and do nothing
  int64_t has_context[kDevices];
};
extern Controls controls;

// Of the calling thread.
extern thread_local int current_device;  // -1 until it has a context
extern thread_local cudaStreamCaptureMode capture_mode;
int use_device();  // gives the thread a context, as most calls of the runtime do

// Null is the current device's default stream. It aborts for one that has been destroyed.
Stream& find(void* handle);
Stream* new_stream();

cudaError_t enqueue(Stream& stream, Work work);
cudaError_t launch(void* stream, dim3 grid, dim3 block, Work work);
cudaError_t finish(Stream& stream);  // does its pending work
cudaError_t wait_for(Stream& stream);
cudaError_t wait_for_device();

cudaError_t begin_capture(Stream& stream, cudaStreamCaptureMode mode);
cudaError_t end_capture(Stream& stream, Graph** graph);

cudaError_t allocate(void** address, size_t bytes);
cudaError_t release(void* address);
int device_of(const void* address);  // -1 for the host's own memory

int attribute(int which);  // of an H100
const char* describe(int error);

}  // namespace mock
