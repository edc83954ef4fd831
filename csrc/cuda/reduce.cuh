// Sums across threads, in a fixed order. Every thread of the warp or block must take part.
#pragma once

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

// The same over the whole block, for all bits from `low`, which is at most a warp.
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

}  // namespace pe
