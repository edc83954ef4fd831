// Element types and small helpers, for the ops and for CPU and CUDA kernels.
#pragma once

#include "interface.h"

namespace pe {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Calls body with a value of the element type that `type` names.
template <class Body>
static inline __attribute__((always_inline)) auto with_type(int64_t type, Body body) {
  if (type == kBfloat16) return body(BFloat16{});
  if (type == kFloat16) return body(Float16{});
  return body(float{});
}

static inline int64_t element_size(int64_t type) { return type == kFloat32 ? 4 : 2; }
static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Where a head lies among those of a projection.
static inline int64_t stored_head(int64_t head, int64_t group) {
  return group ? head + head / group * kHeadsAfterGroup : head;
}

static inline int64_t all_rows(const Norm& a) {
  int64_t rows = 0;
  for (const NormTensor& x : a.tensors) rows += x.batch * x.length * x.heads;
  return rows;
}

static inline bool varies_by_batch(const Geometry& g) {
  return g.position_batch || g.offset_batch || g.angles.cos.batch || g.angles.sin.batch;
}

// Rounding to bfloat16 relies on a NaN having no payload.
static inline float narrowed(double value) { return value == value ? value : __builtin_nanf(""); }

// Below this a norm's mean square counts as zero, and so does its inverse root.
constexpr float kSmallestSquare = 0x1p-126f;

}  // namespace pe
