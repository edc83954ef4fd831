// norm_rotate and its backward, where a mean covers one head and part of a warp holds it.
//
// As in rotate.cu, a thread holds V pairs at one position, generates their cosines and sines once,
// and loops over heads. A head of 128 bfloat16 channels is 8 slices, and its mean is three
// shuffles. Threads with nothing to do compute on zeros, because a shuffle needs the whole warp.
// Bytes moved per head: a row in and a row out, and in backward one more in. Only in backward is
// the input read-only: forward may write it.

#include "norm_row.cuh"

namespace pe {

template <class T, SliceLayout kLayout, bool kBackward, bool kTensors, bool kGeneral>
PE_KERNEL norm_heads(PE_ARGUMENT Norm a, PE_ARGUMENT NormTiling tiling) {
  using Slice = NormSlice<T, kLayout, kTensors>;
  using Row = NormRow<Slice, kBackward, kGeneral>;
  constexpr int V = Slice::V, N = Slice::N;
  constexpr int kRows = Slice::template kRows<kBackward>;
  constexpr bool kLoadsAllRows = kRows == kMaxRowsPerThread;  // so one iteration suffices
  const NormBlock block(a, tiling);
  const NormTensor& x = block.x;
  const Slice slice(a, tiling, threadIdx.x);
  const int rows_per_thread = block.work_items.rows_per_thread,
            rounds = kBackward ? block.work_items.rounds : 1;
  const float inv_count = block.work_items.inv_count;
  const NormWork<kBackward, kTensors, kGeneral> work(a, x);
  const bool writes = !work.sums_frequencies || blockIdx.y == 0;  // the others are for further axes
  Parameters<N> own;
  own.template load<kBackward>(a, x, slice, work, block.block_head);
  const auto sum = [](float value) {
    sum_in_warp<1>(&value, 1, blockDim.x);
    return value;
  };
  const int64_t head = kTensors ? angle_head(block.work_items, block.block_head) : 0;
  if (work.sums_frequencies) shared<FrequencySums<V>>().clear(a.g);

  PE_ROLLED for (int round = 0; round < rounds; ++round) {
    const uint64_t work_item = (block.chunk * rounds + round) * blockDim.y + threadIdx.y;
    const bool live = slice.active && work_item < static_cast<uint64_t>(block.work_items.count);
    uint64_t s, group;
    const uint64_t b = block.locate(live ? work_item : 0, &s, &group);
    const int64_t h = block.block_head + group * rows_per_thread;
    const int count = !live ? 0 : x.heads - h < rows_per_thread ? x.heads - h : rows_per_thread;
    const NormRows<T> rows(block, b, s, h);
    float cos[Slice::kAngles] = {}, sin[Slice::kAngles] = {}, angle_grads[V] = {};
    if (!kLoadsAllRows && live && slice.is_rotated) {
      slice.compute_cos_sin(a.g, a.io, b, s, cos, sin, head);
    }

    PE_ROLLED for (int done = 0; done < (kLoadsAllRows ? 1 : rows_per_thread); done += kRows) {
      Fragment<T, V> fragments[kRows], grad_fragments[kRows];
      PE_UNROLL for (int r = 0; r < kRows; ++r) {
        fragments[r] = slice.template load<kBackward>(rows.in + (done + r) * x.in_head,
                                                      done + r < count && work.reads_input());
        if constexpr (kBackward) {
          grad_fragments[r] = slice.load(rows.grad + (done + r) * x.grad_head, done + r < count);
        }
      }
      // After the rows' loads are issued, so that the two latencies overlap.
      if (kLoadsAllRows && live && slice.is_rotated) {
        slice.compute_cos_sin(a.g, a.io, b, s, cos, sin, head);
      }

      PE_UNROLL for (int r = 0; r < kRows && done + r < rows_per_thread; ++r) {
        Row row{slice, done + r < count};
        fragments[r].unpack(row.values);
        if (work.centers) {
          row.center(first_element(rows.in + (done + r) * x.in_head, row.is_there), inv_count, sum);
        }
        if constexpr (kBackward) {
          grad_fragments[r].unpack(row.grads);
          slice.rotate(row.grads, cos, sin);
        }
        float sums[Row::kSums] = {};
        row.add_sums(own, sums);
        if (work.has_norm) sum_in_warp<Row::kSums>(sums, 1, blockDim.x);
        row.finish(a, work, sums, inv_count, &own, angle_grads);
        if (!kBackward) slice.rotate(row.values, cos, sin);
        if (row.is_there && rows.out && writes)
          slice.store(rows.out + (done + r) * x.out_head, row.values);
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
  const auto store_sums = [&](float* partials, float* sums) {
    sum_in_block<N>(sums, blockDim.x);
    if (threadIdx.y == 0 && slice.active) slice.store(partials + block.index * a.g.width, sums);
  };
  if (kBackward && writes && x.weight.partials) store_sums(x.weight.partials, own.weight_sums);
  if (kBackward && kGeneral && writes && x.bias.partials)
    store_sums(x.bias.partials, own.bias_sums);
}

template <bool kBackward>
struct Heads {
  template <class T, SliceLayout kLayout, bool kTensors, bool kGeneral>
  static auto of() {
    return norm_heads<T, kLayout, kBackward, kTensors, kGeneral>;
  }
};

int launch_norm_heads(const Norm& a, const NormTiling& tiling, void* stream) {
  if (a.tensors[0].grad) return launch_norm<Heads<true>>(a, tiling, stream);
  return launch_norm<Heads<false>>(a, tiling, stream);
}

}  // namespace pe
