// Angles, from the wave table. The product wraps at 64 bits, which reduces it to one turn exactly,
// so the hardware sine only ever sees [-pi, pi].
#pragma once

#include "lanes.cuh"

namespace pe {

// V adjacent slots.
template <int V>
struct Waves {
  Packet<uint32_t, V> low, high, phase, gain;
  const uint32_t* column;

  PE_METHOD void load(const Geometry& g, const Buffers& io, int slot, bool with_phase) {
    const int slots = g.slots;
    column = io.waves + slot;
    low.load(column + kStepLow * slots);
    high.load(column + kStepHigh * slots);
    gain.load(column + kGain * slots);
    phase = {};
    if (with_phase) phase.load(column + kPhase * slots);
  }

  PE_METHOD uint32_t turn(int i, uint64_t position) const {
    const uint32_t p_low = position, p_high = position >> 32;
    return multiply_high(p_low, low.words[i]) + phase.words[i] + p_low * high.words[i] +
           p_high * low.words[i];
  }

  // Of an integer position.
  PE_METHOD float angle(int i, uint64_t position, float unit = kRadiansPerUnit) const {
    return static_cast<int32_t>(turn(i, position)) * unit;
  }

  // Of any positions: for each slot, the token's on that slot's axis.
  template <Positions kPositions>
  PE_METHOD void angles(const Geometry& g, const Buffers& io, int64_t b, int64_t s,
                        float* found) const {
    const int slots = g.slots, axes = g.axes;
    Packet<uint32_t, V> rate, axis_of;
    rate.load(column + kRate * slots);
    axis_of.load(column + kAxis * slots);
    Position own[V] = {};
    PE_ROLLED for (uint32_t axis = 0; axis < static_cast<uint32_t>(axes); ++axis) {
      const Position p = read_position<kPositions>(g, io, b, s, axis);
      PE_UNROLL for (int i = 0; i < V; ++i) own[i] = axis_of.words[i] == axis ? p : own[i];
    }
    PE_UNROLL for (int i = 0; i < V; ++i) {
      float turns = own[i].fraction * rate[i];
      turns -= rintf(turns);
      const uint32_t total = turn(i, own[i].whole) + to_int(turns * 0x1p32f);
      const float nan_or_zero = own[i].fraction * 0.0f;
      found[i] = fmaf(static_cast<int32_t>(total), kRadiansPerUnit, nan_or_zero);
    }
  }
};

}  // namespace pe
