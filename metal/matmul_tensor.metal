// The matmul with Metal 4's tensor operations, which are the only way to use the neural accelerators of an M5. The
// operands stay in registers. In a 16x16 fragment, a lane holds rows r and r + 8 at four neighboring columns. Here
// those columns are four of the 32 consecutive inputs that the lane loads at once.
// uses matmul_inputs.metal
// uses matmul_weights.metal
// uses matmul.metal

#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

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
const int quarter = matrix_column(tile.t % 32) / 2;
constexpr auto descriptor = mpp::tensor_ops::matmul2d_descriptor(
    16, 32, 16, false, true, true, mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
mpp::tensor_ops::matmul2d<descriptor, metal::execution_simdgroup> multiply;
auto left = multiply.template get_left_input_cooperative_tensor<T, T, float>();
auto right = multiply.template get_right_input_cooperative_tensor<T, T, float>();
auto products = multiply.template get_destination_cooperative_tensor<
    metal::remove_addrspace_t<decltype(left)>, metal::remove_addrspace_t<decltype(right)>, float>();
UNROLL for (short i = 0; i < 8; i++) left[i] = T(0.0f);  // With eight rows, the second half stays so.
UNROLL for (short i = 0; i < 16; i++) products[i] = 0.0f;

int start = 0;
while (start < inputs.size) {
  const int end = start_chunk(tile, start);
  for (int k = start + 128 * tile.slice; k < end; k += 128 * Tile::SLICES) {
    WeightRun<T, BITS> runs[4];
    UNROLL for (int n = 0; n < 4; n++) {
      const int row = weight_row<1>(tile, tile.own_column + 8 * n + r, outputs.size);
      load_run<GROUP>(words, scales, biases, row, k + 32 * quarter, inputs.size, runs[n]);
    }
    T values[ROW_TILES][32];
    UNROLL for (int m = 0; m < ROW_TILES; m++)
      load_inputs<32>(tile, tile.own_row + 8 * m + r, k + 32 * quarter, values[m]);
    UNROLL for (int first = 0; first < 32; first += 4) {
      UNROLL for (short i = 0; i < 4 * ROW_TILES; i++) left[i] = values[i / 4][first + i % 4];
      UNROLL for (short i = 0; i < 16; i++) right[i] = T(weight_at(runs[i / 4], first + i % 4));
      multiply.run(left, right, products);
    }
  }
  finish_chunk(tile);
  start = end;
}

UNROLL for (short i = 0; i < 16; i++) {
  const int m = i / 4 % 2;
  if (m < ROW_TILES) *own_sum(tile, 8 * m + r, 16 * (i / 8) + 4 * quarter + i % 4) = products[i];
}
finish_tile(tile, outputs);
