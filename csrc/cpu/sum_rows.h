// The weight gradient: every element has one writer, which adds its tokens in order, in float32.
//
// A row costs its tokens plus one, for being written. Threads take equal shares of the total. A
// row that straddles two shares is divided by channels, so one frequent id keeps every thread busy
// and no sum depends on the number of threads.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace pe {
namespace {

template <class T, class Out>
void sum_channels(const RowSums& a, Groups groups, int64_t row, int64_t first, int64_t width,
                  float* sums) {
  Out* const out = static_cast<Out*>(a.out) + row * a.width + first;
  const int64_t begin = groups.starts[row], end = groups.starts[row + 1];
  if (begin == end) {
    std::memset(static_cast<void*>(out), 0, width * sizeof(Out));
    return;
  }
  const auto gradient = [&](int64_t place) {
    const int64_t t = groups.order[place];
    const T* const base = static_cast<const T*>(a.grad) + first;
    if (a.inner == a.tokens) return base + t * a.inner_stride;
    const int64_t rest = t / a.inner;
    return base + rest / a.middle * a.outer_stride + rest % a.middle * a.middle_stride +
           t % a.inner * a.inner_stride;
  };
  const float scale = a.scale;
  for (int64_t place = begin; place < end; ++place) {
    const T* const in = gradient(place);
    const T* const next = place + 2 < groups.starts[a.rows] ? gradient(place + 2) : in;
    const uint64_t ahead = (next - in) * sizeof(T);
    const bool opens = place == begin, closes = place + 1 == end;
    for_each_vector(width, [=](int64_t i, int n) PE_LAMBDA {
      const Floats sum = (opens ? Floats{} : load(sums + i)) + load_ahead(in + i, n, ahead);
      closes ? store(out + i, plain_nan(sum * scale), n) : store(sums + i, sum);
    });
  }
}

Status sum_rows(const RowSums& a, Groups groups, int part, int parts) {
  float* const sums = scratch(a.width + kLanes);
  if (!sums) return kNoMemory;
  const auto cost_before = [&](int64_t row) { return groups.starts[row] + row; };
  const int64_t total = cost_before(a.rows);
  const int64_t begin = total * part / parts, end = total * (part + 1) / parts;
  // The channel of `row` at which a share begins or ends, on a cache line's boundary.
  const auto channel = [&](int64_t row, int64_t cut) {
    const int64_t low = cost_before(row), high = cost_before(row + 1);
    if (cut <= low || cut >= high) return cut <= low ? 0 : a.width;
    return (cut - low) * a.width / (high - low) / 32 * 32;
  };

  int64_t row = 0;
  for (int64_t past = a.rows; past - row > 1;) {
    const int64_t middle = (row + past) / 2;
    if (cost_before(middle) <= begin) {
      row = middle;
    } else {
      past = middle;
    }
  }
  const auto sum = with_type(a.type, [&](auto in) {
    return with_type(a.out_type,
                     [](auto out) { return &sum_channels<decltype(in), decltype(out)>; });
  });
  for (; row < a.rows && cost_before(row) < end; ++row) {
    const int64_t first = channel(row, begin), past = channel(row, end);
    if (first < past) sum(a, groups, row, first, past - first, sums);
  }
  return kOk;
}

}  // namespace
}  // namespace pe
