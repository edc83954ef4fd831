// norm_rotate and its backward, where a mean covers one head and part of a warp holds it.
//
// As in rotate.cu, a thread holds V pairs at one position, generates their cosines and sines once,
// and walks across heads. A head of 128 bfloat16 channels is 8 lanes, and its mean is three
// shuffles. Threads with nothing to do go along on zeros, because a shuffle needs the whole warp.
// Bytes moved per head: a row in and a row out, and in backward one more in. Only in
// backward is the input read-only: forward may write it.

#include "norm_lanes.cuh"

namespace pe {

template <class T, Form kForm, bool kBackward>
PE_KERNEL norm_heads(PE_ARGUMENT Norm a, PE_ARGUMENT NormTiling tiling) {
  using Lane = NormLane<T, kForm>;
  constexpr int V = Lane::V, N = Lane::N;
  constexpr int kRows = Lane::template kRows<kBackward>;
  constexpr bool kAtOnce = kRows == kMaxWalk;  // a whole walk is loaded
  const NormBlock block(a, tiling);
  const NormSide& x = block.x;
  const Lane lane(a, tiling, threadIdx.x);
  const int walk = block.items.walk, rounds = kBackward ? block.items.rounds : 1;
  const float share = block.items.share;
  float weights[N], weight_sums[N] = {};
  lane.load_weights(a, x, block.own_head, weights);

  PE_ROLLED for (int round = 0; round < rounds; ++round) {
    const uint64_t item = (block.chunk * rounds + round) * blockDim.y + threadIdx.y;
    const bool live = lane.active && item < static_cast<uint64_t>(block.items.count);
    uint64_t s, group;
    const uint64_t b = block.locate(live ? item : 0, &s, &group);
    const int64_t h = block.own_head + group * walk;
    const int count = !live ? 0 : x.heads - h < walk ? x.heads - h : walk;
    const NormRows<T> rows(x, b, s, h);
    float cos[V] = {}, sin[V] = {};
    if (!kAtOnce && live && lane.turns) lane.generate(a.g, a.io, b, s, cos, sin);

    PE_ROLLED for (int done = 0; done < (kAtOnce ? 1 : walk); done += kRows) {
      Held<T, V> held[kRows], held_grads[kRows];
      PE_UNROLL for (int r = 0; r < kRows; ++r) {
        held[r] = lane.template load<kBackward>(rows.in + (done + r) * x.in_head, done + r < count);
        if constexpr (kBackward) {
          held_grads[r] = lane.load(rows.grad + (done + r) * x.grad_head, done + r < count);
        }
      }
      // After the rows are asked for, so that the two waits overlap.
      if (kAtOnce && live && lane.turns) lane.generate(a.g, a.io, b, s, cos, sin);

      PE_UNROLL for (int r = 0; r < kRows && done + r < walk; ++r) {
        float values[N], grads[N], weighted[N], sums[2];
        held[r].unpack(values);
        sums[0] = dot<N>(values, values, 0.0f);
        if constexpr (kBackward) {
          held_grads[r].unpack(grads);
          lane.turn(grads, cos, sin);
          PE_UNROLL for (int j = 0; j < N; ++j) weighted[j] = grads[j] * weights[j];
          sums[1] = dot<N>(weighted, values, 0.0f);
        }
        sum_in_warp<1 + kBackward>(sums, 1, blockDim.x);
        const float factor = inverse_rms(a, sums[0], share);
        if constexpr (kBackward) {
          const float slope = -(sums[1] * share * factor * factor);
          if (x.partials) {
            PE_UNROLL for (int j = 0; j < N; ++j) {
              weight_sums[j] = fmaf(grads[j], values[j] * factor, weight_sums[j]);
            }
          }
          PE_UNROLL for (int j = 0; j < N; ++j) {
            values[j] = fmaf(values[j], slope, weighted[j]) * factor;
          }
        } else {
          PE_UNROLL for (int j = 0; j < N; ++j) values[j] = values[j] * factor * weights[j];
          lane.turn(values, cos, sin);
        }
        if (done + r < count && rows.out) lane.store(rows.out + (done + r) * x.out_head, values);
      }
    }
  }
  if (kBackward && x.partials) {
    sum_in_block<N>(weight_sums, blockDim.x);
    if (threadIdx.y == 0 && lane.active) {
      lane.store(x.partials + block.index * a.g.width, weight_sums);
    }
  }
}

template <bool kBackward>
struct Heads {
  template <class T, Form kForm>
  static auto of() {
    return norm_heads<T, kForm, kBackward>;
  }
};

int launch_norm_heads(const Norm& a, const NormTiling& tiling, void* stream) {
  if (a.sides[0].grad) return launch_norm<Heads<true>>(a, tiling, stream);
  return launch_norm<Heads<false>>(a, tiling, stream);
}

}  // namespace pe
