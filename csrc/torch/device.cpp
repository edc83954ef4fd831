#include "device.h"

#include <dlfcn.h>

#include <atomic>
#include <new>
#include <stdexcept>
#include <thread>

#include "settings.h"

namespace pe {
namespace {

std::atomic<const Backend*> cpu_backend, cuda_backend;

const Backend& backend_for(int32_t gpu_index, GpuKernels kernels) {
  if (gpu_index < 0) {
    const Backend* const backend = cpu_backend;
    return backend ? *backend : *settings().cpu_backend;
  }
  if (kernels == GpuKernels::kTriton) return *pe_triton_backend();
  if (const Backend* const backend = cuda_backend) return *backend;
  throw std::runtime_error(
      "pe_kernels has no CUDA kernels in this process: load every file of "
      "pe_kernels.library_paths(), from one install that was built with nvcc");
}

// Null unless that library is loaded and has it.
void* find_function(const char* file, const char* name) {
  void* const library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
  return library ? dlsym(library, name) : nullptr;
}

// Torch's library for ROCm has the same functions as that for CUDA.
void* find_gpu_function(const char* name) {
  for (const char* file : {"libtorch_cuda.so", "libtorch_hip.so"}) {
    if (void* const found = find_function(file, name)) return found;
  }
  throw std::runtime_error(std::string("pe_kernels could not find torch's ") + name);
}

#define PE_GPU_FUNCTION(name) reinterpret_cast<decltype(&name)>(find_gpu_function(#name))

// Lets this thread allocate and wait while another one captures a graph.
void relax_capture_mode() {
  void* exchange = find_function("libcuda.so.1", "cuThreadExchangeStreamCaptureMode");
  if (!exchange) exchange = find_function("libtorch_hip.so", "hipThreadExchangeStreamCaptureMode");
  int relaxed = 2;
  if (exchange) reinterpret_cast<int (*)(int*)>(exchange)(&relaxed);
}

}  // namespace

Device::Device(int32_t gpu_index, GpuKernels kernels)
    : backend(backend_for(gpu_index, kernels)), index(gpu_index) {
  if (index < 0) return;
  static const auto get_stream = PE_GPU_FUNCTION(aoti_torch_get_current_cuda_stream);
  DeviceGuardOpaque* guard = nullptr;
  check_status(aoti_torch_create_device_guard(index, &guard), "select the GPU");
  guard_.reset(guard);
  check_status(get_stream(index, &stream), "find the current CUDA stream");
}

Tensor Device::upload(const std::vector<uint32_t>& values, const Tensor& beside) const {
  static const auto enter_stream = PE_GPU_FUNCTION(aoti_torch_create_cuda_stream_guard);
  static const auto leave_stream = PE_GPU_FUNCTION(aoti_torch_delete_cuda_stream_guard);
  Tensor copy;
  std::string failure;
  // On another thread, since mode="reduce-overhead" reuses whatever this one allocates.
  std::thread([&] {
    CUDAStreamGuardOpaque* guard = nullptr;
    try {
      relax_capture_mode();
      check_status(enter_stream(stream, index, &guard), "select the CUDA stream");
      copy = beside.new_empty({static_cast<int64_t>(values.size())}, kInt32);
      copy.upload(values.data());
    } catch (const std::exception& error) {
      failure = error.what();
    }
    if (guard) leave_stream(guard);
  }).join();
  if (!failure.empty()) throw DeviceFailure(failure, index);
  return copy;
}

void Device::fail(int status) const {
  if (status == kNoMemory) throw std::bad_alloc();
  if (status == kBadId) throw std::out_of_range("ids must not change while a call reads them");
  throw std::runtime_error(std::string("a pe_kernels CUDA call failed: ") +
                           backend.gpu->describe_error(status));
}

PE_EXPORT int64_t pe_interface_checksum() { return PE_INTERFACE_CHECKSUM; }

PE_EXPORT void pe_set_cpu_backend(const Backend* backend) { cpu_backend = backend; }

PE_EXPORT void pe_set_cuda_backend(const Backend* backend, int64_t interface_checksum) {
  if (interface_checksum == PE_INTERFACE_CHECKSUM) cuda_backend = backend;
}

}  // namespace pe
