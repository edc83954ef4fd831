// Adds up the partial sums of both weights' gradients, in one launch and a fixed order.
//
// threadIdx.x indexes a weight's entries. Each entry's partial sums are divided along threadIdx.y.

#include "norm_slices.cuh"

namespace pe {

constexpr int kEntries = 8;  // in a block: a sector of memory
constexpr int kLoads = 16;   // that a thread has in flight

struct WeightSums {
  const float* partials;
  void* out;
  int64_t type, entries, rows, first_block;
};

struct BothSums {
  WeightSums tensors[2];
};

PE_KERNEL sum_weights(PE_ARGUMENT BothSums both) {
  const WeightSums& x = both.tensors[blockIdx.x >= both.tensors[1].first_block];
  const int64_t entry = (blockIdx.x - x.first_block) * kEntries + threadIdx.x;
  float total = 0;
  PE_ROLLED for (int64_t first = threadIdx.y; first < x.rows; first += kLoads * blockDim.y) {
    float parts[kLoads] = {};
    PE_UNROLL for (int r = 0; r < kLoads; ++r) {
      const int64_t row = first + r * blockDim.y;
      if (row < x.rows && entry < x.entries) parts[r] = x.partials[row * x.entries + entry];
    }
    PE_UNROLL for (int r = 0; r < kLoads; ++r) total += parts[r];
  }
  sum_in_block<1>(&total, kEntries);
  if (threadIdx.y == 0 && entry < x.entries) store_as<1>(x.type, x.out, entry, &total);
}

int launch_sum_weights(const Norm& a, const NormTiling& tiling, void* stream) {
  BothSums both{};
  Grid grid{0, 1, kEntries, kThreads / kEntries};
  for (int n = 0; n < 2; ++n) {
    const NormTensor& x = a.tensors[n];
    const int64_t entries = x.weight_out ? x.weight_rows * a.g.width : 0;
    const int64_t rows = tiling.work_items[n].partial_rows / x.weight_rows;
    both.tensors[n] = {x.partials, x.weight_out, x.weight_type, entries, rows, grid.blocks_x};
    grid.blocks_x += divide_up(entries, kEntries);
  }
  return grid.blocks_x ? launch_grid(sum_weights, grid, stream, both) : kOk;
}

}  // namespace pe
