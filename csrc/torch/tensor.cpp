#include "tensor.h"

#include <algorithm>

namespace pe {
namespace {

struct DType {
  int32_t code;
  const char* name;
  Type type;
  int64_t itemsize;
  bool is_integer;
};

const DType kDTypes[] = {
    {aoti_torch_dtype_float32(), "float32", kFloat32, 4, false},
    {aoti_torch_dtype_bfloat16(), "bfloat16", kBfloat16, 2, false},
    {aoti_torch_dtype_int64(), "int64", kInt64, 8, true},
    {aoti_torch_dtype_float16(), "float16", kFloat16, 2, false},
    {aoti_torch_dtype_int32(), "int32", kInt32, 4, true},
    {aoti_torch_dtype_float64(), "float64", kFloat64, 8, false},
    {aoti_torch_dtype_int16(), "int16", kAbsent, 2, true},
    {aoti_torch_dtype_int8(), "int8", kAbsent, 1, true},
    {aoti_torch_dtype_uint8(), "uint8", kAbsent, 1, true},
};
const DType kOtherDType{-1, "an unsupported dtype", kAbsent, 1, false};
const int32_t kCpu = aoti_torch_device_type_cpu();

const DType& describe(int32_t code) {
  for (const DType& each : kDTypes) {
    if (each.code == code) return each;
  }
  return kOtherDType;
}

Dims dense_strides(int64_t dim, const Dims& sizes, const Dims& order) {
  Dims strides{};
  uint64_t count = 1;  // may wrap, for sizes that torch then refuses
  for (int64_t place = dim - 1; place >= 0; --place) {
    strides[order[place]] = count;
    count *= max(sizes[order[place]], 1);
  }
  return strides;
}

std::string joined(const Dims& values, int64_t count) {
  std::string text = "(";
  for (int64_t d = 0; d < count; ++d) text += (d ? ", " : "") + std::to_string(values[d]);
  return text + (count == 1 ? ",)" : ")");
}

}  // namespace

void check_status(int32_t status, const char* what) {
  if (status) throw std::runtime_error(std::string("pe_kernels could not ") + what);
}

Type type_of(int32_t dtype) { return describe(dtype).type; }

int32_t dtype_of(Type type) {
  for (const DType& each : kDTypes) {
    if (each.type == type) return each.code;
  }
  return kOtherDType.code;
}

void refuse(const std::string& message) { throw std::invalid_argument(kRefusal + message); }

Tensor::Tensor(AtenTensorOpaque* owned, const char* name) noexcept : name(name), handle_(owned) {
  int64_t *own_sizes, *own_strides;
  if (aoti_torch_get_dim(owned, &dim) || aoti_torch_get_sizes(owned, &own_sizes) ||
      aoti_torch_get_strides(owned, &own_strides) || aoti_torch_get_dtype(owned, &dtype) ||
      aoti_torch_get_device_type(owned, &device_type) ||
      aoti_torch_get_device_index(owned, &device_index)) {
    dim = -1;  // which `check` refuses
  }
  for (int64_t d = 0; d < min(dim, kMaxDims); ++d) {
    sizes[d] = own_sizes[d];
    strides[d] = sizes[d] == 1 ? 0 : own_strides[d];
  }
  type = type_of(dtype);
}

int64_t Tensor::itemsize() const { return describe(dtype).itemsize; }
std::string Tensor::shape() const { return joined(sizes, dim); }
bool Tensor::is_cpu() const { return device_type == kCpu; }
bool Tensor::is_integer() const { return describe(dtype).is_integer; }

int64_t Tensor::span() const {
  int64_t last = 0;
  for (int64_t d = 0; d < dim; ++d) last += (sizes[d] - 1) * strides[d];
  return last + 1;
}

bool Tensor::has_shape(std::initializer_list<int64_t> shape) const {
  return std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.begin() + dim);
}

bool Tensor::is_dense_in(const Dims& order) const {
  int64_t stride = 1;
  for (int64_t place = dim - 1; place >= 0; stride *= sizes[order[place--]]) {
    if (sizes[order[place]] != 1 && strides[order[place]] != stride) return numel() == 0;
  }
  return true;
}

Dims Tensor::memory_order() const {
  Dims order = kRowMajor, movable{};
  if (numel() == 0) return order;
  int count = 0;
  for (int64_t d = 0; d < dim - 1; ++d) {
    if (strides[d] != 0) movable[count++] = d;
  }
  for (int i = 1; i < count; ++i) {  // a stable insertion sort, among the movable places
    for (int j = i; j > 0 && strides[order[movable[j]]] > strides[order[movable[j - 1]]]; --j) {
      std::swap(order[movable[j]], order[movable[j - 1]]);
    }
  }
  return order;
}

const void* Tensor::data() const {
  const void* address = nullptr;
  if (*this) check_status(torch_get_const_data_ptr(handle(), &address), "read a tensor");
  return address;
}

