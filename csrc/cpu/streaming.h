// Writes a large `out` with non-temporal stores, which bypass the caches.
//
// An ordinary store first reads its cache line from memory, which adds 50% to the traffic. Ordinary
// stores are still used for a newly allocated output, whose pages were just zeroed, and for a
// rotation in place.
#pragma once

#include "rows.h"

namespace pe {
namespace {

constexpr int64_t kStreamedBytes = 16 << 20;  // a smaller output may be read again from the cache
constexpr int64_t kStagedBytes = 1024;        // small, so that loads and stores overlap

// One thread's writer of one output. Rows are rotated into scratch memory, and then streamed out as
// whole cache lines.
template <class T>
class Streamer {
 public:
  static int64_t scratch_size(const Geometry& g) {
    return divide_up(max(kStagedBytes / sizeof(float), g.width), 16) * 16;
  }

  // `rows` is the number of rows in the whole call.
  Streamer(const Geometry& g, int64_t rows, bool in_place, float* memory)
      : g(g),
        row_bytes(g.width * sizeof(T)),
        enabled(kCanStream && g.given_out && !in_place && rows * row_bytes >= kStreamedBytes),
        staged(reinterpret_cast<T*>(memory)) {}
  Streamer(const Streamer&) = delete;
  ~Streamer() {
    if (enabled) finish_streams();
  }

  // Rows must be whole cache lines: streaming part of one is slower than an ordinary store.
  template <class AnyRows>
  bool can_stream(const AnyRows& rows) const {
    const uintptr_t first = reinterpret_cast<uintptr_t>(rows.out);
    return enabled && (first | row_bytes | rows.out_step * sizeof(T)) % kLineBytes == 0;
  }

  template <class AnyRows>
  void rotate(const AnyRows& rows) const {
    const int64_t bytes = row_bytes, rows_at_once = max(1, kStagedBytes / bytes);
    for (int64_t i = 0; i < rows.count; i += rows_at_once) {
      AnyRows subset = rows.from(i, rows_at_once);
      T* const out = subset.out;
      subset.out = staged;
      subset.out_step = g.width;
      rotate_rows(g, subset);
      for (int64_t row = 0; row < subset.count; ++row) {
        float* const to = reinterpret_cast<float*>(out + row * rows.out_step);
        const float* const from = reinterpret_cast<const float*>(staged + row * g.width);
        for (int64_t c = 0; c < bytes / 4; c += kLanes) stream(to + c, load(from + c));
      }
    }
  }

 private:
  const Geometry& g;
  const int64_t row_bytes;
  const bool enabled;
  T* const staged;
};

}  // namespace
}  // namespace pe
