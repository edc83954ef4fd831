// The norm and rotation of q and k, and their gradients.
//
// Rows are taken a few at a time. A first pass reads them from memory, leaves float32 in scratch
// that stays in the L1 cache, and accumulates the sums that each row's norm needs. The sums of
// kLanes rows are reduced together, and a last pass writes the output. LayerNorm has a pass between
// the two, which subtracts the mean.
#pragma once

#include <utility>

#include "kernels.h"
#include "norm_tasks.h"
#include "streaming.h"

namespace pe {
namespace {

constexpr int64_t kPassFloats = 4096;
constexpr int64_t kBytesInTurn = 1 << 19;  // of a fused projection, before the next of q, k and v

// Lane i is the sum of the lanes of vector i, added in the same order for every i.
template <int kCount = kLanes>
PE_INLINE Floats totals(const float* vectors) {
  if constexpr (kCount == 1) {
    return load(vectors);
  } else {
    const Floats a = totals<kCount / 2>(vectors);
    const Floats b = totals<kCount / 2>(vectors + kCount / 2 * kLanes);
    // The first two steps stay within groups of four lanes, where a shuffle is cheap.
    constexpr int kApart = kCount <= 4 ? 1 : 4;
    const auto even = [](int i) {
      return kCount <= 4 ? i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * kLanes : i / 4 * 8 + i % 4;
    };
    return shuffle(a, b, even) + shuffle(a, b, [=](int i) { return even(i) + kApart; });
  }
}

// As for_each_vector, but unrolled, since a pass over a cached row does so little with each vector.
template <class Step>
PE_INLINE void for_each_unrolled(int64_t size, Step step) {
  int64_t start = 0;
  for (; start + 4 * kLanes <= size; start += 4 * kLanes) {
    step(start, kLanes);
    step(start + kLanes, kLanes);
    step(start + 2 * kLanes, kLanes);
    step(start + 3 * kLanes, kLanes);
  }
  for_each_vector(size - start, [&](int64_t i, int n) PE_LAMBDA { step(start + i, n); });
}

// One thread's share of one tensor, q or k.
template <class T>
class NormWorker {
 public:
  static int64_t scratch_size(const Norm& a, const NormTensor& x) {
    const int64_t rows = rows_per_pass(a, x);
    return tile_size(a, x) + (x.weight.rows + x.bias.rows + 2 * rows) * pitch_of(a) +
           (3 * kLanes + 3) * padded(rows) + Streamer<T>::scratch_size(a.g);
  }

  NormWorker(const Norm& a, const NormTensor& x, float* memory)
      : a(a),
        x(x),
        tasks(a, x),
        tile(a.g, a.io, memory),
        width(a.g.width),
        pitch(pitch_of(a)),
        capacity(rows_per_pass(a, x)),
        weights(memory + tile_size(a, x)),
        biases(weights + x.weight.rows * pitch),
        rows(biases + x.bias.rows * pitch),
        centered(rows + capacity * pitch),
        squares(centered + capacity * pitch),
        dots(squares + kLanes * padded(capacity)),
        sums(dots + kLanes * padded(capacity)),
        inv_rms(sums + kLanes * padded(capacity)),
        slopes(inv_rms + padded(capacity)),
        means(slopes + padded(capacity)),
        streamer(a.g, all_rows(a), x.in == x.out, means + padded(capacity)) {
    std::memset(squares, 0, (2 + a.center) * kLanes * padded(capacity) * sizeof(float));
    read_parameter(x.weight, a.weight_offset, weights);
    if (x.bias.data) read_parameter(x.bias, 0, biases);
  }

  void forward(int part, int parts) {
    for_each_range(tasks.count * part / parts, tasks.count * (part + 1) / parts,
                   [&](const RowRange& range, const float* position_row) {
                     a.has_norm ? norm_and_rotate(range, position_row)
                                : rotate(range, position_row);
                   });
  }

