// The parts of dropout that CPU and CUDA kernels share. docs/numerics.md defines the mask.
#pragma once

#include "positions.h"

namespace pe {

constexpr int kPhiloxRounds = 10;
constexpr uint32_t kFirstMultiplier = 0xD2511F53, kSecondMultiplier = 0xCD9E8D57;
constexpr uint32_t kLowKeyStep = 0x9E3779B9, kHighKeyStep = 0xBB67AE85;

// The row-major index of a token's first element, from the token's place in the output's memory.
PE_INLINE uint64_t index_of_token(const Geometry& g, const Buffers& io, uint64_t token) {
  return (io.token_numbers ? io.token_numbers[token] : token) * g.width;
}

// The row-major index of the element at `offset` in the output's memory.
PE_INLINE uint64_t index_at(const Geometry& g, const Buffers& io, uint64_t offset) {
  if (!io.token_numbers) return offset;
  return index_of_token(g, io, offset / g.width) + offset % g.width;
}

}  // namespace pe
