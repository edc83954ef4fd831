#include "device.h"

#include <dlfcn.h>

#include <atomic>
#include <new>
#include <stdexcept>

#include "settings.h"

namespace pe {
namespace {

std::atomic<const Backend*> cpu_backend, cuda_backend;

const Backend& backend_for(const Tensor& x) {
  if (const Backend* const backend = x.is_cpu() ? cpu_backend : cuda_backend) return *backend;
  if (x.is_cpu()) return *settings().cpu_backend;
  throw std::runtime_error(
      "pe_kernels has no CUDA kernels in this process: load every file of "
      "pe_kernels.library_paths(), from one install that was built with nvcc");
}

void* current_stream(int32_t device_index) {
  static const auto get = [] {
    void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* const found = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    return reinterpret_cast<decltype(&aoti_torch_get_current_cuda_stream)>(found);
  }();
  void* stream = nullptr;
  check_status(!get || get(device_index, &stream), "find the current CUDA stream");
  return stream;
}

}  // namespace

Device::Device(const Tensor& x)
    : backend(backend_for(x)), index(x.is_cpu() ? -1 : x.device_index), guard_(index) {
  check_status(guard_.status, "select the GPU");
  if (index >= 0) stream = current_stream(index);
}

void Device::fail(int status) const {
  if (status == kNoMemory) throw std::bad_alloc();
  throw std::runtime_error(std::string("a pe_kernels CUDA call failed: ") +
                           backend.gpu->describe_error(status));
}

PE_EXPORT int64_t pe_interface_checksum() { return PE_INTERFACE_CHECKSUM; }

PE_EXPORT void pe_set_cpu_backend(const Backend* backend) { cpu_backend = backend; }

PE_EXPORT void pe_set_cuda_backend(const Backend* backend, int64_t interface_checksum) {
  if (interface_checksum == PE_INTERFACE_CHECKSUM) cuda_backend = backend;
}

}  // namespace pe
