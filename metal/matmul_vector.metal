// The matmul for one row. Each SIMD-group takes an eighth of the tile's columns, and its lanes take turns at runs of 32
// inputs. A lane multiplies by the raw codes, and applies the scale and the bias once for each run.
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

constexpr int OWN_COLUMNS = Tile::COLUMNS / 8;
const int lane = tile.t % 32;
const int first_column = tile.t / 32 * OWN_COLUMNS;
float totals[OWN_COLUMNS];
UNROLL for (int n = 0; n < OWN_COLUMNS; n++) totals[n] = 0.0f;

int start = 0;
while (start < inputs.size) {
  const int end = start_chunk(tile, start);
  for (int k = start + 32 * lane; k < end; k += 32 * 32) {
    float values[32];
    load_inputs<32>(tile, 0, k, values);
    float values_sum = 0.0f;
    UNROLL for (int i = 0; i < 32; i++) values_sum += values[i];
    UNROLL for (int n = 0; n < OWN_COLUMNS; n++) {
      WeightRun<T, BITS> run;
      load_run<GROUP>(words, scales, biases, weight_row<1>(tile, first_column + n, outputs.size), k, inputs.size, run);
      float product = 0.0f;
      UNROLL for (int i = 0; i < 32; i++) product = fma(code_at(run, i), values[i], product);
      totals[n] += fma(run.scale, product, run.bias * values_sum);
    }
  }
  finish_chunk(tile);
  start = end;
}

UNROLL for (int n = 0; n < OWN_COLUMNS; n++) {
  const float total = simd_sum(totals[n]);
  if (lane == 0) tile.sums[first_column + n] = total;
}
finish_tile(tile, outputs);
