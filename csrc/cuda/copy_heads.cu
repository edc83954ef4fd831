// Copies v, or its gradient, out of or into a fused projection. A thread moves one piece of a head.

#include "norm_slices.cuh"

namespace pe {

struct CopyTiling {
  Grid grid;
  Divisor heads, length, group;
  int64_t rows, itemsize;
};

template <int kBytes>
PE_KERNEL copy_heads(PE_ARGUMENT HeadCopy x, PE_ARGUMENT CopyTiling tiling) {
  uint64_t b = work_item_index();
  if (b >= static_cast<uint64_t>(tiling.rows) || slice_index() >= tiling.grid.num_slices) return;
  const uint64_t h = divide(b, tiling.heads), s = divide(b, tiling.length);
  uint64_t groups_before = x.group ? h : 0;
  divide(groups_before, tiling.group);
  const int64_t from = b * x.in_batch + s * x.in_seq + h * x.in_head;
  const int64_t to =
      b * x.out_batch + s * x.out_seq + (h + groups_before * kHeadsAfterGroup) * x.out_head;
  const int piece = slice_index() * kBytes;
  uint32_t words[4] = {};
  if (x.in) read<kBytes>(static_cast<const char*>(x.in) + from * tiling.itemsize + piece, words);
  write<kBytes>(static_cast<char*>(x.out) + to * tiling.itemsize + piece, words);
}

int launch_copy_heads(const HeadCopy& x, const Geometry& g, void* stream) {
  const int64_t itemsize = element_size(g.type), rows = x.batch * x.length * x.heads;
  const int64_t bits =
      g.width | x.in_batch | x.in_seq | x.in_head | x.out_batch | x.out_seq | x.out_head;
  const bool vectorized = is_aligned(x.in) && is_aligned(x.out) && bits * itemsize % 16 == 0;
  const CopyTiling tiling{grid_for(g.width * itemsize / (vectorized ? 16 : 2), rows),
                          divisor(x.heads, 64),
                          divisor(x.length, 64),
                          divisor(max(x.group, 1), 64),
                          rows,
                          itemsize};
  return launch_grid(vectorized ? copy_heads<16> : copy_heads<2>, tiling.grid, stream, x, tiling);
}

}  // namespace pe
