// Each thread's sums for the gradient of learned frequencies, in shared memory.
//
// A frequency's gradient is the sum of its angle's gradient times the position. A block keeps the
// sums of kAxesPerBlock axes. With more axes, blocks along blockIdx.y repeat the work for those.
#pragma once

#include "norm_tiling.h"
#include "pairs.cuh"

namespace pe {

template <int V>
class FrequencySums {
 public:
  // The block's axes, counted from its first.
  static PE_METHOD int count(const Geometry& g) {
    const int left = g.axes - first_axis();
    return left < kAxesPerBlock ? left : kAxesPerBlock;
  }

  PE_METHOD void clear(const Geometry& g) {
    PE_ROLLED for (int axis = 0; axis < count(g); ++axis) {
      PE_UNROLL for (int i = 0; i < V; ++i) own(axis, i) = 0;
    }
  }

  template <Positions kPositions>
  PE_METHOD void add(const Geometry& g, const Buffers& io, int64_t b, int64_t s,
                     const float* angle_grads) {
    PE_ROLLED for (int axis = 0; axis < count(g); ++axis) {
      const float position = to_float(read_position<kPositions>(g, io, b, s, first_axis() + axis));
      PE_UNROLL for (int i = 0; i < V; ++i) own(axis, i) =
          fmaf(angle_grads[i], position, own(axis, i));
    }
  }

  PE_METHOD void get(int axis, float* values) {
    PE_UNROLL for (int i = 0; i < V; ++i) values[i] = own(axis, i);
  }

  // Writes one axis of a slice to a row of partial sums, or adds it to what is there.
  static PE_METHOD void store(const Geometry& g, const PairSlice& slice, float* partials,
                              int64_t row, int axis, const float* values, bool adds) {
    float* const to = partials + (row * g.axes + first_axis() + axis) * g.angles.pairs;
    PE_UNROLL for (int i = 0; i < V; ++i) {
      const int pair = slice.first_freqs[i / (V / 2)] + i % (V / 2);
      if (pair <= slice.last_freq) to[pair] = adds ? to[pair] + values[i] : values[i];
    }
  }

 private:
  static PE_METHOD int first_axis() { return blockIdx.y * kAxesPerBlock; }
  PE_METHOD float& own(int axis, int i) {
    return sums[axis][i][threadIdx.y * blockDim.x + threadIdx.x];
  }

  float sums[kAxesPerBlock][V][kThreads];
};

}  // namespace pe