  void backward(int part, int parts) {
    for (int64_t n = tasks.chunks * part / parts; n < tasks.chunks * (part + 1) / parts; ++n) {
      const Partials partials{
          cleared_partials(x.weight, n), cleared_partials(x.bias, n), {a, x, n}};
      for_each_range(tasks.count * n / tasks.chunks, tasks.count * (n + 1) / tasks.chunks,
                     [&](const RowRange& range, const float* position_row) {
                       if (!a.has_norm)
                         return rotation_backward(range, position_row, partials.of_frequencies);
                       rotate_rows(a.g,
                                   gradients(range, position_row, Strided<float>{rows, pitch}));
                       if (!a.center) return norm_backward<false>(range, inputs(range), partials);
                       find_row_means(range, centered);
                       norm_backward<true>(range, Strided<float>{centered, pitch}, partials);
                     });
    }
  }

 private:
  // Of one chunk.
  struct Partials {
    float *of_weight, *of_bias;
    FrequencyGradient of_frequencies;
  };

  static int64_t padded(int64_t count) { return divide_up(count, 16) * 16; }
  static int64_t pitch_of(const Norm& a) { return padded(a.g.width); }
  static int64_t rows_per_pass(const Norm& a, const NormTensor& x) {
    return a.across_heads ? x.heads : max(1, min(16, kPassFloats / pitch_of(a)));
  }

  static int64_t tile_size(const Norm& a, const NormTensor& x) {
    return Tile::scratch_size(a.g, a.g.angles.heads > 1 ? rows_per_pass(a, x) : 1);
  }

  // Leaves ones if there is none.
  void read_parameter(const NormParameter& given, float offset, float* to) const {
    for (int64_t row = 0; row < given.rows; ++row) {
      with_type(given.type, [&](auto element) {
        const auto* const from = static_cast<const decltype(element)*>(given.data);
        for_each_vector(width, [&](int64_t i, int n) PE_LAMBDA {
          Floats value = splat(1.0f);
          if (from) value = canonical_nan(load(from + row * given.stride + i, n) + offset);
          store(to + row * pitch + i, value);
        });
      });
    }
  }

  float* cleared_partials(const NormParameter& of, int64_t chunk) const {
    if (!of.partials) return nullptr;
    float* const own = of.partials + chunk * of.rows * width;
    std::memset(own, 0, of.rows * width * sizeof(float));
    return own;
  }

  // Calls body with each range of at most `capacity` rows, and the position row of its first row.
  template <class Body>
  void for_each_range(int64_t begin, int64_t end, Body body) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t outer = task / tasks.tiles, b = outer / tasks.groups;
      const int64_t s = task % tasks.tiles * tasks.tile_length,
                    h = outer % tasks.groups * tasks.group_size;
      const int64_t tokens = min(tasks.tile_length, x.length - s);
      const int64_t past = min(h + tasks.group_size, x.heads);
      if (tasks.along_heads) {
        for (int64_t head = h, count; head < past; head += count) {
          count = min(capacity, past - head);
          // A rotation alone goes straight from one tensor to another, in evenly spaced rows.
          if (x.group && !a.has_norm) count = min(count, x.group - head % x.group);
          const RowRange range{b, s, head, count, true};
          tile.fill(range, x.heads);
          body(range, tile.position_row(0));
        }
        continue;
      }
      for (int64_t head = h; head < past; ++head) {
        tile.fill({b, s, head, tokens, false}, x.heads);
        for (int64_t i = 0; i < tokens; i += capacity) {
          body(RowRange{b, s + i, head, min(capacity, tokens - i), false}, tile.position_row(i));
        }
      }
    }
  }

  Grouped<const T> inputs(const RowRange& range) const {
    return {range, static_cast<const T*>(x.in), x.in_batch, x.in_seq, x.in_head, x.group};
  }
  Grouped<T> outputs(const RowRange& range) const {
    const int64_t group = x.grad ? x.group : 0;
    return {range, static_cast<T*>(x.out), x.out_batch, x.out_seq, x.out_head, group};
  }
  // Each row's weights or biases, or the partial sums of their gradient.
  static Strided<float> by_head(const RowRange& range, const NormParameter& of, float* data,
                                int64_t step) {
    return along(range, data, 0, 0, of.rows > 1 ? step : 0);
  }

