// Lookup, scale, and addition of a sinusoid, a learned row or nothing.
//
// A thread keeps one lane of channels and walks down rows. Where batch rows share their positions
// it walks across them and generates its term once; otherwise it walks along the sequence.
// Bytes moved per token: an id and a row in, a row out.

#include "dropout.cuh"
#include "waves.cuh"

namespace pe {

// A term gives the values to add to each next row. It may `prepare` for a few rows at a time.
struct Term {
  PE_METHOD void prepare(const Geometry&, int) {}
  PE_METHOD void finish() const {}
};

// The lean terms are sinusoids of gain 1, at integer positions on one axis, with one offset.
// This one is for a single position.
template <int V>
struct SharedTerm : Term {
  Waves<V> waves;
  uint64_t position;

  PE_METHOD SharedTerm(const Geometry& g, const Buffers& io, int channel, int64_t b, int64_t s)
      : position(read_position<kIntegers>(g, io, b, s).whole) {
    waves.load(g, io, channel, true);
  }

  PE_METHOD void next(const Geometry&, const Buffers&, int, float* term) const {
    PE_UNROLL for (int i = 0; i < V; ++i) term[i] = fast_sin(waves.angle(i, position));
  }
};

// For positions that count up: adding a step gives the very bits that multiplying would.
template <int V>
struct CountedTerm : Term {
  uint64_t step[V], turn[V];

  PE_METHOD CountedTerm(const Geometry& g, const Buffers& io, int channel, int64_t b, int64_t s) {
    const uint64_t position = read_offset(g, io, b, s) + s;
    Waves<V> waves;
    waves.load(g, io, channel, true);
    PE_UNROLL for (int i = 0; i < V; ++i) {
      step[i] = uint64_t{waves.high.words[i]} << 32 | waves.low.words[i];
      turn[i] = position * step[i] + (uint64_t{waves.phase.words[i]} << 32);
    }
  }

  PE_METHOD void next(const Geometry&, const Buffers&, int, float* term) {
    PE_UNROLL for (int i = 0; i < V; ++i) {
      term[i] = fast_sin(static_cast<int32_t>(turn[i] >> 32) * kRadiansPerUnit);
      turn[i] += step[i];
    }
  }
};

// For int64 positions from a tensor.
template <int V>
struct GivenTerm : Term {
  Waves<V> waves;
  const int64_t* given;
  uint64_t offset, positions[kInFlight] = {};

  PE_METHOD GivenTerm(const Geometry& g, const Buffers& io, int channel, int64_t b, int64_t s)
      : given(static_cast<const int64_t*>(io.positions) + b * g.position_batch +
              s * g.position_seq),
        offset(read_offset(g, io, b, s)) {
    waves.load(g, io, channel, true);
  }

  PE_METHOD void prepare(const Geometry& g, int left) {
    PE_UNROLL for (int r = 0; r < kInFlight; ++r, given += g.position_seq) {
      if (r < left) positions[r] = *given;
    }
  }

  PE_METHOD void next(const Geometry&, const Buffers&, int r, float* term) const {
    PE_UNROLL for (int i = 0; i < V; ++i) term[i] = fast_sin(waves.angle(i, positions[r] + offset));
  }
};

template <int V>
struct AnyTerm : Term {
  int channel;
  int64_t b, following;
  bool bad = false;

  PE_METHOD AnyTerm(const Geometry&, const Buffers&, int channel, int64_t b, int64_t s)
      : channel(channel), b(b), following(s) {}

  PE_METHOD void finish() const {
    PE_REQUIRE(!bad, kBadPosition, "positions must be rows of the learned table");
  }

