// Lookup, scale, and addition or rotation, in one pass.
//
// A task is a tile of positions for a group of heads. Its position rows are generated once, into
// scratch that stays in cache, and tasks follow the output's memory order so that a page is written
// soon after the operating system has zeroed it. Ids are range-checked before their row is read.
#pragma once

#include "dropout.h"
#include "kernels.h"
#include "streaming.h"

namespace pe {
namespace {

constexpr int64_t kTaskElements = 65536;  // of adjacent heads in one task

int64_t all_rows(const Geometry& g) {
  const auto& [x, k] = g.tensors;
  return (x.batch * x.heads + k.batch * k.heads) * g.length;
}

// One thread's share of a call.
template <class T>
class Encoder {
 public:
  static int64_t scratch_size(const Geometry& g) {
    return Tile::scratch_size(g) + Mask::scratch_size(g) + Streamer<T>::scratch_size(g);
  }

  Encoder(const Geometry& g, const Buffers& io, float* memory)
      : g(g),
        io(io),
        tile(g, io, memory),
        mask(g, io, memory + Tile::scratch_size(g)),
        staged(memory + Tile::scratch_size(g) + Mask::scratch_size(g)) {}

  Status run(int tensor, int part, int parts) {
    const TensorDesc& x = g.tensors[tensor];
    if (x.batch == 0) return kOk;
    // Where heads are adjacent, one position serves a stretch of memory and needs no tile.
    const bool heads_inner = x.heads > 1 && (g.length == 1 || x.out_head < x.out_seq);
    int64_t tile_length = heads_inner ? 1 : min(tile_tokens(g), g.length);
    int64_t group_size = heads_inner ? max(1, kTaskElements / g.width) : kOpenHeads;
    if (heads_inner && g.angles.heads > 1) group_size = min(group_size, tile_tokens(g));
    const auto tasks_in = [&] {
      return x.batch * divide_up(g.length, tile_length) * divide_up(x.heads, group_size);
    };
    // Threads take whole tasks, so there must be enough tasks to balance the load.
    while (parts > 1 && tasks_in() < 16 * parts && tile_length * group_size > 1) {
      if (tile_length > PositionRows::kBaseSpacing || group_size == 1) {
        tile_length /= 2;
      } else {
        group_size /= 2;
      }
    }
    group_size = divide_up(x.heads, divide_up(x.heads, group_size));
    const int64_t tiles = divide_up(g.length, tile_length), groups = divide_up(x.heads, group_size);
    const int64_t inner = heads_inner ? groups : tiles, outer = heads_inner ? tiles : groups;
    const int64_t begin = tasks_in() * part / parts, end = tasks_in() * (part + 1) / parts;

    // A sinusoid that no other row shares is cheaper to add as it is computed, without a tile.
    fused = g.kind == kSinusoidal && x.heads == 1 && g.axes == 1 && g.position_type != kFloat32 &&
            g.position_type != kFloat64 && (x.batch == 1 || varies_by_batch(g));
    const int64_t row_bytes = g.width * sizeof(T), rows = x.batch * x.heads * g.length;
    const bool is_cached = g.id_type == kAbsent && rows * row_bytes <= kCachedBytes;
    rows_ahead = is_cached ? 0 : divide_up(kBytesAhead, row_bytes);
    const Streamer<T> streamer(g, all_rows(g), io.in[tensor] == io.out[tensor], staged);
    int64_t b = begin / inner / outer, o = begin / inner % outer, i = begin % inner;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t s = (heads_inner ? o : i) * tile_length, h = (heads_inner ? i : o) * group_size;
      const int64_t tokens = min(tile_length, g.length - s), heads = min(group_size, x.heads - h);
      for (int64_t n = 0; n < (heads_inner ? 1 : heads); ++n) {
        const RowRange range{b, s, h + n, heads_inner ? heads : tokens, heads_inner};
        if (!fused && !tile.fill(range, x.heads)) return kBadPosition;
        if (!encode(tensor, range, streamer)) return kBadId;
      }
      if (++i < inner) continue;
      i = 0;
      if (++o < outer) continue;
      o = 0;
      ++b;
    }
    return kOk;
  }

