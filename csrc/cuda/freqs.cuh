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

  PE_METHOD void load(const Geometry& g, const Buffers& io, int freq, bool with_phase) {
    const int num_freqs = g.num_freqs;
    column = io.freqs + freq;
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
      float turns = positions[i].fraction * rate[i];
      turns -= rintf(turns);
      const uint32_t total = phase_at(i, positions[i].whole) + to_int(turns * 0x1p32f);
      const float nan_or_zero = positions[i].fraction * 0.0f;
      result[i] = fmaf(static_cast<int32_t>(total), kRadiansPerUnit, nan_or_zero);
    }
  }
};

}  // namespace pe
