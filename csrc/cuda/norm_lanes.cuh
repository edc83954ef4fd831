// What the kernels of norm_rotate share.
#pragma once

#include "norm_tiling.h"
#include "reduce.cuh"
#include "row_lanes.cuh"

namespace pe {

template <class T, Form kForm>
struct NormLane : RowLane<T, kForm> {
  static constexpr int V = RowLane<T, kForm>::V, N = RowLane<T, kForm>::N;

  // Rows loaded at once: as many as leave norm_heads registers for three blocks on a
  // multiprocessor.
  template <bool kBackward>
  static constexpr int kRows = kForm == kRagged ? 1
                               : kBackward      ? 2
                                                : 8;

  PE_METHOD NormLane(const Norm& a, const NormTiling& tiling, int lane)
      : RowLane<T, kForm>(a.g, lane, tiling.grid.lanes) {}

  // With the offset added; ones where there is no weight.
  PE_METHOD void load_weights(const Norm& a, const NormSide& x, int64_t head,
                              float* weights) const {
    const int64_t at = head * x.weight_stride;
    const int type = x.weight_type;
    if (type == kFloat32) {
      this->load(static_cast<const float*>(x.weight) + at).unpack(weights);
    } else if (type != kAbsent) {
      const Held<Float16, V> held = this->load(static_cast<const Float16*>(x.weight) + at);
      if (type == kFloat16) held.unpack(weights);
      if (type == kBfloat16) reinterpreted(held).unpack(weights);
    }
    PE_UNROLL for (int j = 0; j < N; ++j) {
      weights[j] = type == kAbsent ? 1.0f : weights[j] + a.weight_offset;
    }
  }

 private:
  static PE_METHOD Held<BFloat16, V> reinterpreted(const Held<Float16, V>& held) {
    Held<BFloat16, V> same;
    PE_UNROLL for (int j = 0; j < V; ++j) {
      same.packets[j / (V / 2)].words[j % (V / 2)] = held.packets[j / (V / 2)].words[j % (V / 2)];
    }
    return same;
  }
};

// A block's place in its side's work.
struct NormBlock {
  const NormSide& x;
  const NormItems& items;
  uint64_t index, chunk, own_head;

  PE_METHOD NormBlock(const Norm& a, const NormTiling& tiling)
      : NormBlock(a, tiling, blockIdx.x >= static_cast<uint32_t>(tiling.items[1].first_block)) {}

  // The batch row of an item, with its step along the sequence and its group of heads.
  PE_METHOD uint64_t locate(uint64_t item, uint64_t* step, uint64_t* group) const {
    const uint64_t inner = divide(item, items.inner), middle = divide(item, items.middle);
    *step = items.heads_inner ? middle : inner;
    *group = items.heads_inner ? inner : middle;
    return item;
  }

 private:
  PE_METHOD NormBlock(const Norm& a, const NormTiling& tiling, int side)
      : x(a.sides[side]), items(tiling.items[side]), index(blockIdx.x - items.first_block) {
    chunk = index;
    own_head = divide(chunk, items.own_heads);
  }
};

// The rows at (b, s, h) of a side's tensors. Those that the side lacks must not be used.
template <class T>
struct NormRows {
  const T *in, *grad;
  T* out;

  PE_METHOD NormRows(const NormSide& x, int64_t b, int64_t s, int64_t h)
      : in(static_cast<const T*>(x.in) + b * x.in_batch + s * x.in_seq + h * x.in_head),
        grad(static_cast<const T*>(x.grad ? x.grad : x.in) + b * x.grad_batch + s * x.grad_seq +
             h * x.grad_head),
        out(x.out ? static_cast<T*>(x.out) + b * x.out_batch + s * x.out_seq + h * x.out_head
                  : nullptr) {}
};

template <int N>
PE_INLINE float dot(const float* a, const float* b, float sum) {
  PE_UNROLL for (int j = 0; j < N; ++j) sum = fmaf(a[j], b[j], sum);
  return sum;
}

// From the sum of squares under a mean of `share = 1 / count`.
PE_INLINE float inverse_rms(const Norm& a, float squares, float share) {
  const float square = fmaf(squares, share, a.eps);
  return square < kSmallestSquare ? 0.0f : inverse_root(square);
}

// Launches the kernel that Choice::of<T, kForm>() gives.
template <class Choice>
int launch_norm(const Norm& a, const NormTiling& tiling, void* stream) {
  return with_type(a.g.type, [&](auto element) {
    using T = decltype(element);
    auto kernel = Choice::template of<T, kRagged>();
    if (tiling.whole && tiling.pairing == kInterleaved) {
      kernel = Choice::template of<T, kNeighbours>();
    } else if (tiling.whole) {
      kernel = Choice::template of<T, kHalves>();
    }
    return launch_grid(kernel, tiling.grid, stream, a, tiling);
  });
}

int launch_norm_heads(const Norm&, const NormTiling&, void* stream);
int launch_norm_tokens(const Norm&, const NormTiling&, void* stream);
int launch_sum_weights(const Norm&, const NormTiling&, void* stream);

}  // namespace pe
