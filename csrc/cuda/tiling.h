// Lays a call over threads. It runs on the host at every launch, and takes well under a
// microsecond.
//
// threadIdx.x and blockIdx.y count lanes, and threadIdx.y and blockIdx.x count items, so that no
// size meets the 65535 limit of a grid's y and z.
#pragma once

#include "../arguments.h"

namespace pe {

// Tuned on an H100. Longer walks save instructions but lose bandwidth.
constexpr int kThreads = 128;  // as in PE_KERNEL
constexpr int kWarp = 32;
constexpr int kMaxWalk = 8;

struct Grid {
  int64_t blocks_x, blocks_y, threads_x, threads_y, lanes;
};

// n / value is multiply_high(2 * n, magic) >> shift, in 32 bits for the lean kernels, else in 64.
struct Divisor {
  uint64_t value, magic, shift;
};

// One operand's items. They count through (batch, middle, inner), the last two being seq and head
// in the output's order.
struct Items {
  int64_t count, first_block, heads_inner;
  Divisor middle, inner;
};

struct Tiling {
  Grid grid;
  int64_t walk;     // rows in an item: heads at one position or, along_seq, positions of one head
  int64_t pairing;  // of every wide run that turns
  bool along_seq;
  bool wide;  // a lane moves 16 bytes at a time, not one element
  bool lean;  // the kernels that leave out every rarer option can serve
  Items items[2];
};

static inline bool is_aligned(const void* data) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0;
}

static inline Grid grid_for(int64_t lanes, int64_t items) {
  const int64_t blocks_y = divide_up(lanes, kThreads), threads_x = divide_up(lanes, blocks_y);
  const int64_t threads_y = kThreads / threads_x;
  return {divide_up(items, threads_y), blocks_y, threads_x, threads_y, lanes};
}

static inline Divisor divisor(uint64_t value, int bits) {
  const uint64_t shift = value == 1 ? 0 : 64 - __builtin_clzll(value - 1);
  const unsigned __int128 one = 1;
  return {value, static_cast<uint64_t>((one << (bits - 1 + shift)) / value + 1), shift};
}

// Every stride that leads from one row of channels to another, joined by a bitwise or. So a power
// of two divides the result, or exceeds it, only if it does that to each of them.
static inline int64_t row_stride_bits(const Geometry& g) {
  int64_t bits = g.row_stride | g.table_stride;
  for (const Operand& x : g.operands) {
    bits |= x.out_batch | x.out_seq | x.out_head;
    if (g.id_type == kAbsent) bits |= x.in_batch | x.in_seq | x.in_head;
  }
  return bits;
}

static inline bool is_usual(const Geometry& g, const Buffers& io, bool along_seq) {
  int64_t size_bits = g.rows | row_stride_bits(g);
  for (const Operand& x : g.operands) {
    size_bits |= x.in_batch | x.in_seq | x.in_head | x.batch * x.heads * g.length;
  }
  const bool real = g.position_type == kFloat32 || g.position_type == kFloat64;
  if (g.axes > 1 || real || size_bits >= 1 << 29) return false;
  if (g.kind == kRotary) return g.id_type == kAbsent && g.scale == 1 && !io.scales;
  if (along_seq && (g.offset_seq != 0 || g.position_type == kInt32)) return false;
  return g.kind == kSinusoidal && g.unit_gain && g.unencoded_id < 0 && g.id_type != kInt32;
}

// Whether every run is whole packets, and those that turn are all paired alike.
static inline bool has_wide_runs(const Geometry& g, int64_t packet, int64_t* pairing) {
  *pairing = kCopy;
  for (const Run* run = g.runs; run < g.runs + g.run_count; ++run) {
    if (run->width % (2 * packet) != 0) return false;
    if (run->pairing == kCopy) continue;
    if (*pairing != kCopy && *pairing != run->pairing) return false;
    *pairing = run->pairing;
  }
  return true;
}

static inline int64_t lanes_of_runs(const Geometry& g, int64_t per_packet) {
  int64_t lanes = 0;
  for (int r = 0; r < g.run_count; ++r) lanes += divide_up(g.runs[r].width, 2 * per_packet);
  return lanes;
}

// For a call that would have `threads` threads if each took one row.
static inline int64_t walk_for(int64_t threads, int64_t busy_threads) {
  int64_t walk = 1;
  while (2 * walk <= least(kMaxWalk, threads / busy_threads)) walk *= 2;
  return walk;
}

static inline void order_items(Items* items, int64_t batch, int64_t steps, int64_t groups,
                               bool heads_inner, int bits) {
  items->count = batch * steps * groups;
  items->heads_inner = heads_inner;
  items->middle = divisor(heads_inner ? steps : groups, bits);
  items->inner = divisor(heads_inner ? groups : steps, bits);
}

static inline Tiling tile(const Geometry& g, const Buffers& io, int64_t busy_threads) {
  Tiling tiling{};
  const int64_t packet = 16 / element_size(g.type);
  tiling.wide = is_aligned(io.in[0]) && is_aligned(io.in[1]) && is_aligned(io.out[0]) &&
                is_aligned(io.out[1]) && is_aligned(io.table) &&
                (g.width | row_stride_bits(g)) % packet == 0 &&
                has_wide_runs(g, packet, &tiling.pairing);
  // Walking across the rows that share a position pays only if there are a few.
  tiling.along_seq = g.kind != kRotary && g.operands[0].heads < least(4, g.length);
  tiling.lean = tiling.wide && !io.token_numbers && is_usual(g, io, tiling.along_seq);

  const int64_t per_lane = tiling.wide ? packet : 1;
  const int64_t lanes = g.run_count ? lanes_of_runs(g, per_lane) : g.width / per_lane;
  int64_t rows = 0;
  for (const Operand& x : g.operands) rows += x.batch * x.heads * g.length;
  tiling.walk = walk_for(lanes * rows, busy_threads);

  tiling.grid = grid_for(lanes, 0);
  const int bits = tiling.lean ? 32 : 64;
  for (int n = 0; n < 2; ++n) {
    const Operand& x = g.operands[n];
    const int64_t steps = tiling.along_seq ? divide_up(g.length, tiling.walk) : g.length;
    const int64_t groups = most(1, tiling.along_seq ? x.heads : divide_up(x.heads, tiling.walk));
    Items& items = tiling.items[n];
    order_items(&items, x.batch, steps, groups, x.out_head < x.out_seq, bits);
    items.first_block = tiling.grid.blocks_x;
    tiling.grid.blocks_x += divide_up(items.count, tiling.grid.threads_y);
  }
  return tiling;
}

}  // namespace pe
