// Vectors of the processor's native width, and the few operations that differ between instruction sets.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(ISA_AVX512) || defined(ISA_AVX2)
#include <immintrin.h>
#endif

#if defined(ISA_AVX512)
constexpr int LANES = 16;
#elif defined(ISA_AVX2)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));

template <class V = Floats>
INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
INLINE void store(void* to, V value) { std::memcpy(to, &value, sizeof value); }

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
#else
  return a * b + c;
#endif
}

template <class Combine>
INLINE float reduce(Floats value, Combine combine) {
  float lanes[LANES];
  store(lanes, value);
  UNROLL for (int half = LANES / 2; half; half /= 2)
    UNROLL for (int i = 0; i < half; i++) lanes[i] = combine(lanes[i], lanes[i + half]);
  return lanes[0];
}
INLINE float total(Floats value) { return reduce(value, [](float a, float b) { return a + b; }); }
INLINE float largest(Floats value) { return reduce(value, [](float a, float b) { return a > b ? a : b; }); }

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
