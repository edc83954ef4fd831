// Converts learned frequencies to the frequency table, for CPU and CUDA kernels alike.
#pragma once

#include "positions.h"

namespace pe {

// floor(2^shift / (2 pi)), modulo 2^32.
PE_INLINE uint64_t turn_bits(int shift) {
  constexpr uint32_t kTurnsPerRadian[] = {0,          0x28be60db, 0x9391054a, 0x7f09d5f4,
                                          0x7d4d3770, 0x36d8a566, 0x4f10e410, 0x7f9458ea};
  if (shift < 0) return 0;
  const uint64_t both =
      uint64_t{kTurnsPerRadian[shift / 32]} << 32 | kTurnsPerRadian[shift / 32 + 1];
  return static_cast<uint32_t>(both >> (32 - shift % 32));
}

// frac(frequency / (2 pi)) * 2^64, rounded. A float32 is a 24-bit integer times a power of two, so
// 96 bits of 1 / (2 pi) settle it: higher ones give whole turns, and lower ones are lost to
// rounding.
PE_INLINE uint64_t float32_phase_increment(uint32_t bits) {
  const int exponent = static_cast<int>(bits >> 23 & 0xff) - 150;
  const uint64_t mantissa = (bits & 0x7fffff) | 0x800000;
  const uint64_t increment =
      mantissa * (turn_bits(exponent + 32) << 32 | turn_bits(exponent + 64)) +
      ((mantissa * turn_bits(exponent + 96) + (1u << 31)) >> 32);
  return bits >> 31 ? -increment : increment;
}

PE_INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}

// Fills one column of a head's tables. A pair with a frequency that is not finite gets a NaN gain.
PE_INLINE void convert_frequency(const Frequencies& a, int64_t head, int64_t pair) {
  const auto frequency = [&](int64_t axis) {
    const int64_t at = axis * a.axis_stride + head * a.head_stride + pair * a.pair_stride;
    return pair < a.pairs ? a.in[at] : 0.0f;
  };
  float gain = a.gain;
  for (int64_t axis = 0; axis < a.axes; ++axis) {
    if (frequency(axis) * 0.0f != 0.0f) gain = __builtin_nanf("");
  }
  for (int64_t axis = 0; axis < a.axes; ++axis) {
    uint32_t* const column = a.out + (head * a.axes + axis) * kNumFields * a.num_freqs + pair;
    const uint64_t increment = float32_phase_increment(bits_of(frequency(axis)));
    column[kIncrementLow * a.num_freqs] = increment;
    column[kIncrementHigh * a.num_freqs] = increment >> 32;
    column[kPhase * a.num_freqs] = 0;
    column[kGain * a.num_freqs] = bits_of(gain);
    column[kRate * a.num_freqs] = bits_of(frequency(axis) * 0.15915494309189535f);
    column[kAxis * a.num_freqs] = 0;
  }
}

}  // namespace pe
