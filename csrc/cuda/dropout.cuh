// Dropout's mask. One counter covers eight elements: a whole packet of a 16-bit type.
#pragma once

#include "../philox.h"
#include "slices.cuh"

namespace pe {

// Masks V adjacent elements from `index` on, which is a multiple of V.
template <int V>
PE_INLINE void drop(const Geometry& g, uint64_t seed, uint64_t index, float* values) {
  uint32_t w[4] = {static_cast<uint32_t>(index >> 3), static_cast<uint32_t>(index >> 35), 0, 0};
  PE_UNROLL for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t a = uint64_t{w[0]} * kFirstMultiplier, b = uint64_t{w[2]} * kSecondMultiplier;
    w[0] =
        static_cast<uint32_t>(b >> 32) ^ w[1] ^ (static_cast<uint32_t>(seed) + round * kLowKeyStep);
    w[1] = b;
    w[2] = static_cast<uint32_t>(a >> 32) ^ w[3] ^
           (static_cast<uint32_t>(seed >> 32) + round * kHighKeyStep);
    w[3] = a;
  }
  // Brings the first element's bits to the front.
  if (V < 8 && index & 4) {
    w[0] = w[2];
    w[1] = w[3];
  }
  if (V < 4) w[0] = (index & 2 ? w[1] : w[0]) >> 16 * (index & 1);
  const uint32_t threshold = g.drop_below;
  PE_UNROLL for (int i = 0; i < V; ++i) {
    const uint32_t bits = i % 2 ? w[i / 2] >> 16 : w[i / 2] & 0xffff;
    values[i] *= bits >= threshold ? g.kept_factor : 0.0f;
  }
}

}  // namespace pe
