// Vectors of the instruction set that this translation unit is compiled for.
//
// Arithmetic uses GCC's vector extensions. Only what they compile badly is written per instruction
// set: 16-bit loads and stores, the high half of a product, square roots, and fused multiply-add.
#pragma once

#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../positions.h"

namespace pe {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

PE_INLINE Floats splat(float value) { return value - Floats{}; }

// Zeroes the lanes from `count` on.
PE_INLINE Floats first_lanes(Floats v, int count) {
  for (int i = count; i < kLanes; ++i) v[i] = 0;
  return v;
}

// Reads the first `count` elements, and gives zero for the rest.
template <class Vector, class Element>
PE_INLINE Vector read(const Element* from, int count = sizeof(Vector) / sizeof(Element)) {
  Vector v{};
  if (count * sizeof(Element) == sizeof(Vector)) {
    std::memcpy(&v, from, sizeof(Vector));
    return v;
  }
#if defined(__AVX512F__)
  const uint32_t mask = (1u << (count * sizeof(Element) / 2)) - 1;
  if constexpr (sizeof(Vector) == 64) return (Vector)_mm512_maskz_loadu_epi16(mask, from);
  if constexpr (sizeof(Vector) == 32) return (Vector)_mm256_maskz_loadu_epi16(mask, from);
#endif
  std::memcpy(&v, from, count * sizeof(Element));
  return v;
}

template <class Vector, class Element>
PE_INLINE void write(Element* to, Vector v, int count = sizeof(Vector) / sizeof(Element)) {
  if (count * sizeof(Element) == sizeof(Vector)) {
    std::memcpy(to, &v, sizeof(Vector));
    return;
  }
#if defined(__AVX512F__)
  const uint32_t mask = (1u << (count * sizeof(Element) / 2)) - 1;
  if constexpr (sizeof(Vector) == 64) return _mm512_mask_storeu_epi16(to, mask, (__m512i)v);
  if constexpr (sizeof(Vector) == 32) return _mm256_mask_storeu_epi16(to, mask, (__m256i)v);
#endif
  std::memcpy(to, &v, count * sizeof(Element));
}

#if defined(__AVX512F__)

PE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
PE_INLINE Floats square_root(Floats v) { return _mm512_sqrt_ps(v); }
PE_INLINE Words widen(Shorts v) { return (Words)_mm512_cvtepu16_epi32((__m256i)v); }
PE_INLINE Shorts narrow(Words v) { return (Shorts)_mm512_cvtepi32_epi16((__m512i)v); }
PE_INLINE Floats from_float16(Shorts v) { return _mm512_cvtph_ps((__m256i)v); }
PE_INLINE Shorts to_float16(Floats v) { return (Shorts)_mm512_cvtps_ph(v, 0); }
PE_INLINE Words multiply_high(Words a, uint32_t b) {
  const __m512i factor = _mm512_set1_epi32(b);
  const __m512i even = _mm512_mul_epu32((__m512i)a, factor);
  const __m512i odd = _mm512_mul_epu32(_mm512_srli_epi64((__m512i)a, 32), factor);
  return (Words)_mm512_mask_blend_epi32(0xAAAA, _mm512_srli_epi64(even, 32), odd);
}

#elif defined(__AVX2__)

PE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
PE_INLINE Floats square_root(Floats v) { return _mm256_sqrt_ps(v); }
PE_INLINE Words widen(Shorts v) { return (Words)_mm256_cvtepu16_epi32((__m128i)v); }
PE_INLINE Shorts narrow(Words v) {
  const __m128i high = _mm256_extracti128_si256((__m256i)v, 1);
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), high);
}
PE_INLINE Floats from_float16(Shorts v) { return _mm256_cvtph_ps((__m128i)v); }
PE_INLINE Shorts to_float16(Floats v) { return (Shorts)_mm256_cvtps_ph(v, 0); }
PE_INLINE Words multiply_high(Words a, uint32_t b) {
  const __m256i factor = _mm256_set1_epi32(b);
  const __m256i even = _mm256_mul_epu32((__m256i)a, factor);
  const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64((__m256i)a, 32), factor);
  return (Words)_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xAA);
}

#elif defined(__aarch64__)

PE_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
PE_INLINE Floats square_root(Floats v) { return vsqrtq_f32(v); }
PE_INLINE Words widen(Shorts v) { return vmovl_u16(v); }
PE_INLINE Shorts narrow(Words v) { return vmovn_u32(v); }
PE_INLINE Floats from_float16(Shorts v) { return vcvt_f32_f16(vreinterpret_f16_u16(v)); }
PE_INLINE Shorts to_float16(Floats v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }
PE_INLINE Words multiply_high(Words a, uint32_t b) {
  return vuzp2q_u32(vreinterpretq_u32_u64(vmull_n_u32(vget_low_u32(a), b)),
                    vreinterpretq_u32_u64(vmull_high_n_u32(a, b)));
}

