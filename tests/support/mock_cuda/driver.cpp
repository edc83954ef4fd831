// The part of CUDA's driver that Triton's launcher and torch use. Its kernels do nothing.

#include <cuda.h>

#include <utility>

#include "machine.h"

using namespace mock;

namespace {

// A context, a module and a function are each only the number of their device, plus one.
template <class Handle>
CUresult give_handle(Handle* handle, int device) {
  *handle = reinterpret_cast<Handle>(intptr_t{device} + 1);
  return CUDA_SUCCESS;
}

int device_of_handle(const void* handle) { return reinterpret_cast<intptr_t>(handle) - 1; }

template <class T, class Value>
CUresult give(T* to, Value value) {
  *to = (T)value;
  return CUDA_SUCCESS;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult error, const char** text) { return give(text, describe(error)); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }
CUresult cuDeviceGetCount(int* count) { return give(count, kDevices); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return give(value, attribute(which));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0;
  return give(is_active, controls.has_context[device]);
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  controls.has_context[device] = true;
  return give_handle(context, device);
}
CUresult cuCtxGetCurrent(CUcontext* context) { return give_handle(context, current_device); }
CUresult cuCtxSetCurrent(CUcontext context) {
  return give(&current_device, device_of_handle(context));
}
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, use_device()); }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return give(mode, std::exchange(capture_mode, cudaStreamCaptureMode(*mode)));
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return give(stream, new_stream()); }
CUresult cuStreamSynchronize(CUstream stream) { return CUresult(wait_for(find(stream))); }
CUresult cuStreamDestroy(CUstream stream) { return give(&find(stream).is_destroyed, true); }

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  if (device_of(reinterpret_cast<void*>(address)) < 0) return CUDA_ERROR_INVALID_VALUE;
  return give(static_cast<CUdeviceptr*>(value), address);
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return give_handle(module, use_device());
}
CUresult cuModuleLoad(CUmodule* module, const char*) { return give_handle(module, use_device()); }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return give(function, module);
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return give(value, 1024);
  return give(value, which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                        CUstream stream, void**, void**) {
  if (device_of_handle(function) != current_device) return CUDA_ERROR_INVALID_HANDLE;
  const dim3 grid(grid_x, grid_y, grid_z), block(block_x, block_y, block_z);
  return CUresult(launch(stream, grid, block, nullptr));
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments,
                          void** extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, arguments, extra);
}

// Triton links to these, and our kernels have no use for them.
CUresult cuCtxGetLimit(size_t*, CUlimit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_ERROR_NOT_SUPPORTED; }

}  // extern "C"
#pragma GCC visibility pop
