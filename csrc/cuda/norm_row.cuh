// The arithmetic of a norm, and of its gradient, on one slice of one row.
//
// With c the row (less its mean, for LayerNorm), r its inverse RMS, w the weight and g the
// inversely rotated gradient, the input's gradient is r * (w * g + slope * c + intercept).
#pragma once

#include "norm_slices.cuh"

namespace pe {

constexpr float kNothing = -0.0f;  // adding it changes no bit, not even the sign of a zero

// A thread's slice of a head's weight and bias, and its sums for their gradients.
template <int N>
struct Parameters {
  float weights[N], biases[N], weight_sums[N] = {}, bias_sums[N] = {};

  template <bool kBackward, class Slice, class Work>
  PE_METHOD void load(const Norm& a, const NormTensor& x, const Slice& slice, const Work& work,
                      int64_t head) {
    slice.load_parameter(x.weight, head, a.weight_offset, 1.0f, weights);
    PE_UNROLL for (int j = 0; j < N; ++j) biases[j] = kNothing;
    if (work.has_bias && (!kBackward || work.sums_frequencies)) {
      slice.load_parameter(x.bias, head, 0.0f, 0.0f, biases);
    }
  }
};

// LayerNorm first subtracts a row's first element. That difference is exact where the mean is
// large, so the mean's own rounding then does no harm.
template <class T>
PE_INLINE float first_element(const T* row, bool wanted) {
  Packet<T, 1> packet{};
  if (wanted) packet.template load<false>(row);
  return packet[0];
}

template <class Slice, bool kBackward, bool kGeneral>
struct NormRow {
  static constexpr int N = Slice::N;
  // The sums that a norm needs: of c * c, and in backward of w * g * c and of w * g.
  static constexpr int kSums = !kBackward ? 1 : kGeneral ? 3 : 2;

  const Slice& slice;
  bool is_there;  // or else it is zeros, in a thread that only takes part in the sums
  float values[N], grads[N];

  PE_METHOD void subtract(float number) {
    PE_UNROLL for (int j = 0; j < N; ++j) values[j] -= is_there && slice.has(j) ? number : 0.0f;
  }

  PE_METHOD float total() const {
    float sum = 0;
    PE_UNROLL for (int j = 0; j < N; ++j) sum += values[j];
    return sum;
  }

  // `sum(x)` adds up a number over the threads that share the mean.
  template <class Sum>
  PE_METHOD void center(float first, float inv_count, Sum sum) {
    subtract(first);
    subtract(sum(total()) * inv_count);
  }

  PE_METHOD void add_sums(const Parameters<N>& own, float* sums) const {
    PE_UNROLL for (int j = 0; j < N; ++j) {
      sums[0] = fmaf(values[j], values[j], sums[0]);
      if constexpr (kSums > 1) sums[1] = fmaf(grads[j] * own.weights[j], values[j], sums[1]);
      if constexpr (kSums > 2) sums[2] += grads[j] * own.weights[j];
    }
  }

  // Leaves the normed row in `values`, or in backward the input's gradient. There it also adds to
  // the sums in `own` and to the gradient of each pair's angle.
  template <class Work>
  PE_METHOD void finish(const Norm& a, const Work& work, const float* sums, float inv_count,
                        Parameters<N>* own, float* angle_grads) {
    const float square = fmaf(sums[0], inv_count, a.eps);
    const float inv_rms = !work.has_norm             ? 1.0f
                          : square < kSmallestSquare ? 0.0f
                                                     : inverse_root(square);
    float normed[N];
    if (!kBackward || (work.sums_frequencies && is_there)) {
      PE_UNROLL for (int j = 0; j < N; ++j) {
        normed[j] = kGeneral ? fmaf(values[j] * inv_rms, own->weights[j], own->biases[j])
                             : values[j] * inv_rms * own->weights[j];
      }
      if (kBackward) slice.add_angle_gradients(normed, grads, angle_grads);
    }
    if constexpr (kBackward) {
      const float slope = -(sums[1] * inv_count * inv_rms * inv_rms);
      const float intercept = work.centers ? -(sums[kSums - 1] * inv_count) : kNothing;
      PE_UNROLL for (int j = 0; j < N; ++j) {
        own->weight_sums[j] = fmaf(grads[j], values[j] * inv_rms, own->weight_sums[j]);
        if (kGeneral) own->bias_sums[j] += grads[j];
        const float weighted = grads[j] * own->weights[j];
        values[j] =
            work.has_norm
                ? fmaf(values[j], slope, kGeneral ? weighted + intercept : weighted) * inv_rms
                : grads[j];
      }
    } else {
      PE_UNROLL for (int j = 0; j < N; ++j) values[j] = normed[j];
    }
  }
};

// Writes a slice to a row of partial sums, or adds it to what is there. No other thread may touch
// those entries.
template <class Slice>
PE_INLINE void store_partials(const Slice& slice, float* row, float* values, bool adds) {
  if (adds) {
    PE_UNROLL for (int j = 0; j < Slice::N; ++j) values[j] +=
        slice.has(j) ? row[slice.channel(j)] : 0.0f;
  }
  slice.store(row, values);
}

// The same for one row's part of the frequencies' gradient, on every axis.
template <class Slice>
PE_INLINE void store_frequency_partials(const Norm& a, const NormTensor& x, const Slice& slice,
                                        int64_t b, int64_t s, int64_t row, const float* angle_grads,
                                        bool adds) {
  PE_ROLLED for (int axis = 0; slice.is_rotated && axis < a.g.axes; ++axis) {
    const float position = to_float(read_position<Slice::kPositions>(a.g, a.io, b, s, axis));
    float terms[Slice::V];
    PE_UNROLL for (int i = 0; i < Slice::V; ++i) terms[i] = angle_grads[i] * position;
    FrequencySums<Slice::V>::store(a.g, slice, x.freq_partials, row, axis, terms, adds);
  }
}

}  // namespace pe
