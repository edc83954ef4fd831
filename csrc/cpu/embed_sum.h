// A whole input layer, a token at a time. Its sum stays in the L1 cache until it is written.
//
// The mean is corrected by that of what it leaves, so its error follows the spread of a row.
#pragma once

#include "../terms.h"
#include "dropout.h"
#include "kernels.h"
#include "rows.h"

namespace pe {
namespace {

struct TwoSums {
  float first, second;
};

// Over [0, size), of value(start, count), whose lanes past `count` must be zero.
template <class Value>
PE_INLINE TwoSums sum_both(int64_t size, Value value) {
  constexpr int kChains = 4;  // to hide the latency of an addition
  Pairs sums[kChains] = {};
  const auto add = [&](int chain, int64_t i, int n) PE_LAMBDA {
    const Pairs each = value(i, n);
    sums[chain].first += each.first;
    sums[chain].second += each.second;
  };
  int64_t i = 0;
  for (; i + kChains * kLanes <= size; i += kChains * kLanes) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) add(chain, i + chain * kLanes, kLanes);
  }
  for_each_vector(size - i, [&](int64_t rest, int n) PE_LAMBDA { add(0, i + rest, n); });
  const Floats first = (sums[0].first + sums[1].first) + (sums[2].first + sums[3].first);
  const Floats second = (sums[0].second + sums[1].second) + (sums[2].second + sums[3].second);
  TwoSums total{};
  for (int lane = 0; lane < kLanes; ++lane) {
    total.first += first[lane];
    total.second += second[lane];
  }
  return total;
}

// One thread's share of a call.
class Summer {
 public:
  static int64_t pitch(const Geometry& g) { return divide_up(g.width, 16) * 16; }
  static int64_t scratch_size(const Geometry& g) {
    return 4 * pitch(g) + PositionRows::scratch_size(g) + Mask::scratch_size(g);
  }

  Summer(const EmbedSum& a, float* memory)
      : a(a),
        width(a.g.width),
        sum(memory),
        weighted(sum + pitch(a.g)),
        weight(weighted + pitch(a.g)),
        bias(weight + pitch(a.g)),
        generator(a.g, a.io, bias + pitch(a.g)),
        mask(a.g, a.io, bias + pitch(a.g) + PositionRows::scratch_size(a.g)) {
    if (!a.has_norm) return;
    widen_row(a.weight_type, a.weight, 1, weight);
    widen_row(a.bias_type, a.bias, -0.0f, bias);
  }

  // Calls finish(t, token) for the tokens from `begin` up to `end`, each with its sum in place.
  template <class Finish>
  Status each_token(int64_t begin, int64_t end, Finish finish) {
    int64_t rows[2][kMaxTerms];  // of this token and the next, which is prefetched
    Token token = token_at(a, begin), next = token;
    if (begin < end && !find_rows(token, rows[begin % 2])) return kBadId;
    for (int64_t t = begin; t < end; ++t, token = next) {
      if (t + 1 < end) advance(&next);
      if (!find_rows(next, rows[(t + 1) % 2])) return kBadId;
      if (!add_up(token, rows[t % 2], rows[(t + 1) % 2])) return kBadPosition;
      finish(t, token);
    }
    return kOk;
  }

  template <class T>
  void forward(int64_t t) {
    const float *const x = sum, *const w = weight, *const b = bias;
    const auto write_row = [&](auto value) PE_LAMBDA {
      T* const out = static_cast<T*>(a.io.out[0]) + t * width;
      if (!a.io.seed) return store_each(out, width, value);
      const auto kept = mask.of(index_of_token(a.g, a.io, t), width);
      store_each(out, width, [=](int64_t i, int n) PE_LAMBDA { return value(i, n) * kept(i); });
    };
    if (!a.has_norm) {
      return write_row([=](int64_t i, int) PE_LAMBDA { return canonical_nan(load(x + i)); });
    }
    const Normed normed = measure();
    write_row([=](int64_t i, int)
                  PE_LAMBDA { return canonical_nan(fma(normed(x, i), load(w + i), load(b + i))); });
  }

  // Adds the token's share to `partials`.
  template <class T>
  void backward(int64_t t, const Token& token, float* partials) {
    const int64_t width = this->width;
    float *const x = sum, *const g = weighted;
    const float* const w = weight;
    const Normed normed = measure();
    const FromMemory<T> read{static_cast<const T*>(a.grad) + offset_of(token, a.grad_strides),
                             a.grad_strides[2] * sizeof(T)};
    const auto pull_back = [=](auto grad) PE_LAMBDA {
      return sum_both(width, [=](int64_t i, int n) PE_LAMBDA {
        const Floats y = first_lanes(normed(x, i), n), own = grad(i, n), scaled = own * load(w + i);
        store(partials + i, fma(own, y, load(partials + i, n)), n);
        store(partials + width + i, own + load(partials + width + i, n), n);
        store(x + i, y);
        store(g + i, scaled);
        return Pairs{scaled, scaled * y};
      });
    };
    TwoSums sums;
    if (a.io.seed) {
      const auto kept = mask.of(index_of_token(a.g, a.io, t), width);
      sums = pull_back([=](int64_t i, int n) PE_LAMBDA { return read(i, n) * kept(i); });
    } else {
      sums = pull_back(read);
    }
    const float mean = a.center ? sums.first / width : 0, along = sums.second / width;
    store_each(static_cast<float*>(a.io.out[0]) + t * width, width, [=](int64_t i, int) PE_LAMBDA {
      return fma(load(x + i), splat(-along), load(g + i) - mean) * normed.factor;
    });
  }

