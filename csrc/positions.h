// Reads a token's position, for CPU and CUDA kernels alike.
#pragma once

#include "common.h"

// Static, so that the linker never shares a copy between instruction sets.
#ifdef __CUDACC__
#define PE_INLINE static __device__ __forceinline__
#else
#define PE_INLINE static inline __attribute__((always_inline))
#endif

namespace pe {

// Radians in one unit of a 32-bit phase.
constexpr float kRadiansPerUnit = 6.283185307179586f / 4294967296.0f;

struct Position {
  uint64_t whole;  // two's complement: sums and products are meant to wrap
  float fraction;  // in [-0.5, 0.5], or NaN for a value that no int64 holds
};

PE_INLINE int64_t read_integer(const void* data, int64_t type, int64_t index) {
  if (type == kInt64) return static_cast<const int64_t*>(data)[index];
  return static_cast<const int32_t*>(data)[index];
}

PE_INLINE Position split(float value) {
  if (!(value > -0x1p63f && value < 0x1p63f)) return {0, __builtin_nanf("")};
  const float nearest = __builtin_rintf(value);
  return {static_cast<uint64_t>(static_cast<int64_t>(nearest)), value - nearest};
}

PE_INLINE Position split(double value) {
  if (!(value > -0x1p63 && value < 0x1p63)) return {0, __builtin_nanf("")};
  const double nearest = __builtin_rint(value);
  return {static_cast<uint64_t>(static_cast<int64_t>(nearest)),
          static_cast<float>(value - nearest)};
}

PE_INLINE uint64_t read_offset(const Geometry& g, const Buffers& io, int64_t b, int64_t s) {
  if (g.offset_type == kAbsent) return io.offset;
  const int64_t at = b * g.offset_batch + s * g.offset_seq;
  return static_cast<uint64_t>(io.offset) + read_integer(io.offsets, g.offset_type, at);
}

// The widest type of position that a kernel is compiled for. Each accepts the narrower ones too.
enum Positions { kIntegers, kFloats, kDoubles };

template <Positions kPositions>
PE_INLINE Position read_position(const Geometry& g, const Buffers& io, int64_t b, int64_t s,
                                 int64_t axis = 0) {
  Position p{g.counting ? static_cast<uint64_t>(s) : 0, 0.0f};
  if (g.position_type != kAbsent) {
    const int64_t at = b * g.position_batch + s * g.position_seq + axis * g.position_axis;
    if (kPositions >= kFloats && g.position_type == kFloat32) {
      p = split(static_cast<const float*>(io.positions)[at]);
    } else if (kPositions >= kDoubles && g.position_type == kFloat64) {
      p = split(static_cast<const double*>(io.positions)[at]);
    } else {
      p.whole = read_integer(io.positions, g.position_type, at);
    }
  }
  p.whole += read_offset(g, io, b, s);
  return p;
}

PE_INLINE float to_float(Position p) {
  return static_cast<float>(static_cast<int64_t>(p.whole)) + p.fraction;
}

PE_INLINE float normalized(const Geometry& g, Position p) { return to_float(p) / g.ramp_length; }

// Where a token's entries start in the caller's cosines or sines.
PE_INLINE int64_t table_row(const TableDesc& table, int64_t b, int64_t s, int64_t head) {
  return b * table.batch + s * table.seq + head * table.head;
}

PE_INLINE bool outside(int64_t row, int64_t rows) {
  return static_cast<uint64_t>(row) >= static_cast<uint64_t>(rows);
}

}  // namespace pe
