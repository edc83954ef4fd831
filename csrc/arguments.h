// A call as the kernels read it, put together from the structs that Python sends.
#pragma once

#include "interface.h"  // written by the build, from pe_kernels/core/interface.py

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
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Rounding to bfloat16 relies on a NaN having no payload.
static inline float narrowed(double value) { return value == value ? value : __builtin_nanf(""); }

// Every number of a call but its offset.
struct Geometry : RowOptions, TokenSizes, LookupSizes {
  Operand operands[2];
  int64_t id_type, table_type;
  float scale, ramp_length;
  int32_t drop_below;
  float kept_factor;
};

struct Buffers {
  const void* in[2];  // with ids, in[0] is the weight
  void* out[2];
  const void *ids, *table, *positions, *offsets;
  const uint32_t* waves;
  const uint64_t *seed, *token_numbers;  // null without dropout
  const float* scales;                   // if not null, stands for the scale
  int64_t offset;
};

static inline void set_dropout(Geometry* g, const DropoutOptions& dropout) {
  g->drop_below = dropout.threshold;
  g->kept_factor = dropout.factor;
}

// With what says where tokens are, from any kernel's buffers.
template <class Given>
static inline Buffers indices_of(const Given& given) {
  Buffers io{};
  io.positions = given.positions;
  io.offsets = given.offsets;
  io.waves = static_cast<const uint32_t*>(given.waves);
  io.offset = given.offset;
  return io;
}

static inline Geometry geometry_of(const EncodeOptions& options, const EncodeSizes& sizes,
                                   const EncodeBuffers& buffers) {
  Geometry g{options.rows, sizes.tokens, sizes.lookup, {sizes.x, sizes.k}};
  g.id_type = options.id_type;
  g.table_type = options.table_type;
  g.scale = narrowed(buffers.scale);
  g.ramp_length = options.ramp_length;
  set_dropout(&g, options.dropout);
  return g;
}

static inline Buffers buffers_of(const EncodeBuffers& buffers) {
  Buffers io = indices_of(buffers);
  io.in[0] = buffers.x;
  io.in[1] = buffers.k;
  io.out[0] = buffers.out;
  io.out[1] = buffers.k_out;
  io.ids = buffers.ids;
  io.table = buffers.table;
  io.seed = static_cast<const uint64_t*>(buffers.seed);
  io.token_numbers = static_cast<const uint64_t*>(buffers.token_numbers);
  io.scales = static_cast<const float*>(buffers.scales);
  return io;
}

}  // namespace pe
