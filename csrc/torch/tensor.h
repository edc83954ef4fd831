// A torch tensor of up to four dims, and the checks of one.
//
// A failed check throws std::invalid_argument.
#pragma once

#include <array>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>

#include "../common.h"
#include "stable_abi.h"

namespace pe {

constexpr int kMaxDims = 4;
using Dims = std::array<int64_t, kMaxDims>;

// Throws std::runtime_error if a function of the stable ABI has failed.
void check_status(int32_t status, const char* what);

// Torch has failed at some work on a device. Its stable ABI does not say why, so the message names
// the likely cause, which a fault of the GPU overrules.
struct DeviceFailure : std::runtime_error {
  DeviceFailure(const std::string& message, int32_t gpu_index)
      : std::runtime_error(message), gpu_index(gpu_index) {}
  int32_t gpu_index;  // -1 for the CPU
};

// kAbsent for a dtype that no kernel reads.
Type type_of(int32_t dtype);
int32_t dtype_of(Type type);
static inline bool is_kernel_float(Type type) {
  return type == kFloat32 || type == kBfloat16 || type == kFloat16;
}

// Python knows a refusal by these first words, since its type there depends on the torch.
constexpr char kRefusal[] = "pe_kernels refuses the call: ";

[[noreturn]] void refuse(const std::string& message);

// A default one stands for None, and has null data.
class Tensor {
 public:
  Tensor() = default;
  Tensor(AtenTensorOpaque* owned, const char* name) noexcept;

  explicit operator bool() const { return handle_ != nullptr; }
  AtenTensorOpaque* handle() const { return handle_.get(); }
  StableIValue release() { return reinterpret_cast<StableIValue>(handle_.release()); }

  int64_t width() const { return sizes[dim - 1]; }
  int64_t numel() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }
  int64_t span() const;  // the elements from its first to its last, if it has any
  int64_t itemsize() const;
  std::string shape() const;
  bool is_cpu() const;
  int32_t gpu_index() const { return is_cpu() ? -1 : device_index; }
  bool is_integer() const;
  bool has_shape(std::initializer_list<int64_t> shape) const;
  bool has_shape_of(const Tensor& other) const { return dim == other.dim && sizes == other.sizes; }
  bool has_dense_channels() const { return strides[dim - 1] == 1 || width() == 1; }
  // Whether it is dense with its dims in this order, outermost first.
  bool is_dense_in(const Dims& order) const;
  // Its dims, outermost first, with the channels last. Broadcast and unit dims keep their place.
  Dims memory_order() const;

  const void* data() const;
  void* mutable_data() const;

  // Throws "<name> must <allowed>, got <this tensor>".
  void require(bool condition, const char* allowed) const {
    if (!condition) refuse(allowed);
  }
  [[noreturn]] void refuse(const std::string& allowed) const;
  // That it has at most four dims, is on the device of `first`, and has its memory. Every tensor
  // passes this before anything else is read of it.
  void check(const Tensor& first) const;

  // For work on its device that needed memory, and has failed.
  [[noreturn]] void out_of_memory(const std::string& work) const;

  // New tensors on its device.
  Tensor new_empty(int64_t dim, const Dims& sizes, const Dims& order, int32_t dtype) const;
  Tensor new_empty(std::initializer_list<int64_t> shape, Type type) const;
  Tensor empty_like() const { return new_empty(dim, sizes, memory_order(), dtype); }
  Dims strides_of_empty_like() const;
  Tensor view(int64_t dim, const Dims& sizes, const Dims& strides, int64_t offset = 0) const;
  void zero() const;
  // Fills it from the host, on the current stream, and waits for that. It must be dense.
  void upload(const void* values) const;

  // Each of these replaces it with a copy, if the kernels cannot read it as it is.
  void make_channels_dense();
  void make_contiguous();
  void widen();  // to 32 bits, for positions and offsets

  const char* name = "";
  int64_t dim = 0;
  Dims sizes{1, 1, 1, 1}, strides{};  // a stride is 0 where the size is 1
  Type type = kAbsent;
  int32_t dtype = 0, device_type = 0, device_index = 0;

 private:
  struct Delete {
    void operator()(AtenTensorOpaque* handle) const { aoti_torch_delete_tensor_object(handle); }
  };

  Tensor copy(const Dims& order, int32_t dtype) const;
  void check_work(int32_t status, const char* work) const;

  std::unique_ptr<AtenTensorOpaque, Delete> handle_;
};

constexpr Dims kRowMajor{0, 1, 2, 3};

}  // namespace pe