#else  // SSE2, or any other processor

PE_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
PE_INLINE Floats square_root(Floats v) {
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}
PE_INLINE Words widen(Shorts v) { return __builtin_convertvector(v, Words); }
PE_INLINE Shorts narrow(Words v) { return __builtin_convertvector(v, Shorts); }
PE_INLINE Floats from_float16(Shorts v) {
  const Words bits = widen(v), size = bits & 0x7fff, rebiased = (size << 13) + (112u << 23);
  const Words subnormal = (Words)(__builtin_convertvector((Ints)size, Floats) * 0x1p-24f);
  const Words finite = size < 0x0400 ? subnormal : rebiased;
  return (Floats)((size >= 0x7c00 ? rebiased | 0x7f800000 : finite) | (bits ^ size) << 16);
}
PE_INLINE Shorts to_float16(Floats v) {
  const Words size = (Words)v & 0x7fffffff;
  // Beside 0.5 a float32 has float16's subnormal spacing, so the addition does the rounding.
  const Words subnormal = (Words)((Floats)size + 0.5f) & 0x7ff;
  const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words beyond = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words finite = size < 0x38800000 ? subnormal : normal;
  return narrow((size >= 0x47800000 ? beyond : finite) | ((Words)v ^ size) >> 16);
}
PE_INLINE Words multiply_high(Words a, uint32_t b) {
  using Longs = uint64_t __attribute__((vector_size(8 * kLanes)));
  return __builtin_convertvector(__builtin_convertvector(a, Longs) * uint64_t{b} >> 32, Words);
}

#endif

// Gives every NaN an empty payload, as one that came from a bfloat16 or from arithmetic has.
PE_INLINE Floats canonical_nan(Floats v) { return v == v ? v : splat(__builtin_nanf("")); }

// Rounds to nearest, ties to even, leaving the bfloat16 in the high half of each word. The low half
// of a NaN must be empty. AVX512-BF16's own instruction would flush subnormals.
PE_INLINE Words round_to_bfloat16(Floats v) {
  const Words bits = (Words)v;
#if defined(__AVX512F__)
  const __m512i down = (__m512i)(bits + 0x7fff);
  const __mmask16 odd = _mm512_test_epi32_mask((__m512i)bits, _mm512_set1_epi32(0x10000));
  return (Words)_mm512_mask_add_epi32(down, odd, down, _mm512_set1_epi32(1));
#else
  return bits + 0x7fff + (bits >> 16 & 1);
#endif
}

PE_INLINE Floats load(const float* from, int count = kLanes) { return read<Floats>(from, count); }
PE_INLINE Floats load(const BFloat16* from, int count = kLanes) {
  return (Floats)(widen(read<Shorts>(from, count)) << 16);
}
PE_INLINE Floats load(const Float16* from, int count = kLanes) {
  return from_float16(read<Shorts>(from, count));
}

PE_INLINE void store(float* to, Floats v, int count = kLanes) { write(to, v, count); }
PE_INLINE void store(BFloat16* to, Floats v, int count = kLanes) {
  write(to, narrow(round_to_bfloat16(v) >> 16), count);
}
PE_INLINE void store(Float16* to, Floats v, int count = kLanes) { write(to, to_float16(v), count); }

struct Pairs {
  Floats first, second;
};

// Two whole vectors, one after the other. In bfloat16 they move at half the cost.
template <class T>
PE_INLINE Pairs load_both(const T* from) {
  return {load(from), load(from + kLanes)};
}

template <class T>
PE_INLINE void store_both(T* to, Floats first, Floats second) {
  store(to, first);
  store(to + kLanes, second);
}

#if defined(__AVX512F__)
constexpr Words kCounting{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

PE_INLINE Pairs load_both(const BFloat16* from) {
  const __m512i v = (__m512i)read<Words>(from);
  return {(Floats)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)(kCounting << 16), v),
          (Floats)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)((kCounting + 16) << 16), v)};
}

// Rounds as round_to_bfloat16 does, but 32 at a time, from the floats' halves.
PE_INLINE __m512i round_halves(__m512i high, __m512i low) {
  const __m512i one = _mm512_set1_epi16(1);
  const __mmask32 up = _mm512_cmpgt_epu16_mask(low | (high & one), _mm512_set1_epi16(-0x8000));
  return _mm512_mask_add_epi16(high, up, high, one);
}

