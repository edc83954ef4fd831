// Divides a call of norm_rotate among threads, on the host.
//
// The choice of kernel, and the channels in each slice, depend only on the options. So a token's
// sums are added in one order, whatever the batch, the strides or the alignment.
#pragma once

#include "../common.h"
#include "tiling.h"

namespace pe {

constexpr int kMaxTokens = 8,
              kMaxTokensWithTensors = 4;  // that a block of norm_tokens takes at once
constexpr int kAxesPerBlock = 4;          // whose frequencies' gradient a block sums

// The blocks of q or of k are numbered through (chunk, block_head). A block loops `rounds` times to
// cover the work items of its chunk.
struct NormWorkItems : WorkItems {
  Divisor blocks_per_chunk;  // 1, unless each block keeps to one head
  int64_t rounds;
  int64_t rows_per_thread;         // heads in norm_heads, or tokens in norm_tokens
  int64_t chunks, rows_per_chunk;  // of partial sums
  float inv_count;                 // 1 / the number of channels in a mean
};

struct NormTiling {
  Grid grid;
  int64_t pairing;
  bool by_tokens;   // a mean is too wide for part of a warp, and takes a block
  bool vectorized;  // every packet is whole and aligned, and positions are not float64
  NormWorkItems work_items[2];
};

static inline bool has_whole_packets(const Norm& a, int64_t packet) {
  bool vectorized = a.g.position_type != kFloat64;
  for (const NormTensor& x : a.tensors) {
    const int64_t stride_bits = x.in_batch | x.in_seq | x.in_head | x.out_batch | x.out_seq |
                                x.out_head | x.grad_batch | x.grad_seq | x.grad_head |
                                x.weight_stride;
    vectorized = vectorized && is_aligned(x.in) && is_aligned(x.out) && is_aligned(x.grad) &&
                 is_aligned(x.weight) && stride_bits % packet == 0;
  }
  return vectorized;
}

static inline NormTiling tile(const Norm& a, int64_t busy_threads) {
  NormTiling tiling{};
  const int64_t packet = 16 / element_size(a.g.type);
  tiling.vectorized =
      can_vectorize_segments(a.g, packet, &tiling.pairing) && has_whole_packets(a, packet);
  Grid& grid = tiling.grid = {0, 1, 1, kThreads, count_slices(a.g, packet)};
  while (grid.threads_x < min(grid.num_slices, kThreads)) grid.threads_x *= 2;
  grid.threads_y = kThreads / grid.threads_x;
  if (a.freq_grad) grid.blocks_y = divide_up(a.g.axes, kAxesPerBlock);
  tiling.by_tokens = a.across_heads || grid.num_slices > kWarp;

  int64_t rows = 0;
  for (const NormTensor& x : a.tensors) rows += x.batch * x.length * x.heads;
  for (int n = 0; n < 2; ++n) {
    const NormTensor& x = a.tensors[n];
    NormWorkItems& work_items = tiling.work_items[n];
    work_items.first_block = grid.blocks_x;
    if (x.batch == 0) continue;
    int64_t blocks_per_chunk = a.g.angles.heads > 1 ? x.heads : x.weight_rows;
    int64_t steps = x.length, groups = 1, work_items_per_round = grid.threads_y;
    work_items.rows_per_thread = 1;
    if (tiling.by_tokens) {
      if (a.across_heads) blocks_per_chunk = 1;
      groups = a.across_heads ? 1 : x.heads / blocks_per_chunk;
      const int64_t max_tokens =
          a.g.angles.source == kFromSpec ? kMaxTokens : kMaxTokensWithTensors;
      work_items.rows_per_thread = a.g.angles.heads > 1 ? 1 : min(max_tokens, grid.threads_y);
      steps = divide_up(x.length, work_items.rows_per_thread);
      work_items_per_round = 1;
    } else if (blocks_per_chunk == 1) {
      groups = divide_up(x.heads, choose_rows_per_thread(grid.threads_x * rows, busy_threads));
      // Even out the groups, because a thread computes all its rows, even those past the last head.
      work_items.rows_per_thread = divide_up(x.heads, groups);
    }
    order_work_items(&work_items, x.batch, steps, groups, x.out_head < x.out_seq, 64);
    group_heads(&work_items, a.g, x.heads);
    work_items.inv_count = 1.0f / (a.g.width * (a.across_heads ? x.heads : 1));
    work_items.blocks_per_chunk = divisor(blocks_per_chunk, 64);

    // A chunk's partial sums take a row of scratch, or one for each head.
    work_items.rows_per_chunk = a.across_heads ? x.heads : blocks_per_chunk;
    const int64_t rounds = divide_up(work_items.count, work_items_per_round);
    const int64_t chunks_that_fit = x.partial_rows / work_items.rows_per_chunk;
    work_items.rounds = x.partial_rows ? divide_up(rounds, chunks_that_fit) : 1;
    work_items.chunks = divide_up(rounds, work_items.rounds);
    grid.blocks_x += work_items.chunks * blocks_per_chunk;
  }
  return tiling;
}

}  // namespace pe
