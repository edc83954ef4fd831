// The RMS norm and rotation of q and k, and their gradients.
//
// Rows are taken a few at a time. A first pass reads them from memory, leaves float32 in scratch
// that stays in the L1 cache, and accumulates the sums that each row's norm needs. The sums of
// kLanes rows are reduced together, and a second pass writes the output.
//
// The gradients of weights and of learned frequencies are summed over chunks of tasks that depend
// on the sizes alone, and then over the chunks, so they do not depend on the number of threads.
#pragma once

#include "frequency_gradient.h"
#include "kernels.h"
#include "streaming.h"

namespace pe {
namespace {

constexpr int64_t kPassFloats = 4096;
constexpr int64_t kChunkElements = 32768;  // a minimum, so that partial sums cost little
constexpr int64_t kMaxChunks = 256;

// Splits q or k into tasks, in the output's memory order. A task is a token's heads if those are
// adjacent or share a mean, and otherwise a tile of positions for a group of heads.
struct Tasks {
  bool along_heads;
  int64_t tile_length, group_size, tiles, groups, count, chunks = 1;

  Tasks(const Norm& a, const NormTensor& x) {
    along_heads = a.across_heads || (x.heads > 1 && (x.length == 1 || x.out_head < x.out_seq));
    tile_length = along_heads ? 1 : max(1, min(tile_tokens(a.g), x.length));
    const int64_t max_heads = along_heads ? max(1, kChunkElements / a.g.width) : kOpenHeads;
    groups = a.across_heads ? 1 : max(1, divide_up(x.heads, max_heads));
    group_size = divide_up(x.heads, groups);
    // There must be enough tasks to balance the load among threads.
    while (tile_length > PositionRows::kBaseSpacing &&
           x.batch * groups * divide_up(x.length, tile_length) < 64) {
      tile_length /= 2;
    }
    tiles = divide_up(x.length, tile_length);
    count = x.batch * groups * tiles;
    const int64_t elements = x.batch * x.length * x.heads * a.g.width;
    const int64_t rows_each = max(x.weight_rows, x.freq_partials ? a.g.angles.heads : 1);
    const int64_t useful_chunks = elements / max(kChunkElements, 64 * rows_each * a.g.width);
    const int64_t chunks_that_fit = x.partial_rows ? x.partial_rows / rows_each : kMaxChunks;
    while (2 * chunks <= min(min(kMaxChunks, chunks_that_fit), min(useful_chunks, count))) {
      chunks *= 2;
    }
  }
};

// Lane i is the sum of the lanes of vector i, added in the same order for every i.
template <int kCount = kLanes>
PE_INLINE Floats totals(const float* vectors) {
  if constexpr (kCount == 1) {
    return load(vectors);
  } else {
    const Floats a = totals<kCount / 2>(vectors);
    const Floats b = totals<kCount / 2>(vectors + kCount / 2 * kLanes);
    return shuffle(a, b, [](int i) { return 2 * i; }) +
           shuffle(a, b, [](int i) { return 2 * i + 1; });
  }
}

int64_t all_rows(const Norm& a) {
  const auto& [q, k] = a.tensors;
  return q.batch * q.length * q.heads + k.batch * k.length * k.heads;
}

// One thread's share of one tensor, q or k.
template <class T>
class NormWorker {
 public:
  static int64_t scratch_size(const Norm& a, const NormTensor& x) {
    const int64_t rows = rows_per_pass(a, x);
    return tile_size(a, x) + (x.weight_rows + rows) * pitch_of(a) +
           (2 * kLanes + 2) * padded(rows) + Streamer<T>::scratch_size(a.g);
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
        rows(weights + x.weight_rows * pitch),
        squares(rows + capacity * pitch),
        dots(squares + kLanes * padded(capacity)),
        inv_rms(dots + kLanes * padded(capacity)),
        slopes(inv_rms + padded(capacity)),
        streamer(a.g, all_rows(a), x.in == x.out, slopes + padded(capacity)) {
    std::memset(squares, 0, 2 * kLanes * padded(capacity) * sizeof(float));
    read_weights();
  }

  void forward(int part, int parts) {
    for_each_range(tasks.count * part / parts, tasks.count * (part + 1) / parts,
                   [&](const RowRange& range, const float* position_row) {
                     norm_and_rotate(range, position_row);
                   });
  }

  void backward(int part, int parts) {
    const int64_t size = x.weight_rows * width;
    for (int64_t n = tasks.chunks * part / parts; n < tasks.chunks * (part + 1) / parts; ++n) {
      float* const sums = x.partials ? x.partials + n * size : nullptr;
      if (sums) std::memset(sums, 0, size * sizeof(float));
      const FrequencyGradient of_frequencies(a, x, n);
      for_each_range(tasks.count * n / tasks.chunks, tasks.count * (n + 1) / tasks.chunks,
                     [&](const RowRange& range, const float* position_row) {
                       if (!a.has_norm)
                         return rotation_backward(range, position_row, of_frequencies);
                       inverse_rotate(range, position_row);
                       if (a.freq_grad) add_frequency_gradient(range, of_frequencies);
                       if (sums && x.out) write_gradients<true, true>(range, sums);
                       if (sums && !x.out) write_gradients<false, true>(range, sums);
                       if (!sums && x.out) write_gradients<true, false>(range, sums);
                     });
    }
  }

 private:
  static int64_t padded(int64_t count) { return divide_up(count, 16) * 16; }
  static int64_t pitch_of(const Norm& a) { return padded(a.g.width); }
  static int64_t rows_per_pass(const Norm& a, const NormTensor& x) {
    return a.across_heads ? x.heads : max(1, min(16, kPassFloats / pitch_of(a)));
  }

  static int64_t tile_size(const Norm& a, const NormTensor& x) {
    return Tile::scratch_size(a.g, a.g.angles.heads > 1 ? rows_per_pass(a, x) : 1);
  }

  void read_weights() {
    for (int64_t row = 0; row < x.weight_rows; ++row) {
      with_type(x.weight_type, [&](auto element) {
        const auto* const from = static_cast<const decltype(element)*>(x.weight);
        for_each_vector(width, [&](int64_t i, int n) PE_LAMBDA {
          Floats value = splat(1.0f);
          if (from) {
            value = canonical_nan(load(from + row * x.weight_stride + i, n) + a.weight_offset);
          }
          store(weights + row * pitch + i, value);
        });
      });
    }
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
        for (int64_t head = h; head < past; head += capacity) {
          const RowRange range{b, s, head, min(capacity, past - head), true};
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

  // Evenly spaced rows of one tensor.
  template <class Element>
  struct Strided {
    Element* first;
    int64_t step;
    Element* operator[](int64_t row) const { return first + row * step; }
  };

  template <class Element>
  static Strided<Element> along(const RowRange& range, Element* data, int64_t batch, int64_t seq,
                                int64_t head) {
    return {data + range.b * batch + range.s * seq + range.h * head,
            range.along_heads ? head : seq};
  }

  Strided<const T> inputs(const RowRange& range) const {
    return along(range, static_cast<const T*>(x.in), x.in_batch, x.in_seq, x.in_head);
  }
  Strided<T> outputs(const RowRange& range) const {
    return along(range, static_cast<T*>(x.out), x.out_batch, x.out_seq, x.out_head);
  }
  // Each row's weights, or the partial sums of their gradient.
  Strided<float> by_head(const RowRange& range, float* data, int64_t step) const {
    return along(range, data, 0, 0, x.weight_rows > 1 ? step : 0);
  }

  uint64_t bytes_ahead(int64_t step) const {
    return divide_up(kBytesAhead, width * sizeof(T)) * step * sizeof(T);
  }

  // Reduces each row's vector of partial sums to the mean that the row's norm uses.
  void find_means(const float* vectors, int64_t count, float* means) const {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(means + i, totals(vectors + i * kLanes) * (1.0f / width));
    }
    if (!a.across_heads) return;
    float total = 0;
    for (int64_t i = 0; i < count; ++i) total += means[i];
    for (int64_t i = 0; i < count; i += kLanes) store(means + i, splat(total / count));
  }

  void find_inv_rms(int64_t count) {
    find_means(squares, count, inv_rms);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats square = load(inv_rms + i) + a.eps;
      store(inv_rms + i, square < kSmallestSquare ? Floats{} : 1.0f / square_root(square));
    }
  }

  void norm_and_rotate(const RowRange& range, const float* position_row) {
    const auto in = inputs(range);
    const auto weight = by_head(range, weights, pitch);
    const uint64_t ahead = bytes_ahead(in.step);
    const Strided<float> to{rows, pitch}, sums{squares, kLanes};
    for (int64_t row = 0, size = width, count = range.count; row < count; ++row) {
      Floats square{};
      for_each_vector(size, [&](int64_t i, int n) PE_LAMBDA {
        const Floats value = load_ahead(in[row] + i, n, ahead);
        square = fma(value, value, square);
        store(to[row] + i, value * load(weight[row] + i));
      });
      store(sums[row], square);
    }
    find_inv_rms(range.count);
    const auto out = outputs(range);
    Rows<float, T, true> normed{rows, out.first, position_row, range.count, pitch, out.step};
    normed.position_row_step = tile.step(range);
    normed.factors = inv_rms;
    streamer.can_stream(normed) ? streamer.rotate(normed) : rotate_rows(a.g, normed);
  }

  // The incoming gradient's rows, on their way to `out`.
  template <class Out>
  Rows<T, Out> gradients(const RowRange& range, const float* position_row, Strided<Out> out) const {
    const T* const data = static_cast<const T*>(x.grad);
    const auto grad = along(range, data, x.grad_batch, x.grad_seq, x.grad_head);
    return {grad.first, out.first, position_row,     range.count,
            grad.step,  out.step,  tile.step(range), bytes_ahead(grad.step)};
  }

  void rotation_backward(const RowRange& range, const float* position_row,
                         const FrequencyGradient& of_frequencies) const {
    const auto grads = gradients(range, position_row, x.out ? outputs(range) : Strided<T>{});
    if (!a.freq_grad) return rotate_rows(a.g, grads);
    const auto in = inputs(range);
    of_frequencies.rotate_and_add(range, in.first, in.step, bytes_ahead(in.step), grads);
  }

  void add_frequency_gradient(const RowRange& range, const FrequencyGradient& gradient) const {
    const auto in = inputs(range);
    const auto weight = by_head(range, weights, pitch);
    gradient.add(range, in.first, in.step, {rows, weight.first, inv_rms, pitch, weight.step});
  }

  // Leaves the inversely rotated gradient in `rows`, and computes each row's inv_rms and slope.
  void inverse_rotate(const RowRange& range, const float* position_row) {
    rotate_rows(a.g, gradients(range, position_row, Strided<float>{rows, pitch}));

    const auto in = inputs(range);
    const auto weight = by_head(range, weights, pitch);
    const uint64_t ahead = bytes_ahead(in.step);
    const Strided<float> from{rows, pitch}, square_sums{squares, kLanes}, dot_sums{dots, kLanes};
    for (int64_t row = 0, size = width, count = range.count; row < count; ++row) {
      Floats square{}, dot{};
      for_each_vector(size, [&](int64_t i, int n) PE_LAMBDA {
        const Floats value = load_ahead(in[row] + i, n, ahead);
        square = fma(value, value, square);
        dot = fma(load(from[row] + i, n) * load(weight[row] + i, n), value, dot);
      });
      store(square_sums[row], square);
      store(dot_sums[row], dot);
    }
    find_inv_rms(range.count);
    find_means(dots, range.count, slopes);
    for (int64_t i = 0; i < range.count; i += kLanes) {
      store(slopes + i, -(load(slopes + i) * load(inv_rms + i) * load(inv_rms + i)));
    }
  }

  template <bool kOfInput, bool kOfWeight>
  void write_gradients(const RowRange& range, float* weight_sums) {
    const auto in = inputs(range);
    const auto weight = by_head(range, weights, pitch);
    const auto out = kOfInput ? outputs(range) : Strided<T>{};
    const auto sums = kOfWeight ? by_head(range, weight_sums, width) : Strided<float>{};
    const Strided<float> from{rows, pitch};
    for (int64_t row = 0, size = width, count = range.count; row < count; ++row) {
      const Floats row_inv_rms = splat(inv_rms[row]), slope = splat(slopes[row]);
      const auto gradient = [=](int64_t i, int n) PE_LAMBDA {
        const Floats value = load(in[row] + i, n), grad = load(from[row] + i, n);
        if constexpr (kOfWeight) {
          store(sums[row] + i, fma(grad, value * row_inv_rms, load(sums[row] + i, n)), n);
        }
        return fma(value, slope, grad * load(weight[row] + i)) * row_inv_rms;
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
  float* const weights;         // with the offset added
  float* const rows;            // between the two passes
  float *const squares, *dots;  // a vector of partial sums for each row
  float* const inv_rms;         // for each row, the inverse of its root mean square
  float* const slopes;          // for each row, the coefficient of its input in its gradient
  const Streamer<T> streamer;
};

Status norm_rotate(const Norm& a, int part, int parts) {
  return with_type(a.g.type, [&](auto element) {
    using Worker = NormWorker<decltype(element)>;
    for (const NormTensor& x : a.tensors) {
      if (x.batch == 0) continue;
      float* const memory = scratch(Worker::scratch_size(a, x));
      if (!memory) return kNoMemory;
      Worker worker(a, x, memory);
      if (x.grad) {
        worker.backward(part, parts);
      } else {
        worker.forward(part, parts);
      }
    }
    return kOk;
  });
}

// Adds up the chunks' sums. Threads share out the channels.
void sum_partials(const Norm& a, int part, int parts) {
  if (a.freq_grad) {
    const int64_t chunks[] = {Tasks(a, a.tensors[0]).chunks,
                              a.tensors[1].batch ? Tasks(a, a.tensors[1]).chunks : 0};
    FrequencyGradient::sum(a, chunks, part, parts);
  }
  for (const NormTensor& x : a.tensors) {
    if (!x.weight_out) continue;
    const int64_t size = x.weight_rows * a.g.width, chunks = Tasks(a, x).chunks;
    const int64_t vectors = divide_up(size, kLanes);
    for (int64_t v = vectors * part / parts; v < vectors * (part + 1) / parts; ++v) {
      const int n = min(kLanes, size - v * kLanes);
      Floats total{};
      for (int64_t c = 0; c < chunks; ++c) total += load(x.partials + c * size + v * kLanes, n);
      with_type(x.weight_type, [&](auto element) {
        store(static_cast<decltype(element)*>(x.weight_out) + v * kLanes, canonical_nan(total), n);
      });
    }
  }
}

}  // namespace
}  // namespace pe
