// Multiplies 4-bit weights by int8 activations. The sum within a group is an exact integer, and the groups are added in
// float32 in ascending order, so a row's result does not depend on the other rows in the pass.
#pragma once

#include "packed.h"

// One group of one row of activations, quantized to int8. Within each eight values, those at even indices come first,
// to line up with the low nibbles of a word of weights.
template <int GROUP>
struct Int8Group {
  int8_t values[GROUP];
  uint32_t start;  // The running sum starts here, so that it ends as the sum of (code - 8) * value.
  float scale, sum, unused;
};

constexpr int INT8_ROWS = 8;  // This many rows share one unpacking of the weights.

constexpr int INT8_VECTORS = LANES == 16 ? 2 : 1;  // The registers hold sums for this many vectors of outputs.
// A burst of prefetches stalls the arithmetic. So where one loop covers a whole tile, they are spread over its steps.
constexpr bool INT8_PREFETCHES_CODES = INT8_VECTORS * LANES == TILE;

#if defined(ISA_AVX512) && !defined(WITHOUT_VNNI)
INLINE uint32_t start_of(int first, int second) { return -8 * (first + second); }
INLINE Words add_dot(Words sum, Words codes, const int8_t* at) {
  return (Words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)splat_word(load<uint32_t>(at)));
}
INLINE Ints finish_dot(Words sum) { return (Ints)sum; }
#else
// Each lane holds two 16-bit sums of 32 products. They may wrap on the way, but codes that are centered on
// zero keep the result within 32 * 8 * 127, so it is exact.
INLINE uint32_t start_of(int first, int second) { return uint16_t(-8 * first) | uint32_t(-8 * second) << 16; }
#if defined(ISA_AVX512)
INLINE Words add_dot(Words sum, Words codes, const int8_t* at) {
  // This is assembly because the compiler would otherwise spill the sums to the stack. The broadcast stays outside
  // it, so that both vectors of outputs share it.
  Words products;
  asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
               : "+v"(sum), "=&v"(products)
               : "v"(codes), "v"(splat_word(load<uint32_t>(at))));
  return sum;
}
INLINE Ints finish_dot(Words sum) { return (Ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1)); }
#elif defined(ISA_AVX2)
INLINE Words add_dot(Words sum, Words codes, const int8_t* at) {
  // This is assembly because the compiler reorders the additions of intrinsics until the sums spill to the stack.
  Words products;
  asm volatile("vpbroadcastd %3, %1; vpmaddubsw %1, %2, %1; vpaddw %1, %0, %0"
               : "+x"(sum), "=&x"(products)
               : "x"(codes), "m"(*reinterpret_cast<const int32_t*>(at)));
  return sum;
}
INLINE Ints finish_dot(Words sum) { return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
#else
INLINE Words add_dot(Words sum, Words codes, const int8_t* at) {
  typedef int16_t Signed __attribute__((vector_size(4 * LANES)));
  Words values = splat_word(load<uint32_t>(at));
  Shorts even = (Shorts)((Signed)((Shorts)values << 8) >> 8), odd = (Shorts)((Signed)values >> 8);
  return (Words)((Shorts)sum + ((Shorts)codes & 0xff) * even + ((Shorts)codes >> 8) * odd);
}
INLINE Ints finish_dot(Words sum) { return ((Ints)(sum << 16) >> 16) + ((Ints)sum >> 16); }
#endif
#endif

// Quantizes GROUP activations symmetrically, so that the largest magnitude becomes 127.
template <int GROUP>
INLINE void quantize_group(const float* x, Int8Group<GROUP>& out) {
  Floats peaks{};
  for (int i = 0; i < GROUP; i += LANES) peaks = larger(peaks, magnitude(load(x + i)));
  float peak = largest(peaks), inverse = peak > 1e-30f ? 127 / peak : 0;
  int32_t rounded[GROUP], sums[8] = {};
  for (int i = 0; i < GROUP; i += LANES)
    store(rounded + i, (Ints)(load(x + i) * inverse + ROUNDER) - (Ints)splat(ROUNDER));
  int8_t narrow[GROUP];
  for (int i = 0; i < GROUP; i++) narrow[i] = rounded[i];
  for (int i = 0; i < GROUP; i += 16)
    UNROLL for (int j = 0; j < 16; j++) out.values[i + j] = narrow[i + (j & 8) + j % 4 * 2 + j / 4 % 2];
  for (int i = 0; i < GROUP; i += 8)
    for (int j = 0; j < 8; j++) sums[j] += rounded[i + j];
  int first = sums[0] + sums[1] + sums[2] + sums[3], second = sums[4] + sums[5] + sums[6] + sums[7];
  out.start = start_of(first, second);
  out.scale = peak / 127;
  out.sum = out.scale * (first + second);
}

// Multiplies one block of weights by the matching group of ROWS rows, and adds the products to sums[row][output].
template <int GROUP, int ROWS>
INLINE void add_int8_block(const Packed& weights, const uint32_t* block, const Int8Group<GROUP>* x, float* sums) {
#pragma GCC unroll 1
  for (int column = 0; column < TILE; column += INT8_VECTORS * LANES) {
    asm volatile("" : "+r"(x));  // This stops the compiler from hoisting the broadcasts out onto the stack.
    Words dots[ROWS][INT8_VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int v = 0; v < INT8_VECTORS; v++) dots[r][v] = splat_word(x[r].start);
#if defined(ISA_AVX512)
#pragma GCC unroll 1  // If this loop is unrolled, the compiler keeps its sums on the stack.
#else
    UNROLL
#endif
    for (int w = 0; w < GROUP / 8; w++) {
      if (INT8_PREFETCHES_CODES) prefetch_ahead(block, w * TILE, (w + 1) * TILE);
      UNROLL for (int high = 0; high < 2; high++) {
        Words codes[INT8_VECTORS];
        UNROLL for (int v = 0; v < INT8_VECTORS; v++)
          codes[v] = load<Words>(block + w * TILE + column + v * LANES) >> 4 * high & 0x0f0f0f0fu;
        UNROLL for (int r = 0; r < ROWS; r++)
          UNROLL for (int v = 0; v < INT8_VECTORS; v++)
            dots[r][v] = add_dot(dots[r][v], codes[v], x[r].values + 8 * w + 4 * high);
      }
    }
#if defined(ISA_AVX512) && defined(__AVX512F__)
    // Without this, the compiler copies every sum to another register at each step of the loop above.
    UNROLL for (int r = 0; r < ROWS; r++) asm volatile("" : "+v"(dots[r][0]), "+v"(dots[r][1]));
#endif
    UNROLL for (int v = 0; v < INT8_VECTORS; v++) {
      Floats scale, bias;
      weights.read_affine(block + GROUP / 8 * TILE + column + v * LANES, scale, bias);
      bias = multiply_add(scale, splat(8), bias);
      UNROLL for (int r = 0; r < ROWS; r++) {
        float* at = sums + r * TILE + column + v * LANES;
        Floats sum = multiply_add(bias, splat(x[r].sum), load(at));
        store(at, multiply_add(to_floats(finish_dot(dots[r][v])) * scale, splat(x[r].scale), sum));
      }
    }
  }
}