 private:
  struct Normed {
    float mean, correction, factor;

    PE_LAMBDA Floats operator()(const float* x, int64_t i) const {
      return (load(x + i) - mean - correction) * factor;
    }
  };

  void widen_row(int64_t type, const void* from, float absent, float* to) const {
    with_type(type, [&](auto element) {
      const auto* const row = static_cast<const decltype(element)*>(from);
      for_each_vector(width, [&](int64_t i, int n) PE_LAMBDA {
        store(to + i, row ? load(row + i, n) : splat(absent));
      });
    });
  }

  void advance(Token* token) const {
    for (int dim = 2; dim >= 0 && ++token->index[dim] == a.sizes[dim]; --dim) token->index[dim] = 0;
  }

  bool find_rows(const Token& token, int64_t* rows) const {
    for (int n = 0; n < a.count; ++n) {
      if ((rows[n] = row_of(a.terms[n], token)) < 0) return false;
    }
    return true;
  }

  // False if the position is outside a learned table.
  bool add_up(const Token& token, const int64_t* rows, const int64_t* next_rows) {
    float* const x = sum;
    const int64_t width = this->width;
    if (!generator.fill(index_along(token, a.batch_dim), index_along(token, a.seq_dim), x)) {
      return false;
    }
    for (int n = 0; n < a.count; ++n) {
      with_type(a.terms[n].type, [&](auto element) {
        using T = decltype(element);
        const FromMemory<T> read{static_cast<const T*>(a.terms[n].data) + rows[n],
                                 (next_rows[n] - rows[n]) * sizeof(T)};
        const Floats scale = splat(n == 0 ? a.g.scale : 1);
        const auto update = [=](auto next) PE_LAMBDA {
          int64_t i = 0;
          for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
            const Pairs both = read.both(i);
            store(x + i, next(both.first, i));
            store(x + i + kLanes, next(both.second, i + kLanes));
          }
          for_each_vector(width - i, [=](int64_t rest, int count) PE_LAMBDA {
            store(x + i + rest, next(read(i + rest, count), i + rest));
          });
        };
        if (n == 0 && a.g.kind == kNone) {
          update([=](Floats row, int64_t) PE_LAMBDA { return row * scale; });
        } else {
          update([=](Floats row, int64_t i) PE_LAMBDA { return fma(row, scale, load(x + i)); });
        }
      });
    }
    return true;
  }

  Normed measure() const {
    const float* const x = sum;
    const auto moments = [&](float mean) PE_LAMBDA {
      return sum_both(width, [=](int64_t i, int n) PE_LAMBDA {
        const Floats rest = first_lanes(load(x + i) - mean, n);
        return Pairs{rest, rest * rest};
      });
    };
    const float mean = a.center ? moments(0).first / width : 0;
    const TwoSums sums = moments(mean);
    const float correction = a.center ? sums.first / width : 0;
    const float square = sums.second / width - correction * correction + a.eps;
    return {mean, correction, square < kSmallestSquare ? 0 : 1 / __builtin_sqrtf(square)};
  }

  const EmbedSum& a;
  const int64_t width;
  float *const sum, *const weighted, *const weight, *const bias;
  PositionRows generator;
  Mask mask;
};

Status embed_sum(const EmbedSum& a, int part, int parts) {
  float* const memory = scratch(Summer::scratch_size(a.g));
  if (!memory) return kNoMemory;
  Summer summer(a, memory);
  return with_type(a.grad ? a.grad_type : a.g.type, [&](auto element) {
    using T = decltype(element);
    if (!a.grad) {
      return summer.each_token(all_tokens(a) * part / parts, all_tokens(a) * (part + 1) / parts,
                               [&](int64_t t, const Token&) { summer.forward<T>(t); });
    }
    for (int64_t n = a.chunks * part / parts; n < a.chunks * (part + 1) / parts; ++n) {
      float* const partials = a.partials + n * 2 * a.g.width;
      std::memset(partials, 0, 2 * a.g.width * sizeof(float));
      const Status status = summer.each_token(
          chunk_start(a, n), chunk_start(a, n + 1),
          [&](int64_t t, const Token& token) { summer.backward<T>(t, token, partials); });
      if (status) return status;
    }
    return kOk;
  });
}

}  // namespace
}  // namespace pe
