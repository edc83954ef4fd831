// Everything that needs a GPU. The tests put their own file in its place, with PE_DEVICE_HEADER,
// to run the kernels on the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#undef NDEBUG
#include <cassert>

#include "../positions.h"

#define PE_KERNEL static __global__ __launch_bounds__(128) void
#define PE_LARGE_KERNEL static __global__ __launch_bounds__(512) void
#define PE_ARGUMENT const __grid_constant__
#define PE_METHOD __device__ __forceinline__
#define PE_UNROLL _Pragma("unroll")
#define PE_ROLLED _Pragma("unroll 1")
#define PE_REQUIRE(condition, status, message) assert((condition) && message)

namespace pe {

// Within 2^-21.19 on [-pi, pi], by the CUDA programming guide.
PE_INLINE float fast_sin(float x) { return __sinf(x); }
PE_INLINE float fast_cos(float x) { return __cosf(x); }

PE_INLINE float inverse_root(float x) { return rsqrtf(x); }  // within 2 units in the last place

// Every thread of the warp, or of the block, must make these calls.
PE_INLINE float shuffle_xor(float x, int mask) { return __shfl_xor_sync(0xffffffff, x, mask); }
PE_INLINE void sync_block() { __syncthreads(); }

// The block's one T in shared memory.
template <class T>
PE_INLINE T& shared() {
  __shared__ T value;
  return value;
}

PE_INLINE uint32_t multiply_high(uint32_t a, uint32_t b) { return __umulhi(a, b); }
PE_INLINE uint64_t multiply_high(uint64_t a, uint64_t b) { return __umul64hi(a, b); }
PE_INLINE int32_t to_int(float x) { return __float2int_rn(x); }  // saturates; NaN gives 0
PE_INLINE float as_float(uint32_t bits) { return __uint_as_float(bits); }
PE_INLINE uint32_t as_word(float x) { return __float_as_uint(x); }

PE_INLINE float from_float16(uint32_t bits) { return __half2float(__ushort_as_half(bits)); }
PE_INLINE uint32_t pack(Float16, float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}
PE_INLINE uint32_t pack(BFloat16, float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// __ldg promises that no thread of the kernel writes there, which is untrue of rows rotated in
// place.
template <bool kReadOnly, class Word>
PE_INLINE Word fetch(const void* from) {
  const Word* const word = static_cast<const Word*>(from);
  if constexpr (kReadOnly) return __ldg(word);
  return *word;
}

// One aligned access of 2, 4, 8 or 16 bytes.
template <int kBytes, bool kReadOnly = true>
PE_INLINE void read(const void* from, uint32_t* words) {
  if constexpr (kBytes == 16) {
    const uint4 v = fetch<kReadOnly, uint4>(from);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  } else if constexpr (kBytes == 8) {
    const uint2 v = fetch<kReadOnly, uint2>(from);
    words[0] = v.x, words[1] = v.y;
  } else if constexpr (kBytes == 4) {
    words[0] = fetch<kReadOnly, uint32_t>(from);
  } else {
    words[0] = fetch<kReadOnly, uint16_t>(from);
  }
}

template <int kBytes>
PE_INLINE void write(void* to, const uint32_t* words) {
  if constexpr (kBytes == 16) {
    // Given a uint4, nvcc 13 splits some stores of an unrolled loop into four.
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else if constexpr (kBytes == 8) {
    *static_cast<uint2*>(to) = make_uint2(words[0], words[1]);
  } else if constexpr (kBytes == 4) {
    *static_cast<uint32_t*>(to) = words[0];
  } else {
    *static_cast<uint16_t*>(to) = words[0];
  }
}

// On the calling thread's current device. Returns a cudaError_t.
template <class... Arguments>
int launch(void (*kernel)(Arguments...), dim3 grid, dim3 block, void* stream,
           const Arguments&... arguments) {
  void* pointers[] = {const_cast<Arguments*>(&arguments)...};
  const auto function = reinterpret_cast<const void*>(kernel);  // CUDA 12.4 needs the cast
  return cudaLaunchKernel(function, grid, block, pointers, 0, static_cast<cudaStream_t>(stream));
}

// Fails if the library has no code for the device, or the driver is too old for it.
template <class Kernel>
int can_run(Kernel* kernel) {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel));
}

}  // namespace pe
