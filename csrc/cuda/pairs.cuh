// The V pairs of a channel slice: where they lie, their cosines and sines, and their rotation.
//
// A slice's two packets come from the two halves of a segment, whichever way the segment is paired,
// so a warp's accesses are always contiguous.
#pragma once

#include "freqs.cuh"

namespace pe {

struct PairSlice {
  int first, second;  // the channels where its packets start
  // For each packet, the channels from its start to the end of the range that it may hold. That is
  // its half of the segment, or all of an interleaved one. May be negative.
  int counts[2];
  int first_freqs[2];   // the frequency index at which each half of its pairs starts
  int last_freq;        // the last frequency index of its segment
  int segment_channel;  // the first channel of its segment
  bool is_rotated, interleaved;
};

// A segment that is copied is laid out as two halves.
template <int V>
PE_INLINE PairSlice find_slice(const Geometry& g, int slice) {
  int r = 0, num_slices;
  PE_ROLLED for (;; ++r) {
    num_slices = (static_cast<uint32_t>(g.segments[r].width) + 2 * V - 1) / (2 * V);
    if (slice < num_slices) break;
    slice -= num_slices;
  }
  const int pairing = g.segments[r].pairing, channel = g.segments[r].channel;
  const int width = g.segments[r].width, first_freq = g.segments[r].first_freq;
  PairSlice found;
  found.segment_channel = channel;
  found.is_rotated = pairing != kCopy;
  found.interleaved = pairing == kInterleaved;
  const int apart = found.interleaved ? num_slices * V : (width + 1) >> 1;
  found.first = channel + slice * V;
  found.second = found.first + apart;
  found.counts[0] = (found.interleaved ? width : apart) - slice * V;
  found.counts[1] = width - apart - slice * V;
  found.first_freqs[0] = first_freq + slice * V;
  found.first_freqs[1] = found.first_freqs[0] + V / 2;
  found.last_freq = first_freq + (width >> 1) - 1;
  if (found.interleaved && V == 1) {
    found.first = channel + 2 * slice;
    found.second = found.first + 1;
  } else if (found.interleaved) {
    found.first_freqs[0] = first_freq + slice * (V / 2);
    found.first_freqs[1] = found.first_freqs[0] + (apart >> 1);
  }
  return found;
}

// kIntegers is for one axis and no scale. kElementwise is for a slice that may end early or be
// unaligned.
template <int V, Positions kPositions, bool kElementwise = false>
PE_INLINE void compute_cos_sin(const Geometry& g, const Buffers& io, int64_t b, int64_t s,
                               const PairSlice& slice, float* cos, float* sin) {
  constexpr int kHalfSlice = V > 1 ? V / 2 : 1, kPiece = kElementwise ? 1 : kHalfSlice;
  const uint64_t whole = kPositions == kIntegers ? read_position<kIntegers>(g, io, b, s).whole : 0;
  const float scale = scale_of(g.scale, io.scales);
  const float unit = g.inverse ? -kRadiansPerUnit : kRadiansPerUnit;
  PE_UNROLL for (int first = 0; first < V; first += kPiece) {
    const int freq = slice.first_freqs[first / kHalfSlice] + first % kHalfSlice;
    Freqs<kPiece> freqs;
    freqs.load(g, io.freqs + (kElementwise && freq > slice.last_freq ? slice.last_freq : freq),
               false);
    float angles[kPiece];
    if constexpr (kPositions != kIntegers) freqs.template angles<kPositions>(g, io, b, s, angles);
    PE_UNROLL for (int i = 0; i < kPiece; ++i) {
      float angle, gain = freqs.gain[i];
      if constexpr (kPositions == kIntegers) {
        angle = freqs.angle(i, whole, unit);
      } else {
        angle = angles[i] * (g.inverse ? -1.0f : 1.0f);
        gain *= scale;
      }
      cos[first + i] = gain * fast_cos(angle);
      sin[first + i] = gain * fast_sin(angle);
    }
  }
}

// The cosines, or the sines, that a slice holds. With angles from tensors, each channel has its
// own.
template <int V, bool kTensors>
constexpr int kNumAngles = kTensors ? 2 * V : V;

// `y` holds the first packet and then the second.
template <int V, bool kIsInterleaved, bool kTensors>
PE_INLINE void rotate_pairs(float* y, const float* cos, const float* sin) {
  PE_UNROLL for (int i = 0; i < V; ++i) {
    const int first = kIsInterleaved ? 2 * i : i, second = kIsInterleaved ? 2 * i + 1 : V + i;
    const float u = y[first], v = y[second];
    y[first] = fmaf(u, cos[i], -(v * sin[i]));
    const int other = kTensors ? V + i : i;
    y[second] = fmaf(v, cos[other], u * sin[other]);
  }
}

}  // namespace pe
