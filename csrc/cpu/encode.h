// Lookup, scale, and addition or rotation, in one pass.
//
// A task is a tile of positions for a group of heads. Its terms are generated once, into scratch
// that stays in cache, and tasks follow the output's memory order so that a page is written soon
// after the operating system has zeroed it. Ids are range-checked before their row is read.
#pragma once

#include "dropout.h"
#include "kernels.h"
#include "streaming.h"

namespace pe {
namespace {

constexpr int64_t kTaskElements = 65536;  // of adjacent heads in one task

int64_t all_rows(const Geometry& g) {
  const auto& [x, k] = g.operands;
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

  Status run(int operand, int part, int parts) {
    const Operand& x = g.operands[operand];
    if (x.batch == 0) return kOk;
    // Where heads are adjacent, one position serves a stretch of memory and needs no tile.
    const bool heads_inner = x.heads > 1 && (g.length == 1 || x.out_head < x.out_seq);
    int64_t span = heads_inner ? 1 : least(tile_tokens(g), g.length);
    int64_t group = heads_inner ? most(1, kTaskElements / g.width) : kOpenHeads;
    const auto tasks_in = [&] {
      return x.batch * divide_up(g.length, span) * divide_up(x.heads, group);
    };
    // Shares are whole tasks, so there must be enough for them to come out even.
    while (parts > 1 && tasks_in() < 16 * parts && span * group > 1) {
      if (span > Terms::kSpan || group == 1) {
        span /= 2;
      } else {
        group /= 2;
      }
    }
    group = divide_up(x.heads, divide_up(x.heads, group));
    const int64_t tiles = divide_up(g.length, span), groups = divide_up(x.heads, group);
    const int64_t inner = heads_inner ? groups : tiles, outer = heads_inner ? tiles : groups;
    const int64_t begin = tasks_in() * part / parts, end = tasks_in() * (part + 1) / parts;

    // A sinusoid that no other row shares is cheaper to add as it is made.
    fused = g.kind == kSinusoidal && x.heads == 1 && g.axes == 1 && g.position_type != kFloat32 &&
            g.position_type != kFloat64 && (x.batch == 1 || varies_by_batch(g));
    const int64_t row_bytes = g.width * sizeof(T), rows = x.batch * x.heads * g.length;
    const bool is_cached = g.id_type == kAbsent && rows * row_bytes <= kCachedBytes;
    rows_ahead = is_cached ? 0 : divide_up(kBytesAhead, row_bytes);
    const Streamer<T> streamer(g, all_rows(g), io.in[operand] == io.out[operand], staged);
    int64_t b = begin / inner / outer, o = begin / inner % outer, i = begin % inner;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t s = (heads_inner ? o : i) * span, h = (heads_inner ? i : o) * group;
      const int64_t tokens = least(span, g.length - s), heads = least(group, x.heads - h);
      if (!fused && !tile.fill(b, s, tokens)) return kBadPosition;
      for (int64_t n = 0; n < (heads_inner ? 1 : heads); ++n) {
        if (!encode(operand, {b, s, h + n, heads_inner ? heads : tokens, heads_inner}, streamer))
          return kBadId;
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
  bool encode(int operand, const Line line, const Streamer<T>& streamer) {
    const Operand& x = g.operands[operand];
    const T* const source = static_cast<const T*>(io.in[operand]);
    const int64_t at = line.b * x.in_batch + line.s * x.in_seq + line.h * x.in_head;
    const int64_t to = line.b * x.out_batch + line.s * x.out_seq + line.h * x.out_head;
    Rows<T> rows{source, static_cast<T*>(io.out[operand]) + to, tile.terms(0), line.count};
    rows.in_step = line.along_heads ? x.in_head : x.in_seq;
    rows.out_step = line.along_heads ? x.out_head : x.out_seq;
    rows.term_step = line.along_heads ? 0 : Terms::token_size(g);
    rows.ahead = rows_ahead * rows.in_step * sizeof(T);
    if (g.id_type == kAbsent && !fused && !io.seed) {
      rows.in += at;
      if (streamer.takes(rows)) {
        streamer.turn(rows);
      } else if (g.run_count > 1 && rows_ahead) {
        encode_in_order(rows);
      } else {
        encode_rows(g, rows);
      }
      return true;
    }

    const int64_t reach = line.along_heads ? x.heads - line.h : g.length - line.s;
    for (int64_t i = 0; i < line.count; ++i) {
      Rows<T> row{source, rows.out + i * rows.out_step, rows.term + i * rows.term_step, 1};
      int64_t start = at + i * rows.in_step;
      bool unencoded = false;
      row.ahead = rows.ahead;
      if (g.id_type != kAbsent) {
        const int64_t id = read_integer(io.ids, g.id_type, start);
        if (outside(id, g.rows)) return false;
        const int64_t skip = i + rows_ahead < reach ? rows_ahead * rows.in_step : 0;
        const uint64_t next = read_integer(io.ids, g.id_type, start + skip);
        row.ahead = (next - id) * g.row_stride * sizeof(T);
        start = id * g.row_stride;
        unencoded = id == g.unencoded_id;
      }
      row.in += start;
      if (!io.seed) {
        encode_row(row, line.b, line.s + i, unencoded);
        continue;
      }
      const Rows<T, float> to_scratch{row.in, staged, row.term, 1, 0, 0, 0, row.ahead};
      encode_row(to_scratch, line.b, line.s + i, unencoded);
      const auto kept = mask.of(index_at(g, io, to + i * rows.out_step), g.width);
      const float* const from = staged;
      store_each(row.out, g.width,
                 [=](int64_t c, int n) PE_LAMBDA { return load(from + c, n) * kept(c); });
    }
    return true;
  }

  // Each run is a sweep over the rows, which would leave gaps in what memory is asked for.
  void encode_in_order(const Rows<T>& rows) const {
    const int64_t together = divide_up(rows_ahead, 2), ahead = rows_ahead * rows.out_step;
    for (int64_t i = 0; i < rows.count; i += together) {
      const Rows<T> few = rows.from(i, together);
      for (int64_t row = 0; row < few.count; ++row) {
        for (int64_t c = 0; c < g.width; c += kLineBytes / sizeof(T)) {
          prefetch(few.out + row * few.out_step + c, ahead * sizeof(T));
        }
      }
      encode_rows(g, few);
    }
  }

  template <class Row>
  PE_LAMBDA void encode_row(const Row& row, int64_t b, int64_t s, bool unencoded) {
    if (unencoded) return scale_rows(row, {kCopy, 0, g.width}, g.scale);
    if (!fused) return encode_rows(g, row);
    const AngleSum sum = tile.maker.at_integer(read_position<kIntegers>(g, io, b, s).whole);
    add_rows(row, g.width, g.scale, [=](const float*, int64_t c) PE_LAMBDA { return sum(c).sin; });
  }

  const Geometry& g;
  const Buffers& io;
  Tile tile;
  Mask mask;
  float* const staged;  // a row before its dropout, or the streamer's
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
