// The 4-bit matmul with Metal 4's tensor operations, which are the only way to use the neural accelerators of an M5.
// The operands stay in registers. In a 16x16 fragment, a lane holds rows r and r + 8 at four neighboring columns. Here
// those columns are four of the 16 neighboring inputs that the lane loads at once.
// uses matmul.metal

#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

// kernel(x, words, scales, biases, layer_bias, residual) -> (out)
const int t = thread_position_in_grid.x, tile = thread_position_in_grid.y, part = t / 32;
const int r = matrix_row(t % 32), quarter = matrix_column(t % 32) / 2;
const int rows = x_shape[0], inputs = x_shape[1], outputs = words_shape[0];
threadgroup float sums[8 * 16 * 32];

constexpr auto descriptor = mpp::tensor_ops::matmul2d_descriptor(
    16, 32, 16, false, true, true, mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
mpp::tensor_ops::matmul2d<descriptor, metal::execution_simdgroup> multiply;
auto left = multiply.template get_left_input_cooperative_tensor<T, T, float>();
auto right = multiply.template get_right_input_cooperative_tensor<T, T, float>();
auto products = multiply.template get_destination_cooperative_tensor<
    metal::remove_addrspace_t<decltype(left)>, metal::remove_addrspace_t<decltype(right)>, float>();
UNROLL for (short i = 0; i < 16; i++) products[i] = 0.0f;

for (int k = 64 * part + 16 * quarter; k < inputs; k += 512) {
  uint word[4][2];
  float scale[4], offset[4];
  UNROLL for (int n = 0; n < 4; n++) {
    const size_t at = size_t(weight_row(tile, 8 * n + r, outputs, GATED)) * size_t(inputs) + size_t(k);
    word[n][0] = words[at / 8];
    word[n][1] = words[at / 8 + 1];
    scale[n] = float(scales[at / GROUP]);
    offset[n] = float(biases[at / GROUP]);
  }
  UNROLL for (int turn = 0; turn < 4; turn++) {
    UNROLL for (short m = 0; m < 2; m++) {
      float own[4];
      load4(x + min(8 * m + r, rows - 1) * inputs + k + 4 * turn, own);
      UNROLL for (short i = 0; i < 4; i++) left[short(4 * m + i)] = T(own[i]);
    }
    UNROLL for (short i = 0; i < 16; i++) {
      const uint code = (word[i / 4][turn / 2] >> (16 * (turn % 2) + 4 * (i % 4))) & 15u;
      right[i] = T(float(code) * scale[i / 4] + offset[i / 4]);
    }
    multiply.run(left, right, products);
  }
}

UNROLL for (short i = 0; i < 16; i++)
  sums[(16 * part + r + 8 * (i / 4 % 2)) * 32 + 16 * (i / 8) + 4 * quarter + i % 4] = products[i];
threadgroup_barrier(mem_flags::mem_threadgroup);
finish_tile<T, GATED, BIASED, RESIDUAL>(sums, t, tile, rows, outputs, layer_bias, residual, out);