PE_INLINE void store_both(BFloat16* to, Floats first, Floats second) {
  const Words even = kCounting * 0x40004 + 0x20000, odd = even + 0x10001;
  const __m512i a = (__m512i)first, b = (__m512i)second;
  write(to, round_halves(_mm512_permutex2var_epi16(a, (__m512i)odd, b),
                         _mm512_permutex2var_epi16(a, (__m512i)even, b)));
}
#elif defined(__AVX2__)
PE_INLINE void store_both(BFloat16* to, Floats first, Floats second) {
  const Words a = round_to_bfloat16(first), b = round_to_bfloat16(second);
  write(to, _mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)(a >> 16), (__m256i)(b >> 16)),
                                     0xd8));
}
#endif

// Lane i comes from lane pick(i) of a and b laid end to end.
template <class Pick>
PE_INLINE Floats shuffle(Floats a, Floats b, Pick pick) {
  Ints order{};
  for (int i = 0; i < kLanes; ++i) order[i] = pick(i);
#if defined(__clang__)
  Floats v{};
  for (int i = 0; i < kLanes; ++i) v[i] = order[i] < kLanes ? a[order[i]] : b[order[i] - kLanes];
  return v;
#else
  return __builtin_shuffle(a, b, order);
#endif
}

// `count` adjacent pairs, taken apart.
template <class T>
PE_INLINE Pairs load_pairs(const T* from, int count) {
  const bool both = 2 * count > kLanes;
  const Floats a = load(from, both ? kLanes : 2 * count);
  const Floats b = both ? load(from + kLanes, 2 * count - kLanes) : Floats{};
  return {shuffle(a, b, [](int i) { return 2 * i; }),
          shuffle(a, b, [](int i) { return 2 * i + 1; })};
}

template <class T>
PE_INLINE void store_pairs(T* to, Pairs v, int count) {
  const bool both = 2 * count > kLanes;
  const Floats a = shuffle(v.first, v.second, [](int i) { return i / 2 + i % 2 * kLanes; });
  const Floats b =
      shuffle(v.first, v.second, [](int i) { return (kLanes + i) / 2 + i % 2 * kLanes; });
  store(to, a, both ? kLanes : 2 * count);
  if (both) store(to + kLanes, b, 2 * count - kLanes);
}

// A bfloat16 pair is one word, and needs no shuffle.
PE_INLINE Pairs load_pairs(const BFloat16* from, int count) {
  const Words v = read<Words>(from, 2 * count);
  return {(Floats)(v << 16), (Floats)(v & 0xffff0000)};
}

PE_INLINE void store_pairs(BFloat16* to, Pairs v, int count) {
  const Words high = round_to_bfloat16(v.second) & 0xffff0000;
  write(to, round_to_bfloat16(v.first) >> 16 | high, 2 * count);
}

// Calls step(start, count) over [0, size). The tail takes the same arithmetic as the rest, so an
// element's bits do not depend on where it falls.
template <class Step>
PE_INLINE void for_each_vector(int64_t size, Step step) {
  int64_t start = 0;
  for (; start + kLanes <= size; start += kLanes) step(start, kLanes);
  if (start < size) step(start, static_cast<int>(size - start));
}

// Stores value(start, count) over [0, size).
template <class T, class Value>
PE_INLINE void store_each(T* to, int64_t size, Value value) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= size; i += 2 * kLanes) {
    store_both(to + i, value(i, kLanes), value(i + kLanes, kLanes));
  }
  for (; i < size; i += kLanes) {
    const int count = size - i < kLanes ? size - i : kLanes;
    store(to + i, value(i, count), count);
  }
}

#define PE_LAMBDA __attribute__((always_inline))

constexpr int kLineBytes = 64;

// Asks for the memory `bytes` past an element, unless that is 0. The memory need not exist.
PE_INLINE void prefetch(const void* element, uint64_t bytes) {
  if (bytes == 0) return;
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(element) + bytes));
}

template <class T>
PE_INLINE Floats load_ahead(const T* from, int count, uint64_t bytes) {
  prefetch(from, bytes);
  return load(from, count);
}

// Stores an aligned vector past the caches. Other threads see it after finish_streams.
#if defined(__x86_64__)
constexpr bool kCanStream = true;
PE_INLINE void finish_streams() { _mm_sfence(); }
#if defined(__AVX512F__)
PE_INLINE void stream(float* to, Floats v) { _mm512_stream_ps(to, v); }
#elif defined(__AVX2__)
PE_INLINE void stream(float* to, Floats v) { _mm256_stream_ps(to, v); }
#else
PE_INLINE void stream(float* to, Floats v) { _mm_stream_ps(to, v); }
#endif
#else
constexpr bool kCanStream = false;
PE_INLINE void finish_streams() {}
PE_INLINE void stream(float* to, Floats v) { store(to, v); }
#endif

}  // namespace
}  // namespace pe
