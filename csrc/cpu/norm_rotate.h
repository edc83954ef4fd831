// The RMS norm and rotation of q and k, and their gradients.
//
// Rows are taken a few at a time. A first sweep reads them from memory, leaves float32 in scratch
// that stays in the L1 cache, and sums what each row's norm needs. The sums of a vector's worth of
// rows are finished together, and a second sweep writes the output.
//
// The weights' gradient is summed over chunks of tasks that depend on the sizes alone, and then
// over the chunks, so it does not depend on the number of threads.
#pragma once

#include "kernels.h"
#include "streaming.h"

namespace pe {
namespace {

constexpr int64_t kSweepFloats = 4096;
constexpr int64_t kChunkElements = 32768;  // at least, so that a chunk's own sums cost little
constexpr int64_t kMaxChunks = 256;

// One side's work in the output's order: a token's heads if those are adjacent or share a mean, and
// otherwise a tile of positions for a group of heads.
struct Tasks {
  bool along_heads;
  int64_t span, group, tiles, groups, count, chunks = 1;

  Tasks(const Norm& a, const NormSide& x) {
    along_heads = a.across_heads || (x.heads > 1 && (x.length == 1 || x.out_head < x.out_seq));
    span = along_heads ? 1 : most(1, least(tile_tokens(a.g), x.length));
    const int64_t most_heads = along_heads ? most(1, kChunkElements / a.g.width) : kOpenHeads;
    groups = a.across_heads ? 1 : most(1, divide_up(x.heads, most_heads));
    group = divide_up(x.heads, groups);
    // There must be enough for the threads' shares to come out even.
    while (span > Terms::kSpan && x.batch * groups * divide_up(x.length, span) < 64) span /= 2;
    tiles = divide_up(x.length, span);
    count = x.batch * groups * tiles;
    const int64_t elements = x.batch * x.length * x.heads * a.g.width;
    const int64_t worth = elements / most(kChunkElements, 64 * x.weight_rows * a.g.width);
    const int64_t room = x.partials ? x.partial_rows / x.weight_rows : kMaxChunks;
    while (2 * chunks <= least(least(kMaxChunks, room), least(worth, count))) chunks *= 2;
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
  const auto& [q, k] = a.sides;
  return q.batch * q.length * q.heads + k.batch * k.length * k.heads;
}

// One thread's share of one side.
template <class T>
class Normer {
 public:
  static int64_t scratch_size(const Norm& a, const NormSide& x) {
    const int64_t rows = sweep_rows(a, x);
    return Tile::scratch_size(a.g) + (x.weight_rows + rows) * pitch_of(a) +
           (2 * kLanes + 2) * padded(rows) + Streamer<T>::scratch_size(a.g);
  }

  Normer(const Norm& a, const NormSide& x, float* memory)
      : a(a),
        x(x),
        tasks(a, x),
        tile(a.g, a.io, memory),
        width(a.g.width),
        pitch(pitch_of(a)),
        capacity(sweep_rows(a, x)),
        weights(memory + Tile::scratch_size(a.g)),
        rows(weights + x.weight_rows * pitch),
        squares(rows + capacity * pitch),
        dots(squares + kLanes * padded(capacity)),
        factors(dots + kLanes * padded(capacity)),
        slopes(factors + padded(capacity)),
        streamer(a.g, all_rows(a), x.in == x.out, slopes + padded(capacity)) {
    std::memset(squares, 0, 2 * kLanes * padded(capacity) * sizeof(float));
    read_weights();
  }

  void forward(int part, int parts) {
    sweep(tasks.count * part / parts, tasks.count * (part + 1) / parts,
          [&](const Line& line, const float* terms) { norm_and_turn(line, terms); });
  }

  void backward(int part, int parts) {
    const int64_t size = x.weight_rows * width;
    for (int64_t n = tasks.chunks * part / parts; n < tasks.chunks * (part + 1) / parts; ++n) {
      float* const sums = x.partials ? x.partials + n * size : nullptr;
      if (sums) std::memset(sums, 0, size * sizeof(float));
      sweep(tasks.count * n / tasks.chunks, tasks.count * (n + 1) / tasks.chunks,
            [&](const Line& line, const float* terms) {
              turn_back(line, terms);
              if (!sums) return write_gradients<true, false>(line, sums);
              if (!x.out) return write_gradients<false, true>(line, sums);
              write_gradients<true, true>(line, sums);
            });
    }
  }