 private:
  // False for a bad id.
  bool encode(int tensor, const RowRange range, const Streamer<T>& streamer) {
    const TensorDesc& x = g.tensors[tensor];
    const T* const source = static_cast<const T*>(io.in[tensor]);
    const int64_t at = range.b * x.in_batch + range.s * x.in_seq + range.h * x.in_head;
    const int64_t to = range.b * x.out_batch + range.s * x.out_seq + range.h * x.out_head;
    Rows<T> rows{source, static_cast<T*>(io.out[tensor]) + to, tile.position_row(0), range.count};
    rows.in_step = range.along_heads ? x.in_head : x.in_seq;
    rows.out_step = range.along_heads ? x.out_head : x.out_seq;
    rows.position_row_step = tile.step(range);
    rows.ahead = rows_ahead * rows.in_step * sizeof(T);
    if (g.id_type == kAbsent && !fused && !io.seed) {
      rows.in += at;
      if (streamer.can_stream(rows)) {
        streamer.rotate(rows);
      } else if (g.num_segments > 1 && rows_ahead) {
        encode_in_order(rows);
      } else {
        encode_rows(g, rows);
      }
      return true;
    }

    const int64_t rows_left = range.along_heads ? x.heads - range.h : g.length - range.s;
    for (int64_t i = 0; i < range.count; ++i) {
      Rows<T> row{source, rows.out + i * rows.out_step,
                  rows.position_row + i * rows.position_row_step, 1};
      int64_t start = at + i * rows.in_step;
      bool unencoded = false;
      row.ahead = rows.ahead;
      if (g.id_type != kAbsent) {
        const int64_t id = read_integer(io.ids, g.id_type, start);
        if (outside(id, g.rows)) return false;
        const int64_t skip = i + rows_ahead < rows_left ? rows_ahead * rows.in_step : 0;
        const uint64_t next = read_integer(io.ids, g.id_type, start + skip);
        row.ahead = (next - id) * g.row_stride * sizeof(T);
        start = id * g.row_stride;
        unencoded = id == g.unencoded_id;
      }
      row.in += start;
      if (!io.seed) {
        encode_row(row, range.b, range.s + i, unencoded);
        continue;
      }
      const Rows<T, float> to_scratch{row.in, staged, row.position_row, 1, 0, 0, 0, row.ahead};
      encode_row(to_scratch, range.b, range.s + i, unencoded);
      const auto kept = mask.of(index_at(g, io, to + i * rows.out_step), g.width);
      const float* const from = staged;
      store_each(row.out, g.width,
                 [=](int64_t c, int n) PE_LAMBDA { return load(from + c, n) * kept(c); });
    }
    return true;
  }

  // encode_rows makes one pass over the rows for each segment, which would access memory with gaps.
  // Taking a few rows at a time keeps the accesses close to sequential.
  void encode_in_order(const Rows<T>& rows) const {
    const int64_t rows_at_once = divide_up(rows_ahead, 2), ahead = rows_ahead * rows.out_step;
    for (int64_t i = 0; i < rows.count; i += rows_at_once) {
      const Rows<T> subset = rows.from(i, rows_at_once);
      for (int64_t row = 0; row < subset.count; ++row) {
        for (int64_t c = 0; c < g.width; c += kLineBytes / sizeof(T)) {
          prefetch(subset.out + row * subset.out_step + c, ahead * sizeof(T));
        }
      }
      encode_rows(g, subset);
    }
  }

  template <class Row>
  PE_LAMBDA void encode_row(const Row& row, int64_t b, int64_t s, bool unencoded) {
    if (unencoded) return scale_rows(row, {kCopy, 0, g.width}, g.scale);
    if (!fused) return encode_rows(g, row);
    const AngleSum sum = tile.generator.at_integer(read_position<kIntegers>(g, io, b, s).whole);
    add_rows(row, g.width, g.scale, [=](const float*, int64_t c) PE_LAMBDA { return sum(c).sin; });
  }

  const Geometry& g;
  const Buffers& io;
  Tile tile;
  Mask mask;
  float* const staged;  // a row before its dropout, or the streamer's buffer
  bool fused = false;
  int64_t rows_ahead = 0;
};

Status encode(const Geometry& g, const Buffers& io, int part, int parts) {
  float* const memory = scratch(Encoder<float>::scratch_size(g));
  if (!memory) return kNoMemory;
  return with_type(g.type, [&](auto element) {
    Encoder<decltype(element)> encoder(g, io, memory);
    const Status status = encoder.run(0, part, parts);
    return status ? status : encoder.run(1, part, parts);
  });
}

}  // namespace
}  // namespace pe
