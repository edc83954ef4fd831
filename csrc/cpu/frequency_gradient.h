// The gradient of learned frequencies.
//
// For a pair (u, v) that went into the rotation, and its inversely rotated gradient (du, dv), the
// gradient of its angle is u * dv - v * du. A frequency's is the sum of that times the position.
#pragma once

#include "head_rows.h"

namespace pe {
namespace {

// What the backward of a norm has in the cache for a range of rows.
struct NormedRows {
  Strided<float> grads, weights, biases;  // without a bias, the last has no rows
  const float* inv_rms;
};

// Where the pairs of the one segment that rotates lie in a row.
template <Pairing kPairing, class Size>
struct PairLayout {
  int64_t channel;
  Size pairs;

  template <class T>
  PE_LAMBDA Pairs load(const T* row, uint64_t ahead, int64_t i, int n) const {
    const FromMemory<T> read{row + channel, ahead};
    return kPairing == kHalf ? Pairs{read(i, n), read(pairs + i, n)} : read.pairs(2 * i, n);
  }

  template <class T>
  PE_LAMBDA void store(T* row, Pairs values, int64_t i, int n) const {
    if (kPairing == kInterleaved) return store_pairs(row + channel + 2 * i, values, n);
    pe::store(row + channel + i, values.first, n);
    pe::store(row + channel + pairs + i, values.second, n);
  }
};

// The partial sums of one chunk of q or k, as (heads, axes, pairs).
class FrequencyGradient {
 public:
  FrequencyGradient(const Norm& a, const NormTensor& x, int64_t chunk)
      : g(a.g), io(a.io), group(x.heads / g.angles.heads) {
    if (!x.freq_partials) return;
    sums = x.freq_partials + chunk * size(g);
    std::memset(sums, 0, size(g) * sizeof(float));
  }

  // After a norm's backward, which has read the inputs already, and maybe centred them.
  template <class Inputs>
  void add(const RowRange& range, Inputs in, const NormedRows& normed) const {
    with_layout([&](auto layout) PE_LAMBDA {
      add_rows(range, layout.pairs, [=](int64_t row, int64_t i, int n) PE_LAMBDA {
        const Pairs x = layout.load(in[row], 0, i, n),
                    w = layout.load(normed.weights[row], 0, i, n);
        const Pairs b = normed.biases.first ? layout.load(normed.biases[row], 0, i, n) : Pairs{};
        const float inv_rms = normed.inv_rms[row];
        return cross(
            {fma(x.first * inv_rms, w.first, b.first), fma(x.second * inv_rms, w.second, b.second)},
            layout.load(normed.grads[row], 0, i, n));
      });
    });
  }

  // The whole backward of a rotation without a norm, in one loop, so that the reads of both tensors
  // and the write overlap. `grads.out` may be null.
  template <class T>
  void rotate_and_add(const RowRange& range, const T* in, int64_t in_step, uint64_t in_ahead,
                      const Rows<T>& grads) const {
    const CosSinOffsets offsets{g.num_freqs, 0};
    with_layout([&](auto layout) PE_LAMBDA {
      add_rows(range, layout.pairs, [=](int64_t row, int64_t i, int n) PE_LAMBDA {
        const Pairs grad = layout.load(grads.in + row * grads.in_step, grads.ahead, i, n);
        const Pairs x = layout.load(in + row * in_step, in_ahead, i, n);
        const float* const cos = grads.position_row + row * grads.position_row_step + i;
        const Pairs rotated = rotate_pairs(grad, cos, offsets, n);
        if (grads.out) layout.store(grads.out + row * grads.out_step, rotated, i, n);
        return cross(x, rotated);
      });
    });
    for (const Segment* each = g.segments; grads.out && each < g.segments + g.num_segments;
         ++each) {
      if (each->pairing == kCopy) scale_rows(grads, *each, 1.0f);
    }
  }

  // Adds up the chunks of q and of k. Threads share out the heads and axes.
  static void sum(const Norm& a, const int64_t* chunks, int part, int parts) {
    const int64_t heads = a.g.angles.heads, axes = a.g.axes, pairs = a.g.angles.pairs;
    for (int64_t row = heads * axes * part / parts; row < heads * axes * (part + 1) / parts;
         ++row) {
      float* const out = a.freq_grad + (row % axes * heads + row / axes) * pairs;
      for_each_vector(pairs, [&](int64_t i, int n) PE_LAMBDA {
        Floats total = a.adds_to_freq_grad ? load(out + i, n) : Floats{};
        for (int tensor = 0; tensor < 2; ++tensor) {
          for (int64_t c = 0; c < chunks[tensor]; ++c) {
            total += load(a.tensors[tensor].freq_partials + c * size(a.g) + row * pairs + i, n);
          }
        }
        store(out + i, total, n);
      });
    }
  }

 private:
  static int64_t size(const Geometry& g) { return g.angles.heads * g.axes * g.angles.pairs; }

  PE_INLINE Floats cross(Pairs x, Pairs grad) {
    return fma(x.first, grad.second, -(x.second * grad.first));
  }

  template <class Body>
  PE_LAMBDA void with_layout(Body body) const {
    const int64_t channel = g.segments[g.segments[0].pairing == kCopy].channel;
    with_pairs(g.angles.pairs, [&](auto pairs) PE_LAMBDA {
      if (g.angles.pairing == kHalf)
        return body(PairLayout<kHalf, decltype(pairs)>{channel, pairs});
      body(PairLayout<kInterleaved, decltype(pairs)>{channel, pairs});
    });
  }

  // `of_angles(row, i, n)` is the gradient of the angles of n pairs of a row, from pair i.
  template <class Size, class OfAngles>
  void add_rows(const RowRange& range, Size pairs, OfAngles of_angles) const {
    const int64_t axes = g.axes;
    float positions[kMaxAxes];
    int64_t head = range.h / group, member = range.h % group;
    for (int64_t row = 0; row < range.count; ++row) {
      for (int axis = 0; axis < axes && (row == 0 || !range.along_heads); ++axis) {
        positions[axis] = to_float(read_position<kDoubles>(g, io, range.b, range.s + row, axis));
      }
      float* const own = sums + head * axes * pairs;
      for_each_vector(pairs, [&](int64_t i, int n) PE_LAMBDA {
        const Floats of_angle = of_angles(row, i, n);
        for (int64_t axis = 0; axis < axes; ++axis) {
          float* const at = own + axis * pairs + i;
          store(at, fma(of_angle, splat(positions[axis]), load(at, n)), n);
        }
      });
      if (!range.along_heads || ++member < group) continue;
      member = 0;
      ++head;
    }
  }

  const Geometry& g;
  const Buffers& io;
  const int64_t group;  // the heads that share frequencies
  float* sums = nullptr;
};

}  // namespace
}  // namespace pe
