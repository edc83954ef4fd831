// The arithmetic on rows: scaling, adding a position row, and rotating.
#pragma once

#include <type_traits>

#include "tile.h"

namespace pe {
namespace {

constexpr int64_t kOpenHeads = 16;         // output regions that a thread alternates between
constexpr int64_t kBytesAhead = 2048;      // how far prefetches run ahead of loads
constexpr int64_t kCachedBytes = 8 << 20;  // a smaller input is likely cached: no prefetch

// Reads a row from memory, and prefetches what comes `ahead` bytes later.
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

// `count` evenly spaced rows, each with its position row and, if kScaled, its factor.
template <class In, class Out = In, bool kScaled = false>
struct Rows {
  const In* in;
  Out* out;
  const float* position_row;
  int64_t count, in_step, out_step, position_row_step;
  uint64_t ahead;  // bytes from an element to one that will soon be read
  const float* factors;

  // At most `limit` of the rows, starting at row `first`.
  Rows from(int64_t first, int64_t limit) const {
    Rows subset = *this;
    subset.in += first * in_step;
    subset.out += first * out_step;
    subset.position_row += first * position_row_step;
    if (kScaled) subset.factors += first;
    subset.count = min(limit, count - first);
    return subset;
  }

  // Calls body(read, out, position_row) for each row, from channel `channel`.
  template <class Body>
  PE_LAMBDA void each(int64_t channel, Body body) const {
    const Rows copy = *this;  // stores cannot alias a copy, so it stays in registers
    for (int64_t i = 0; i < copy.count; ++i) {
      const In* const from = copy.in + channel + i * copy.in_step;
      Out* const to = copy.out + channel + i * copy.out_step;
      if constexpr (kScaled) {
        body(Scaled{from, copy.factors[i]}, to, copy.position_row + i * copy.position_row_step);
      } else {
        body(FromMemory<In>{from, copy.ahead}, to, copy.position_row + i * copy.position_row_step);
      }
    }
  }
};

template <class AnyRows>
void scale_rows(const AnyRows& rows, Segment segment, float scale) {
  rows.each(segment.channel, [=](auto read, auto* out, const float*) PE_LAMBDA {
    store_each(out, segment.width, [=](int64_t i, int n) PE_LAMBDA { return read(i, n) * scale; });
  });
}

// `source(position_row, i)` gives the values to add from channel i.
template <class AnyRows, class Source>
void add_rows(const AnyRows& rows, int64_t width, float scale, Source source) {
  rows.each(0, [=](auto read, auto* out, const float* position_row) PE_LAMBDA {
    store_each(out, width, [=](int64_t i, int n) PE_LAMBDA {
      return fma(read(i, n), splat(scale), source(position_row, i));
    });
  });
}

// In a position row, from a pair's cosine to its sine, and to the cosine of its second channel.
struct CosSinOffsets {
  int64_t sin, second;
};

PE_INLINE Pairs rotate_pairs(Pairs x, const float* cos, CosSinOffsets to, int n) {
  Floats c = load(cos, n), s = load(cos + to.sin, n);
  const Floats first = fma(x.first, c, -(x.second * s));
  if (__builtin_expect(to.second != 0, false)) {  // or a Rotary would pay for these loads
    c = load(cos + to.second, n);
    s = load(cos + to.second + to.sin, n);
  }
  return {first, fma(x.second, c, x.first * s)};
}

// Calls body(size), with a compile-time constant for the usual head sizes. At those sizes the loop
// overhead would cost as much as the arithmetic.
template <class Body>
PE_INLINE void with_pairs(int64_t size, Body body) {
  if (size == 32) return body(std::integral_constant<int64_t, 32>{});
  if (size == 64) return body(std::integral_constant<int64_t, 64>{});
  body(size);
}

template <class AnyRows, class Size>
void rotate_halves(const AnyRows& rows, Segment segment, Size pairs, CosSinOffsets offsets) {
  rows.each(segment.channel, [=](auto read, auto* out, const float* position_row) PE_LAMBDA {
    const auto rotated = [=](int64_t i, int n) PE_LAMBDA {
      const Pairs x{read(i, n), read(pairs + i, n)};
      return rotate_pairs(x, position_row + segment.first_freq + i, offsets, n);
    };
    int64_t i = 0;
    for (; i + 2 * kLanes <= pairs; i += 2 * kLanes) {
      const Pairs x = read.both(i), y = read.both(pairs + i);
      const float* const cos = position_row + segment.first_freq + i;
      const Pairs a = rotate_pairs({x.first, y.first}, cos, offsets, kLanes);
      const Pairs b = rotate_pairs({x.second, y.second}, cos + kLanes, offsets, kLanes);
      store_both(out + i, a.first, b.first);
      store_both(out + pairs + i, a.second, b.second);
    }
    for_each_vector(pairs - i, [=](int64_t j, int n) PE_LAMBDA {
      const Pairs a = rotated(i + j, n);
      store(out + i + j, a.first, n);
      store(out + pairs + i + j, a.second, n);
    });
  });
}

template <class AnyRows, class Size>
void rotate_interleaved(const AnyRows& rows, Segment segment, Size pairs, CosSinOffsets offsets) {
  rows.each(segment.channel, [=](auto read, auto* out, const float* position_row) PE_LAMBDA {
    for_each_vector(pairs, [=](int64_t i, int n) PE_LAMBDA {
      store_pairs(
          out + 2 * i,
          rotate_pairs(read.pairs(2 * i, n), position_row + segment.first_freq + i, offsets, n), n);
    });
  });
}

template <class AnyRows>
void rotate_rows(const Geometry& g, const AnyRows& rows) {
  const CosSinOffsets offsets{g.num_freqs, second_channel_offset(g)};
  for (const Segment* segment = g.segments; segment < g.segments + g.num_segments; ++segment) {
    with_pairs(segment->width / 2, [&](auto pairs) PE_LAMBDA {
      if (segment->pairing == kHalf) rotate_halves(rows, *segment, pairs, offsets);
      if (segment->pairing == kInterleaved) rotate_interleaved(rows, *segment, pairs, offsets);
    });
    if (segment->pairing == kCopy) scale_rows(rows, *segment, g.scale);
  }
}

template <class AnyRows>
void encode_rows(const Geometry& g, const AnyRows& rows) {
  if (g.kind == kNone) return scale_rows(rows, {kCopy, 0, g.width}, g.scale);
  if (g.kind == kRotary) return rotate_rows(g, rows);
  const auto stored = [](const float* position_row, int64_t i)
                          PE_LAMBDA { return load(position_row + i); };
  add_rows(rows, g.width, g.scale, stored);
}

}  // namespace
}  // namespace pe
