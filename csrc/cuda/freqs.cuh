// Computes angles from the frequency table. The product of a position and a phase increment wraps
// at 64 bits, which reduces it to one turn exactly, so the hardware sine only ever sees [-pi, pi].
#pragma once

#include "slices.cuh"

namespace pe {

// V adjacent frequencies of the table.
template <int V>
struct Freqs {
  Packet<uint32_t, V> low, high, phase, gain;
  const uint32_t* column;

  PE_METHOD void load(const Geometry& g, const uint32_t* first, bool with_phase) {
    const int num_freqs = g.num_freqs;
    column = first;
    low.load(column + kIncrementLow * num_freqs);
    high.load(column + kIncrementHigh * num_freqs);
    gain.load(column + kGain * num_freqs);
    phase = {};
    if (with_phase) phase.load(column + kPhase * num_freqs);
  }

  PE_METHOD uint32_t phase_at(int i, uint64_t position) const {
    const uint32_t p_low = position, p_high = position >> 32;
    return multiply_high(p_low, low.words[i]) + phase.words[i] + p_low * high.words[i] +
           p_high * low.words[i];
  }

  static PE_METHOD uint32_t phase_of_fraction(float fraction, float rate) {
    const float turns = fraction * rate;
    return to_int((turns - rintf(turns)) * 0x1p32f);
  }

  // Adds the phases at a position of any type.
  PE_METHOD void add_phases(const Geometry& g, Position p, uint32_t* phases) const {
    PE_UNROLL for (int i = 0; i < V; ++i) phases[i] += phase_at(i, p.whole);
    if (p.fraction == 0) return;
    Packet<uint32_t, V> rate;
    rate.load(column + kRate * static_cast<int>(g.num_freqs));
    PE_UNROLL for (int i = 0; i < V; ++i) phases[i] += phase_of_fraction(p.fraction, rate[i]);
  }

  // The angle at an integer position.
  PE_METHOD float angle(int i, uint64_t position, float unit = kRadiansPerUnit) const {
    return static_cast<int32_t>(phase_at(i, position)) * unit;
  }

  // The angles for positions of any type. Each frequency uses the token's position on its own axis.
  template <Positions kPositions>
  PE_METHOD void angles(const Geometry& g, const Buffers& io, int64_t b, int64_t s,
                        float* result) const {
    const int num_freqs = g.num_freqs, axes = g.axes;
    Packet<uint32_t, V> rate, axis_of;
    rate.load(column + kRate * num_freqs);
    axis_of.load(column + kAxis * num_freqs);
    Position positions[V] = {};
    PE_ROLLED for (uint32_t axis = 0; axis < static_cast<uint32_t>(axes); ++axis) {
      const Position p = read_position<kPositions>(g, io, b, s, axis);
      PE_UNROLL for (int i = 0; i < V; ++i) positions[i] =
          axis_of.words[i] == axis ? p : positions[i];
    }
    PE_UNROLL for (int i = 0; i < V; ++i) {
      const uint32_t total =
          phase_at(i, positions[i].whole) + phase_of_fraction(positions[i].fraction, rate[i]);
      const float nan_or_zero = positions[i].fraction * 0.0f;
      result[i] = fmaf(static_cast<int32_t>(total), kRadiansPerUnit, nan_or_zero);
    }
  }
};

}  // namespace pe
