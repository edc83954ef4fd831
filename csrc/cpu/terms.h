// What a position contributes, as float32: a row to add, or the cosines and sines of a rotation.
//
// An integer position is an anchor, a multiple of 16, plus a remainder. Each has its sine and
// cosine from a polynomial, and the angle-sum formula joins them, so a run of positions costs two
// multiplications an element. Anchors are absolute: a token's bits do not depend on the call.
#pragma once

#include "simd.h"

namespace pe {
namespace {

struct SinCos {
  Floats sin, cos;
};

// Of a phase in 2^-32 turns, within 1.2e-7. Taylor series over the nearest eighth of a turn.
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
  const float *anchor, *rest;

  PE_LAMBDA SinCos operator()(int64_t i) const {
    const Floats as = load(anchor + 2 * i), ac = load(anchor + 2 * i + kLanes);
    const Floats rs = load(rest + 2 * i), rc = load(rest + 2 * i + kLanes);
    return {fma(as, rc, ac * rs), fma(ac, rc, -(as * rs))};
  }
};

class Terms {
 public:
  static constexpr int kSpan = 16;

  // Floats that one token takes: for a rotation, `slots` cosines and then `slots` sines.
  static int64_t token_size(const Geometry& g) {
    return g.kind == kRotary ? 2 * g.slots : divide_up(g.width, 16) * 16;
  }
  static int64_t scratch_size(const Geometry& g) { return 2 * g.slots * (kSpan + 1); }

  Terms(const Geometry& g, const Buffers& io, float* memory) : g(g), io(io), memory(memory) {}

  // False if the position is outside a learned table.
  bool fill(int64_t b, int64_t s, float* out) {
    if (g.kind == kNone) return true;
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

  // Valid until the next call.
  AngleSum at_integer(uint64_t position) {
    const int64_t slots = g.slots;
    const int rest = position % kSpan;
    float* const step = memory + 2 * slots * (1 + rest);
    if (position - rest != anchor) {
      anchor = position - rest;
      for (int64_t i = 0; i < slots; i += kLanes) keep(memory, i, amplified(phase(anchor, i), i));
    }
    if (!(known >> rest & 1)) {
      known |= 1u << rest;
      for (int64_t i = 0; i < slots; i += kLanes) keep(step, i, sin_cos(phase(rest, i)));
    }
    return {memory, step};
  }

 private:
  template <class Vector = Words>
  Vector field(Field row, int64_t i) const {
    return read<Vector>(io.waves + row * g.slots + i);
  }

  // The top 32 bits of position * step, wrapped to 64.
  Words phase(uint64_t position, int64_t i) const {
    const uint32_t low = position, high = position >> 32;
    const Words step_low = field(kStepLow, i);
    return multiply_high(step_low, low) + field(kStepHigh, i) * low + step_low * high;
  }

  // A rotation takes the scale into its cosines and sines.
  SinCos amplified(Words phase, int64_t i) const {
    const Floats gain = field<Floats>(kGain, i) * (g.kind == kRotary ? g.scale : 1.0f);
    const SinCos v = sin_cos(phase + field(kPhase, i));
    return {v.sin * gain, v.cos * gain};
  }

  bool copy_table_row(int64_t row, float* out) const {
    if (outside(row, g.table_rows)) return false;
    with_type(g.table_type, [&](auto element) {
      const auto* from = static_cast<const decltype(element)*>(io.table) + row * g.table_stride;
      store_each(out, g.width,
                 [=](int64_t i, int n) PE_LAMBDA { return plain_nan(load(from + i, n)); });
    });
    return true;
  }

  void from_polynomial(int64_t b, int64_t s, float* out) const {
    Position p[kMaxAxes];
    for (int axis = 0; axis < g.axes; ++axis) p[axis] = read_position<kDoubles>(g, io, b, s, axis);
    emit(out, [&](int64_t i) PE_LAMBDA {
      Words whole{};
      Floats fraction{};
      for (int axis = 0; axis < g.axes; ++axis) {
        const Ints mine = field<Ints>(kAxis, i) == axis;
        whole = mine ? phase(p[axis].whole, i) : whole;
        fraction = mine ? splat(p[axis].fraction) : fraction;
      }
      Floats turns = fraction * field<Floats>(kRate, i);
      turns -= (turns + 0x1.8p23f) - 0x1.8p23f;  // drops whole turns
      turns = turns >= -1.0f && turns <= 1.0f ? turns : Floats{};
      const Words part = (Words) __builtin_convertvector(turns * 0x1p30f, Ints) << 2;
      const SinCos v = amplified(whole + part, i);
      return SinCos{fraction == fraction ? v.sin : fraction,
                    fraction == fraction ? v.cos : fraction};
    });
  }

  static void keep(float* to, int64_t i, SinCos v) {
    store(to + 2 * i, v.sin);
    store(to + 2 * i + kLanes, v.cos);
  }

  template <class Source>
  void emit(float* out, Source source) const {
    const int64_t slots = g.slots;
    if (g.kind == kSinusoidal) {
      for (int64_t i = 0; i < slots; i += kLanes) store(out + i, source(i).sin);
      return;
    }
    const uint32_t sign = g.inverse ? 0x80000000 : 0;
    for (int64_t i = 0; i < slots; i += kLanes) {
      const SinCos v = source(i);
      store(out + i, v.cos);
      store(out + slots + i, (Floats)((Words)v.sin ^ sign));
    }
  }

  const Geometry& g;
  const Buffers& io;
  float* const memory;  // the anchor, then each remainder
  uint64_t anchor = 1;  // no multiple of kSpan, so the first token misses
  uint32_t known = 0;   // a bit for each remainder that is in memory
};

// Terms held at once. A rotation reads twice as many as it writes, so they must stay in the L1
// cache.
constexpr int64_t kTileFloats = 32768, kRotaryTileFloats = 4096;

int64_t tile_tokens(const Geometry& g) {
  return most(1, (g.kind == kRotary ? kRotaryTileFloats : kTileFloats) / Terms::token_size(g));
}
bool varies_by_batch(const Geometry& g) { return g.position_batch != 0 || g.offset_batch != 0; }

// The terms of up to tile_tokens adjacent positions, kept while tasks ask for the same ones.
class Tile {
 public:
  static int64_t scratch_size(const Geometry& g) {
    return Terms::scratch_size(g) + tile_tokens(g) * Terms::token_size(g);
  }

  Tile(const Geometry& g, const Buffers& io, float* memory)
      : maker(g, io, memory), g(g), first(memory + Terms::scratch_size(g)) {}

  // False if a position is outside a learned table.
  bool fill(int64_t b, int64_t s, int64_t count) {
    if (!varies_by_batch(g)) b = 0;
    if (b == held.b && s == held.s && count <= held.count) return true;
    held = {b, s, count};
    for (int64_t i = 0; i < count; ++i) {
      if (!maker.fill(b, s + i, terms(i))) return false;
    }
    return true;
  }

  float* terms(int64_t token) const { return first + token * Terms::token_size(g); }

  Terms maker;

 private:
  const Geometry& g;
  float* const first;
  struct {
    int64_t b, s, count;
  } held{-1};
};

}  // namespace
}  // namespace pe
