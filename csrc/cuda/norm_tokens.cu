// norm_rotate and its backward, where a mean takes a whole block: across heads, or over a wide one.
//
// A block takes a few tokens at a time, and makes two passes over them: one to sum, and one to
// write. The second pass finds them in the cache. threadIdx.x indexes channel slices and
// threadIdx.y heads, and each token's cosines and sines are generated once, into shared memory,
// unless they go by head.

#include "norm_slices.cuh"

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

template <class T, SliceLayout kLayout, bool kBackward, bool kTensors>
struct TwoPassNorm {
  using Slice = NormSlice<T, kLayout, kTensors>;
  static constexpr int V = Slice::V, N = Slice::N, kAngles = Slice::kAngles;
  static constexpr int kTokens = kTensors ? kMaxTokensWithTensors : kMaxTokens;
  static constexpr int kRows =
      Slice::template kRows<kBackward> < kTokens ? Slice::template kRows<kBackward> : kTokens;

  const Norm& a;
  const NormTiling& tiling;
  const NormBlock& block;
  const NormWork<kBackward, kTensors> work;
  int64_t b, s, first_head;
  int tokens;
  bool is_first_round;
  // For each token, the sum of squares, which finish_sums replaces with the inverse RMS. In
  // backward there follows a dot product for each token, which it replaces with the slope: the
  // coefficient of the input in its gradient.
  float sums[(1 + kBackward) * kTokens] = {};

  PE_METHOD bool angles_go_by_head() const { return kTensors && a.g.angles.heads > 1; }

  template <bool kWrites>
  PE_METHOD void pass() {
    SharedAngles<2 * kAngles>& angles = shared<SharedAngles<2 * kAngles>>();
    const int num_slices = tiling.grid.num_slices, heads = a.across_heads ? block.x.heads : 1;
    PE_ROLLED for (int first = 0; first < num_slices; first += blockDim.x) {
      const Slice slice(a, tiling, first + threadIdx.x);
      const bool reuse_angles =
          kBackward && kWrites && work.has_norm && num_slices <= static_cast<int>(blockDim.x);
      if ((kBackward || kWrites) && !reuse_angles && !angles_go_by_head()) {
        sync_block();  // the previous angles have been read
        if (static_cast<int>(threadIdx.y) < tokens && slice.active && slice.is_rotated) {
          float cos_sin[2 * kAngles];
          slice.compute_cos_sin(a.g, a.io, b, s + threadIdx.y, cos_sin, cos_sin + kAngles);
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
    sum_in_block<(1 + kBackward) * kTokens>(sums, 1);
    const float inv_count = block.work_items.inv_count;
    PE_UNROLL for (int t = 0; t < kTokens; ++t) {
      sums[t] = inverse_rms(a, sums[t], inv_count);
      if constexpr (kBackward) {
        sums[kTokens + t] = -(sums[kTokens + t] * inv_count * sums[t] * sums[t]);
      }
    }
  }

  // One slice of one head, for each of the tokens.
  template <bool kWrites>
  PE_METHOD void visit(const Slice& slice, const SharedAngles<2 * kAngles>& angles, int64_t h) {
    const NormTensor& x = block.x;
    const NormRows<T> rows(x, b, s, h);
    float weights[N], weight_sums[N] = {};
    Fragment<T, V> fragments[kRows], grad_fragments[kRows];
    const bool sums_frequencies = kWrites && work.sums_frequencies && slice.is_rotated;
    if (sums_frequencies) shared<FrequencySums<V>>().clear(a.g);
    PE_UNROLL for (int t = 0; t < kTokens && t < tokens; ++t) {
      PE_UNROLL for (int r = 0; t % kRows == 0 && r < kRows; ++r) {
        fragments[r] = slice.template load<kBackward>(rows.in + (t + r) * x.in_seq, t + r < tokens);
        if constexpr (kBackward) {
          grad_fragments[r] = slice.load(rows.grad + (t + r) * x.grad_seq, t + r < tokens);
        }
      }
      if (t == 0 && (kBackward || kWrites)) slice.load_weights(a, x, h, weights);
      float values[N], grads[N], cos_sin[2 * kAngles] = {};
      fragments[t % kRows].unpack(values);
      if ((kBackward || kWrites) && slice.is_rotated) {
        if (t == 0 && angles_go_by_head()) {  // then the block takes one token
          const int64_t head = angle_head(block.work_items, h);
          slice.compute_cos_sin(a.g, a.io, b, s, cos_sin, cos_sin + kAngles, head);
        } else {
          angles.get(t, cos_sin);
        }
      }
      if constexpr (!kWrites) sums[t] = dot<N>(values, values, sums[t]);
      if constexpr (kBackward) {
        grad_fragments[t % kRows].unpack(grads);
        slice.rotate(grads, cos_sin, cos_sin + kAngles);
        const float inv_rms = work.has_norm ? sums[t] : 1.0f;
        if (sums_frequencies) {
          float normed[N], angle_grads[V] = {};
          PE_UNROLL for (int j = 0; j < N; ++j) normed[j] = values[j] * inv_rms * weights[j];
          slice.add_angle_gradients(normed, grads, angle_grads);
          shared<FrequencySums<V>>().template add<Slice::kPositions>(a.g, a.io, b, s + t,
                                                                     angle_grads);
        }
        float& dot_or_slope = sums[kTokens + t];
        PE_UNROLL for (int j = 0; j < N; ++j) {
          const float weighted = grads[j] * weights[j];
          if constexpr (kWrites) {
            weight_sums[j] = fmaf(grads[j], values[j] * inv_rms, weight_sums[j]);
            values[j] =
                work.has_norm ? fmaf(values[j], dot_or_slope, weighted) * inv_rms : grads[j];
          } else {
            dot_or_slope = fmaf(weighted, values[j], dot_or_slope);
          }
        }
      } else if constexpr (kWrites) {
        PE_UNROLL for (int j = 0; j < N; ++j) values[j] = values[j] * sums[t] * weights[j];
        slice.rotate(values, cos_sin, cos_sin + kAngles);
      }
      if (kWrites && rows.out && work.writes) slice.store(rows.out + t * x.out_seq, values);
    }
    const int64_t row = a.across_heads ? block.chunk * x.heads + h : block.index;
    if (kBackward && kWrites && x.partials && work.writes) {
      add_partials(slice, x.partials + row * a.g.width, weight_sums);
    }
    PE_ROLLED for (int axis = 0; sums_frequencies && axis < FrequencySums<V>::count(a.g); ++axis) {
      float own[V];
      shared<FrequencySums<V>>().get(axis, own);
      FrequencySums<V>::store(a.g, slice, x.freq_partials, row, axis, own, !is_first_round);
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

template <class T, SliceLayout kLayout, bool kBackward, bool kTensors>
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
    TwoPassNorm<T, kLayout, kBackward, kTensors> norm{a, tiling, block,  {a},       b,
                                                      s, head,   tokens, round == 0};
    if (norm.work.has_norm) {
      norm.template pass<false>();
      norm.finish_sums();
    }
    norm.template pass<true>();
  }
}

template <bool kBackward>
struct Tokens {
  template <class T, SliceLayout kLayout, bool kTensors>
  static auto of() {
    return norm_tokens<T, kLayout, kBackward, kTensors>;
  }
};

int launch_norm_tokens(const Norm& a, const NormTiling& tiling, void* stream) {
  if (a.tensors[0].grad) return launch_norm<Tokens<true>>(a, tiling, stream);
  return launch_norm<Tokens<false>>(a, tiling, stream);
}

}  // namespace pe
