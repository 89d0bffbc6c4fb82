// The kernels of a vision tower, whose passes have thousands of rows: LayerNorm, GELU, and a matmul in int16.
#pragma once

#include "int8_dot.h"
#include "launch.h"
#include "rows.h"
#include "threads.h"

KERNEL(layer_norm) {
  int rows = args.integer(), size = args.integer();
  float eps = args.real();
  const float *x = args.buffer<float>(), *weight = args.buffer<float>(), *bias = args.buffer<float>();
  float* out = args.buffer<float>();
  parallel_for(rows, [&](size_t row) {
    const float* from = x + row * size;
    float* to = out + row * size;
    Floats sums{};
    for (int i = 0; i < size; i += LANES) sums += load_some(from + i, size - i);
    float mean = reduce<LANES>(sums, [](auto a, auto b) { return a + b; }) / size;
    for (int i = 0; i < size; i++) to[i] = from[i] - mean;
    rms_norm(to, size, weight, bias, eps, to);
  });
}

// Computes the tanh form of GELU, times a second array if there is one.
KERNEL(gelu) {
  int rows = args.integer(), size = args.integer();
  const float *x = args.buffer<float>(), *up = args.buffer_if<float>(args.integer());
  float* out = args.buffer<float>();
  parallel_for(rows, [&](size_t row) {
    for (int i = 0; i < size; i += LANES) {
      size_t at = row * size + i;
      Floats factor = up ? load_some(up + at, size - i) : splat(1);
      store_some(out + at, size - i, activate(GEGLU, load_some(x + at, size - i), factor));
    }
  });
}

// x86 multiplies twice as many int16 as floats in one instruction. Arm gains nothing, so its build has no such matmul.
#if defined(ISA_AVX512) || defined(ISA_AVX2)

// Each row of the activations and of the weights is scaled to this Euclidean length, and rounded. So every value fits
// in int16, and by the Cauchy-Schwarz inequality every sum fits in int32.
constexpr float INT16_LENGTH = 32760;
constexpr int INT16_TILE = 2 * LANES;  // The weights are [tile][pair of inputs][output of the tile], a word each.
constexpr int INT16_TASK_ROWS = 24;    // These stay in the cache while all the weights pass by.

// Writes a row of even `size` as int16, and returns the factor that restores it.
INLINE float round_to_int16(const float* x, int size, int16_t* out) {
  float scale = std::sqrt(dot(x, x, size)) / INT16_LENGTH, inverse = scale > 1e-20f ? 1 / scale : 0;
  for (int i = 0; i < size; i++) {
    float shifted = x[i] * inverse + ROUNDER;
    out[i] = load<uint32_t>(&shifted);
  }
  return scale;
}

// Multiplies the two int16 of each lane of `a` by those of `b`, and adds both products to the lane's sum.
INLINE Words add_pairs(Words sums, Words a, Words b) {
#if defined(ISA_AVX512) && !defined(WITHOUT_VNNI)
  return (Words)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#else
  Words products;  // This is assembly for the same reason as in int8_dot.h.
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=v"(products) : "v"(a), "v"(b));
  return sums;
#endif
}

// Computes the sums of PANEL_ROWS rows for one tile.
NEVER_INLINE void multiply_int16(const int16_t* x, size_t inputs, const uint32_t* tile, Words (&out)[PANEL_ROWS][2]) {
  Words sums[PANEL_ROWS][2] = {};
#pragma GCC unroll 1
  for (const int16_t* end = x + inputs; x < end; x += 2, tile += INT16_TILE) {
    Words weights[2] = {load<Words>(tile), load<Words>(tile + LANES)};
    UNROLL for (int r = 0; r < PANEL_ROWS; r++) {
      Words pair = splat_word(load<uint32_t>(x + r * inputs));
      UNROLL for (int v = 0; v < 2; v++) sums[r][v] = add_pairs(sums[r][v], weights[v], pair);
    }
  }
  UNROLL for (int r = 0; r < PANEL_ROWS; r++)
    UNROLL for (int v = 0; v < 2; v++) {
      keep_in_register(sums[r][v]);
      out[r][v] = sums[r][v];
    }
}

// Fills the tiles and the scales of `linear_int16`, from a matrix whose outputs are a whole number of tiles.
KERNEL(pack_int16) {
  int outputs = args.integer(), inputs = args.integer();
  const float* weights = args.buffer<float>();
  uint32_t* packed = args.buffer<uint32_t>();
  float* scales = args.buffer<float>();
  parallel_for(outputs / INT16_TILE, [&](size_t tile) {
    std::vector<int16_t> row(inputs);
    for (size_t column = 0, first = tile * INT16_TILE; column < INT16_TILE; column++) {
      scales[first + column] = round_to_int16(weights + (first + column) * inputs, inputs, row.data());
      for (int i = 0; i < inputs; i += 2)
        packed[(first * inputs + i * INT16_TILE) / 2 + column] = load<uint32_t>(&row[i]);
    }
  });
}

KERNEL(linear_int16) {
  int rows = args.integer(), outputs = args.integer(), inputs = args.integer();
  const uint32_t* packed = args.buffer<uint32_t>();
  const float *scales = args.buffer<float>(), *bias = args.buffer<float>(), *x = args.buffer<float>();
  const float* residual = args.buffer_if<float>(args.integer());
  float* out = args.buffer<float>();
  parallel_for((rows + INT16_TASK_ROWS - 1) / INT16_TASK_ROWS, [&](size_t task) {
    static thread_local std::vector<int16_t> scratch;
    int16_t* rounded = at_least(scratch, size_t(INT16_TASK_ROWS) * inputs);
    size_t first = task * INT16_TASK_ROWS, count = std::min<size_t>(INT16_TASK_ROWS, rows - first);
    float row_scales[INT16_TASK_ROWS];
    for (size_t r = 0; r < count; r++)
      row_scales[r] = round_to_int16(x + (first + r) * inputs, inputs, rounded + r * inputs);
    for (int tile = 0; tile < outputs; tile += INT16_TILE)
      for (size_t panel = 0; panel < count; panel += PANEL_ROWS) {
        Words sums[PANEL_ROWS][2];  // Those of rows beyond `count` are not used.
        multiply_int16(rounded + panel * inputs, inputs, packed + size_t(tile) * inputs / 2, sums);
        for (size_t r = panel; r < std::min(count, panel + PANEL_ROWS); r++)
          UNROLL for (int v = 0; v < 2; v++) {
            int column = tile + v * LANES;
            size_t at = (first + r) * outputs + column;
            Floats scaled = to_floats((Ints)sums[r - panel][v]) * row_scales[r];
            Floats value = multiply_add(scaled, load(scales + column), load(bias + column));
            if (residual) value += load_some(residual + at, outputs - column);
            store_some(out + at, outputs - column, value);
          }
      }
  });
}

#endif
