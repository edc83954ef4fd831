// Divides a call among threads. It runs on the host at every launch, and takes well under a
// microsecond.
//
// A work item is a few rows, and a thread handles one slice of their channels. threadIdx.x and
// blockIdx.y index channel slices, and threadIdx.y and blockIdx.x index work items, so that no size
// meets the 65535 limit of a grid's y and z.
#pragma once

#include "../common.h"

namespace pe {

// Tuned on an H100. More rows per thread save instructions but lose bandwidth.
constexpr int kThreads = 128;  // as in PE_KERNEL
constexpr int kWarp = 32;
constexpr int kMaxRowsPerThread = 8;

struct Grid {
  int64_t blocks_x, blocks_y, threads_x, threads_y, num_slices;
};

// n / value is multiply_high(2 * n, magic) >> shift, in 32 bits for the fast path, else in 64.
struct Divisor {
  uint64_t value, magic, shift;
};

// The work items of one tensor. They are numbered through (batch, middle, inner), the last two
// being seq and head in the output's order.
struct WorkItems {
  int64_t count, first_block, heads_inner;
  Divisor middle, inner;
  Divisor angle_group;  // the adjacent heads that share angles, if those come as tensors
};

struct Tiling {
  Grid grid;
  int64_t rows_per_thread;  // heads at one position or, if along_seq, positions of one head
  int64_t pairing;          // of every rotated segment, if vectorized
  bool along_seq;
  bool vectorized;  // a thread moves 16 bytes at a time, not one element
  bool fast_path;   // the call can use the kernels that leave out every rarer option
  WorkItems work_items[2];
};

static inline bool is_aligned(const void* data) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0;
}

static inline Grid grid_for(int64_t num_slices, int64_t num_work_items) {
  const int64_t blocks_y = divide_up(num_slices, kThreads),
                threads_x = divide_up(num_slices, blocks_y);
  const int64_t threads_y = kThreads / threads_x;
  return {divide_up(num_work_items, threads_y), blocks_y, threads_x, threads_y, num_slices};
}

static inline Divisor divisor(uint64_t value, int bits) {
  const uint64_t shift = value == 1 ? 0 : 64 - __builtin_clzll(value - 1);
  const unsigned __int128 one = 1;
  return {value, static_cast<uint64_t>((one << (bits - 1 + shift)) / value + 1), shift};
}

// The bitwise or of every stride between rows of channels. A power of two divides the result only
// if it divides every stride, and exceeds the result only if it exceeds every stride.
static inline int64_t row_stride_bits(const Geometry& g) {
  int64_t bits = g.row_stride | g.table_stride;
  for (const TensorDesc& x : g.tensors) {
    bits |= x.out_batch | x.out_seq | x.out_head;
    if (g.id_type == kAbsent) bits |= x.in_batch | x.in_seq | x.in_head;
  }
  return bits;
}

static inline bool fits_fast_path(const Geometry& g, const Buffers& io, bool along_seq) {
  int64_t size_bits = g.rows | row_stride_bits(g);
  for (const TensorDesc& x : g.tensors) {
    size_bits |= x.in_batch | x.in_seq | x.in_head | x.batch * x.heads * g.length;
  }
  const bool is_floating = g.position_type == kFloat32 || g.position_type == kFloat64;
  if (g.axes > 1 || is_floating || g.angles.source != kFromSpec || size_bits >= 1 << 29)
    return false;
  if (g.kind == kRotary) return g.id_type == kAbsent && g.scale == 1 && !io.scales;
  if (along_seq && (g.offset_seq != 0 || g.position_type == kInt32)) return false;
  return g.kind == kSinusoidal && g.unit_gain && g.unencoded_id < 0 && g.id_type != kInt32;
}

