// norm_rotate and its backward, where a mean takes a whole block: across heads, or over a wide one.
//
// A block takes a few tokens at a time, and makes two passes over them: one to sum, and one to
// write. The second pass finds them in the cache. threadIdx.x indexes channel slices and
// threadIdx.y heads, and each token's cosines and sines are generated once, into shared memory.

#include "norm_slices.cuh"

namespace pe {

struct alignas(16) Quad {
  float values[4];
};

// The cosines and then the sines of each (token, slice).
template <int N>
struct Angles {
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

template <class T, SliceLayout kLayout, bool kBackward>
struct TwoPassNorm {
  using Slice = NormSlice<T, kLayout>;
  static constexpr int V = Slice::V, N = Slice::N;
  static constexpr int kRows = Slice::template kRows<kBackward>;

  const Norm& a;
  const NormTiling& tiling;
  const NormBlock& block;
  int64_t b, s, first_head;
  int tokens;
  bool is_first_round;
  // For each token, the sum of squares, which finish_sums replaces with the inverse RMS. In
  // backward there follows a dot product for each token, which it replaces with the slope: the
  // coefficient of the input in its gradient.
  float sums[(1 + kBackward) * kMaxTokens] = {};

  template <bool kWrites>
  PE_METHOD void pass() {
    Angles<N>& angles = shared<Angles<N>>();
    const int num_slices = tiling.grid.num_slices, heads = a.across_heads ? block.x.heads : 1;
    PE_ROLLED for (int first = 0; first < num_slices; first += blockDim.x) {
      const Slice slice(a, tiling, first + threadIdx.x);
      const bool reuse_angles = kBackward && kWrites && num_slices <= static_cast<int>(blockDim.x);
      if ((kBackward || kWrites) && !reuse_angles) {
        sync_block();  // the previous angles have been read
        if (static_cast<int>(threadIdx.y) < tokens && slice.active && slice.is_rotated) {
          float cos_sin[N];
          slice.compute_cos_sin(a.g, a.io, b, s + threadIdx.y, cos_sin, cos_sin + V);
          angles.put(threadIdx.y, cos_sin);
        }
        sync_block();
      }
      PE_ROLLED for (int h = threadIdx.y; slice.active && h < heads; h += blockDim.y) {
        visit<kWrites>(slice, angles, first_head + h);
      }
    }
  }

  PE_METHOD void finish_sums() {
    sum_in_block<(1 + kBackward) * kMaxTokens>(sums, 1);
    const float inv_count = block.work_items.inv_count;
    PE_UNROLL for (int t = 0; t < kMaxTokens; ++t) {
      sums[t] = inverse_rms(a, sums[t], inv_count);
      if constexpr (kBackward) {
        sums[kMaxTokens + t] = -(sums[kMaxTokens + t] * inv_count * sums[t] * sums[t]);
      }
    }
  }

  // One slice of one head, for each of the tokens.
  template <bool kWrites>
  PE_METHOD void visit(const Slice& slice, const Angles<N>& angles, int64_t h) {
    const NormTensor& x = block.x;
    const NormRows<T> rows(x, b, s, h);
    float weights[N], weight_sums[N] = {};
    Fragment<T, V> fragments[kRows], grad_fragments[kRows];
    PE_UNROLL for (int t = 0; t < kMaxTokens && t < tokens; ++t) {
      PE_UNROLL for (int r = 0; t % kRows == 0 && r < kRows; ++r) {
        fragments[r] = slice.template load<kBackward>(rows.in + (t + r) * x.in_seq, t + r < tokens);
        if constexpr (kBackward) {
          grad_fragments[r] = slice.load(rows.grad + (t + r) * x.grad_seq, t + r < tokens);
        }
      }
      if (t == 0 && (kBackward || kWrites)) slice.load_weights(a, x, h, weights);
      float values[N], grads[N], cos_sin[N] = {};
      fragments[t % kRows].unpack(values);
      if ((kBackward || kWrites) && slice.is_rotated) angles.get(t, cos_sin);
      if constexpr (!kWrites) sums[t] = dot<N>(values, values, sums[t]);
      if constexpr (kBackward) {
        grad_fragments[t % kRows].unpack(grads);
        slice.rotate(grads, cos_sin, cos_sin + V);
        const float inv_rms = sums[t];
        float& dot_or_slope = sums[kMaxTokens + t];
        PE_UNROLL for (int j = 0; j < N; ++j) {
          const float weighted = grads[j] * weights[j];
          if constexpr (kWrites) {
            weight_sums[j] = fmaf(grads[j], values[j] * inv_rms, weight_sums[j]);
            values[j] = fmaf(values[j], dot_or_slope, weighted) * inv_rms;
          } else {
            dot_or_slope = fmaf(weighted, values[j], dot_or_slope);
          }
        }
      } else if constexpr (kWrites) {
        PE_UNROLL for (int j = 0; j < N; ++j) values[j] = values[j] * sums[t] * weights[j];
        slice.rotate(values, cos_sin, cos_sin + V);
      }
      if (kWrites && rows.out) slice.store(rows.out + t * x.out_seq, values);
    }
    if (kBackward && kWrites && x.partials) {
      const int64_t row = a.across_heads ? block.chunk * x.heads + h : block.index;
      add_partials(slice, x.partials + row * a.g.width, weight_sums);
    }
  }

  // No other thread touches these channels of this row.
  PE_METHOD void add_partials(const Slice& slice, float* row, float* values) const {
    PE_UNROLL for (int j = 0; j < N && !is_first_round; j += 4) {
      if constexpr (kLayout == kElementwise) {
        PE_UNROLL for (int i = j; i < j + 4; ++i) values[i] +=
            slice.has(i) ? row[slice.channel(i)] : 0;
      } else {
        const Quad quad = *reinterpret_cast<const Quad*>(row + slice.channel(j));
        PE_UNROLL for (int i = 0; i < 4; ++i) values[j + i] += quad.values[i];
      }
    }
    slice.store(row, values);
  }
};

template <class T, SliceLayout kLayout, bool kBackward>
PE_KERNEL norm_tokens(PE_ARGUMENT Norm a, PE_ARGUMENT NormTiling tiling) {
  const NormBlock block(a, tiling);
  const int rows_per_thread = block.work_items.rows_per_thread,
            rounds = kBackward ? block.work_items.rounds : 1;
  PE_ROLLED for (int round = 0; round < rounds; ++round) {
    const uint64_t work_item = block.chunk * rounds + round;
    if (work_item >= static_cast<uint64_t>(block.work_items.count)) break;
    uint64_t step, group;
    const int64_t b = block.locate(work_item, &step, &group), s = step * rows_per_thread;
    const int tokens = block.x.length - s < rows_per_thread ? block.x.length - s : rows_per_thread;
    const int64_t head = block.block_head + group;
    TwoPassNorm<T, kLayout, kBackward> norm{a, tiling, block, b, s, head, tokens, round == 0};
    norm.template pass<false>();
    norm.finish_sums();
    norm.template pass<true>();
  }
}

template <bool kBackward>
struct Tokens {
  template <class T, SliceLayout kLayout>
  static auto of() {
    return norm_tokens<T, kLayout, kBackward>;
  }
};

int launch_norm_tokens(const Norm& a, const NormTiling& tiling, void* stream) {
  if (a.tensors[0].grad) return launch_norm<Tokens<true>>(a, tiling, stream);
  return launch_norm<Tokens<false>>(a, tiling, stream);
}

}  // namespace pe
