// A call of norm_rotate or of its backward, as CPU and CUDA kernels read it.
#pragma once

#include "arguments.h"

namespace pe {

// Below this a mean square counts as zero, and so does its inverse root.
constexpr float kSmallestSquare = 0x1p-126f;

// q or k. In backward `out` is the gradient of `in`, and either output may be null.
struct NormSide : NormOperand {
  const void *in, *weight, *grad;
  void *out, *weight_out;
  float* partials;
  int64_t weight_type;
};

struct Norm {
  Geometry g;  // with io, describes the positions and the rotation
  Buffers io;
  NormSide sides[2];
  float eps, weight_offset;
  bool across_heads;
};

// From NormBuffers, or the fields that NormGradientBuffers shares with it.
template <class Given>
static inline Norm norm_of(const NormOptions& options, const NormSizes& sizes, const Given& given) {
  Norm a{{options.rows, sizes.tokens}};
  a.g.scale = 1;
  a.io = indices_of(given);
  a.sides[0] = {sizes.q, given.q, given.q_weight, nullptr, given.q_out};
  a.sides[1] = {sizes.k, given.k, given.k_weight, nullptr, given.k_out};
  a.sides[0].weight_type = options.q_weight_type;
  a.sides[1].weight_type = options.k_weight_type;
  a.eps = options.eps;
  a.weight_offset = options.weight_offset;
  a.across_heads = options.across_heads;
  return a;
}

static inline Norm gradient_of(const NormOptions& options, const NormSizes& sizes,
                               const NormGradientBuffers& given) {
  Norm a = norm_of(options, sizes, given);
  a.sides[0].grad = given.q_grad;
  a.sides[1].grad = given.k_grad;
  a.sides[0].weight_out = given.q_weight_out;
  a.sides[1].weight_out = given.k_weight_out;
  a.sides[0].partials = static_cast<float*>(given.q_partials);
  a.sides[1].partials = static_cast<float*>(given.k_partials);
  return a;
}

}  // namespace pe
