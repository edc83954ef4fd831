// Where a call runs: its backend, and on a GPU its device and stream.
#pragma once

#include "tensor.h"

namespace pe {

// Makes a GPU current while it lives. A negative index is the CPU's, and does nothing.
class DeviceGuard {
 public:
  explicit DeviceGuard(int32_t index)
      : status(index < 0 ? 0 : aoti_torch_create_device_guard(index, &guard_)) {}
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (guard_) aoti_torch_delete_device_guard(guard_);
  }

 private:
  DeviceGuardOpaque* guard_ = nullptr;

 public:
  const int32_t status;
};

class Device {
 public:
  explicit Device(const Tensor& x);

  // Throws for a kernel's status, unless that is kOk.
  void check(int status) const {
    if (status) fail(status);
  }

  const Backend& backend;
  const int32_t index;
  void* stream = nullptr;

 private:
  [[noreturn]] void fail(int status) const;

  const DeviceGuard guard_;
};

}  // namespace pe
