// Writes a large `out` past the caches.
//
// An ordinary store first reads its line from memory, which is half as much traffic again. A new
// output is left to such stores, since its pages were just zeroed, and so is a rotation in place.
#pragma once

#include "rows.h"

namespace pe {
namespace {

constexpr int64_t kStreamedBytes = 16 << 20;  // a smaller output may be read again from the cache
constexpr int64_t kStagedBytes = 1024;        // little, so that loads and stores overlap

// One thread's writer of one output. Rows are turned into scratch, and leave it in whole lines.
template <class T>
class Streamer {
 public:
  static int64_t scratch_size(const Geometry& g) {
    return divide_up(most(kStagedBytes / sizeof(float), g.width), 16) * 16;
  }

  // `rows` counts those of the whole call.
  Streamer(const Geometry& g, int64_t rows, bool in_place, float* memory)
      : g(g),
        row_bytes(g.width * sizeof(T)),
        is_on(kCanStream && g.given_out && !in_place && rows * row_bytes >= kStreamedBytes),
        staged(reinterpret_cast<T*>(memory)) {}
  Streamer(const Streamer&) = delete;
  ~Streamer() {
    if (is_on) finish_streams();
  }

  // Part of a line would be slower than an ordinary store.
  template <class AnyRows>
  bool takes(const AnyRows& rows) const {
    const uintptr_t first = reinterpret_cast<uintptr_t>(rows.out);
    return is_on && (first | row_bytes | rows.out_step * sizeof(T)) % kLineBytes == 0;
  }

  template <class AnyRows>
  void turn(const AnyRows& rows) const {
    const int64_t bytes = row_bytes, together = most(1, kStagedBytes / bytes);
    for (int64_t i = 0; i < rows.count; i += together) {
      AnyRows few = rows.from(i, together);
      T* const out = few.out;
      few.out = staged;
      few.out_step = g.width;
      turn_rows(g, few);
      for (int64_t row = 0; row < few.count; ++row) {
        float* const to = reinterpret_cast<float*>(out + row * rows.out_step);
        const float* const from = reinterpret_cast<const float*>(staged + row * g.width);
        for (int64_t c = 0; c < bytes / 4; c += kLanes) stream(to + c, load(from + c));
      }
    }
  }

 private:
  const Geometry& g;
  const int64_t row_bytes;
  const bool is_on;
  T* const staged;
};

}  // namespace
}  // namespace pe
