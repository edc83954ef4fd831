// Keeps position rows in the cache, for all the rows of a tensor that share them.
#pragma once

#include "position_rows.h"

namespace pe {
namespace {

// `count` rows from (b, s, h), along the heads or the sequence.
struct RowRange {
  int64_t b, s, h, count;
  bool along_heads;
};

// The floats of position rows in one tile. A rotation reads twice as many of them as it writes, so
// its tile must stay in the L1 cache.
constexpr int64_t kTileFloats = 32768, kRotaryTileFloats = 4096;

int64_t tile_tokens(const Geometry& g) {
  return max(1, (g.kind == kRotary ? kRotaryTileFloats : kTileFloats) / PositionRows::row_size(g));
}

// The position rows of adjacent positions, cached while tasks ask for the same ones. Where angles
// go by head, it may hold those of one token's heads instead.
class Tile {
 public:
  // For tile_tokens rows, or `min_rows` if that is more.
  static int64_t scratch_size(const Geometry& g, int64_t min_rows = 1) {
    return PositionRows::scratch_size(g) +
           max(tile_tokens(g), min_rows) * PositionRows::row_size(g);
  }

  Tile(const Geometry& g, const Buffers& io, float* memory)
      : generator(g, io, memory), g(g), first(memory + PositionRows::scratch_size(g)) {}

  // The rows of a range, in a tensor with `heads` heads. False if a position is outside a learned
  // table.
  bool fill(RowRange range, int64_t heads) {
    if (!varies_by_batch(g)) range.b = 0;
    if (g.angles.heads > 1) {
      const int64_t group = heads / g.angles.heads;
      if (!range.along_heads) return fill_tokens(range.b, range.s, range.h / group, range.count);
      cached.b = -1;
      generator.fill_heads(range.b, range.s, range.h, range.count, group, first);
      return true;
    }
    return fill_tokens(range.b, range.s, 0, range.along_heads ? 1 : range.count);
  }

  float* position_row(int64_t n) const { return first + n * PositionRows::row_size(g); }

  // From one row of a range to the next.
  int64_t step(const RowRange& range) const {
    return range.along_heads && g.angles.heads == 1 ? 0 : PositionRows::row_size(g);
  }

  PositionRows generator;

 private:
  bool fill_tokens(int64_t b, int64_t s, int64_t head, int64_t count) {
    if (b == cached.b && s == cached.s && head == cached.head && count <= cached.count) return true;
    cached = {b, s, head, count};
    for (int64_t i = 0; i < count; ++i) {
      if (head > 0) {
        generator.fill_heads(b, s + i, head, 1, 1, position_row(i));
      } else if (!generator.fill(b, s + i, position_row(i))) {
        return false;
      }
    }
    return true;
  }

  const Geometry& g;
  float* const first;
  struct {
    int64_t b, s, head, count;
  } cached{-1};
};

}  // namespace
}  // namespace pe
