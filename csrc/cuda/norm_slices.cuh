// What the kernels of norm_rotate share.
#pragma once

#include "frequency_sums.cuh"
#include "reduce.cuh"
#include "row_slices.cuh"

namespace pe {

template <class T, SliceLayout kLayout, bool kTensors>
struct NormSlice : RowSlice<T, kLayout, kTensors> {
  static constexpr int V = RowSlice<T, kLayout, kTensors>::V, N = RowSlice<T, kLayout, kTensors>::N;

  // Rows loaded at once: the maximum for which the registers of three blocks of norm_heads still
  // fit on a multiprocessor.
  template <bool kBackward>
  static constexpr int kRows = kLayout == kElementwise ? 1
                               : kBackward             ? 2
                                                       : 8;

  PE_METHOD NormSlice(const Norm& a, const NormTiling& tiling, int slice)
      : RowSlice<T, kLayout, kTensors>(a.g, slice, tiling.grid.num_slices) {}

  // Loads the weights with weight_offset added, or ones if there is no weight.
  PE_METHOD void load_weights(const Norm& a, const NormTensor& x, int64_t head,
                              float* weights) const {
    const int64_t at = head * x.weight_stride;
    const int type = x.weight_type;
    if (type == kFloat32) {
      this->load(static_cast<const float*>(x.weight) + at).unpack(weights);
    } else if (type != kAbsent) {
      const Fragment<Float16, V> fragment = this->load(static_cast<const Float16*>(x.weight) + at);
      if (type == kFloat16) fragment.unpack(weights);
      if (type == kBfloat16) reinterpreted(fragment).unpack(weights);
    }
    PE_UNROLL for (int j = 0; j < N; ++j) {
      weights[j] = type == kAbsent ? 1.0f : weights[j] + a.weight_offset;
    }
  }

 private:
  static PE_METHOD Fragment<BFloat16, V> reinterpreted(const Fragment<Float16, V>& fragment) {
    Fragment<BFloat16, V> same;
    PE_UNROLL for (int j = 0; j < V; ++j) {
      same.packets[j / (V / 2)].words[j % (V / 2)] =
          fragment.packets[j / (V / 2)].words[j % (V / 2)];
    }
    return same;
  }
};

// A block's place in the work on its tensor, q or k.
struct NormBlock {
  const NormTensor& x;
  const NormWorkItems& work_items;
  uint64_t index, chunk, block_head;

  PE_METHOD NormBlock(const Norm& a, const NormTiling& tiling)
      : NormBlock(a, tiling,
                  blockIdx.x >= static_cast<uint32_t>(tiling.work_items[1].first_block)) {}

  // Returns a work item's batch index, and sets its step along the sequence and its group of heads.
  PE_METHOD uint64_t locate(uint64_t work_item, uint64_t* step, uint64_t* group) const {
    const uint64_t inner = divide(work_item, work_items.inner),
                   middle = divide(work_item, work_items.middle);
    *step = work_items.heads_inner ? middle : inner;
    *group = work_items.heads_inner ? inner : middle;
    return work_item;
  }

 private:
  PE_METHOD NormBlock(const Norm& a, const NormTiling& tiling, int tensor)
      : x(a.tensors[tensor]),
        work_items(tiling.work_items[tensor]),
        index(blockIdx.x - work_items.first_block) {
    chunk = index;
    block_head = divide(chunk, work_items.blocks_per_chunk);
  }
};

// What a kernel does beside its input's gradient, or in its place. Only learned frequencies vary
// it.
template <bool kBackward, bool kTensors>
struct NormWork {
  bool has_norm, sums_frequencies;
  bool writes;  // false in a block that is there for further axes of the frequencies

  PE_METHOD NormWork(const Norm& a)
      : has_norm(!(kBackward && kTensors) || a.has_norm),
        sums_frequencies(kBackward && kTensors && a.freq_grad),
        writes(!(kBackward && kTensors) || blockIdx.y == 0) {}
};

// The rows at (b, s, h) of the input, gradient and output of q or k. A pointer whose tensor is
// absent must not be used.
template <class T>
struct NormRows {
  const T *in, *grad;
  T* out;

  PE_METHOD NormRows(const NormTensor& x, int64_t b, int64_t s, int64_t h)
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

// `squares` is a sum of squares, and `inv_count` is 1 / the number of values in it.
PE_INLINE float inverse_rms(const Norm& a, float squares, float inv_count) {
  const float square = fmaf(squares, inv_count, a.eps);
  return square < kSmallestSquare ? 0.0f : inverse_root(square);
}

template <class Choice, class T, bool kTensors>
auto choose_layout(const NormTiling& tiling) {
  if (!tiling.vectorized) return Choice::template of<T, kElementwise, kTensors>();
  if (tiling.pairing == kInterleaved)
    return Choice::template of<T, kInterleavedPackets, kTensors>();
  return Choice::template of<T, kHalfPackets, kTensors>();
}

// Launches the kernel that Choice::of<T, kLayout, kTensors>() gives.
template <class Choice>
int launch_norm(const Norm& a, const NormTiling& tiling, void* stream) {
  return with_type(a.g.type, [&](auto element) {
    using T = decltype(element);
    const auto kernel = a.g.angles.source == kFromSpec ? choose_layout<Choice, T, false>(tiling)
                                                       : choose_layout<Choice, T, true>(tiling);
    return launch_grid(kernel, tiling.grid, stream, a, tiling);
  });
}

int launch_norm_heads(const Norm&, const NormTiling&, void* stream);
int launch_norm_tokens(const Norm&, const NormTiling&, void* stream);
int launch_sum_partials(const Norm&, const NormTiling&, void* stream);

}  // namespace pe