  PE_METHOD void next(const Geometry& g, const Buffers& io, int, float* term) {
    const int64_t s = following++;
    if (g.kind == kSinusoidal) {
      Waves<V> waves;
      waves.load(g, io, channel, true);
      waves.template angles<kDoubles>(g, io, b, s, term);
      PE_UNROLL for (int i = 0; i < V; ++i) term[i] = waves.gain[i] * fast_sin(term[i]);
      return;
    }
    const Position p = read_position<kDoubles>(g, io, b, s);
    if (g.kind == kLearned) {
      bad |= outside(p.whole, g.table_rows);
      const int64_t at = (outside(p.whole, g.table_rows) ? 0 : p.whole) * g.table_stride + channel;
      load_as<V>(g.table_type, io.table, at, term);
    } else {
      const float value = g.kind == kNormalized ? normalized(g, p) : -0.0f;
      PE_UNROLL for (int i = 0; i < V; ++i) term[i] = value;
    }
  }
};

template <class T, int V, Source kSource, class Terms, bool kAlongSeq, bool kMayDrop = true>
PE_KERNEL add(PE_ARGUMENT Geometry g, PE_ARGUMENT Buffers io, PE_ARGUMENT Tiling tiling) {
  Walk<T, kSource> walk;
  if (!walk.template locate<kAlongSeq>(g, io, tiling, 0)) return;
  const int channel = lane_index() * V;
  walk.source += channel;
  walk.out += channel;

  Terms terms(g, io, channel, walk.b, walk.s);
  const bool drops = kMayDrop && (kSource != kEither || io.seed);
  const uint64_t seed = drops ? *io.seed : 0;
  const float scale = scale_of(g.scale, io.scales);
  float term[V] = {};
  if constexpr (!kAlongSeq) terms.next(g, io, 0, term);
  PE_ROLLED for (; walk.left > 0; walk.left -= kInFlight) {
    const T* rows[kInFlight];
    bool unencoded[kInFlight];
    Packet<T, V> x[kInFlight];
    terms.prepare(g, walk.left);
    walk.next(g, io, rows, unencoded);
    PE_UNROLL for (int r = 0; r < kInFlight; ++r) {
      if (r < walk.left) x[r].load(rows[r]);
    }
    PE_UNROLL for (int r = 0; r < kInFlight && r < walk.left; ++r, walk.out += walk.out_step) {
      if constexpr (kAlongSeq) terms.next(g, io, r, term);
      float y[V];
      // Adding -0 changes nothing, not even the sign of a zero.
      PE_UNROLL for (int i = 0; i < V; ++i) {
        y[i] = fmaf(x[r][i], scale, unencoded[r] ? -0.0f : term[i]);
      }
      if (drops) {
        const uint64_t offset = walk.out - static_cast<T*>(io.out[0]);
        drop<V>(g, seed, kSource == kEither ? index_at(g, io, offset) : offset, y);
      }
      Packet<T, V>::store(walk.out, y);
    }
  }
  walk.finish();
  terms.finish();
}

template <class T, int V>
auto general_add(const Tiling& tiling) {
  if (tiling.along_seq) return add<T, V, kEither, AnyTerm<V>, true>;
  return add<T, V, kEither, AnyTerm<V>, false>;
}

template <class T, Source kSource, bool kDrops>
auto lean_add(const Geometry& g, const Tiling& tiling) {
  constexpr int V = kWide<T>;
  if (!tiling.along_seq) return add<T, V, kSource, SharedTerm<V>, false, kDrops>;
  if (g.counting) return add<T, V, kSource, CountedTerm<V>, true, kDrops>;
  return add<T, V, kSource, GivenTerm<V>, true, kDrops>;
}

template <class T, bool kDrops>
auto lean_add(const Geometry& g, const Tiling& tiling) {
  if (g.id_type != kAbsent) return lean_add<T, kLookup, kDrops>(g, tiling);
  return lean_add<T, kDirect, kDrops>(g, tiling);
}

int launch_add(const Geometry& g, const Buffers& io, const Tiling& tiling, void* stream) {
  return with_type(g.type, [&](auto element) {
    using T = decltype(element);
    auto kernel = tiling.wide ? general_add<T, kWide<T>>(tiling) : general_add<T, 1>(tiling);
    if (tiling.lean)
      kernel = io.seed ? lean_add<T, true>(g, tiling) : lean_add<T, false>(g, tiling);
    return launch_grid(kernel, tiling.grid, stream, g, io, tiling);
  });
}

}  // namespace pe
