// The functions of LibTorch's stable C ABI that the ops use, as of torch 2.11.
//
// Declaring them here keeps torch out of the build. A test compiles this file beside torch's own
// headers. An int32_t result is 0 for success, unless it is a constant's value.
#pragma once

#include <cstddef>
#include <cstdint>

struct AtenTensorOpaque;
struct CUDAStreamGuardOpaque;
struct DeviceGuardOpaque;
struct StableListOpaque;
struct StringOpaque;
class TorchLibraryOpaque;

// An argument or a result of an op. Whoever receives one owns what it points to.
using StableIValue = uint64_t;

namespace pe {
constexpr uint64_t kTargetVersion = uint64_t{2} << 56 | uint64_t{11} << 48;
}

#pragma GCC visibility push(default)
extern "C" {

int32_t aoti_torch_device_type_cpu();
int32_t aoti_torch_dtype_float16();
int32_t aoti_torch_dtype_bfloat16();
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_dtype_float64();
int32_t aoti_torch_dtype_uint8();
int32_t aoti_torch_dtype_int8();
int32_t aoti_torch_dtype_int16();
int32_t aoti_torch_dtype_int32();
int32_t aoti_torch_dtype_int64();

int32_t aoti_torch_get_dim(AtenTensorOpaque*, int64_t*);
int32_t aoti_torch_get_sizes(AtenTensorOpaque*, int64_t**);
int32_t aoti_torch_get_strides(AtenTensorOpaque*, int64_t**);
int32_t aoti_torch_get_dtype(AtenTensorOpaque*, int32_t*);
int32_t aoti_torch_get_device_type(AtenTensorOpaque*, int32_t*);
int32_t aoti_torch_get_device_index(AtenTensorOpaque*, int32_t*);
int32_t aoti_torch_get_storage_offset(AtenTensorOpaque*, int64_t*);
int32_t aoti_torch_get_storage_size(AtenTensorOpaque*, int64_t* bytes);
int32_t torch_get_const_data_ptr(AtenTensorOpaque*, const void**);
int32_t torch_get_mutable_data_ptr(AtenTensorOpaque*, void**);

int32_t aoti_torch_empty_strided(int64_t dim, const int64_t* sizes, const int64_t* strides,
                                 int32_t dtype, int32_t device_type, int32_t device_index,
                                 AtenTensorOpaque**);
int32_t aoti_torch__reinterpret_tensor(AtenTensorOpaque*, int64_t dim, const int64_t* sizes,
                                       const int64_t* strides, int64_t added_offset,
                                       AtenTensorOpaque**);
int32_t aoti_torch_copy_(AtenTensorOpaque* to, AtenTensorOpaque* from, int32_t non_blocking);
int32_t aoti_torch_zero_(AtenTensorOpaque*);
int32_t aoti_torch_delete_tensor_object(AtenTensorOpaque*);

int32_t torch_string_c_str(StringOpaque*, const char**);
int32_t torch_string_length(StringOpaque*, size_t*);
int32_t torch_delete_string(StringOpaque*);
int32_t torch_list_size(StableListOpaque*, size_t*);
int32_t torch_list_get_item(StableListOpaque*, size_t, StableIValue*);
int32_t torch_delete_list(StableListOpaque*);

int32_t aoti_torch_library_init_fragment(const char* name_space, const char* file, uint32_t line,
                                         TorchLibraryOpaque**);
int32_t aoti_torch_library_init_impl(const char* name_space, const char* dispatch_key,
                                     const char* file, uint32_t line, TorchLibraryOpaque**);
int32_t aoti_torch_library_def(TorchLibraryOpaque*, const char* schema);
int32_t torch_library_impl(TorchLibraryOpaque*, const char* name,
                           void (*kernel)(StableIValue*, uint64_t, uint64_t), uint64_t version);
int32_t torch_call_dispatcher(const char* name, const char* overload, StableIValue* stack,
                              uint64_t version);

int32_t torch_get_num_threads(uint32_t*);
int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t grain,
                           void (*work)(int64_t, int64_t, void*), void* context);
int32_t aoti_torch_create_device_guard(int32_t device_index, DeviceGuardOpaque**);
int32_t aoti_torch_delete_device_guard(DeviceGuardOpaque*);
// In torch's library for GPUs, which not every torch has, so these are looked up and never linked.
int32_t aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);
int32_t aoti_torch_create_cuda_stream_guard(void* stream, int32_t device_index,
                                            CUDAStreamGuardOpaque**);
int32_t aoti_torch_delete_cuda_stream_guard(CUDAStreamGuardOpaque*);
}
#pragma GCC visibility pop
