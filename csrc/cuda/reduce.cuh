// Sums across threads, in a fixed order. Every thread of the warp or block must take part.
#pragma once

#include "norm_tiling.h"
#include "slices.cuh"

namespace pe {

// Each thread gets the sum over those of its warp whose index differs from its own only in the bits
// from `low` up to, but not including, `high`. Both are powers of two.
template <int N>
PE_INLINE void sum_in_warp(float* values, int low, int high) {
  PE_UNROLL for (int bit = 1; bit < kWarp; bit *= 2) {
    if (bit < low || bit >= high) continue;
    PE_UNROLL for (int j = 0; j < N; ++j) values[j] += shuffle_xor(values[j], bit);
  }
}

// The same over a block of kThreads, for all bits from `low`, which is at most a warp.
template <int N>
PE_INLINE void sum_in_block(float* values, int low) {
  struct Sums {
    float of[N][kThreads];
  };
  Sums& sums = shared<Sums>();
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  sum_in_warp<N>(values, low, kWarp);
  sync_block();  // the previous call's sums have been read
  PE_UNROLL for (int j = 0; j < N; ++j) sums.of[j][thread] = values[j];
  sync_block();
  PE_UNROLL for (int j = 0; j < N; ++j) {
    values[j] = sums.of[j][thread % kWarp];
    PE_UNROLL for (int warp = kWarp; warp < kThreads; warp += kWarp) {
      values[j] += sums.of[j][warp + thread % kWarp];
    }
  }
}

// The sum over all threads of a block of whole warps, up to kLargeBlock.
template <int N>
PE_INLINE void sum_all(float* values) {
  constexpr int kWarps = kLargeBlock / kWarp;
  struct Sums {
    float of[N][kWarps];
  };
  Sums& sums = shared<Sums>();
  const int thread = threadIdx.y * blockDim.x + threadIdx.x,
            warps = blockDim.x * blockDim.y / kWarp;
  sum_in_warp<N>(values, 1, kWarp);
  sync_block();  // the previous call's totals have been read
  PE_UNROLL for (int j = 0; j < N && thread % kWarp == 0; ++j) sums.of[j][thread / kWarp] =
      values[j];
  sync_block();
  PE_UNROLL for (int j = 0; j < N; ++j) {
    values[j] = thread % kWarps < warps ? sums.of[j][thread % kWarps] : 0.0f;
  }
  sum_in_warp<N>(values, 1, kWarps);
}

}  // namespace pe
