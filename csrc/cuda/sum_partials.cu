// Adds up the partial sums of the gradients of the weights, the biases and the frequencies, in
// one launch and a fixed order.
//
// threadIdx.x indexes a gradient's entries. Each entry's partial sums are divided along
// threadIdx.y.

#include "norm_slices.cuh"

namespace pe {

constexpr int kEntries = 8;  // in a block: a sector of memory
constexpr int kLoads = 16;   // that a thread has in flight

struct ParameterSums {
  const float* partials;
  void* out;
  int64_t type, entries, rows, first_block;
};

// Of q or of k, as (chunks, heads, group, axes, pairs).
struct FrequencyPartials {
  const float* partials;
  int64_t chunks, group;
};

struct AllSums {
  ParameterSums parameters[4];
  FrequencyPartials frequencies[2];
  float* freq_grad;
  int64_t axes, heads, pairs, adds, first_frequency_block;
};

// Adds this thread's share of `rows` values that lie `stride` apart.
PE_INLINE void add_rows(const float* first_row, int64_t rows, int64_t stride, float* total) {
  PE_ROLLED for (int64_t first = threadIdx.y; first < rows; first += kLoads * blockDim.y) {
    float parts[kLoads] = {};
    PE_UNROLL for (int r = 0; r < kLoads; ++r) {
      const int64_t row = first + r * blockDim.y;
      if (row < rows) parts[r] = first_row[row * stride];
    }
    PE_UNROLL for (int r = 0; r < kLoads; ++r)* total += parts[r];
  }
}

PE_INLINE void sum_parameter(const ParameterSums& x) {
  const int64_t entry = (blockIdx.x - x.first_block) * kEntries + threadIdx.x;
  float total = 0;
  if (entry < x.entries) add_rows(x.partials + entry, x.rows, x.entries, &total);
  sum_in_block<1>(&total, kEntries);
  if (threadIdx.y == 0 && entry < x.entries) store_as<1>(x.type, x.out, entry, &total);
}

PE_INLINE void sum_frequencies(const AllSums& all) {
  const int64_t entry = (blockIdx.x - all.first_frequency_block) * kEntries + threadIdx.x;
  const int64_t row_size = all.axes * all.pairs, head = entry / row_size, within = entry % row_size;
  float total = 0;
  PE_ROLLED for (int n = 0; n < 2 && head < all.heads; ++n) {
    const FrequencyPartials& x = all.frequencies[n];
    PE_ROLLED for (int64_t member = 0; member < x.group; ++member) {
      add_rows(x.partials + (head * x.group + member) * row_size + within, x.chunks,
               all.heads * x.group * row_size, &total);
    }
  }
  sum_in_block<1>(&total, kEntries);
  if (threadIdx.y != 0 || head >= all.heads) return;
  float& out =
      all.freq_grad[(within / all.pairs * all.heads + head) * all.pairs + within % all.pairs];
  out = all.adds ? out + total : total;
}

PE_KERNEL sum_partials(PE_ARGUMENT AllSums all) {
  if (blockIdx.x >= all.first_frequency_block) return sum_frequencies(all);
  int n = 0;
  PE_UNROLL for (int next = 1; next < 4; ++next) n +=
      blockIdx.x >= all.parameters[next].first_block;
  sum_parameter(all.parameters[n]);
}

int launch_sum_partials(const Norm& a, const NormTiling& tiling, void* stream) {
  AllSums all{
      {}, {}, a.freq_grad, a.g.axes, a.g.angles.heads, a.g.angles.pairs, a.adds_to_freq_grad};
  Grid grid{0, 1, kEntries, kThreads / kEntries};
  for (int n = 0; n < 2; ++n) {
    const NormTensor& x = a.tensors[n];
    const int64_t chunks = tiling.work_items[n].chunks;
    for (int kind = 0; kind < 2; ++kind) {
      const NormParameter& of = kind ? x.bias : x.weight;
      const int64_t entries = of.grad ? of.rows * a.g.width : 0;
      const int64_t rows = of.grad ? chunks * x.rows_per_chunk / of.rows : 0;
      all.parameters[2 * n + kind] = {of.partials, of.grad, of.type, entries, rows, grid.blocks_x};
      grid.blocks_x += divide_up(entries, kEntries);
    }
    all.frequencies[n] = {x.freq_partials, chunks, x.rows_per_chunk / all.heads};
  }
  all.first_frequency_block = grid.blocks_x;
  if (a.freq_grad) grid.blocks_x += divide_up(all.axes * all.heads * all.pairs, kEntries);
  return grid.blocks_x ? launch_grid(sum_partials, grid, stream, all) : kOk;
}

}  // namespace pe
