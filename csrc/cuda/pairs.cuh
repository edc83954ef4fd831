// A lane's V pairs: where they lie, their cosines and sines, and turning them.
//
// Its two packets come from the two halves of a run, whichever way the run is paired, so a warp's
// accesses are always contiguous.
#pragma once

#include "waves.cuh"

namespace pe {

struct PairLane {
  int first, second;  // the channels where its packets start
  int counts[2];      // channels from there to the end of what a packet may hold; may be negative
  int slots[2];       // that turn each half of its pairs
  int last_slot;      // of its run
  bool turns, adjacent;
};

// A run that is copied is laid out as two halves.
template <int V>
PE_INLINE PairLane find_lane(const Geometry& g, int lane) {
  int r = 0, lanes;
  PE_ROLLED for (;; ++r) {
    lanes = (static_cast<uint32_t>(g.runs[r].width) + 2 * V - 1) / (2 * V);
    if (lane < lanes) break;
    lane -= lanes;
  }
  const int pairing = g.runs[r].pairing, channel = g.runs[r].channel;
  const int width = g.runs[r].width, slot = g.runs[r].slot;
  PairLane found;
  found.turns = pairing != kCopy;
  found.adjacent = pairing == kInterleaved;
  const int apart = found.adjacent ? lanes * V : (width + 1) >> 1;
  found.first = channel + lane * V;
  found.second = found.first + apart;
  found.counts[0] = (found.adjacent ? width : apart) - lane * V;
  found.counts[1] = width - apart - lane * V;
  found.slots[0] = slot + lane * V;
  found.slots[1] = found.slots[0] + V / 2;
  found.last_slot = slot + (width >> 1) - 1;
  if (found.adjacent && V == 1) {
    found.first = channel + 2 * lane;
    found.second = found.first + 1;
  } else if (found.adjacent) {
    found.slots[0] = slot + lane * (V / 2);
    found.slots[1] = found.slots[0] + (apart >> 1);
  }
  return found;
}

// kIntegers is for one axis and no scale. kRagged is for a lane that may end early or be unaligned.
template <int V, Positions kPositions, bool kRagged = false>
PE_INLINE void generate(const Geometry& g, const Buffers& io, int64_t b, int64_t s,
                        const PairLane& lane, float* cos, float* sin) {
  constexpr int kHalfLane = V > 1 ? V / 2 : 1, kPiece = kRagged ? 1 : kHalfLane;
  const uint64_t whole = kPositions == kIntegers ? read_position<kIntegers>(g, io, b, s).whole : 0;
  const float scale = scale_of(g.scale, io.scales);
  const float unit = g.inverse ? -kRadiansPerUnit : kRadiansPerUnit;
  PE_UNROLL for (int first = 0; first < V; first += kPiece) {
    const int slot = lane.slots[first / kHalfLane] + first % kHalfLane;
    Waves<kPiece> waves;
    waves.load(g, io, kRagged && slot > lane.last_slot ? lane.last_slot : slot, false);
    float angles[kPiece];
    if constexpr (kPositions != kIntegers) waves.template angles<kPositions>(g, io, b, s, angles);
    PE_UNROLL for (int i = 0; i < kPiece; ++i) {
      float angle, gain = waves.gain[i];
      if constexpr (kPositions == kIntegers) {
        angle = waves.angle(i, whole, unit);
      } else {
        angle = angles[i] * (g.inverse ? -1.0f : 1.0f);
        gain *= scale;
      }
      cos[first + i] = gain * fast_cos(angle);
      sin[first + i] = gain * fast_sin(angle);
    }
  }
}

// `y` holds the first packet and then the second.
template <int V, bool kAdjacent>
PE_INLINE void turn(float* y, const float* cos, const float* sin) {
  PE_UNROLL for (int i = 0; i < V; ++i) {
    const int first = kAdjacent ? 2 * i : i, second = kAdjacent ? 2 * i + 1 : V + i;
    const float u = y[first], v = y[second];
    y[first] = fmaf(u, cos[i], -(v * sin[i]));
    y[second] = fmaf(v, cos[i], u * sin[i]);
  }
}

}  // namespace pe
