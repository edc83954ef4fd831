// Reads a position row from the caller's table of cosines and sines.
#pragma once

#include <type_traits>

#include "simd.h"

namespace pe {
namespace {

// In a rotation's position row, from the cosines of each pair's first channel to its second's.
int64_t second_channel_offset(const Geometry& g) {
  return g.angles.per_channel ? 2 * g.num_freqs : 0;
}

// Of the entries `step` apart from `from`, `count` as float32.
template <class T>
PE_INLINE Floats gather(const T* from, int64_t step, int count) {
  using Stored = std::conditional_t<std::is_same_v<T, double>, float, T>;
  Stored entries[kLanes] = {};
  for (int i = 0; i < count; ++i) entries[i] = from[i * step];
  return load(entries);
}

// Adjacent entries. Those of a complex table's `real` and `imag` are not.
template <class T>
PE_INLINE Floats load_entries(const T* from, int64_t step, int count) {
  if constexpr (!std::is_same_v<T, double>) {
    if (step == 1) return load(from, count);
  }
  return gather(from, step, count);
}

// The entries of the first and of the second channel of `count` pairs, from pair `i`.
template <class T>
PE_INLINE Pairs load_pair_entries(const Angles& angles, const T* row, int64_t step, int64_t i,
                                  int count) {
  if (angles.pairing == kHalf) {
    return {load_entries(row + i * step, step, count),
            load_entries(row + (angles.pairs + i) * step, step, count)};
  }
  if constexpr (!std::is_same_v<T, double>) {
    if (step == 1) return load_pairs(row + 2 * i, count);
  }
  return {gather(row + 2 * i * step, 2 * step, count),
          gather(row + (2 * i + 1) * step, 2 * step, count)};
}

// Writes the entries of each pair's first channel to `first`. If the second channel has its own,
// they go to `second`.
template <class T>
void read_table_row(const Angles& angles, const T* row, int64_t step, float sign, float* first,
                    float* second) {
  for_each_vector(angles.pairs, [=, &angles](int64_t i, int n) PE_LAMBDA {
    if (!angles.per_channel) {
      return store(first + i, canonical_nan(load_entries(row + i * step, step, n) * sign));
    }
    const Pairs entries = load_pair_entries(angles, row, step, i, n);
    store(first + i, canonical_nan(entries.first * sign));
    store(second + i, canonical_nan(entries.second * sign));
  });
}

// The inverse of a table is its transpose, in which a pair's channels swap their sines.
void fill_from_table(const Geometry& g, const Buffers& io, int64_t b, int64_t s, int64_t head,
                     float* out) {
  const auto read = [&](const TableDesc& table, const void* data, float sign, float* first,
                        float* second) {
    const auto of_type = [&](auto element) {
      const auto* row = static_cast<const decltype(element)*>(data) + table_row(table, b, s, head);
      // The next token's row is asked for now, since the rows between would hide it from the
      // processor.
      const int64_t entries = table.entry > 2 ? 0 : g.angles.pairs * (1 + g.angles.per_channel);
      for (int64_t i = 0; i < entries * table.entry; i += kLineBytes / sizeof element) {
        prefetch(row + i, table.seq * sizeof element);
      }
      read_table_row(g.angles, row, table.entry, sign, first, second);
    };
    table.type == kFloat64 ? of_type(double{}) : with_type(table.type, of_type);
  };
  float* const second = out + second_channel_offset(g);
  read(g.angles.cos, io.cos, 1.0f, out, second);
  if (g.inverse) return read(g.angles.sin, io.sin, -1.0f, second + g.num_freqs, out + g.num_freqs);
  read(g.angles.sin, io.sin, 1.0f, out + g.num_freqs, second + g.num_freqs);
}

}  // namespace
}  // namespace pe
