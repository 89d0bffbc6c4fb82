// The matmul for M1 to M4, with 8x8 SIMD-group matrices. It computes the transpose of the tile, so that four lanes
// share a matrix row and each of them can load a whole run of 32 weights. Of 128 inputs, step i multiplies input i of
// each 16. So a lane of the right operand holds 16 consecutive inputs, for each of its two rows.
// uses matmul_inputs.metal
// uses matmul_weights.metal
// uses matmul.metal

// kernel(x, words, scales, biases, norm_weight, norm_bias, eps, signs, layer_bias, residual) -> (out)
typedef MatmulTile<T, STEPS, ROWS, STRIPS> Tile;
const MatmulInputs<T> inputs = {x, norm_weight, norm_bias, signs, eps, x_shape[0], x_shape[1]};
const MatmulOutputs<T, OUT> outputs = {signs + inputs.size, layer_bias, residual, out, words_shape[0]};
threadgroup float4 memory[Tile::BYTES / 16];
threadgroup float squares[32];
Tile tile;
start_tile(tile, inputs, memory, squares, threadgroup_position_in_grid, int(thread_index_in_threadgroup));

constexpr int ROW_TILES = Tile::SIMD_ROWS / 8;
const int r = matrix_row(tile.t % 32);
const int c = matrix_column(tile.t % 32);
simdgroup_matrix<float, 8, 8> products[ROW_TILES][4];
UNROLL for (int m = 0; m < ROW_TILES; m++) {
  UNROLL for (int n = 0; n < 4; n++) products[m][n] = matrix_of(0.0f, 0.0f);
}

int start = 0;
while (start < inputs.size) {
  const int end = start_chunk(tile, start);
  for (int k = start + 128 * tile.slice; k < end; k += 128 * Tile::SLICES) {
    WeightRun<T, BITS> runs[4];
    UNROLL for (int n = 0; n < 4; n++) {
      const int row = weight_row<1>(tile, tile.own_column + 8 * n + r, outputs.size);
      load_run<GROUP>(words, scales, biases, row, k + 16 * c, inputs.size, runs[n]);
    }
    T values[ROW_TILES][2][16];
    UNROLL for (int m = 0; m < ROW_TILES; m++) {
      UNROLL for (int e = 0; e < 2; e++) load_inputs<16>(tile, tile.own_row + 8 * m + c + e, k + 16 * r, values[m][e]);
    }
    UNROLL for (int i = 0; i < 16; i++) {
      simdgroup_matrix<float, 8, 8> right[ROW_TILES];
      UNROLL for (int m = 0; m < ROW_TILES; m++) right[m] = matrix_of(float(values[m][0][i]), float(values[m][1][i]));
      UNROLL for (int n = 0; n < 4; n++) {
        const simdgroup_matrix<float, 8, 8> left = matrix_of(weight_at(runs[n], i), weight_at(runs[n], 16 + i));
        UNROLL for (int m = 0; m < ROW_TILES; m++)
          simdgroup_multiply_accumulate(products[m][n], left, right[m], products[m][n]);
      }
    }
  }
  finish_chunk(tile);
  start = end;
}

UNROLL for (int m = 0; m < ROW_TILES; m++) {
  UNROLL for (int n = 0; n < 4; n++) {
    UNROLL for (int e = 0; e < 2; e++) *own_sum(tile, 8 * m + c + e, 8 * n + r) = products[m][n].thread_elements()[e];
  }
}
finish_tile(tile, outputs);
