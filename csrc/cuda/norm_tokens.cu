// norm_rotate and its backward, where a block holds a token's heads: under one mean, or with a
// weight for each. One head that is too wide for a warp takes a block too.
//
// threadIdx.x indexes channel slices and threadIdx.y heads. A thread keeps to its slice and head,
// so its weights and their sums stay in registers, and each byte of a token is read once. Forward
// loads the next token while it sums this one; backward has no registers left for that. The spec's
// cosines and sines are generated once a token, into shared memory.

#include "norm_row.cuh"

namespace pe {

struct alignas(16) Quad {
  float values[4];
};

// The cosines and then the sines of each (token, slice).
template <int N>
struct SharedAngles {
  Quad quads[N / 4][kThreads];

  PE_METHOD void put(int token, const float* values) {
    PE_UNROLL for (int j = 0; j < N; j += 4) {
      quads[j / 4][token * blockDim.x + threadIdx.x] = {
          {values[j], values[j + 1], values[j + 2], values[j + 3]}};
    }
  }

  PE_METHOD void get(int token, float* values) const {
    PE_UNROLL for (int j = 0; j < N; j += 4) {
      const Quad quad = quads[j / 4][token * blockDim.x + threadIdx.x];
      PE_UNROLL for (int i = 0; i < 4; ++i) values[j + i] = quad.values[i];
    }
  }
};

template <int N>
PE_INLINE void sum_over_mean(const Norm& a, float* values) {
  if (a.across_heads || blockDim.x > kWarp) return sum_all<N>(values);
  sum_in_warp<N>(values, 1, blockDim.x);
}

template <class T, SliceLayout kLayout, bool kBackward, bool kTensors, bool kGeneral>
PE_LARGE_KERNEL norm_tokens(PE_ARGUMENT Norm a, PE_ARGUMENT NormTiling tiling) {
  using Slice = NormSlice<T, kLayout, kTensors>;
  using Row = NormRow<Slice, kBackward, kGeneral>;
  constexpr int V = Slice::V, kAngles = Slice::kAngles;
  const NormBlock block(a, tiling);
  const NormTensor& x = block.x;
  const Slice slice(a, tiling, threadIdx.x);
  const NormWork<kBackward, kTensors, kGeneral> work(a, x);
  const int64_t head = block.block_head * blockDim.y + threadIdx.y;
  const bool live = slice.active && head < x.heads;
  const int rows_per_thread = block.work_items.rows_per_thread,
            rounds = kBackward ? block.work_items.rounds : 1;
  const float inv_count = block.work_items.inv_count;
  const int64_t partial_row = block.chunk * x.rows_per_chunk + head;
  Parameters<Slice::N> own;
  own.template load<kBackward>(a, x, slice, work, live ? head : 0);
  const auto sum = [&](float value) {
    sum_over_mean<1>(a, &value);
    return value;
  };

  PE_ROLLED for (int round = 0; round < rounds; ++round) {
    const uint64_t work_item = block.chunk * rounds + round;
    if (work_item >= static_cast<uint64_t>(block.work_items.count)) break;
    uint64_t step, group;
    const int64_t b = block.locate(work_item, &step, &group), s = step * rows_per_thread;
    const int64_t h = live ? head + group : 0;
    const int tokens = x.length - s < rows_per_thread ? x.length - s : rows_per_thread;
    NormRows<T> rows(block, b, s, h);
    const T* first_row = a.across_heads ? NormRows<T>(block, b, s, 0).in : rows.in;
    Fragment<T, V> fragment, grad_fragment;
    const auto load = [&](int t) {
      const bool wanted = live && t < tokens;
      fragment =
          slice.template load<kBackward>(rows.in + t * x.in_seq, wanted && work.reads_input());
      if constexpr (kBackward) grad_fragment = slice.load(rows.grad + t * x.grad_seq, wanted);
    };
    if (!kBackward) load(0);
    if constexpr (!kTensors) {
      sync_block();  // the previous angles have been read
      if (static_cast<int>(threadIdx.y) < tokens && slice.active && slice.is_rotated) {
        float cos_sin[2 * kAngles];
        slice.compute_cos_sin(a.g, a.io, b, s + threadIdx.y, cos_sin, cos_sin + kAngles);
        shared<SharedAngles<2 * kAngles>>().put(threadIdx.y, cos_sin);
      }
      sync_block();
    }

    PE_ROLLED for (int t = 0; t < tokens; ++t) {
      const auto rotate = [&](float* values) {
        if (!live || !slice.is_rotated) return;
        float cos_sin[2 * kAngles];
        if constexpr (kTensors) {
          slice.compute_cos_sin(a.g, a.io, b, s + t, cos_sin, cos_sin + kAngles,
                                angle_head(block.work_items, h));
        } else {
          shared<SharedAngles<2 * kAngles>>().get(t, cos_sin);
        }
        slice.rotate(values, cos_sin, cos_sin + kAngles);
      };
      Row row{slice, live};
      if constexpr (kBackward) {
        load(t);
        grad_fragment.unpack(row.grads);
        rotate(row.grads);
      }
      fragment.unpack(row.values);
      if (!kBackward) load(t + 1);
      if (work.centers) row.center(first_element(first_row + t * x.in_seq, live), inv_count, sum);
      float sums[Row::kSums] = {}, angle_grads[V] = {};
      row.add_sums(own, sums);
      if (work.has_norm) sum_over_mean<Row::kSums>(a, sums);
      row.finish(a, work, sums, inv_count, &own, angle_grads);
      if (!kBackward) rotate(row.values);
      if (live && rows.out) slice.store(rows.out + t * x.out_seq, row.values);
      if (live && work.sums_frequencies) {
        store_frequency_partials(a, x, slice, b, s + t, partial_row, angle_grads, round || t);
      }
    }
  }
  if (!kBackward || !live) return;
  const int64_t at = partial_row * a.g.width;
  if (x.weight.partials) slice.store(x.weight.partials + at, own.weight_sums);
  if (kGeneral && x.bias.partials) slice.store(x.bias.partials + at, own.bias_sums);
}

template <bool kBackward>
struct Tokens {
  template <class T, SliceLayout kLayout, bool kTensors, bool kGeneral>
  static auto of() {
    return norm_tokens<T, kLayout, kBackward, kTensors, kGeneral>;
  }
};

int launch_norm_tokens(const Norm& a, const NormTiling& tiling, void* stream) {
  if (a.tensors[0].grad) return launch_norm<Tokens<true>>(a, tiling, stream);
  return launch_norm<Tokens<false>>(a, tiling, stream);
}

}  // namespace pe
