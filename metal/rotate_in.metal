// The steps before a Hadamard-rotated matrix: the RMS norm, the signs and the Hadamard transform. `x` and `out` are
// [rows][size]. A threadgroup takes one row, and a thread takes a block of 32 values at a time.
// uses matmul_inputs.metal

// kernel(x, norm_weight, norm_bias, eps, signs) -> (out)
const MatmulInputs<T> inputs = {x, norm_weight, norm_bias, signs, eps, x_shape[0], x_shape[1]};
const int t = thread_index_in_threadgroup;
const int row = threadgroup_position_in_grid.y;
threadgroup float squares[32];

const float factor = input_factor<STEPS, 1>(inputs, row, t, squares);
for (int k = 32 * t; k < inputs.size; k += 32 * 256) {
  float block[32];
  load_values<32>(input_at(inputs, row, k), block);
  transform_block<STEPS>(inputs, k, factor, block);
  UNROLL for (int i = 0; i < 32; i += 4) *(device vec<T, 4>*)(out + row * inputs.size + k + i) = round4<T>(block + i);
}
