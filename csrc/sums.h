// A call of sum_rows, as CPU and CUDA kernels read it.
#pragma once

#include "positions.h"

namespace pe {

struct RowSums : GradientRows, TokenPlaces, Chunks {
  Geometry g;  // with io, describes the rows, their mask and their rotation
  Buffers io;
  int64_t out_type, num_rows, skipped_id;
  const void* grad;
  void* out;
  float scale;
  const float* scales;  // if not null, stands for it
};

static inline RowSums sums_of(const SumOptions& options, const SumSizes& sizes,
                              const SumBuffers& given) {
  RowSums a{sizes.grad, sizes.places, sizes.chunks, {options.rows, sizes.tokens}};
  a.g.scale = 1;  // the sums are scaled, and not the rows
  a.g.id_type = options.id_type;
  set_dropout(&a.g, options.dropout);
  a.io = indices_of(given);
  a.io.ids = given.ids;
  a.io.seed = static_cast<const uint64_t*>(given.seed);
  a.io.token_numbers = static_cast<const uint64_t*>(given.token_numbers);
  a.scale = narrowed(given.scale);
  a.scales = static_cast<const float*>(given.scales);
  a.out_type = options.out_type;
  a.num_rows = options.num_rows;
  a.skipped_id = options.skipped_id;
  a.grad = given.grad;
  a.out = given.out;
  return a;
}

// Where token t's gradient starts.
PE_INLINE int64_t gradient_row(const RowSums& a, int64_t t) {
  if (a.inner == a.tokens) return t * a.inner_stride;
  const int64_t rest = t / a.inner;
  return rest / a.middle * a.outer_stride + rest % a.middle * a.middle_stride +
         t % a.inner * a.inner_stride;
}

PE_INLINE int64_t batch_of(const RowSums& a, int64_t t) { return t / a.batch_step % a.batch; }
PE_INLINE int64_t seq_of(const RowSums& a, int64_t t) { return t / a.seq_step % a.g.length; }

}  // namespace pe
