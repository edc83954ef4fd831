// The position row of any encoding that is added.
#pragma once

#include "freqs.cuh"

namespace pe {

// A position row holds the values that a position adds to a token. In each generator, `next`
// gives the thread's slice of the next position row, and `prepare` may load ahead for a few rows.
struct PositionRowBase {
  PE_METHOD void prepare(const Geometry&, int) {}
  PE_METHOD void finish() const {}
};

template <int V>
struct GeneralPositionRow : PositionRowBase {
  int channel;
  int64_t b, next_s;
  bool bad = false;

  PE_METHOD GeneralPositionRow(const Geometry&, const Buffers&, int channel, int64_t b, int64_t s)
      : channel(channel), b(b), next_s(s) {}

  PE_METHOD void finish() const {
    PE_REQUIRE(!bad, kBadPosition, "positions must be rows of the learned table");
  }

  PE_METHOD void next(const Geometry& g, const Buffers& io, int, float* position_row) {
    const int64_t s = next_s++;
    if (g.kind == kSinusoidal) {
      Freqs<V> freqs;
      freqs.load(g, io.freqs + channel, true);
      freqs.template angles<kDoubles>(g, io, b, s, position_row);
      PE_UNROLL for (int i = 0; i < V; ++i) {
        position_row[i] = freqs.gain[i] * fast_sin(position_row[i]);
      }
      return;
    }
    const Position p = read_position<kDoubles>(g, io, b, s);
    if (g.kind == kLearned) {
      bad |= outside(p.whole, g.table_rows);
      const int64_t at = (outside(p.whole, g.table_rows) ? 0 : p.whole) * g.table_stride + channel;
      load_as<V>(g.table_type, io.table, at, position_row);
    } else {
      const float value = g.kind == kNormalized ? normalized(g, p) : -0.0f;
      PE_UNROLL for (int i = 0; i < V; ++i) position_row[i] = value;
    }
  }
};

}  // namespace pe
