// The one step of the int8 matmul that each instruction set does in its own way: multiplying four codes of each output
// by four activations, and adding the products to that output's sum.
#pragma once

#include "simd.h"

// Makes the compiler hold `sums` in one register at this point. It would otherwise copy each sum at every step of a
// loop, or keep some on the stack.
INLINE void keep_in_register(Words& sums) {
#if defined(__AVX512F__) || (defined(__x86_64__) && !defined(ISA_AVX512))
  asm volatile("" : "+v"(sums));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(sums));
#endif
}

#if defined(ISA_NEON) || (defined(ISA_AVX512) && !defined(WITHOUT_VNNI))

// The processor has an instruction for it, and each lane is one 32-bit sum.
constexpr bool HAS_DOT_PRODUCT = true;
INLINE Ints finish_dot(Words sums) { return (Ints)sums; }

#if defined(ISA_NEON)
constexpr bool CODES_ARE_SIGNED = true;
INLINE Words add_dot(Words sums, Words codes, Words values) {
  return (Words)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)values);
}
#else
constexpr bool CODES_ARE_SIGNED = false;
INLINE Words add_dot(Words sums, Words codes, Words values) {
  return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)values);
}
#endif

#else

// Each lane holds two 16-bit sums: one for the first two bytes, and one for the last two. The codes must have 4 bits.
constexpr bool HAS_DOT_PRODUCT = false;
constexpr bool CODES_ARE_SIGNED = false;

#if defined(ISA_AVX512) || defined(ISA_AVX2)
INLINE Words add_dot(Words sums, Words codes, Words values) {
  // This is assembly because the compiler reorders the additions of intrinsics until the sums spill to the stack.
  Words products;
  asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sums), "=v"(products) : "v"(codes), "v"(values));
  return sums;
}
#else
INLINE Words add_dot(Words sums, Words codes, Words values) {
  using Unsigned = Vector<uint16_t, 2 * LANES>;
  using Signed = Vector<int16_t, 2 * LANES>;
  Unsigned even = (Unsigned)((Signed)((Unsigned)values << 8) >> 8), odd = (Unsigned)((Signed)values >> 8);
  sums = (Words)((Unsigned)sums + ((Unsigned)codes & 0xff) * even + ((Unsigned)codes >> 8) * odd);
  keep_in_register(sums);
  return sums;
}
#endif

INLINE Ints finish_dot(Words sums) {
#if defined(ISA_AVX512)
  return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
#elif defined(ISA_AVX2)
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
#else
  return ((Ints)(sums << 16) >> 16) + ((Ints)sums >> 16);
#endif
}

#endif