 private:
  static int64_t padded(int64_t count) { return divide_up(count, 16) * 16; }
  static int64_t pitch_of(const Norm& a) { return padded(a.g.width); }
  static int64_t sweep_rows(const Norm& a, const NormSide& x) {
    return a.across_heads ? x.heads : most(1, least(16, kSweepFloats / pitch_of(a)));
  }

  void read_weights() {
    for (int64_t row = 0; row < x.weight_rows; ++row) {
      with_type(x.weight_type, [&](auto element) {
        const auto* const from = static_cast<const decltype(element)*>(x.weight);
        for_each_vector(width, [&](int64_t i, int n) PE_LAMBDA {
          Floats value = splat(1.0f);
          if (from) value = plain_nan(load(from + row * x.weight_stride + i, n) + a.weight_offset);
          store(weights + row * pitch + i, value);
        });
      });
    }
  }

  // Calls body with each line of at most `capacity` rows, and the terms of its first.
  template <class Body>
  void sweep(int64_t begin, int64_t end, Body body) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t outer = task / tasks.tiles, b = outer / tasks.groups;
      const int64_t s = task % tasks.tiles * tasks.span, h = outer % tasks.groups * tasks.group;
      const int64_t tokens = least(tasks.span, x.length - s);
      tile.fill(b, s, tokens);
      const int64_t past = least(h + tasks.group, x.heads);
      if (tasks.along_heads) {
        for (int64_t head = h; head < past; head += capacity) {
          body(Line{b, s, head, least(capacity, past - head), true}, tile.terms(0));
        }
        continue;
      }
      for (int64_t head = h; head < past; ++head) {
        for (int64_t i = 0; i < tokens; i += capacity) {
          body(Line{b, s + i, head, least(capacity, tokens - i), false}, tile.terms(i));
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
  static Strided<Element> along(const Line& line, Element* data, int64_t batch, int64_t seq,
                                int64_t head) {
    return {data + line.b * batch + line.s * seq + line.h * head, line.along_heads ? head : seq};
  }

  Strided<const T> inputs(const Line& line) const {
    return along(line, static_cast<const T*>(x.in), x.in_batch, x.in_seq, x.in_head);
  }
  Strided<T> outputs(const Line& line) const {
    return along(line, static_cast<T*>(x.out), x.out_batch, x.out_seq, x.out_head);
  }
  // Of the weights, or of their gradient's sums.
  Strided<float> by_head(const Line& line, float* data, int64_t step) const {
    return along(line, data, 0, 0, x.weight_rows > 1 ? step : 0);
  }

  uint64_t bytes_ahead(int64_t step) const {
    return divide_up(kBytesAhead, width * sizeof(T)) * step * sizeof(T);
  }

  // From a vector of partial sums for each row to the mean that the row's norm takes.
  void find_means(const float* vectors, int64_t count, float* means) const {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(means + i, totals(vectors + i * kLanes) * (1.0f / width));
    }
    if (!a.across_heads) return;
    float total = 0;
    for (int64_t i = 0; i < count; ++i) total += means[i];
    for (int64_t i = 0; i < count; i += kLanes) store(means + i, splat(total / count));
  }

  void find_factors(int64_t count) {
    find_means(squares, count, factors);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats square = load(factors + i) + a.eps;
      store(factors + i, square < kSmallestSquare ? Floats{} : 1.0f / square_root(square));
    }
  }

  void norm_and_turn(const Line& line, const float* terms) {
    const auto in = inputs(line);
    const auto weight = by_head(line, weights, pitch);
    const uint64_t ahead = bytes_ahead(in.step);
    const Strided<float> to{rows, pitch}, sums{squares, kLanes};
    for (int64_t row = 0, size = width, count = line.count; row < count; ++row) {
      Floats square{};
      for_each_vector(size, [&](int64_t i, int n) PE_LAMBDA {
        const Floats value = load_ahead(in[row] + i, n, ahead);
        square = fma(value, value, square);
        store(to[row] + i, value * load(weight[row] + i));
      });
      store(sums[row], square);
    }
    find_factors(line.count);
    const auto out = outputs(line);
    Rows<float, T, true> normed{rows, out.first, terms, line.count, pitch, out.step};
    normed.term_step = line.along_heads ? 0 : Terms::token_size(a.g);
    normed.factors = factors;
    streamer.takes(normed) ? streamer.turn(normed) : turn_rows(a.g, normed);
  }

