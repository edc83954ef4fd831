// The gradient of learned frequencies.
//
// For a pair (u, v) that went into the rotation, and its inversely rotated gradient (du, dv), the
// gradient of its angle is u * dv - v * du. A frequency's is the sum of that times the position.
#pragma once

#include "rows.h"

namespace pe {
namespace {

// What backward has in the cache for a range of rows. Without a norm, only the gradients.
struct CachedRows {
  const float* grads;
  int64_t grad_step;
  const float* weights;
  int64_t weight_step;
  const float* inv_rms;
};

// The partial sums of one chunk of q or k, as (heads, axes, pairs).
class FrequencyGradient {
 public:
  FrequencyGradient(const Norm& a, const NormTensor& x, int64_t chunk)
      : g(a.g), io(a.io), group(x.heads / g.angles.heads) {
    if (!x.freq_partials) return;
    sums = x.freq_partials + chunk * size(g);
    std::memset(sums, 0, size(g) * sizeof(float));
    channel = g.segments[g.segments[0].pairing == kCopy].channel;
  }

  template <bool kHasNorm, class T>
  void add(const RowRange& range, const Rows<T, float>& in, const CachedRows& cached) const {
    with_pairs(g.angles.pairs, [&](auto pairs) PE_LAMBDA {
      if (g.angles.pairing == kHalf) return add<kHasNorm, kHalf>(range, in, cached, pairs);
      add<kHasNorm, kInterleaved>(range, in, cached, pairs);
    });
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

  template <Pairing kPairing, class T>
  PE_INLINE Pairs load_pairs_at(const FromMemory<T>& read, int64_t pairs, int64_t i, int n) {
    return kPairing == kHalf ? Pairs{read(i, n), read(pairs + i, n)} : read.pairs(2 * i, n);
  }

  template <bool kHasNorm, Pairing kPairing, class T, class Size>
  void add(const RowRange& range, const Rows<T, float>& in, const CachedRows& cached,
           Size pairs) const {
    const int64_t axes = g.axes;
    float positions[kMaxAxes];
    int64_t head = range.h / group, member = range.h % group;
    for (int64_t row = 0; row < range.count; ++row) {
      for (int axis = 0; axis < axes && (row == 0 || !range.along_heads); ++axis) {
        positions[axis] = to_float(read_position<kDoubles>(g, io, range.b, range.s + row, axis));
      }
      const FromMemory<T> input{in.in + row * in.in_step + channel, in.ahead};
      const FromMemory<float> grad{cached.grads + row * cached.grad_step + channel, 0};
      float* const own = sums + head * axes * pairs;
      for_each_vector(pairs, [&](int64_t i, int n) PE_LAMBDA {
        Pairs x = load_pairs_at<kPairing>(input, pairs, i, n);
        if constexpr (kHasNorm) {
          const FromMemory<float> weight{cached.weights + row * cached.weight_step + channel, 0};
          const Pairs w = load_pairs_at<kPairing>(weight, pairs, i, n);
          x = {x.first * cached.inv_rms[row] * w.first, x.second * cached.inv_rms[row] * w.second};
        }
        const Pairs d = load_pairs_at<kPairing>(grad, pairs, i, n);
        const Floats of_angle = fma(x.first, d.second, -(x.second * d.first));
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
  int64_t channel = 0;  // the first that rotates
};

}  // namespace
}  // namespace pe