// Whether every segment is a whole number of packet pairs, and the rotated ones share one pairing.
static inline bool can_vectorize_segments(const Geometry& g, int64_t packet, int64_t* pairing) {
  *pairing = kCopy;
  for (const Segment* segment = g.segments; segment < g.segments + g.num_segments; ++segment) {
    if (segment->width % (2 * packet) != 0) return false;
    if (segment->pairing == kCopy) continue;
    if (*pairing != kCopy && *pairing != segment->pairing) return false;
    *pairing = segment->pairing;
  }
  return true;
}

static inline int64_t count_slices(const Geometry& g, int64_t per_packet) {
  int64_t num_slices = 0;
  for (int r = 0; r < g.num_segments; ++r) {
    num_slices += divide_up(g.segments[r].width, 2 * per_packet);
  }
  return num_slices;
}

// `threads` is the number of threads that the call would have if each took one row.
static inline int64_t choose_rows_per_thread(int64_t threads, int64_t busy_threads) {
  int64_t rows_per_thread = 1;
  while (2 * rows_per_thread <= min(kMaxRowsPerThread, threads / busy_threads)) {
    rows_per_thread *= 2;
  }
  return rows_per_thread;
}

static inline void order_work_items(WorkItems* work_items, int64_t batch, int64_t steps,
                                    int64_t groups, bool heads_inner, int bits) {
  work_items->count = batch * steps * groups;
  work_items->heads_inner = heads_inner;
  work_items->middle = divisor(heads_inner ? steps : groups, bits);
  work_items->inner = divisor(heads_inner ? groups : steps, bits);
}

static inline void group_heads(WorkItems* work_items, const Geometry& g, int64_t heads) {
  if (g.angles.source == kFromSpec || heads == 0) return;
  work_items->angle_group = divisor(heads / g.angles.heads, 64);
}

static inline Tiling tile(const Geometry& g, const Buffers& io, int64_t busy_threads) {
  Tiling tiling{};
  const int64_t packet = 16 / element_size(g.type);
  tiling.vectorized = is_aligned(io.in[0]) && is_aligned(io.in[1]) && is_aligned(io.out[0]) &&
                      is_aligned(io.out[1]) && is_aligned(io.table) &&
                      (g.width | row_stride_bits(g)) % packet == 0 &&
                      can_vectorize_segments(g, packet, &tiling.pairing);
  // Looping over the rows that share a position pays only if there are several of them.
  tiling.along_seq = g.kind != kRotary && g.tensors[0].heads < min(4, g.length);
  tiling.fast_path =
      tiling.vectorized && !io.token_numbers && fits_fast_path(g, io, tiling.along_seq);

  const int64_t per_packet = tiling.vectorized ? packet : 1;
  const int64_t num_slices = g.num_segments ? count_slices(g, per_packet) : g.width / per_packet;
  int64_t rows = 0;
  for (const TensorDesc& x : g.tensors) rows += x.batch * x.heads * g.length;
  tiling.rows_per_thread = choose_rows_per_thread(num_slices * rows, busy_threads);
  for (const TensorDesc& x : g.tensors) {  // a thread's heads must share their angles
    while (g.angles.heads > 1 && x.heads / g.angles.heads % tiling.rows_per_thread != 0) {
      tiling.rows_per_thread /= 2;
    }
  }

  tiling.grid = grid_for(num_slices, 0);
  const int bits = tiling.fast_path ? 32 : 64;
  for (int n = 0; n < 2; ++n) {
    const TensorDesc& x = g.tensors[n];
    const int64_t steps = tiling.along_seq ? divide_up(g.length, tiling.rows_per_thread) : g.length;
    const int64_t groups =
        max(1, tiling.along_seq ? x.heads : divide_up(x.heads, tiling.rows_per_thread));
    WorkItems& work_items = tiling.work_items[n];
    order_work_items(&work_items, x.batch, steps, groups, x.out_head < x.out_seq, bits);
    group_heads(&work_items, g, x.heads);
    work_items.first_block = tiling.grid.blocks_x;
    tiling.grid.blocks_x += divide_up(work_items.count, tiling.grid.threads_y);
  }
  return tiling;
}

}  // namespace pe
