// Vectors of the processor's native width, and the few operations that differ between instruction sets.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(ISA_AVX512) || defined(ISA_AVX2)
#include <immintrin.h>
#elif defined(ISA_NEON)
#include <arm_neon.h>
#endif

#if defined(ISA_AVX512)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(ISA_AVX2)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(ISA_NEON)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE
#define NEVER_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

template <class T, int COUNT>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * COUNT)));
};
template <class T, int COUNT>
using Vector = typename VectorOf<T, COUNT>::Type;

using Floats = Vector<float, LANES>;
using Ints = Vector<int32_t, LANES>;
using Words = Vector<uint32_t, LANES>;

template <class V = Floats>
INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
INLINE void store(void* to, V value) { std::memcpy(to, &value, sizeof value); }

// Prefetches into the second-level cache, which can wait for more lines at once than the first level can.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Subtracting zero, unlike adding it, is exact for every float and so compiles to a bare broadcast.
INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Words splat_word(uint32_t value) { return value + Words{}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats magnitude(Floats a) { return (Floats)((Words)a & 0x7fffffffu); }

// Loads `count` floats, or LANES if that is fewer, and puts `fill` in the remaining lanes.
INLINE Floats load_some(const float* from, int count, float fill = 0) {
  if (count >= LANES) return load(from);
  Floats value = splat(fill);
  for (int i = 0; i < count; i++) value[i] = from[i];
  return value;
}
INLINE void store_some(float* to, int count, Floats value) {
  if (count >= LANES) return store(to, value);
  for (int i = 0; i < count; i++) to[i] = value[i];
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(ISA_AVX512)
  return (Floats)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c);
#elif defined(ISA_AVX2)
  return (Floats)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c);
#elif defined(ISA_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Combines each lane of the lower half with its lane of the upper half, until one is left.
template <int COUNT, class Combine>
INLINE float reduce(Vector<float, COUNT> value, Combine combine) {
  if constexpr (COUNT == 2) {
    return combine(value[0], value[1]);
  } else {
    Vector<float, COUNT / 2> halves[2];
    store(halves, value);
    return reduce<COUNT / 2>(combine(halves[0], halves[1]), combine);
  }
}
INLINE float largest(Floats value) { return reduce<LANES>(value, [](auto a, auto b) { return a > b ? a : b; }); }

// A long sum is kept as this many partial sums in every build, so that the width of a vector does not change its bits.
constexpr int PARTIAL_SUMS = 32;
constexpr int SUM_VECTORS = PARTIAL_SUMS / LANES;

INLINE float total(Floats (&sums)[SUM_VECTORS]) {
  UNROLL for (int half = SUM_VECTORS / 2; half; half /= 2)
    UNROLL for (int v = 0; v < half; v++) sums[v] += sums[v + half];
  return reduce<LANES>(sums[0], [](auto a, auto b) { return a + b; });
}

INLINE bool any(Ints mask) {
#if defined(ISA_AVX2)
  return _mm256_movemask_ps((__m256)mask);
#else
  uint64_t pairs[LANES / 2], merged = 0;
  store(pairs, mask);
  for (uint64_t pair : pairs) merged |= pair;
  return merged;
#endif
}

// Loads LANES bytes, and widens each to a lane.
INLINE Ints load_bytes(const uint8_t* from) {
#if defined(ISA_AVX512)
  return (Ints)_mm512_cvtepu8_epi32(load<__m128i>(from));
#elif defined(ISA_AVX2)
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  return (Ints)(splat_word(load<uint32_t>(from)) >> Words{0, 8, 16, 24} & 0xff);
#endif
}

using Half = uint16_t;  // the bits of a float16

// Converts the float16 in the upper half of each word, which must be finite.
INLINE Floats from_upper_halves(Words top) {
  Floats size = (Floats)((top & 0x7fff0000u) >> 3) * 0x1p112f;
  return (Floats)((Words)size | (top & 0x80000000u));
}

INLINE Floats load_floats(const float* from) { return load(from); }
INLINE Floats load_floats(const Half* from) {
#if defined(ISA_AVX512)
  return (Floats)_mm512_cvtph_ps(load<__m256i>(from));
#elif defined(ISA_AVX2)
  return (Floats)_mm256_cvtph_ps(load<__m128i>(from));
#elif defined(ISA_NEON)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  return from_upper_halves(__builtin_convertvector(load<Vector<Half, LANES>>(from), Words) << 16);
#endif
}

INLINE void store_floats(float* to, Floats values) { store(to, values); }
// Rounds to the nearest float16. A value beyond its range becomes the largest finite one.
INLINE void store_floats(Half* to, Floats values) {
  Floats size = magnitude(values) < 65504.0f ? magnitude(values) : splat(65504);
  Words bits = (Words)size;
  Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  Words subnormal = (Words)(size + 0.5f) - (Words)splat(0.5f);  // The last bit of 0.5 is worth the least float16.
  Words halves = (size < 0x1p-14f ? subnormal : normal) | ((Words)values >> 16 & 0x8000);
  store(to, __builtin_convertvector(halves, Vector<Half, LANES>));
}

// Adding this to a float below 2^22 leaves its nearest integer in the low bits.
constexpr float ROUNDER = 12582912.0f;

// Returns exp(x). The result is exactly zero below -87, so that masked entries add nothing and no denormal arises.
INLINE Floats exponential(Floats x) {
  Floats clamped = larger(x > 88.0f ? splat(88) : x, splat(-87));
  Floats shifted = multiply_add(clamped, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
  Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), clamped));
  Floats sum = splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) sum = multiply_add(sum, r, splat(term));
  Floats result = (Floats)((Words)sum + ((Words)shifted << 23));
  return x < -87.0f ? Floats{} : result;
}

// Returns log(x) for a positive normal x = m * 2^exponent, as exponent * log(2) plus the series of 2 atanh((m - 1) / (m
// + 1)).
INLINE Floats logarithm(Floats x) {
  Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;
  Floats m = (Floats)((Words)x - ((Words)exponent << 23));
  Floats t = (m - 1.0f) / (m + 1.0f), square = t * t, sum = splat(2.0f / 9);
  for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) sum = multiply_add(sum, square, splat(term));
  return multiply_add(to_floats(exponent), splat(0.69314718f), sum * t);
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

// Calls `body` with `count`, which must be at least 1, as a compile-time constant. A count above MAX becomes MAX.
template <int MAX, class Body>
INLINE void with_constant(int count, const Body& body) {
  if constexpr (MAX > 1)
    if (count < MAX) return with_constant<MAX - 1>(count, body);
  body(std::integral_constant<int, MAX>{});
}
