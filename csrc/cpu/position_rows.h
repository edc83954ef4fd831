// Computes position rows. A position row is what one position contributes, as float32: the values
// to add to a token, or the cosines and sines that rotate it.
//
// An integer position is split into a base position, which is a multiple of 16, and a remainder.
// Each has its sine and cosine from a polynomial, and the angle-sum formula joins them, so
// consecutive positions cost two multiplications an element. The base depends only on the position,
// not on where a call starts, so a token gets the same bits in every call.
#pragma once

#include "table_rows.h"

namespace pe {
namespace {

struct SinCos {
  Floats sin, cos;
};

// The sine and cosine of a phase in 2^-32 turns, to within 1.2e-7. The Taylor series is taken about
// the nearest quarter turn, so its argument is at most an eighth of a turn.
PE_INLINE SinCos sin_cos(Words phase) {
  const Words quarter = (phase + (1u << 29)) & 0xc0000000;
  const Floats x = __builtin_convertvector((Ints)(phase - quarter), Floats) * kRadiansPerUnit;
  const Floats y = x * x;
  Floats s = fma(y, splat(1.0f / 362880), splat(-1.0f / 5040));
  Floats c = fma(y, splat(1.0f / 40320), splat(-1.0f / 720));
  s = fma(fma(s, y, splat(1.0f / 120)), y, splat(-1.0f / 6));
  c = fma(fma(c, y, splat(1.0f / 24)), y, splat(-0.5f));
  s = fma(s, x * y, x);
  c = fma(c, y, splat(1.0f));
  const Ints odd = (Ints)(quarter << 1) < 0;
  return {(Floats)((Words)(odd ? c : s) ^ (quarter & 0x80000000)),
          (Floats)((Words)(odd ? s : c) ^ ((quarter + (1u << 30)) & 0x80000000))};
}

// The sum of two angles, each kept as alternating vectors of sines and cosines.
struct AngleSum {
  const float *base, *remainder;

  PE_LAMBDA SinCos operator()(int64_t i) const {
    const Floats bs = load(base + 2 * i), bc = load(base + 2 * i + kLanes);
    const Floats rs = load(remainder + 2 * i), rc = load(remainder + 2 * i + kLanes);
    return {fma(bs, rc, bc * rs), fma(bc, rc, -(bs * rs))};
  }
};

class PositionRows {
 public:
  static constexpr int kBaseSpacing = 16;

  // The floats in one position row. For a rotation, num_freqs cosines and then num_freqs sines,
  // and those again if a pair's second channel has its own.
  static int64_t row_size(const Geometry& g) {
    return g.kind == kRotary ? 2 * g.num_freqs + second_channel_offset(g)
                             : divide_up(g.width, 16) * 16;
  }
  static int64_t scratch_size(const Geometry& g) { return 2 * g.num_freqs * (kBaseSpacing + 1); }

  PositionRows(const Geometry& g, const Buffers& io, float* memory)
      : g(g), io(io), memory(memory) {}

  // False if the position is outside a learned table.
  bool fill(int64_t b, int64_t s, float* out) {
    if (g.kind == kNone) return true;
    if (g.angles.source != kFromSpec) {
      fill_heads(b, s, 0, 1, 1, out);
      return true;
    }
    const Position p = read_position<kDoubles>(g, io, b, s);
    if (g.kind == kLearned) return copy_table_row(p.whole, out);
    if (g.kind == kNormalized) {
      const Floats value = splat(normalized(g, p));
      for (int64_t i = 0; i < g.width; i += kLanes) store(out + i, value);
    } else if (g.axes == 1 && p.fraction == 0) {
      emit(out, at_integer(p.whole));
    } else {
      from_polynomial(b, s, out);
    }
    return true;
  }

  // For angles that come as tensors: the rows of `count` heads from `first`, of which each `group`
  // adjacent ones share their angles.
  void fill_heads(int64_t b, int64_t s, int64_t first, int64_t count, int64_t group, float* out) {
    Position p[kMaxAxes];
    if (g.angles.source == kFromFrequencies) read_positions(b, s, p);
    const int64_t size = row_size(g);
    int64_t head = first / group, member = first % group;
    for (int64_t n = 0; n < count; ++n, out += size) {
      if (n > 0 && member > 0) {
        std::memcpy(out, out - size, size * sizeof(float));
      } else if (g.angles.source == kFromTable) {
        fill_from_table(g, io, b, s, head, out);
      } else if (g.angles.heads == 1 && g.axes == 1 && p[0].fraction == 0) {
        emit(out, at_integer(p[0].whole));
      } else {
        from_learned(p, head, out);
      }
      if (++member < group) continue;
      member = 0;
      ++head;
    }
  }

  // The result points into scratch memory, and is valid until the next call.
  AngleSum at_integer(uint64_t position) {
    const int64_t num_freqs = g.num_freqs;
    const int remainder = position % kBaseSpacing;
    float* const remainder_sin_cos = memory + 2 * num_freqs * (1 + remainder);
    if (position - remainder != base_position) {
      base_position = position - remainder;
      for (int64_t i = 0; i < num_freqs; i += kLanes) {
        store_sin_cos(memory, i, scaled_sin_cos(phase(base_position, i), i));
      }
    }
    if (!(cached_remainders >> remainder & 1)) {
      cached_remainders |= 1u << remainder;
      for (int64_t i = 0; i < num_freqs; i += kLanes) {
        store_sin_cos(remainder_sin_cos, i, sin_cos(phase(remainder, i)));
      }
    }
    return {memory, remainder_sin_cos};
  }

