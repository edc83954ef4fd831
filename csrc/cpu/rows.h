// The arithmetic on rows: scaling, adding a term, and rotating.
#pragma once

#include <type_traits>

#include "terms.h"

namespace pe {
namespace {

constexpr int64_t kOpenHeads = 16;         // regions of the output that a thread writes in turn
constexpr int64_t kBytesAhead = 2048;      // how far prefetches run ahead of loads
constexpr int64_t kCachedBytes = 8 << 20;  // less was likely just written, and prefetches only cost

// `count` rows from (b, s, h), along the heads or the sequence.
struct Line {
  int64_t b, s, h, count;
  bool along_heads;
};

// Reads a row from memory, and asks for what comes `ahead` bytes later.
template <class T>
struct FromMemory {
  const T* data;
  uint64_t ahead;

  PE_LAMBDA Floats operator()(int64_t i, int n) const { return load_ahead(data + i, n, ahead); }
  PE_LAMBDA Pairs both(int64_t i) const {
    for (int at = 0; at < 2 * kLanes; at += kLineBytes / sizeof(T)) prefetch(data + i + at, ahead);
    return load_both(data + i);
  }
  PE_LAMBDA Pairs pairs(int64_t i, int n) const {
    prefetch(data + i, ahead);
    return load_pairs(data + i, n);
  }
};

// Reads a row that is in the cache, times a factor.
struct Scaled {
  const float* data;
  float factor;

  PE_LAMBDA Floats operator()(int64_t i, int n) const { return load(data + i, n) * factor; }
  PE_LAMBDA Pairs both(int64_t i) const {
    return {(*this)(i, kLanes), (*this)(i + kLanes, kLanes)};
  }
  PE_LAMBDA Pairs pairs(int64_t i, int n) const {
    const Pairs x = load_pairs(data + i, n);
    return {x.first * factor, x.second * factor};
  }
};

// `count` evenly spaced rows, each with its term and, if kScaled, its factor.
template <class In, class Out = In, bool kScaled = false>
struct Rows {
  const In* in;
  Out* out;
  const float* term;
  int64_t count, in_step, out_step, term_step;
  uint64_t ahead;  // bytes from an element to one that will soon be read
  const float* factors;

  // At most `limit` of them, from row `first`.
  Rows from(int64_t first, int64_t limit) const {
    Rows few = *this;
    few.in += first * in_step;
    few.out += first * out_step;
    few.term += first * term_step;
    if (kScaled) few.factors += first;
    few.count = least(limit, count - first);
    return few;
  }

  // Calls body(read, out, term) for each row, from channel `channel`.
  template <class Body>
  PE_LAMBDA void each(int64_t channel, Body body) const {
    const Rows own = *this;  // stores cannot alias a copy, so it stays in registers
    for (int64_t i = 0; i < own.count; ++i) {
      const In* const from = own.in + channel + i * own.in_step;
      Out* const to = own.out + channel + i * own.out_step;
      if constexpr (kScaled) {
        body(Scaled{from, own.factors[i]}, to, own.term + i * own.term_step);
      } else {
        body(FromMemory<In>{from, own.ahead}, to, own.term + i * own.term_step);
      }
    }
  }
};

template <class AnyRows>
void scale_rows(const AnyRows& rows, Run run, float scale) {
  rows.each(run.channel, [=](auto read, auto* out, const float*) PE_LAMBDA {
    store_each(out, run.width, [=](int64_t i, int n) PE_LAMBDA { return read(i, n) * scale; });
  });
}

// `source(term, i)` gives the values to add from channel i.
template <class AnyRows, class Source>
void add_rows(const AnyRows& rows, int64_t width, float scale, Source source) {
  rows.each(0, [=](auto read, auto* out, const float* term) PE_LAMBDA {
    store_each(out, width, [=](int64_t i, int n) PE_LAMBDA {
      return fma(read(i, n), splat(scale), source(term, i));
    });
  });
}

PE_INLINE Pairs turn(Pairs x, const float* cos, int64_t slots, int n) {
  const Floats c = load(cos, n), s = load(cos + slots, n);
  return {fma(x.first, c, -(x.second * s)), fma(x.second, c, x.first * s)};
}

// Calls body(size), with a constant for the usual heads: their loops cost as much as their work.
template <class Body>
PE_INLINE void with_pairs(int64_t size, Body body) {
  if (size == 32) return body(std::integral_constant<int64_t, 32>{});
  if (size == 64) return body(std::integral_constant<int64_t, 64>{});
  body(size);
}

template <class AnyRows, class Size>
void turn_halves(const AnyRows& rows, Run run, Size pairs, int64_t slots) {
  rows.each(run.channel, [=](auto read, auto* out, const float* term) PE_LAMBDA {
    const auto turned = [=](int64_t i, int n) PE_LAMBDA {
      const Pairs x{read(i, n), read(pairs + i, n)};
      return turn(x, term + run.slot + i, slots, n);
    };
    int64_t i = 0;
    for (; i + 2 * kLanes <= pairs; i += 2 * kLanes) {
      const Pairs x = read.both(i), y = read.both(pairs + i);
      const float* const cos = term + run.slot + i;
      const Pairs a = turn({x.first, y.first}, cos, slots, kLanes);
      const Pairs b = turn({x.second, y.second}, cos + kLanes, slots, kLanes);
      store_both(out + i, a.first, b.first);
      store_both(out + pairs + i, a.second, b.second);
    }
    for_each_vector(pairs - i, [=](int64_t j, int n) PE_LAMBDA {
      const Pairs a = turned(i + j, n);
      store(out + i + j, a.first, n);
      store(out + pairs + i + j, a.second, n);
    });
  });
}

template <class AnyRows, class Size>
void turn_neighbours(const AnyRows& rows, Run run, Size pairs, int64_t slots) {
  rows.each(run.channel, [=](auto read, auto* out, const float* term) PE_LAMBDA {
    for_each_vector(pairs, [=](int64_t i, int n) PE_LAMBDA {
      store_pairs(out + 2 * i, turn(read.pairs(2 * i, n), term + run.slot + i, slots, n), n);
    });
  });
}

template <class AnyRows>
void turn_rows(const Geometry& g, const AnyRows& rows) {
  for (const Run* run = g.runs; run < g.runs + g.run_count; ++run) {
    with_pairs(run->width / 2, [&](auto pairs) PE_LAMBDA {
      if (run->pairing == kHalf) turn_halves(rows, *run, pairs, g.slots);
      if (run->pairing == kInterleaved) turn_neighbours(rows, *run, pairs, g.slots);
    });
    if (run->pairing == kCopy) scale_rows(rows, *run, g.scale);
  }
}

template <class AnyRows>
void encode_rows(const Geometry& g, const AnyRows& rows) {
  if (g.kind == kNone) return scale_rows(rows, {kCopy, 0, g.width}, g.scale);
  if (g.kind == kRotary) return turn_rows(g, rows);
  const auto stored = [](const float* term, int64_t i) PE_LAMBDA { return load(term + i); };
  add_rows(rows, g.width, g.scale, stored);
}

}  // namespace
}  // namespace pe
