// The kernels of one instruction set. Each call does one thread's share: part `part` of `parts`.
#pragma once

#include "../gradient_rows.h"

namespace pe {

// Tokens grouped by id: row r sums order[starts[r]] up to order[starts[r + 1]].
struct Groups {
  const int64_t *starts, *order;
};

struct Kernels {
  const char* name;
  Status (*encode)(const Geometry&, const Buffers&, int part, int parts);
  Status (*embed_backward)(const EmbedBackward&, Groups, int part, int parts);
  Status (*norm_rotate)(const Norm&, int part, int parts);  // backward too, given gradients
  void (*sum_partials)(const Norm&, int part, int parts);
  Status (*embed_sum)(const EmbedSum&, int part, int parts);  // backward too, given a gradient
};

extern const Kernels kernels_baseline, kernels_avx2, kernels_avx512;

// This thread's working memory, aligned to a cache line; null if there is none to be had.
float* scratch(int64_t floats);

}  // namespace pe
