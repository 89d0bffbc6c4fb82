// The AVX-512 instructions that the kernels name, written from Intel's definitions, so that the
// 16-lane build can be tested on a CPU that lacks them.
#pragma once

#include <cmath>
#include <cstdint>

typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef uint8_t __m128i __attribute__((vector_size(16)));

__attribute__((noinline)) inline __m512i _mm512_cvtepu8_epi32(__m128i bytes) {
  __m512i lanes;
  for (int i = 0; i < 16; i++) lanes[i] = bytes[i];
  return lanes;
}

__attribute__((noinline)) inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

// Four unsigned bytes of `a` times four signed bytes of `b`, added to each lane without saturation.
__attribute__((noinline)) inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  for (int i = 0; i < 16; i++)
    for (int shift = 0; shift < 32; shift += 8) sums[i] += uint8_t(a[i] >> shift) * int8_t(b[i] >> shift);
  return sums;
}

// The two int16 of each lane of `a` times those of `b`, added to the lane without saturation.
__attribute__((noinline)) inline __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  for (int i = 0; i < 16; i++)
    for (int shift = 0; shift < 32; shift += 16) sums[i] += int16_t(a[i] >> shift) * int16_t(b[i] >> shift);
  return sums;
}

// Converts sixteen finite float16 values.
__attribute__((noinline)) inline __m512 _mm512_cvtph_ps(__m256i halves) {
  __m512 values;
  for (int i = 0; i < 16; i++) {
    int exponent = halves[i] >> 10 & 31, fraction = halves[i] & 1023;
    float size = exponent ? std::ldexp(1024.0f + fraction, exponent - 25) : std::ldexp(float(fraction), -24);
    values[i] = halves[i] >> 15 ? -size : size;
  }
  return values;
}

__attribute__((noinline)) inline __m512i _mm512_broadcast_i32x4(__m128i bytes) {
  __m512i lanes;
  for (int i = 0; i < 4; i++) __builtin_memcpy(reinterpret_cast<char*>(&lanes) + 16 * i, &bytes, 16);
  return lanes;
}

// Each byte of `indices` picks a byte from its own quarter of `table`, or gives zero if its top bit is set.
__attribute__((noinline)) inline __m512i _mm512_shuffle_epi8(__m512i table, __m512i indices) {
  typedef uint8_t Bytes __attribute__((vector_size(64)));
  Bytes from = (Bytes)table, picks = (Bytes)indices, result;
  for (int i = 0; i < 64; i++) result[i] = picks[i] & 0x80 ? 0 : from[i / 16 * 16 + picks[i] % 16];
  return (__m512i)result;
}