void* Tensor::mutable_data() const {
  void* address = nullptr;
  if (*this) check_status(torch_get_mutable_data_ptr(handle(), &address), "write to a tensor");
  return address;
}

void Tensor::refuse(const std::string& allowed) const {
  pe::refuse(std::string(name) + " must " + allowed + ", got shape " + shape() + ", strides " +
             joined(strides, dim) + " and " + describe(dtype).name + " on " +
             (is_cpu() ? "the CPU" : "device " + std::to_string(device_index)));
}

void Tensor::check(const Tensor& first) const {
  if (!*this) return;
  if (dim < 0) pe::refuse(std::string(name) + " must be a dense tensor");
  if (dim > kMaxDims) {
    pe::refuse(std::string(name) + " must have at most 4 dims, got " + std::to_string(dim));
  }
  require(device_type == first.device_type && device_index == first.device_index,
          "be on the device of the input");
  if (numel() == 0) return;
  int64_t offset = 0, held = 0;
  check_status(aoti_torch_get_storage_offset(handle(), &offset), "read a tensor");
  check_status(aoti_torch_get_storage_size(handle(), &held), "read a tensor");
  if (const int64_t needed = (offset + span()) * itemsize(); held < needed) {
    throw std::runtime_error(
        std::string(name) + " must have its data allocated, got a storage of " +
        std::to_string(held) + " bytes where its shape " + shape() + " needs " +
        std::to_string(needed) + ". FSDP frees a weight outside its module's forward");
  }
}

void Tensor::out_of_memory(const std::string& work) const {
  // Tools that search for a batch size look for these words.
  const char* const cause = is_cpu() ? "CPU out of memory." : "CUDA out of memory.";
  throw DeviceFailure(cause + (" pe_kernels could not " + work), gpu_index());
}

void Tensor::check_work(int32_t status, const char* work) const {
  if (status) throw DeviceFailure(std::string("pe_kernels could not ") + work, gpu_index());
}

Tensor Tensor::new_empty(int64_t dim, const Dims& sizes, const Dims& order, int32_t dtype) const {
  const Dims strides = dense_strides(dim, sizes, order);
  AtenTensorOpaque* made;
  if (aoti_torch_empty_strided(dim, sizes.data(), strides.data(), dtype, device_type, device_index,
                               &made)) {
    out_of_memory("allocate " + joined(sizes, dim));
  }
  return {made, "a new tensor"};
}

Tensor Tensor::new_empty(std::initializer_list<int64_t> shape, Type type) const {
  Dims sizes{};
  std::copy(shape.begin(), shape.end(), sizes.begin());
  return new_empty(shape.size(), sizes, kRowMajor, dtype_of(type));
}

Dims Tensor::strides_of_empty_like() const {
  Dims dense = dense_strides(dim, sizes, memory_order());
  for (int64_t d = 0; d < dim; ++d) {
    if (sizes[d] == 1) dense[d] = 0;
  }
  return dense;
}

Tensor Tensor::view(int64_t dim, const Dims& sizes, const Dims& strides, int64_t offset) const {
  AtenTensorOpaque* made;
  check_status(
      aoti_torch__reinterpret_tensor(handle(), dim, sizes.data(), strides.data(), offset, &made),
      "view a tensor");
  return {made, name};
}

void Tensor::zero() const { check_work(aoti_torch_zero_(handle()), "clear a tensor"); }

void Tensor::upload(const void* values) const {
  Tensor on_cpu;
  on_cpu.device_type = kCpu;
  const Tensor staged = on_cpu.new_empty(dim, sizes, kRowMajor, dtype);
  std::copy_n(static_cast<const char*>(values), numel() * itemsize(),
              static_cast<char*>(staged.mutable_data()));
  check_work(aoti_torch_copy_(handle(), staged.handle(), false), "copy a tensor to the GPU");
}

Tensor Tensor::copy(const Dims& order, int32_t dtype) const {
  Tensor copied = new_empty(dim, sizes, order, dtype);
  check_work(aoti_torch_copy_(copied.handle(), handle(), false), "copy a tensor");
  copied.name = name;
  return copied;
}

void Tensor::make_channels_dense() {
  if (!*this || has_dense_channels() || numel() == 0) return;
  // Broadcast dims stay broadcast.
  Dims distinct = sizes;
  for (int64_t d = 0; d < dim - 1; ++d) {
    if (strides[d] == 0) distinct[d] = 1;
  }
  Tensor copied = view(dim, distinct, strides).copy(memory_order(), dtype);
  copied.sizes = sizes;
  *this = std::move(copied);
}

void Tensor::make_contiguous() {
  if (*this && !is_dense_in(kRowMajor)) *this = copy(kRowMajor, dtype);
}

void Tensor::widen() {
  if (*this && itemsize() < 4) *this = copy(kRowMajor, dtype_of(is_integer() ? kInt32 : kFloat32));
}

}  // namespace pe
