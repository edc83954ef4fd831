// Dropout's mask, a stretch of a row at a time.
#pragma once

#include "../philox.h"
#include "simd.h"

namespace pe {
namespace {

// Each SIMD lane is one word of one counter, in its low half. The high half may hold anything.
using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));
constexpr int kCounters = kLanes / 2;

PE_INLINE Longs multiply_low_halves(Longs a, uint32_t b) {
#if defined(__AVX512F__)
  return (Longs)_mm512_mul_epu32((__m512i)a, _mm512_set1_epi64(b));
#elif defined(__AVX2__)
  return (Longs)_mm256_mul_epu32((__m256i)a, _mm256_set1_epi64x(b));
#elif defined(__x86_64__)
  return (Longs)_mm_mul_epu32((__m128i)a, _mm_set1_epi64x(b));
#elif defined(__aarch64__)
  return vmull_n_u32(vmovn_u64(a), b);
#else
  return (a & 0xffffffff) * b;
#endif
}

class Mask {
 public:
  static int64_t scratch_size(const Geometry& g) {
    return divide_up(g.width + 8, kGroup) * kGroup / 2 + 16;
  }

  Mask(const Geometry& g, const Buffers& io, float* memory)
      : bits(reinterpret_cast<uint16_t*>(memory)), threshold(g.drop_below), factor(g.kept_factor) {
    uint64_t seed = 0;
    if (io.seed) std::memcpy(&seed, io.seed, sizeof seed);
    for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
      keys[round][0] = static_cast<uint32_t>(seed + round * kLowKeyStep);
      keys[round][1] = static_cast<uint32_t>((seed >> 32) + round * kHighKeyStep);
    }
  }

  // Generates the mask of the `count` elements from `index` on. Returns a function that takes an
  // offset into those elements and gives the vector of multipliers there: 0 or kept_factor. The
  // function is valid until the next call.
  auto of(uint64_t index, int64_t count) const {
    const int64_t skipped = index % 8;
    for (int64_t i = 0; i < skipped + count; i += kGroup) generate(index / 8 + i / 8, bits + i);
    const uint16_t* const own = bits + skipped;
    const int32_t threshold = this->threshold;
    const Floats factor = splat(this->factor);
    return [=](int64_t i) PE_LAMBDA {
      return (Ints)widen(read<Shorts>(own + i)) >= threshold ? factor : Floats{};
    };
  }

 private:
  static constexpr int kChains = kLanes == 16 ? 4 : 2;  // interleaved, to hide multiply latency
  static constexpr int kGroup = 8 * kCounters * kChains;

  void generate(uint64_t first, uint16_t* to) const {
    Longs words[kChains][4] = {};
#pragma GCC unroll 4
    for (int n = 0; n < kChains; ++n) {
      Longs steps{};
      for (int i = 0; i < kCounters; ++i) steps[i] = i;
      words[n][0] = (steps + (first + n * kCounters)) & ~uint64_t{0} >> 3;
      words[n][1] = words[n][0] >> 32;
    }
#pragma GCC unroll 10
    for (const auto& key : keys) {
#pragma GCC unroll 4
      for (auto& w : words) {
        const Longs a = multiply_low_halves(w[0], kFirstMultiplier);
        const Longs b = multiply_low_halves(w[2], kSecondMultiplier);
        w[0] = (b >> 32) ^ w[1] ^ key[0];
        w[1] = b;
        w[2] = (a >> 32) ^ w[3] ^ key[1];
        w[3] = a;
      }
    }
#pragma GCC unroll 4
    for (const auto& w : words) {
      const auto low_halves = [](int i) { return i - i % 2 + i % 2 * kLanes; };
      const Floats a = shuffle((Floats)w[0], (Floats)w[1], low_halves);
      const Floats b = shuffle((Floats)w[2], (Floats)w[3], low_halves);
      // Each counter's four words, side by side.
      const auto join = [](int i) { return i / 4 * 2 + i % 2 + i / 2 % 2 * kLanes; };
      write(to, shuffle(a, b, join));
      write(to + 2 * kLanes, shuffle(a, b, [=](int i) { return join(i) + kLanes / 2; }));
      to += 4 * kLanes;
    }
  }

  uint16_t* const bits;
  const int32_t threshold;
  const float factor;
  uint64_t keys[kPhiloxRounds][2];
};

}  // namespace
}  // namespace pe
