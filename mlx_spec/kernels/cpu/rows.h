// Float32 arithmetic on rows. The order in which a result is summed never depends on the other rows in the pass.
#pragma once

#include "simd.h"

INLINE float dot(const float* a, const float* b, int size) {
  Floats even{}, odd{};
  int i = 0;
  for (; i + 2 * LANES <= size; i += 2 * LANES) {
    even = multiply_add(load(a + i), load(b + i), even);
    odd = multiply_add(load(a + i + LANES), load(b + i + LANES), odd);
  }
  for (; i < size; i += LANES) even = multiply_add(load_some(a + i, size - i), load_some(b + i, size - i), even);
  return total(even + odd);
}

INLINE float row_max(const float* x, int size) {
  Floats best = splat(-INFINITY);
  for (int i = 0; i < size; i += LANES) best = larger(load_some(x + i, size - i, -INFINITY), best);
  return largest(best);
}

// Returns the sum of exp(x - shift). If `terms` is given, the terms of the sum are written to it.
INLINE float sum_exp(const float* x, int size, float shift, float* terms = nullptr) {
  Floats sum{};
  for (int i = 0; i < size; i += LANES) {
    Floats term = exponential(load_some(x + i, size - i, -INFINITY) - shift);
    if (terms) store_some(terms + i, size - i, term);
    sum += term;
  }
  return total(sum);
}

INLINE float log_sum_exp(const float* x, int size) {
  float top = row_max(x, size);
  return top + std::log(sum_exp(x, size, top));
}

INLINE float inverse_rms(const float* x, int size, float eps) { return 1 / std::sqrt(dot(x, x, size) / size + eps); }

INLINE void rms_norm(const float* x, int size, const float* weight, const float* bias, float eps, float* out) {
  float scale = inverse_rms(x, size, eps);
  for (int i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
  if (bias)
    for (int i = 0; i < size; i++) out[i] += bias[i];
}

constexpr int PANEL = 16;                    // The number of columns in one add_product.
constexpr int PANEL_ROWS = 12 * LANES / 16;  // The sums of this many rows fill twelve registers.

// Computes c[r][j] += a[r][k] * b[k][j] with k ascending, for ROWS rows and PANEL columns.
template <int ROWS>
INLINE void add_product(float* c, size_t c_stride, const float* a, size_t a_stride, const float* b, size_t b_stride,
                        int depth) {
  constexpr int VECTORS = PANEL / LANES;
  Floats sums[ROWS][VECTORS];
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = load(c + r * c_stride + v * LANES);
  for (int k = 0; k < depth; k++)
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int v = 0; v < VECTORS; v++)
        sums[r][v] = multiply_add(splat(a[r * a_stride + k]), load(b + k * b_stride + v * LANES), sums[r][v]);
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int v = 0; v < VECTORS; v++) store(c + r * c_stride + v * LANES, sums[r][v]);
}
