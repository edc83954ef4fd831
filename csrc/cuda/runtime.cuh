// What the ops ask of CUDA's runtime, apart from launches.
#pragma once

#include "slices.cuh"

namespace pe {

static inline bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status);
  return status != cudaStreamCaptureStatusNone;
}

// Any call that reaches the device reports one. This one does not wait, and a capture allows it.
static inline int fault() {
  size_t free, total;
  return cudaMemGetInfo(&free, &total);
}

static inline const char* describe_error(int status) {
  return cudaGetErrorString(static_cast<cudaError_t>(status));
}

}  // namespace pe