 private:
  template <class Vector = Words>
  Vector field(Field row, int64_t i) const {
    return read<Vector>(io.freqs + row * g.num_freqs + i);
  }

  // The top 32 bits of position * phase increment, where the product wraps at 64 bits.
  Words phase(uint64_t position, int64_t i) const {
    const uint32_t low = position, high = position >> 32;
    const Words increment_low = field(kIncrementLow, i);
    return multiply_high(increment_low, low) + field(kIncrementHigh, i) * low +
           increment_low * high;
  }

  // Adds the phase at position 0 and applies the gain. A rotation folds the scale into the gain.
  SinCos scaled_sin_cos(Words phase, int64_t i) const {
    const Floats gain = field<Floats>(kGain, i) * (g.kind == kRotary ? g.scale : 1.0f);
    const SinCos v = sin_cos(phase + field(kPhase, i));
    return {v.sin * gain, v.cos * gain};
  }

  bool copy_table_row(int64_t row, float* out) const {
    if (outside(row, g.table_rows)) return false;
    with_type(g.table_type, [&](auto element) {
      const auto* from = static_cast<const decltype(element)*>(io.table) + row * g.table_stride;
      store_each(out, g.width,
                 [=](int64_t i, int n) PE_LAMBDA { return canonical_nan(load(from + i, n)); });
    });
    return true;
  }

  void read_positions(int64_t b, int64_t s, Position* p) const {
    for (int axis = 0; axis < g.axes; ++axis) p[axis] = read_position<kDoubles>(g, io, b, s, axis);
  }

  // The phase that a position's fraction adds.
  PE_LAMBDA Words phase_of_fraction(Floats fraction, int64_t i) const {
    Floats turns = fraction * field<Floats>(kRate, i);
    turns -= (turns + 0x1.8p23f) - 0x1.8p23f;  // drops whole turns
    turns = turns >= -1.0f && turns <= 1.0f ? turns : Floats{};
    return (Words) __builtin_convertvector(turns * 0x1p30f, Ints) << 2;
  }

  // Each axis adds to every pair's angle, by a table of its own.
  void from_learned(const Position* p, int64_t head, float* out) const {
    const int64_t axes = g.axes, table_size = kNumFields * g.num_freqs;
    float one_or_nan = 1;
    for (int axis = 0; axis < axes; ++axis) one_or_nan += p[axis].fraction * 0.0f;
    emit(out, [&](int64_t i) PE_LAMBDA {
      const int64_t first = head * axes * table_size + i;
      Words total{};
      for (int64_t axis = 0, at = first; axis < axes; ++axis, at += table_size) {
        total += phase(p[axis].whole, at);
        if (p[axis].fraction != 0) total += phase_of_fraction(splat(p[axis].fraction), at);
      }
      const Floats gain = field<Floats>(kGain, first) * one_or_nan;
      const SinCos v = sin_cos(total);
      return SinCos{v.sin * gain, v.cos * gain};
    });
  }

  void from_polynomial(int64_t b, int64_t s, float* out) const {
    Position p[kMaxAxes];
    read_positions(b, s, p);
    emit(out, [&](int64_t i) PE_LAMBDA {
      Words whole{};
      Floats fraction{};
      for (int axis = 0; axis < g.axes; ++axis) {
        const Ints on_axis = field<Ints>(kAxis, i) == axis;
        whole = on_axis ? phase(p[axis].whole, i) : whole;
        fraction = on_axis ? splat(p[axis].fraction) : fraction;
      }
      const SinCos v = scaled_sin_cos(whole + phase_of_fraction(fraction, i), i);
      return SinCos{fraction == fraction ? v.sin : fraction,
                    fraction == fraction ? v.cos : fraction};
    });
  }

  static void store_sin_cos(float* to, int64_t i, SinCos v) {
    store(to + 2 * i, v.sin);
    store(to + 2 * i + kLanes, v.cos);
  }

  template <class Source>
  void emit(float* out, Source source) const {
    const int64_t num_freqs = g.num_freqs;
    if (g.kind == kSinusoidal) {
      for (int64_t i = 0; i < num_freqs; i += kLanes) store(out + i, source(i).sin);
      return;
    }
    const uint32_t sign = g.inverse ? 0x80000000 : 0;
    for (int64_t i = 0; i < num_freqs; i += kLanes) {
      const SinCos v = source(i);
      store(out + i, v.cos);
      store(out + num_freqs + i, (Floats)((Words)v.sin ^ sign));
    }
  }

  const Geometry& g;
  const Buffers& io;
  float* const memory;             // sines and cosines of the base, then of each remainder
  uint64_t base_position = 1;      // not a valid base, so the first token computes its own
  uint32_t cached_remainders = 0;  // a bit for each remainder that is in memory
};

}  // namespace
}  // namespace pe
