// A channel slice of pairs that loads, rotates and stores its part of a row.
#pragma once

#include "tensor_angles.cuh"

namespace pe {

// The first two move whole, aligned packets. kElementwise moves single elements, and so takes any
// width, alignment and pairing.
enum SliceLayout { kHalfPackets, kInterleavedPackets, kElementwise };

// A slice's elements of one row, as they lie in memory. Those past the slice's end are zero.
template <class T, int V>
struct Fragment {
  Packet<T, V> packets[2];

  PE_METHOD void unpack(float* values) const {
    PE_UNROLL for (int j = 0; j < 2 * V; ++j) values[j] = packets[j / V][j % V];
  }
};

// With kTensors, the angles come as tensors.
template <class T, SliceLayout kLayout, bool kTensors = false>
struct RowSlice : PairSlice {
  static constexpr int V = kPacketSize<T>, N = 2 * V, kAngles = kNumAngles<V, kTensors>;
  static constexpr Positions kPositions = kLayout == kElementwise ? kDoubles : kFloats;
  bool active;

  PE_METHOD RowSlice(const Geometry& g, int slice, int num_slices)
      : PairSlice(find_slice<V>(g, slice < num_slices ? slice : 0)), active(slice < num_slices) {}

  PE_METHOD int channel(int j) const { return (j < V ? first : second) + j % V; }
  PE_METHOD bool has(int j) const { return kLayout != kElementwise || j % V < counts[j / V]; }

  template <bool kReadOnly = true, class Element>
  PE_METHOD Fragment<Element, V> load(const Element* row, bool wanted = true) const {
    Fragment<Element, V> fragment{};
    if (!wanted) return fragment;
    if constexpr (kLayout != kElementwise) {
      fragment.packets[0].template load<kReadOnly>(row + first);
      fragment.packets[1].template load<kReadOnly>(row + second);
    } else {
      constexpr int kPerWord = 4 / sizeof(Element);
      PE_UNROLL for (int j = 0; j < N; ++j) {
        uint32_t bits = 0;
        if (has(j)) read<sizeof(Element), kReadOnly>(row + channel(j), &bits);
        fragment.packets[j / V].words[j % V / kPerWord] |= bits << 16 * (j % kPerWord);
      }
    }
    return fragment;
  }

  template <class Element>
  PE_METHOD void store(Element* row, const float* values) const {
    constexpr int kPiece = kLayout == kElementwise ? 1 : V;
    PE_UNROLL for (int j = 0; j < N; j += kPiece) {
      if (has(j)) Packet<Element, kPiece>::store(row + channel(j), values + j);
    }
  }

  PE_METHOD bool is_interleaved() const {
    return kLayout == kElementwise ? interleaved : kLayout == kInterleavedPackets;
  }

  // `head` is an angle_head.
  PE_METHOD void compute_cos_sin(const Geometry& g, const Buffers& io, int64_t b, int64_t s,
                                 float* cos, float* sin, int64_t head = 0) const {
    if constexpr (kTensors) {
      tensor_cos_sin<V, kPositions, kLayout == kElementwise>(g, io, b, s, head, *this,
                                                             is_interleaved(), cos, sin);
    } else {
      pe::compute_cos_sin<V, kPositions, kLayout == kElementwise>(g, io, b, s, *this, cos, sin);
    }
  }

  PE_METHOD void rotate(float* values, const float* cos, const float* sin) const {
    if (!is_rotated) return;
    if (is_interleaved()) {
      pe::rotate_pairs<V, true, kTensors>(values, cos, sin);
    } else {
      pe::rotate_pairs<V, false, kTensors>(values, cos, sin);
    }
  }

  // Adds the gradient of each pair's angle, given what went into the rotation and its gradient.
  PE_METHOD void add_angle_gradients(const float* x, const float* grads, float* sums) const {
    PE_UNROLL for (int i = 0; i < V; ++i) {
      sums[i] += is_interleaved() ? fmaf(x[2 * i], grads[2 * i + 1], -(x[2 * i + 1] * grads[2 * i]))
                                  : fmaf(x[i], grads[V + i], -(x[V + i] * grads[i]));
    }
  }
};

}  // namespace pe
