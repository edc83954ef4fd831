// Finds a token's gradient and position in embed_backward, for CPU and CUDA kernels alike.
#pragma once

#include "positions.h"

namespace pe {

// Where token t's gradient starts.
PE_INLINE int64_t gradient_row(const EmbedBackward& a, int64_t t) {
  if (a.inner == a.tokens) return t * a.inner_stride;
  const int64_t rest = t / a.inner;
  return rest / a.middle * a.outer_stride + rest % a.middle * a.middle_stride +
         t % a.inner * a.inner_stride;
}

PE_INLINE int64_t batch_of(const EmbedBackward& a, int64_t t) { return t / a.batch_step % a.batch; }
PE_INLINE int64_t seq_of(const EmbedBackward& a, int64_t t) { return t / a.seq_step % a.g.length; }

}  // namespace pe