  // From an element to one that will soon be read, given the tensor's strides.
  uint64_t bytes_ahead(const RowRange& range, int64_t seq, int64_t head) const {
    const int64_t row_bytes = width * sizeof(T);
    if (!range.along_heads) return divide_up(kBytesAhead, row_bytes) * seq * sizeof(T);
    // In a slice, what follows a token's heads is not the next token.
    if (x.length > 1 && seq != x.heads * head) {
      return divide_up(kBytesAhead, x.heads * row_bytes) * seq * sizeof(T);
    }
    return divide_up(kBytesAhead, row_bytes) * head * sizeof(T);
  }
  uint64_t inputs_ahead(const RowRange& range) const {
    return bytes_ahead(range, x.in_seq, x.in_head);
  }

  // Reduces each row's vector of partial sums to the mean that the row's norm uses.
  void find_means(const float* vectors, int64_t count, float* found) const {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(found + i, totals(vectors + i * kLanes) * (1.0f / width));
    }
    if (!a.across_heads) return;
    float total = 0;
    for (int64_t i = 0; i < count; ++i) total += found[i];
    for (int64_t i = 0; i < count; i += kLanes) store(found + i, splat(total / count));
  }

  void find_inv_rms(int64_t count) {
    find_means(squares, count, inv_rms);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats square = load(inv_rms + i) + a.eps;
      store(inv_rms + i, square < kSmallestSquare ? Floats{} : 1.0f / square_root(square));
    }
  }

  // Reads the rows into `data`, less their first element, and finds the means of what is left. That
  // difference is exact where the mean is large, so the mean's own rounding then does no harm.
  void find_row_means(const RowRange& range, float* data) {
    const auto in = inputs(range);
    const uint64_t ahead = inputs_ahead(range);
    const Strided<float> to{data, pitch}, row_sums{sums, kLanes};
    for (int64_t row = 0, size = width, count = range.count; row < count; ++row) {
      const T* const from = in[row];
      const Floats first = splat(load(a.across_heads ? in.first : from, 1)[0]);
      Floats sum{};
      for_each_unrolled(size, [&](int64_t i, int n) PE_LAMBDA {
        const Floats value = first_lanes(load_ahead(from + i, n, ahead) - first, n);
        sum += value;
        store(to[row] + i, value);
      });
      store(row_sums[row], sum);
    }
    find_means(sums, range.count, means);
  }

  // A function that reads a row from memory or, with kCenter, from where find_row_means left it.
  template <bool kCenter, class Element>
  auto reader(const Element* from, int64_t row, uint64_t ahead) const {
    const Floats mean = splat(kCenter ? means[row] : 0.0f);
    return [=](int64_t i, int n) PE_LAMBDA {
      if constexpr (kCenter) return first_lanes(load(from + i) - mean, n);
      return load_ahead(from + i, n, ahead);
    };
  }

  // Leaves the rows times their weights in `rows`, and finds each one's inv_rms.
  template <bool kCenter, class Inputs>
  void weigh(const RowRange& range, Inputs in) {
    const auto weight = by_head(range, x.weight, weights, pitch);
    const uint64_t ahead = inputs_ahead(range);
    const Strided<float> to{rows, pitch}, square_sums{squares, kLanes};
    for (int64_t row = 0, size = width, count = range.count; row < count; ++row) {
      const auto read = reader<kCenter>(in[row], row, ahead);
      Floats square{};
      for_each_unrolled(size, [&](int64_t i, int n) PE_LAMBDA {
        const Floats value = read(i, n);
        square = fma(value, value, square);
        store(to[row] + i, value * load(weight[row] + i));
      });
      store(square_sums[row], square);
    }
    find_inv_rms(range.count);
  }

  // Applies inv_rms on the way, and leaves ones in its place.
  void add_biases(const RowRange& range) {
    const auto bias = by_head(range, x.bias, biases, pitch);
    const Strided<float> to{rows, pitch};
    for (int64_t row = 0, size = width, count = range.count; row < count; ++row) {
      const Floats factor = splat(std::exchange(inv_rms[row], 1.0f));
      for_each_unrolled(size, [&](int64_t i, int) PE_LAMBDA {
        store(to[row] + i, fma(load(to[row] + i), factor, load(bias[row] + i)));
      });
    }
  }

  void norm_and_rotate(const RowRange& range, const float* position_row) {
    if (a.center) {
      find_row_means(range, rows);
      weigh<true>(range, Strided<float>{rows, pitch});
    } else {
      weigh<false>(range, inputs(range));
    }
    if (x.bias.data) add_biases(range);
    const auto out = outputs(range);
    Rows<float, T, true> normed{rows, out.first, position_row, range.count, pitch, out.step};
    normed.position_row_step = tile.step(range);
    normed.factors = inv_rms;
    streamer.can_stream(normed) ? streamer.rotate(normed) : rotate_rows(a.g, normed);
  }

  void rotate(const RowRange& range, const float* position_row) const {
    const auto in = inputs(range);
    const auto out = outputs(range);
    rotate_rows(a.g, Rows<T>{in.first, out.first, position_row, range.count, in.step, out.step,
                             tile.step(range), inputs_ahead(range)});
  }

  // The incoming gradient's rows, on their way to `out`.
  template <class Out>
  Rows<T, Out> gradients(const RowRange& range, const float* position_row, Strided<Out> out) const {
    const T* const data = static_cast<const T*>(x.grad);
    const auto grad = along(range, data, x.grad_batch, x.grad_seq, x.grad_head);
    return {grad.first, out.first, position_row,     range.count,
            grad.step,  out.step,  tile.step(range), bytes_ahead(range, x.grad_seq, x.grad_head)};
  }

  void rotation_backward(const RowRange& range, const float* position_row,
                         const FrequencyGradient& of_frequencies) const {
    const auto grads = gradients<T>(range, position_row, x.out ? outputs(range) : Grouped<T>{});
    if (!a.freq_grad) return rotate_rows(a.g, grads);
    const auto in = inputs(range);
    of_frequencies.rotate_and_add(range, in.first, in.step, inputs_ahead(range), grads);
  }

  // `rows` holds the inversely rotated gradient.
  template <bool kCenter, class Inputs>
  void norm_backward(const RowRange& range, Inputs in, const Partials& partials) {
    find_slopes<kCenter>(range, in);
    if (a.freq_grad) {
      const auto bias = x.bias.data ? by_head(range, x.bias, biases, pitch) : Strided<float>{};
      const auto weight = by_head(range, x.weight, weights, pitch);
      partials.of_frequencies.add(range, in, {{rows, pitch}, weight, bias, inv_rms});
    }
    if (partials.of_bias) add_bias_gradient(range, partials.of_bias);
    float* const of_weight = partials.of_weight;
    if (of_weight && x.out) write_gradients<kCenter, true, true>(range, in, of_weight);
    if (of_weight && !x.out) write_gradients<kCenter, false, true>(range, in, of_weight);
    if (!of_weight && x.out) write_gradients<kCenter, true, false>(range, in, of_weight);
  }

  // Finds each row's inv_rms and slope. With kCenter, it leaves the rows centred, and in `means`
  // the mean of each one's weighted gradient.
  template <bool kCenter, class Inputs>
  void find_slopes(const RowRange& range, Inputs in) {
    const auto weight = by_head(range, x.weight, weights, pitch);
    const uint64_t ahead = inputs_ahead(range);
    const Strided<float> from{rows, pitch}, square_sums{squares, kLanes}, dot_sums{dots, kLanes},
        row_sums{sums, kLanes};
    for (int64_t row = 0, size = width, count = range.count; row < count; ++row) {
      const auto own = in[row];
      const auto read = reader<kCenter>(own, row, ahead);
      Floats square{}, dot{}, sum{};
      for_each_unrolled(size, [&](int64_t i, int n) PE_LAMBDA {
        const Floats value = read(i, n);
        const Floats weighted = load(from[row] + i, n) * load(weight[row] + i, n);
        square = fma(value, value, square);
        dot = fma(weighted, value, dot);
        if constexpr (kCenter) {
          sum += weighted;
          store(own + i, value);
        }
      });
      store(square_sums[row], square);
      store(dot_sums[row], dot);
      if constexpr (kCenter) store(row_sums[row], sum);
    }
    find_inv_rms(range.count);
    find_means(dots, range.count, slopes);
    if constexpr (kCenter) find_means(sums, range.count, means);
    for (int64_t i = 0; i < range.count; i += kLanes) {
      store(slopes + i, -(load(slopes + i) * load(inv_rms + i) * load(inv_rms + i)));
    }
  }

  void add_bias_gradient(const RowRange& range, float* partials) const {
    const auto to = by_head(range, x.bias, partials, width);
    const Strided<float> from{rows, pitch};
    const int64_t count = range.count, together = to.step ? 1 : count;
    for (int64_t first = 0; first < count; first += together) {
      for_each_vector(width, [&](int64_t i, int n) PE_LAMBDA {
        Floats total = load(to[first] + i, n);
        for (int64_t row = first; row < first + together; ++row) total += load(from[row] + i, n);
        store(to[first] + i, total, n);
      });
    }
  }

  template <bool kCenter, bool kOfInput, bool kOfWeight, class Inputs>
  void write_gradients(const RowRange& range, Inputs in, float* partials) {
    const auto weight = by_head(range, x.weight, weights, pitch);
    const auto out = kOfInput ? outputs(range) : Grouped<T>{};
    const auto weight_sums =
        kOfWeight ? by_head(range, x.weight, partials, width) : Strided<float>{};
    const Strided<float> from{rows, pitch};
    for (int64_t row = 0, size = width, count = range.count; row < count; ++row) {
      const Floats row_inv_rms = splat(inv_rms[row]), slope = splat(slopes[row]);
      const Floats intercept = splat(kCenter ? -means[row] : 0.0f);
      const auto own = in[row];
      const auto gradient = [=](int64_t i, int n) PE_LAMBDA {
        const Floats value = load(own + i, n), grad = load(from[row] + i, n);
        if constexpr (kOfWeight) {
          float* const sum = weight_sums[row] + i;
          store(sum, fma(grad, value * row_inv_rms, load(sum, n)), n);
        }
        const Floats w = load(weight[row] + i);
        return fma(value, slope, kCenter ? fma(grad, w, intercept) : grad * w) * row_inv_rms;
      };
      if constexpr (kOfInput) {
        store_each(out[row], size, gradient);
      } else {
        for_each_vector(size, gradient);
      }
    }
  }

  const Norm& a;
  const NormTensor& x;
  const Tasks tasks;
  Tile tile;
  const int64_t width, pitch, capacity;
  float* const weights;  // with the offset added
  float* const biases;
  float* const rows;                   // between the passes
  float* const centered;               // the inputs, in the backward of LayerNorm
  float *const squares, *dots, *sums;  // a vector of partial sums for each row
  float* const inv_rms;                // for each row, the inverse of its root mean square
  float* const slopes;                 // for each row, the coefficient of its input in its gradient
  float* const means;
  const Streamer<T> streamer;
};

template <class T>
Status norm_rotate_share(const Norm& a, int part, int parts) {
  for (const NormTensor& x : a.tensors) {
    if (x.batch == 0) continue;
    float* const memory = scratch(NormWorker<T>::scratch_size(a, x));
    if (!memory) return kNoMemory;
    NormWorker<T> worker(a, x, memory);
    x.grad ? worker.backward(part, parts) : worker.forward(part, parts);
  }
  for (const HeadCopy& x : a.copies) copy_heads(x, a.g.width, sizeof(T), part, parts);
  return kOk;
}

// A thread goes through a fused projection in short turns, so that q, k and v find its pages and
// cache lines where the one before has left them.
Status norm_rotate(const Norm& a, int part, int parts) {
  const int64_t bytes = all_rows(a) * a.g.width * element_size(a.g.type);
  const int turns = a.is_fused ? max(1, min(bytes / kBytesInTurn, kMaxChunks) / parts) : 1;
  for (int turn = 0; turn < turns; ++turn) {
    const Status status = with_type(a.g.type, [&](auto element) {
      return norm_rotate_share<decltype(element)>(a, part * turns + turn, parts * turns);
    });
    if (status) return status;
  }
  return kOk;
}

}  // namespace
}  // namespace pe
