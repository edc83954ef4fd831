// Divides q or k among threads, and adds up their partial sums.
//
// The gradients of weights, biases and learned frequencies are summed over chunks of tasks that
// depend on the sizes alone, and then over the chunks, so they do not depend on the number of
// threads.
#pragma once

#include <initializer_list>

#include "frequency_gradient.h"

namespace pe {
namespace {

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
    const int64_t rows_each =
        max(max(x.weight.rows, x.bias.rows), x.freq_partials ? a.g.angles.heads : 1);
    const int64_t useful_chunks = elements / max(kChunkElements, 64 * rows_each * a.g.width);
    const int64_t chunks_that_fit = x.partial_rows ? x.partial_rows / rows_each : kMaxChunks;
    while (2 * chunks <= min(min(kMaxChunks, chunks_that_fit), min(useful_chunks, count))) {
      chunks *= 2;
    }
  }
};

void sum_parameter(const NormParameter& x, int64_t width, int64_t chunks, int part, int parts) {
  const int64_t size = x.rows * width, vectors = divide_up(size, kLanes);
  for (int64_t v = vectors * part / parts; v < vectors * (part + 1) / parts; ++v) {
    const int n = min(kLanes, size - v * kLanes);
    Floats total{};
    for (int64_t c = 0; c < chunks; ++c) total += load(x.partials + c * size + v * kLanes, n);
    with_type(x.type, [&](auto element) {
      store(static_cast<decltype(element)*>(x.grad) + v * kLanes, canonical_nan(total), n);
    });
  }
}

// Adds up the chunks' sums. Threads share out the channels.
void sum_partials(const Norm& a, int part, int parts) {
  int64_t chunks[2] = {};
  for (int n = 0; n < 2 && a.tensors[n].batch; ++n) {
    chunks[n] = Tasks(a, a.tensors[n]).chunks;
    for (const NormParameter* each : {&a.tensors[n].weight, &a.tensors[n].bias}) {
      if (each->grad) sum_parameter(*each, a.g.width, chunks[n], part, parts);
    }
  }
  if (a.freq_grad) FrequencyGradient::sum(a, chunks, part, parts);
}

}  // namespace
}  // namespace pe
