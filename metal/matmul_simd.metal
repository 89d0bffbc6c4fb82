// The 4-bit matmul for M1 to M4, with 8x8 SIMD-group matrices. Weights go from device memory straight into matrix
// registers. A lane holds one word of each of its two columns, and step i multiplies nibble i of all eight words.
// uses matmul.metal

// kernel(x, words, scales, biases, layer_bias, residual) -> (out)
const int t = thread_position_in_grid.x, tile = thread_position_in_grid.y, part = t / 32;
const int r = matrix_row(t % 32), c = matrix_column(t % 32);
const int rows = x_shape[0], inputs = x_shape[1], outputs = words_shape[0];
threadgroup float sums[8 * 16 * 32];

simdgroup_matrix<float, 8, 8> products[ROW_TILES][4];
UNROLL for (int m = 0; m < ROW_TILES; m++)
  UNROLL for (int n = 0; n < 4; n++) products[m][n] = matrix_of(0.0f, 0.0f);

for (int k = 64 * part; k < inputs; k += 512) {
  float own[ROW_TILES][16];
  UNROLL for (int m = 0; m < ROW_TILES; m++)
    UNROLL for (int i = 0; i < 16; i += 4) load4(x + min(8 * m + r, rows - 1) * inputs + k + 8 * c + i, own[m] + i);
  UNROLL for (int n = 0; n < 4; n++) {
    uint word[2];
    float scale[2], offset[2];
    UNROLL for (int e = 0; e < 2; e++) {
      const size_t at = size_t(weight_row(tile, 8 * n + c + e, outputs, GATED)) * size_t(inputs) + size_t(k + 8 * r);
      word[e] = words[at / 8];
      scale[e] = float(scales[at / GROUP]);
      offset[e] = float(biases[at / GROUP]);
    }
    UNROLL for (int i = 0; i < 8; i++) {
      const simdgroup_matrix<float, 8, 8> weights =
          matrix_of(float((word[0] >> (4 * i)) & 15u) * scale[0] + offset[0],
                    float((word[1] >> (4 * i)) & 15u) * scale[1] + offset[1]);
      UNROLL for (int m = 0; m < ROW_TILES; m++)
        simdgroup_multiply_accumulate(products[m][n], matrix_of(own[m][i], own[m][8 + i]), weights, products[m][n]);
    }
  }
}

UNROLL for (int m = 0; m < ROW_TILES; m++)
  UNROLL for (int n = 0; n < 4; n++)
    UNROLL for (int e = 0; e < 2; e++)
      sums[(16 * part + 8 * m + r) * 32 + 8 * n + c + e] = products[m][n].thread_elements()[e];
threadgroup_barrier(mem_flags::mem_threadgroup);
finish_tile<T, GATED, BIASED, RESIDUAL>(sums, t, tile, rows, outputs, layer_bias, residual, out);
