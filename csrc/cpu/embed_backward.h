// The embedding backward. Every element has one writer, which adds its tokens in order, in float32.
//
// The cost of a row is its number of tokens, plus one for writing it. Threads take equal shares of
// the total cost. A row that straddles two shares is divided by channels, so one frequent id keeps
// every thread busy and no sum depends on the number of threads.
#pragma once

#include "dropout.h"
#include "kernels.h"
#include "rows.h"

namespace pe {
namespace {

// One thread's working memory.
struct EmbedBackwardScratch {
  static int64_t pitch(const Geometry& g) { return divide_up(g.width, 16) * 16; }
  static int64_t scratch_size(const Geometry& g) {
    return 3 * pitch(g) + Mask::scratch_size(g) + 2 * g.num_freqs + PositionRows::scratch_size(g);
  }

  EmbedBackwardScratch(const EmbedBackward& a, float* memory)
      : sums(memory),
        masked(sums + pitch(a.g)),
        rotated(masked + pitch(a.g)),
        position_row(rotated + pitch(a.g)),
        generator(a.g, a.io, position_row + 2 * a.g.num_freqs),
        mask(a.g, a.io, position_row + 2 * a.g.num_freqs + PositionRows::scratch_size(a.g)) {}

  // Leaves all of token t's gradient in `rotated`. It takes the whole row, since the two channels
  // of a pair may belong to different threads.
  template <class T>
  void inverse_rotate(const EmbedBackward& a, int64_t t, const T* in, uint64_t ahead) {
    generator.fill(batch_of(a, t), seq_of(a, t), position_row);
    if (!a.io.seed) {
      return rotate_rows(a.g, Rows<T, float>{in, rotated, position_row, 1, 0, 0, 0, ahead});
    }
    const auto kept = mask.of(index_of_token(a.g, a.io, t), a.g.width);
    store_each(masked, a.g.width,
               [=](int64_t i, int n) PE_LAMBDA { return load_ahead(in + i, n, ahead) * kept(i); });
    rotate_rows(a.g, Rows<float>{masked, rotated, position_row, 1});
  }

  float *const sums, *const masked, *const rotated, *const position_row;
  PositionRows generator;
  Mask mask;
};

template <class T, class Out>
void sum_channels(const EmbedBackward& a, Groups groups, int64_t row, int64_t first, int64_t width,
                  EmbedBackwardScratch& workspace) {
  Out* const out = static_cast<Out*>(a.out) + row * a.g.width + first;
  const int64_t begin = groups.starts[row], end = groups.starts[row + 1];
  if (begin == end) {
    std::memset(static_cast<void*>(out), 0, width * sizeof(Out));
    return;
  }
  const T* const grad = static_cast<const T*>(a.grad);
  float* const sums = workspace.sums;
  const float scale = a.scale;
  for (int64_t place = begin; place < end; ++place) {
    const int64_t t = groups.order[place], at = gradient_row(a, t);
    const bool has_next = place + 2 < groups.starts[a.num_rows];
    const uint64_t ahead =
        has_next ? (gradient_row(a, groups.order[place + 2]) - at) * sizeof(T) : 0;
    const bool is_first = place == begin, is_last = place + 1 == end;
    const auto add = [=](auto value) PE_LAMBDA {
      for_each_vector(width, [=](int64_t i, int n) PE_LAMBDA {
        const Floats sum = (is_first ? Floats{} : load(sums + i)) + value(i, n);
        if (is_last) return store(out + i, canonical_nan(sum * scale), n);
        store(sums + i, sum);
      });
    };
    const FromMemory<T> read{grad + at + first, ahead};
    if (a.g.kind == kRotary) {
      workspace.inverse_rotate(a, t, grad + at, ahead);
      add(FromMemory<float>{workspace.rotated + first, 0});
    } else if (a.io.seed) {
      const auto kept = workspace.mask.of(index_of_token(a.g, a.io, t) + first, width);
      add([=](int64_t i, int n) PE_LAMBDA { return read(i, n) * kept(i); });
    } else {
      add(read);
    }
  }
}

Status embed_backward(const EmbedBackward& a, Groups groups, int part, int parts) {
  float* const memory = scratch(EmbedBackwardScratch::scratch_size(a.g));
  if (!memory) return kNoMemory;
  EmbedBackwardScratch workspace(a, memory);
  const auto cost_before = [&](int64_t row) { return groups.starts[row] + row; };
  const int64_t total = cost_before(a.num_rows);
  const int64_t begin = total * part / parts, end = total * (part + 1) / parts;
  // The channel of `row` at which a share begins or ends, on a cache line's boundary.
  const auto channel = [&](int64_t row, int64_t cut) {
    const int64_t low = cost_before(row), high = cost_before(row + 1);
    if (cut <= low || cut >= high) return cut <= low ? 0 : a.g.width;
    return (cut - low) * a.g.width / (high - low) / 32 * 32;
  };

  int64_t row = 0;
  for (int64_t past = a.num_rows; past - row > 1;) {
    const int64_t middle = (row + past) / 2;
    if (cost_before(middle) <= begin) {
      row = middle;
    } else {
      past = middle;
    }
  }
  const auto sum = with_type(a.g.type, [&](auto in) {
    return with_type(a.out_type,
                     [](auto out) { return &sum_channels<decltype(in), decltype(out)>; });
  });
  for (; row < a.num_rows && cost_before(row) < end; ++row) {
    const int64_t first = channel(row, begin), past = channel(row, end);
    if (first < past) sum(a, groups, row, first, past - first, workspace);
  }
  return kOk;
}

}  // namespace
}  // namespace pe
