// Where a call runs: its backend, and on a GPU its device and stream.
#pragma once

#include <vector>

#include "ops.h"
#include "tensor.h"

namespace pe {

// Makes a GPU current while it lives. A negative index is the CPU's.
class Device {
 public:
  Device(int32_t gpu_index, GpuKernels kernels);
  Device(const Tensor& x, GpuKernels kernels) : Device(x.gpu_index(), kernels) {}

  // Throws for a kernel's status, unless that is kOk.
  void check(int status) const {
    if (status) fail(status);
  }

  // The default stream cannot be captured.
  bool is_capturing() const { return stream && backend.gpu->is_capturing(stream); }

  // A copy of `values` on the GPU of `beside`, which is this one. It is whole on return. It belongs
  // to the stream, so it may be freed at any time if no other stream reads it.
  Tensor upload(const std::vector<uint32_t>& values, const Tensor& beside) const;

  const Backend& backend;
  const int32_t index;
  void* stream = nullptr;

 private:
  struct Restore {
    void operator()(DeviceGuardOpaque* guard) const { aoti_torch_delete_device_guard(guard); }
  };

  [[noreturn]] void fail(int status) const;

  std::unique_ptr<DeviceGuardOpaque, Restore> guard_;
};

}  // namespace pe
