// Lays a call of norm_rotate over threads, on the host.
//
// Which kernel serves, and which lane holds which channels, follow from the options alone. So a
// token's sums are added in one order, whatever the batch, the strides or the alignment.
#pragma once

#include "../norm.h"
#include "tiling.h"

namespace pe {

constexpr int kMaxTokens = 8;  // that a block of norm_tokens takes at once

// A side's blocks count through (chunk, own head). A block does `rounds` rounds of its chunk.
struct NormItems : Items {
  Divisor own_heads;  // 1, unless each block keeps to one head
  int64_t rounds;
  int64_t walk;          // heads in an item of norm_heads, or tokens in one of norm_tokens
  int64_t partial_rows;  // that its blocks write
  float share;           // of one channel in a mean
};

struct NormTiling {
  Grid grid;
  int64_t pairing;
  bool by_tokens;  // a mean is too wide for part of a warp, and takes a block
  bool whole;      // every packet is whole and aligned, and positions are not float64
  NormItems items[2];
};

static inline bool has_whole_packets(const Norm& a, int64_t packet) {
  bool whole = a.g.position_type != kFloat64;
  for (const NormSide& x : a.sides) {
    const int64_t stride_bits = x.in_batch | x.in_seq | x.in_head | x.out_batch | x.out_seq |
                                x.out_head | x.grad_batch | x.grad_seq | x.grad_head |
                                x.weight_stride;
    whole = whole && is_aligned(x.in) && is_aligned(x.out) && is_aligned(x.grad) &&
            is_aligned(x.weight) && stride_bits % packet == 0;
  }
  return whole;
}

static inline NormTiling tile(const Norm& a, int64_t busy_threads) {
  NormTiling tiling{};
  const int64_t packet = 16 / element_size(a.g.type);
  tiling.whole = has_wide_runs(a.g, packet, &tiling.pairing) && has_whole_packets(a, packet);
  Grid& grid = tiling.grid = {0, 1, 1, kThreads, lanes_of_runs(a.g, packet)};
  while (grid.threads_x < least(grid.lanes, kThreads)) grid.threads_x *= 2;
  grid.threads_y = kThreads / grid.threads_x;
  tiling.by_tokens = a.across_heads || grid.lanes > kWarp;

  int64_t rows = 0;
  for (const NormSide& x : a.sides) rows += x.batch * x.length * x.heads;
  for (int n = 0; n < 2; ++n) {
    const NormSide& x = a.sides[n];
    NormItems& items = tiling.items[n];
    items.first_block = grid.blocks_x;
    if (x.batch == 0) continue;
    int64_t own_heads = x.weight_rows, steps = x.length, groups = 1, at_once = grid.threads_y;
    items.walk = 1;
    if (tiling.by_tokens) {
      if (a.across_heads) own_heads = 1;
      groups = a.across_heads ? 1 : x.heads / own_heads;
      items.walk = least(kMaxTokens, grid.threads_y);
      steps = divide_up(x.length, items.walk);
      at_once = 1;
    } else if (own_heads == 1) {
      groups = divide_up(x.heads, walk_for(grid.threads_x * rows, busy_threads));
      items.walk = divide_up(x.heads, groups);  // a thread computes all of its walk, live or not
    }
    order_items(&items, x.batch, steps, groups, x.out_head < x.out_seq, 64);
    items.share = 1.0f / (a.g.width * (a.across_heads ? x.heads : 1));
    items.own_heads = divisor(own_heads, 64);

    // A chunk's sums for the weight take a row of scratch, or one for each head.
    const int64_t rows_each = a.across_heads ? x.heads : own_heads;
    const int64_t rounds = divide_up(items.count, at_once);
    items.rounds = x.partials ? divide_up(rounds, x.partial_rows / rows_each) : 1;
    const int64_t chunks = divide_up(rounds, items.rounds);
    items.partial_rows = chunks * rows_each;
    grid.blocks_x += chunks * own_heads;
  }
  return tiling;
}

}  // namespace pe
