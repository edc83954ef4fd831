// norm_rotate and its backward, where a mean takes a whole block: across heads, or over a wide one.
//
// A block takes a few tokens at a time, and sweeps them twice: to sum, and then to write. The
// second sweep finds them in the cache. threadIdx.x counts lanes and threadIdx.y heads, and each
// token's cosines and sines are generated once, into shared memory.

#include "norm_lanes.cuh"

namespace pe {

struct alignas(16) Quad {
  float values[4];
};

// The cosines and then the sines of each (token, lane).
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

template <class T, Form kForm, bool kBackward>
struct Sweeps {
  using Lane = NormLane<T, kForm>;
  static constexpr int V = Lane::V, N = Lane::N;
  static constexpr int kRows = Lane::template kRows<kBackward>;

  const Norm& a;
  const NormTiling& tiling;
  const NormBlock& block;
  int64_t b, s, first_head;
  int tokens;
  bool is_first_round;
  // For each token, the sum of squares and then the factor; in backward, also a dot and the slope.
  float sums[(1 + kBackward) * kMaxTokens] = {};

  template <bool kWrites>
  PE_METHOD void sweep() {
    Angles<N>& angles = shared<Angles<N>>();
    const int lanes = tiling.grid.lanes, heads = a.across_heads ? block.x.heads : 1;
    PE_ROLLED for (int first = 0; first < lanes; first += blockDim.x) {
      const Lane lane(a, tiling, first + threadIdx.x);
      const bool are_kept = kBackward && kWrites && lanes <= static_cast<int>(blockDim.x);
      if ((kBackward || kWrites) && !are_kept) {
        sync_block();  // the last ones have been read
        if (static_cast<int>(threadIdx.y) < tokens && lane.active && lane.turns) {
          float made[N];
          lane.generate(a.g, a.io, b, s + threadIdx.y, made, made + V);
          angles.put(threadIdx.y, made);
        }
        sync_block();
      }
      PE_ROLLED for (int h = threadIdx.y; lane.active && h < heads; h += blockDim.y) {
        visit<kWrites>(lane, angles, first_head + h);
      }
    }
  }

  PE_METHOD void finish_sums() {
    sum_in_block<(1 + kBackward) * kMaxTokens>(sums, 1);
    const float share = block.items.share;
    PE_UNROLL for (int t = 0; t < kMaxTokens; ++t) {
      sums[t] = inverse_rms(a, sums[t], share);
      if constexpr (kBackward) {
        sums[kMaxTokens + t] = -(sums[kMaxTokens + t] * share * sums[t] * sums[t]);
      }
    }
  }

  // One lane of one head, for each of the tokens.
  template <bool kWrites>
  PE_METHOD void visit(const Lane& lane, const Angles<N>& angles, int64_t h) {
    const NormSide& x = block.x;
    const NormRows<T> rows(x, b, s, h);
    float weights[N], weight_sums[N] = {};
    Held<T, V> held[kRows], held_grads[kRows];
    PE_UNROLL for (int t = 0; t < kMaxTokens && t < tokens; ++t) {
      PE_UNROLL for (int r = 0; t % kRows == 0 && r < kRows; ++r) {
        held[r] = lane.template load<kBackward>(rows.in + (t + r) * x.in_seq, t + r < tokens);
        if constexpr (kBackward) {
          held_grads[r] = lane.load(rows.grad + (t + r) * x.grad_seq, t + r < tokens);
        }
      }
      if (t == 0 && (kBackward || kWrites)) lane.load_weights(a, x, h, weights);
      float values[N], grads[N], turning[N] = {};
      held[t % kRows].unpack(values);
      if ((kBackward || kWrites) && lane.turns) angles.get(t, turning);
      if constexpr (!kWrites) sums[t] = dot<N>(values, values, sums[t]);
      if constexpr (kBackward) {
        held_grads[t % kRows].unpack(grads);
        lane.turn(grads, turning, turning + V);
        const float factor = sums[t];
        float& dot_or_slope = sums[kMaxTokens + t];
        PE_UNROLL for (int j = 0; j < N; ++j) {
          const float weighted = grads[j] * weights[j];
          if constexpr (kWrites) {
            weight_sums[j] = fmaf(grads[j], values[j] * factor, weight_sums[j]);
            values[j] = fmaf(values[j], dot_or_slope, weighted) * factor;
          } else {
            dot_or_slope = fmaf(weighted, values[j], dot_or_slope);
          }
        }
      } else if constexpr (kWrites) {
        PE_UNROLL for (int j = 0; j < N; ++j) values[j] = values[j] * sums[t] * weights[j];
        lane.turn(values, turning, turning + V);
      }
      if (kWrites && rows.out) lane.store(rows.out + t * x.out_seq, values);
    }
    if (kBackward && kWrites && x.partials) {
      const int64_t row = a.across_heads ? block.chunk * x.heads + h : block.index;
      add_partials(lane, x.partials + row * a.g.width, weight_sums);
    }
  }

  // No other thread touches these channels of this row.
  PE_METHOD void add_partials(const Lane& lane, float* row, float* values) const {
    PE_UNROLL for (int j = 0; j < N && !is_first_round; j += 4) {
      if constexpr (kForm == kRagged) {
        PE_UNROLL for (int i = j; i < j + 4; ++i) values[i] +=
            lane.has(i) ? row[lane.channel(i)] : 0;
      } else {
        const Quad quad = *reinterpret_cast<const Quad*>(row + lane.channel(j));
        PE_UNROLL for (int i = 0; i < 4; ++i) values[j + i] += quad.values[i];
      }
    }
    lane.store(row, values);
  }
};

template <class T, Form kForm, bool kBackward>
PE_KERNEL norm_tokens(PE_ARGUMENT Norm a, PE_ARGUMENT NormTiling tiling) {
  const NormBlock block(a, tiling);
  const int walk = block.items.walk, rounds = kBackward ? block.items.rounds : 1;
  PE_ROLLED for (int round = 0; round < rounds; ++round) {
    const uint64_t item = block.chunk * rounds + round;
    if (item >= static_cast<uint64_t>(block.items.count)) break;
    uint64_t step, group;
    const int64_t b = block.locate(item, &step, &group), s = step * walk;
    const int tokens = block.x.length - s < walk ? block.x.length - s : walk;
    const int64_t head = block.own_head + group;
    Sweeps<T, kForm, kBackward> sweeps{a, tiling, block, b, s, head, tokens, round == 0};
    sweeps.template sweep<false>();
    sweeps.finish_sums();
    sweeps.template sweep<true>();
  }
}

template <bool kBackward>
struct Tokens {
  template <class T, Form kForm>
  static auto of() {
    return norm_tokens<T, kForm, kBackward>;
  }
};

int launch_norm_tokens(const Norm& a, const NormTiling& tiling, void* stream) {
  if (a.sides[0].grad) return launch_norm<Tokens<true>>(a, tiling, stream);
  return launch_norm<Tokens<false>>(a, tiling, stream);
}

}  // namespace pe