  // Leaves the turned gradient in `rows`, and each row's factor and slope.
  void turn_back(const Line& line, const float* terms) {
    const T* const data = static_cast<const T*>(x.grad);
    const auto grad = along(line, data, x.grad_batch, x.grad_seq, x.grad_head);
    Rows<T, float> turned{grad.first, rows, terms, line.count, grad.step, pitch};
    turned.term_step = line.along_heads ? 0 : Terms::token_size(a.g);
    turned.ahead = bytes_ahead(grad.step);
    turn_rows(a.g, turned);

    const auto in = inputs(line);
    const auto weight = by_head(line, weights, pitch);
    const uint64_t ahead = bytes_ahead(in.step);
    const Strided<float> from{rows, pitch}, square_sums{squares, kLanes}, dot_sums{dots, kLanes};
    for (int64_t row = 0, size = width, count = line.count; row < count; ++row) {
      Floats square{}, dot{};
      for_each_vector(size, [&](int64_t i, int n) PE_LAMBDA {
        const Floats value = load_ahead(in[row] + i, n, ahead);
        square = fma(value, value, square);
        dot = fma(load(from[row] + i, n) * load(weight[row] + i, n), value, dot);
      });
      store(square_sums[row], square);
      store(dot_sums[row], dot);
    }
    find_factors(line.count);
    find_means(dots, line.count, slopes);
    for (int64_t i = 0; i < line.count; i += kLanes) {
      store(slopes + i, -(load(slopes + i) * load(factors + i) * load(factors + i)));
    }
  }

  template <bool kOfInput, bool kOfWeight>
  void write_gradients(const Line& line, float* weight_sums) {
    const auto in = inputs(line);
    const auto weight = by_head(line, weights, pitch);
    const auto out = kOfInput ? outputs(line) : Strided<T>{};
    const auto sums = kOfWeight ? by_head(line, weight_sums, width) : Strided<float>{};
    const Strided<float> from{rows, pitch};
    for (int64_t row = 0, size = width, count = line.count; row < count; ++row) {
      const Floats factor = splat(factors[row]), slope = splat(slopes[row]);
      const auto gradient = [=](int64_t i, int n) PE_LAMBDA {
        const Floats value = load(in[row] + i, n), grad = load(from[row] + i, n);
        if constexpr (kOfWeight) {
          store(sums[row] + i, fma(grad, value * factor, load(sums[row] + i, n)), n);
        }
        return fma(value, slope, grad * load(weight[row] + i)) * factor;
      };
      if constexpr (kOfInput) {
        store_each(out[row], size, gradient);
      } else {
        for_each_vector(size, gradient);
      }
    }
  }

  const Norm& a;
  const NormSide& x;
  const Tasks tasks;
  Tile tile;
  const int64_t width, pitch, capacity;
  float* const weights;         // with the offset added
  float* const rows;            // between the two sweeps
  float *const squares, *dots;  // a vector of partial sums for each row
  float* const factors;         // for each row, the inverse of its root mean square
  float* const slopes;          // for each row, what its input adds to its gradient
  const Streamer<T> streamer;
};

Status norm_rotate(const Norm& a, int part, int parts) {
  return with_type(a.g.type, [&](auto element) {
    using SideNormer = Normer<decltype(element)>;
    for (const NormSide& x : a.sides) {
      if (x.batch == 0) continue;
      float* const memory = scratch(SideNormer::scratch_size(a, x));
      if (!memory) return kNoMemory;
      SideNormer normer(a, x, memory);
      if (x.grad) {
        normer.backward(part, parts);
      } else {
        normer.forward(part, parts);
      }
    }
    return kOk;
  });
}

// Adds up the chunks' sums. Threads share out the channels.
void sum_weights(const Norm& a, int part, int parts) {
  for (const NormSide& x : a.sides) {
    if (!x.weight_out) continue;
    const int64_t size = x.weight_rows * a.g.width, chunks = Tasks(a, x).chunks;
    const int64_t vectors = divide_up(size, kLanes);
    for (int64_t v = vectors * part / parts; v < vectors * (part + 1) / parts; ++v) {
      const int n = least(kLanes, size - v * kLanes);
      Floats total{};
      for (int64_t c = 0; c < chunks; ++c) total += load(x.partials + c * size + v * kLanes, n);
      with_type(x.weight_type, [&](auto element) {
        store(static_cast<decltype(element)*>(x.weight_out) + v * kLanes, plain_nan(total), n);
      });
    }
  }
}

}  // namespace
}  // namespace pe
