// Lookup, scale, and addition of a sinusoid, a learned row or nothing.
//
// A thread keeps one slice of channels and loops over a few rows. Where batch rows share their
// positions it loops over them and generates its position row once; otherwise it loops along the
// sequence.
// Bytes moved per token: an id and a row in, a row out.

#include "dropout.cuh"
#include "position_row.cuh"

namespace pe {

// These three generators are for the fast path: sinusoids of gain 1, at integer positions on one
// axis, with one offset. This one is for rows that share a single position.
template <int V>
struct SharedPositionRow : PositionRowBase {
  Freqs<V> freqs;
  uint64_t position;

  PE_METHOD SharedPositionRow(const Geometry& g, const Buffers& io, int channel, int64_t b,
                              int64_t s)
      : position(read_position<kIntegers>(g, io, b, s).whole) {
    freqs.load(g, io.freqs + channel, true);
  }

  PE_METHOD void next(const Geometry&, const Buffers&, int, float* position_row) const {
    PE_UNROLL for (int i = 0; i < V; ++i) position_row[i] = fast_sin(freqs.angle(i, position));
  }
};

// For positions that count up: adding the phase increment gives the same bits as multiplying.
template <int V>
struct CountingPositionRow : PositionRowBase {
  uint64_t increment[V], phase[V];

  PE_METHOD CountingPositionRow(const Geometry& g, const Buffers& io, int channel, int64_t b,
                                int64_t s) {
    const uint64_t position = read_offset(g, io, b, s) + s;
    Freqs<V> freqs;
    freqs.load(g, io.freqs + channel, true);
    PE_UNROLL for (int i = 0; i < V; ++i) {
      increment[i] = uint64_t{freqs.high.words[i]} << 32 | freqs.low.words[i];
      phase[i] = position * increment[i] + (uint64_t{freqs.phase.words[i]} << 32);
    }
  }

  PE_METHOD void next(const Geometry&, const Buffers&, int, float* position_row) {
    PE_UNROLL for (int i = 0; i < V; ++i) {
      position_row[i] = fast_sin(static_cast<int32_t>(phase[i] >> 32) * kRadiansPerUnit);
      phase[i] += increment[i];
    }
  }
};

// For int64 positions from a tensor.
template <int V>
struct GivenPositionRow : PositionRowBase {
  Freqs<V> freqs;
  const int64_t* given;
  uint64_t offset, positions[kInFlight] = {};

  PE_METHOD GivenPositionRow(const Geometry& g, const Buffers& io, int channel, int64_t b,
                             int64_t s)
      : given(static_cast<const int64_t*>(io.positions) + b * g.position_batch +
              s * g.position_seq),
        offset(read_offset(g, io, b, s)) {
    freqs.load(g, io.freqs + channel, true);
  }

  PE_METHOD void prepare(const Geometry& g, int left) {
    PE_UNROLL for (int r = 0; r < kInFlight; ++r, given += g.position_seq) {
      if (r < left) positions[r] = *given;
    }
  }

  PE_METHOD void next(const Geometry&, const Buffers&, int r, float* position_row) const {
    PE_UNROLL for (int i = 0; i < V; ++i) {
      position_row[i] = fast_sin(freqs.angle(i, positions[r] + offset));
    }
  }
};

template <class T, int V, RowSource kSource, class PositionRow, bool kAlongSeq,
          bool kMayDrop = true>
PE_KERNEL add(PE_ARGUMENT Geometry g, PE_ARGUMENT Buffers io, PE_ARGUMENT Tiling tiling) {
  RowCursor<T, kSource> cursor;
  if (!cursor.template locate<kAlongSeq>(g, io, tiling, 0)) return;
  const int channel = slice_index() * V;
  cursor.source += channel;
  cursor.out += channel;

  PositionRow generator(g, io, channel, cursor.b, cursor.s);
  const bool drops = kMayDrop && (kSource != kGeneral || io.seed);
  const uint64_t seed = drops ? *io.seed : 0;
  const float scale = scale_of(g.scale, io.scales);
  float position_row[V] = {};
  if constexpr (!kAlongSeq) generator.next(g, io, 0, position_row);
  PE_ROLLED for (; cursor.left > 0; cursor.left -= kInFlight) {
    const T* rows[kInFlight];
    bool unencoded[kInFlight];
    Packet<T, V> x[kInFlight];
    generator.prepare(g, cursor.left);
    cursor.next(g, io, rows, unencoded);
    PE_UNROLL for (int r = 0; r < kInFlight; ++r) {
      if (r < cursor.left) x[r].load(rows[r]);
    }
    PE_UNROLL for (int r = 0; r < kInFlight && r < cursor.left;
                   ++r, cursor.out += cursor.out_step) {
      if constexpr (kAlongSeq) generator.next(g, io, r, position_row);
      float y[V];
      // Adding -0 changes nothing, not even the sign of a zero.
      PE_UNROLL for (int i = 0; i < V; ++i) {
        y[i] = fmaf(x[r][i], scale, unencoded[r] ? -0.0f : position_row[i]);
      }
      if (drops) {
        const uint64_t offset = cursor.out - static_cast<T*>(io.out[0]);
        drop<V>(g, seed, kSource == kGeneral ? index_at(g, io, offset) : offset, y);
      }
      Packet<T, V>::store(cursor.out, y);
    }
  }
  cursor.finish();
  generator.finish();
}

template <class T, int V>
auto general_add(const Tiling& tiling) {
  if (tiling.along_seq) return add<T, V, kGeneral, GeneralPositionRow<V>, true>;
  return add<T, V, kGeneral, GeneralPositionRow<V>, false>;
}

template <class T, RowSource kSource, bool kDrops>
auto fast_path_add(const Geometry& g, const Tiling& tiling) {
  constexpr int V = kPacketSize<T>;
  if (!tiling.along_seq) return add<T, V, kSource, SharedPositionRow<V>, false, kDrops>;
  if (g.counting) return add<T, V, kSource, CountingPositionRow<V>, true, kDrops>;
  return add<T, V, kSource, GivenPositionRow<V>, true, kDrops>;
}

template <class T, bool kDrops>
auto fast_path_add(const Geometry& g, const Tiling& tiling) {
  if (g.id_type != kAbsent) return fast_path_add<T, kLookup, kDrops>(g, tiling);
  return fast_path_add<T, kDirect, kDrops>(g, tiling);
}

int launch_add(const Geometry& g, const Buffers& io, const Tiling& tiling, void* stream) {
  return with_type(g.type, [&](auto element) {
    using T = decltype(element);
    auto kernel =
        tiling.vectorized ? general_add<T, kPacketSize<T>>(tiling) : general_add<T, 1>(tiling);
    if (tiling.fast_path) {
      kernel = io.seed ? fast_path_add<T, true>(g, tiling) : fast_path_add<T, false>(g, tiling);
    }
    return launch_grid(kernel, tiling.grid, stream, g, io, tiling);
  });
}

}  // namespace pe
