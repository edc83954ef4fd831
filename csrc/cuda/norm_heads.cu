// norm_rotate and its backward, where a mean covers one head and part of a warp holds it.
//
// As in rotate.cu, a thread holds V pairs at one position, generates their cosines and sines once,
// and loops over heads. A head of 128 bfloat16 channels is 8 slices, and its mean is three
// shuffles. Threads with nothing to do compute on zeros, because a shuffle needs the whole warp.
// Bytes moved per head: a row in and a row out, and in backward one more in. Only in backward is
// the input read-only: forward may write it.

#include "norm_slices.cuh"

namespace pe {

template <class T, SliceLayout kLayout, bool kBackward, bool kTensors>
PE_KERNEL norm_heads(PE_ARGUMENT Norm a, PE_ARGUMENT NormTiling tiling) {
  using Slice = NormSlice<T, kLayout, kTensors>;
  constexpr int V = Slice::V, N = Slice::N;
  constexpr int kRows = Slice::template kRows<kBackward>;
  constexpr bool kLoadsAllRows = kRows == kMaxRowsPerThread;  // so one iteration suffices
  const NormBlock block(a, tiling);
  const NormTensor& x = block.x;
  const Slice slice(a, tiling, threadIdx.x);
  const int rows_per_thread = block.work_items.rows_per_thread,
            rounds = kBackward ? block.work_items.rounds : 1;
  const float inv_count = block.work_items.inv_count;
  float weights[N], weight_sums[N] = {};
  slice.load_weights(a, x, block.block_head, weights);
  const NormWork<kBackward, kTensors> work(a);
  const int64_t head = kTensors ? angle_head(block.work_items, block.block_head) : 0;
  if (work.sums_frequencies) shared<FrequencySums<V>>().clear(a.g);

  PE_ROLLED for (int round = 0; round < rounds; ++round) {
    const uint64_t work_item = (block.chunk * rounds + round) * blockDim.y + threadIdx.y;
    const bool live = slice.active && work_item < static_cast<uint64_t>(block.work_items.count);
    uint64_t s, group;
    const uint64_t b = block.locate(live ? work_item : 0, &s, &group);
    const int64_t h = block.block_head + group * rows_per_thread;
    const int count = !live ? 0 : x.heads - h < rows_per_thread ? x.heads - h : rows_per_thread;
    const NormRows<T> rows(x, b, s, h);
    float cos[Slice::kAngles] = {}, sin[Slice::kAngles] = {}, angle_grads[V] = {};
    if (!kLoadsAllRows && live && slice.is_rotated) {
      slice.compute_cos_sin(a.g, a.io, b, s, cos, sin, head);
    }

    PE_ROLLED for (int done = 0; done < (kLoadsAllRows ? 1 : rows_per_thread); done += kRows) {
      Fragment<T, V> fragments[kRows], grad_fragments[kRows];
      PE_UNROLL for (int r = 0; r < kRows; ++r) {
        fragments[r] =
            slice.template load<kBackward>(rows.in + (done + r) * x.in_head, done + r < count);
        if constexpr (kBackward) {
          grad_fragments[r] = slice.load(rows.grad + (done + r) * x.grad_head, done + r < count);
        }
      }
      // After the rows' loads are issued, so that the two latencies overlap.
      if (kLoadsAllRows && live && slice.is_rotated) {
        slice.compute_cos_sin(a.g, a.io, b, s, cos, sin, head);
      }

      PE_UNROLL for (int r = 0; r < kRows && done + r < rows_per_thread; ++r) {
        float values[N], grads[N], weighted[N], sums[2];
        fragments[r].unpack(values);
        sums[0] = dot<N>(values, values, 0.0f);
        if constexpr (kBackward) {
          grad_fragments[r].unpack(grads);
          slice.rotate(grads, cos, sin);
          PE_UNROLL for (int j = 0; j < N; ++j) weighted[j] = grads[j] * weights[j];
          sums[1] = dot<N>(weighted, values, 0.0f);
        }
        if (work.has_norm) sum_in_warp<1 + kBackward>(sums, 1, blockDim.x);
        const float inv_rms = work.has_norm ? inverse_rms(a, sums[0], inv_count) : 1.0f;
        if constexpr (kBackward) {
          const float slope = -(sums[1] * inv_count * inv_rms * inv_rms);
          if (x.partials) {
            PE_UNROLL for (int j = 0; j < N; ++j) {
              weight_sums[j] = fmaf(grads[j], values[j] * inv_rms, weight_sums[j]);
            }
          }
          if (work.sums_frequencies && done + r < count) {
            float normed[N];
            PE_UNROLL for (int j = 0; j < N; ++j) normed[j] = values[j] * inv_rms * weights[j];
            slice.add_angle_gradients(normed, grads, angle_grads);
          }
          PE_UNROLL for (int j = 0; j < N; ++j) {
            values[j] = work.has_norm ? fmaf(values[j], slope, weighted[j]) * inv_rms : grads[j];
          }
        } else {
          PE_UNROLL for (int j = 0; j < N; ++j) values[j] = values[j] * inv_rms * weights[j];
          slice.rotate(values, cos, sin);
        }
        if (done + r < count && rows.out && work.writes) {
          slice.store(rows.out + (done + r) * x.out_head, values);
        }
      }
    }
    if (work.sums_frequencies && live) {
      shared<FrequencySums<V>>().template add<Slice::kPositions>(a.g, a.io, b, s, angle_grads);
    }
  }
  PE_ROLLED for (int axis = 0; work.sums_frequencies && axis < FrequencySums<V>::count(a.g);
                 ++axis) {
    float sums[V];
    shared<FrequencySums<V>>().get(axis, sums);
    sum_in_block<V>(sums, blockDim.x);
    if (threadIdx.y == 0 && slice.active && slice.is_rotated) {
      FrequencySums<V>::store(a.g, slice, x.freq_partials, block.index, axis, sums, false);
    }
  }
  if (kBackward && x.partials && work.writes) {
    sum_in_block<N>(weight_sums, blockDim.x);
    if (threadIdx.y == 0 && slice.active) {
      slice.store(x.partials + block.index * a.g.width, weight_sums);
    }
  }
}

template <bool kBackward>
struct Heads {
  template <class T, SliceLayout kLayout, bool kTensors>
  static auto of() {
    return norm_heads<T, kLayout, kBackward, kTensors>;
  }
};

int launch_norm_heads(const Norm& a, const NormTiling& tiling, void* stream) {
  if (a.tensors[0].grad) return launch_norm<Heads<true>>(a, tiling, stream);
  return launch_norm<Heads<false>>(a, tiling, stream);
}

}  // namespace pe
