// Stands in for csrc/cuda/device.cuh, so that the real kernels run on the host, block by block.
//
// What a GPU would refuse is refused here too: an illegal grid, a misaligned access, and a barrier
// or shuffle that some thread does not reach. On the mock of CUDA, a launch goes to its stream.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "host_block.h"
#include "positions.h"

#define PE_KERNEL static void
#define PE_LARGE_KERNEL static void
#define PE_ARGUMENT const
#define PE_METHOD inline
#define PE_UNROLL
#define PE_ROLLED
#define PE_REQUIRE(condition, status, message) \
  if (!(condition)) pe::failure = status, pe::assertion = message

// What csrc/cuda/runtime.cuh needs of CUDA. Only the mock has these, and only its tensors get
// there.
using cudaError_t = int;
using cudaStream_t = void*;
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone };
#define PE_IN_MOCK extern "C" __attribute__((weak, visibility("default")))
PE_IN_MOCK cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus*);
PE_IN_MOCK cudaError_t cudaMemGetInfo(size_t* free, size_t* total);
PE_IN_MOCK const char* mock_describe(int error);
PE_IN_MOCK int mock_launch(cudaStream_t, uint32_t grid_x, uint32_t grid_y, uint32_t threads,
                           const std::function<int()>& kernel);

namespace pe {

struct dim3 {
  dim3(uint64_t x = 1, uint64_t y = 1) : wanted_x(x), x(x), y(y) {}
  uint64_t wanted_x;
  uint32_t x, y;
};

constexpr int kIllegalLaunch = 9, kHang = 702, kAssertion = 710, kMisaligned = 716;
inline thread_local dim3 blockIdx, blockDim, threadIdx;
inline thread_local int failure;
inline thread_local const char* assertion;

inline float fast_sin(float x) { return std::sin(x); }
inline float fast_cos(float x) { return std::cos(x); }
inline float inverse_root(float x) { return 1 / std::sqrt(x); }
inline float shuffle_xor(float x, int mask) { return HostBlock::get().shuffle_xor(x, mask); }
inline void sync_block() { HostBlock::get().barrier(); }
template <class T>
T& shared() {
  return HostBlock::get().shared<T>();
}

inline uint32_t multiply_high(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline uint64_t multiply_high(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
inline int32_t to_int(float x) { return x != x ? 0 : x >= 0x1p31f ? INT32_MAX : std::lrint(x); }
inline float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t as_word(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float from_float16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

inline uint32_t narrow(Float16, float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }
inline uint32_t narrow(BFloat16, float x) {
  return x != x ? 0x7fff : (as_word(x) + 0x7fff + (as_word(x) >> 16 & 1)) >> 16;
}
template <class T>
uint32_t pack(T type, float low, float high) {
  return narrow(type, low) | narrow(type, high) << 16;
}

template <int kBytes, bool kReadOnly = true>
void read(const void* from, uint32_t* words) {
  if (reinterpret_cast<uintptr_t>(from) % kBytes) failure = kMisaligned;
  words[0] = 0;
  std::memcpy(words, from, kBytes);
}

template <int kBytes>
void write(void* to, const uint32_t* words) {
  if (reinterpret_cast<uintptr_t>(to) % kBytes) failure = kMisaligned;
  std::memcpy(to, words, kBytes);
}

// The nth of `total` in the order that PE_HOST_ORDER names: backward, scattered or else forward.
inline uint64_t in_order(const char* order, uint64_t n, uint64_t total) {
  const unsigned __int128 prime = 2305843009213693951;  // so it shares no factor with any total
  return !order || *order == 'f' ? n : *order == 'b' ? total - 1 - n : (n + 1) * prime % total;
}

inline int run_grid(dim3 grid, dim3 block, const std::function<void()>& body) {
  const uint64_t threads = uint64_t{block.x} * block.y, blocks = uint64_t{grid.x} * grid.y;
  const char* const name = std::getenv("PE_HOST_ORDER");
  std::vector<int> order(threads);
  for (uint64_t n = 0; n < threads; ++n) order[n] = in_order(name, n, threads);
  const std::function<void(int)> enter = [&](int t) { threadIdx = {t % block.x, t / block.x}; };
  failure = 0;
  blockDim = block;
  for (uint64_t n = 0; n < blocks; ++n) {
    const uint64_t i = in_order(name, n, blocks);
    blockIdx = {i % grid.x, i / grid.x};
    if (!HostBlock::get().run(order, enter, body)) return kHang;
  }
  return failure;
}

template <class... Arguments>
int launch(void (*kernel)(Arguments...), dim3 grid, dim3 block, void* stream,
           const Arguments&... arguments) {
  const uint64_t threads = uint64_t{block.x} * block.y;
  if (threads * grid.x * grid.y == 0 || grid.wanted_x > INT32_MAX || grid.y > 65535 ||
      threads > HostBlock::kMaxThreads) {
    return kIllegalLaunch;
  }
  const auto run = [=] { return run_grid(grid, block, [&] { kernel(arguments...); }); };
  if (!mock_launch) return run();
  return mock_launch(stream, grid.x, grid.y, threads, [=] {
    const int status = run();
    if (status < 0) std::fprintf(stderr, "Assertion `%s` failed.\n", assertion);
    return status < 0 ? kAssertion : status;
  });
}

template <class Kernel>
int can_run(Kernel*) {
  return 0;
}

inline const char* cudaGetErrorString(int status) {
  if (status == kHang) return "a thread did not reach a barrier or a shuffle";
  if (mock_describe) return mock_describe(status);
  return status == kMisaligned ? "misaligned address" : "invalid configuration argument";
}

}  // namespace pe
