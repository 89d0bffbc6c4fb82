// The matmul for an M5 and a matrix in MLX's layout. It uses Metal 4's tensor operations, which are the only way to the
// neural accelerators, and dequantizes the weights in registers. ROWS is 16.
//
// A threadgroup has four SIMD-groups: two strips of 32 columns, each in two slices. In a 16x16 fragment, a lane holds
// rows r and r + 8 at four neighboring columns. Here those columns are four of the 32 consecutive inputs that the lane
// loads at once. Apple does not promise that layout, but MLX's own kernels rely on it too.
// uses matmul_steps.metal
// uses matmul_weights.metal
// uses matmul.metal

#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

// kernel(x, input_sums, words, scales, biases, signs, layer_bias, residual, sizes) -> (out)
const MatmulOutputs<T, OUT> outputs = {signs, layer_bias, residual, out, sizes[0], sizes[1], sizes[2], sizes[3]};
threadgroup float sums[2 * ROWS * 64];

const uint3 position = threadgroup_position_in_grid;
const int t = thread_index_in_threadgroup;
const int r = matrix_row(t % 32);
const int quarter = matrix_column(t % 32) / 2;
const int first_column = t / 32 % 2 * 32;
const int slice = t / 64;
const int inputs = x_shape[1];
const int spans = (inputs + 127) / 128;
const int part = 2 * int(position.z) + slice;
const int end = part_start(spans, part + 1, 2 * outputs.splits);
const device T* own_x = x + size_t(ROWS * int(position.x) + r) * size_t(inputs);

constexpr auto descriptor = mpp::tensor_ops::matmul2d_descriptor(
    16, 32, 16, false, true, true, mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
mpp::tensor_ops::matmul2d<descriptor, metal::execution_simdgroup> multiply;
auto left = multiply.template get_left_input_cooperative_tensor<T, T, float>();
auto right = multiply.template get_right_input_cooperative_tensor<T, T, float>();
auto products = multiply.template get_destination_cooperative_tensor<
    metal::remove_addrspace_t<decltype(left)>, metal::remove_addrspace_t<decltype(right)>, float>();
UNROLL for (short i = 0; i < 16; i++) products[i] = 0.0f;

int weight_rows[4];
UNROLL for (int n = 0; n < 4; n++) weight_rows[n] = weight_row<64>(outputs, int(position.y), first_column + 8 * n + r);

for (int span = part_start(spans, part, 2 * outputs.splits); span < end; span++) {
  // Beyond the last input, a lane takes the last run again, with weights of zero.
  const bool is_inside = 128 * span + 32 * quarter < inputs;
  const int k = min(128 * span + 32 * quarter, inputs - 32);
  WeightRun<T, BITS, 32> runs[4];
  float run_scales[4];
  float run_biases[4];
  UNROLL for (int n = 0; n < 4; n++) {
    load_run<GROUP>(words, scales, biases, weight_rows[n], k, inputs, runs[n]);
    run_scales[n] = is_inside ? runs[n].scale : 0.0f;
    run_biases[n] = is_inside ? bias_without(runs[n], code_offset<T, BITS>()) : 0.0f;
  }
  T values[2][32];
  UNROLL for (int m = 0; m < 2; m++) load_values<32>(own_x + 8 * m * inputs + k, values[m]);
  UNROLL for (int first = 0; first < 32; first += 4) {
    UNROLL for (short i = 0; i < 8; i++) left[i] = values[i / 4][first + i % 4];
    UNROLL for (short i = 0; i < 16; i++)
      right[i] = T(fma(code_at(runs[i / 4], first + i % 4), run_scales[i / 4], run_biases[i / 4]));
    multiply.run(left, right, products);
  }
}

UNROLL for (short i = 0; i < 16; i++) {
  const int row = 8 * (i / 4 % 2) + r;
  sums[(slice * ROWS + row) * 64 + first_column + 16 * (i / 8) + 4 * quarter + i % 4] = products[i];
}
threadgroup_barrier(mem_flags::mem_threadgroup);
write_tile<2, ROWS, 64, 128>(outputs, sums, 1.0f, position, t);
