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

  // A head's weights or biases plus `offset`, or `absent` if there are none.
  PE_METHOD void load_parameter(const NormParameter& given, int64_t head, float offset,
                                float absent, float* values) const {
    const int64_t at = head * given.stride;
    const int type = given.type;
    if (type == kFloat32) {
      this->load(static_cast<const float*>(given.data) + at).unpack(values);
    } else if (type != kAbsent) {
      const Fragment<Float16, V> fragment =
          this->load(static_cast<const Float16*>(given.data) + at);
      if (type == kFloat16) fragment.unpack(values);
      if (type == kBfloat16) reinterpreted(fragment).unpack(values);
    }
    PE_UNROLL for (int j = 0; j < N; ++j) values[j] = type == kAbsent ? absent : values[j] + offset;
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

// What a call does. The usual ones get kernels that are compiled for less: only with kGeneral is
// there LayerNorm or a bias, and only with that or for trained frequencies may there be no norm.
template <bool kBackward, bool kTensors, bool kGeneral>
struct NormWork {
  bool has_norm, centers, has_bias, sums_frequencies;

  PE_METHOD NormWork(const Norm& a, const NormTensor& x)
      : has_norm(!(kGeneral || (kBackward && kTensors)) || a.has_norm),
        centers(kGeneral && a.center),
        has_bias(kGeneral && x.bias.type != kAbsent),
        sums_frequencies(kBackward && kTensors && a.freq_grad) {}

  PE_METHOD bool reads_input() const {
    return !(kBackward && kGeneral) || has_norm || sums_frequencies;
  }
};

// The rows at (b, s, h) of the input, gradient and output of q or k. A pointer whose tensor is
// absent must not be used.
template <class T>
struct NormRows {
  const T *in, *grad;
  T* out;

  PE_METHOD NormRows(const NormBlock& block, int64_t b, int64_t s, int64_t h) {
    const NormTensor& x = block.x;
    uint64_t groups_before = x.group ? h : 0;
    if (x.group) divide(groups_before, block.work_items.stored_group);
    const int64_t stored = h + groups_before * kHeadsAfterGroup;
    in = x.in ? static_cast<const T*>(x.in) + b * x.in_batch + s * x.in_seq + stored * x.in_head
              : static_cast<const T*>(x.grad);
    grad = x.grad
               ? static_cast<const T*>(x.grad) + b * x.grad_batch + s * x.grad_seq + h * x.grad_head
               : in;
    out = x.out ? static_cast<T*>(x.out) + b * x.out_batch + s * x.out_seq +
                      (x.grad ? stored : h) * x.out_head
                : nullptr;
  }
};

template <class Choice, class T, bool kTensors, bool kGeneral>
auto choose_packets(const NormTiling& tiling) {
  if (tiling.pairing == kInterleaved) {
    return Choice::template of<T, kInterleavedPackets, kTensors, kGeneral>();
  }
  return Choice::template of<T, kHalfPackets, kTensors, kGeneral>();
}

template <class Choice, class T, bool kTensors>
auto choose_layout(const NormTiling& tiling) {
  if (!tiling.vectorized) return Choice::template of<T, kElementwise, kTensors, true>();
  if (tiling.general) return choose_packets<Choice, T, kTensors, true>(tiling);
  return choose_packets<Choice, T, kTensors, false>(tiling);
}

// Launches the kernel that Choice::of<T, kLayout, kTensors, kGeneral>() gives.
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
int launch_norm_sweeps(const Norm&, const NormTiling&, void* stream);
int launch_sum_partials(const Norm&, const NormTiling&, void* stream);
int launch_copy_heads(const HeadCopy&, const Geometry&, void* stream);

}  // namespace pe
