// norm_rotate and its backward, where a mean has more channels than a block can hold.
//
// A block takes one mean at a time, and sweeps over it: for LayerNorm's mean, for the sums, and to
// write. The later sweeps find it in the cache.

#include "norm_row.cuh"

namespace pe {

template <class T, bool kBackward, bool kTensors>
PE_KERNEL norm_sweeps(PE_ARGUMENT Norm a, PE_ARGUMENT NormTiling tiling) {
  using Slice = NormSlice<T, kElementwise, kTensors>;
  using Row = NormRow<Slice, kBackward, true>;
  enum Sweep { kMean, kSums, kWrite };
  const NormBlock block(a, tiling);
  const NormTensor& x = block.x;
  const NormWork<kBackward, kTensors, true> work(a, x);
  const int num_slices = tiling.grid.num_slices, rounds = block.work_items.rounds;
  const int pieces = num_slices * (a.across_heads ? x.heads : 1);
  const float inv_count = block.work_items.inv_count;

  PE_ROLLED for (int round = 0; round < rounds; ++round) {
    const uint64_t work_item = block.chunk * rounds + round;
    if (work_item >= static_cast<uint64_t>(block.work_items.count)) break;
    uint64_t s, group;
    const int64_t b = block.locate(work_item, &s, &group);
    const float first =
        first_element(NormRows<T>(block, b, s, block.block_head + group).in, work.centers);
    float mean = 0, sums[Row::kSums] = {};

    PE_ROLLED for (int sweep = work.centers    ? kMean
                               : work.has_norm ? kSums
                                               : kWrite;
                   sweep <= kWrite; ++sweep) {
      PE_ROLLED for (int piece = threadIdx.x; piece < pieces; piece += kThreads) {
        const int64_t head = block.block_head + piece / num_slices, h = head + group;
        const Slice slice(a, tiling, piece % num_slices);
        const NormRows<T> rows(block, b, s, h);
        Row row{slice, true};
        slice.template load<kBackward>(rows.in, work.reads_input()).unpack(row.values);
        row.subtract(first);
        if (sweep == kMean) {
          mean += row.total();
          continue;
        }
        row.subtract(mean);
        Parameters<Slice::N> own;
        own.template load<kBackward>(a, x, slice, work, h);
        float cos[Slice::kAngles] = {}, sin[Slice::kAngles] = {}, angle_grads[Slice::V] = {};
        if (slice.is_rotated && (kBackward || sweep == kWrite)) {
          slice.compute_cos_sin(a.g, a.io, b, s, cos, sin,
                                kTensors ? angle_head(block.work_items, h) : 0);
        }
        if constexpr (kBackward) {
          slice.load(rows.grad).unpack(row.grads);
          slice.rotate(row.grads, cos, sin);
        }
        if (sweep == kSums) {
          row.add_sums(own, sums);
          continue;
        }
        row.finish(a, work, sums, inv_count, &own, angle_grads);
        if (!kBackward) slice.rotate(row.values, cos, sin);
        if (rows.out) slice.store(rows.out, row.values);
        if (!kBackward) continue;
        const int64_t partial_row = block.chunk * x.rows_per_chunk + head,
                      at = partial_row * a.g.width;
        if (x.weight.partials)
          store_partials(slice, x.weight.partials + at, own.weight_sums, round);
        if (x.bias.partials) store_partials(slice, x.bias.partials + at, own.bias_sums, round);
        if (work.sums_frequencies)
          store_frequency_partials(a, x, slice, b, s, partial_row, angle_grads, round);
      }
      if (sweep == kMean) {
        sum_all<1>(&mean);
        mean *= inv_count;
      }
      if (sweep == kSums) sum_all<Row::kSums>(sums);
    }
  }
}

template <bool kBackward>
struct Sweeps {
  template <class T, SliceLayout, bool kTensors, bool>
  static auto of() {
    return norm_sweeps<T, kBackward, kTensors>;
  }
};

int launch_norm_sweeps(const Norm& a, const NormTiling& tiling, void* stream) {
  if (a.tensors[0].grad) return launch_norm<Sweeps<true>>(a, tiling, stream);
  return launch_norm<Sweeps<false>>(a, tiling, stream);
}

}  // namespace pe
