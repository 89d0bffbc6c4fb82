// Adds up a matmul's partial sums, and applies the steps that come after it. It follows a kernel that has split the
// inputs among threadgroups, or MLX's built-in matmul of a rotated matrix. A thread gives one value.
//
//   y      [splits][rows][outputs]
//   sizes  the integers of `MatmulOutputs`, which also describes the other arrays
// uses matmul_steps.metal

// kernel(y, signs, layer_bias, residual, sizes) -> (out)
const MatmulOutputs<T, OUT> outputs = {signs, layer_bias, residual, out, sizes[0], sizes[1], sizes[2], sizes[3]};
const int output = thread_position_in_grid.x;
const int row = thread_position_in_grid.y;

float product = 0.0f;
float up = 0.0f;
for (int split = 0; split < outputs.splits; split++) {
  const size_t at = size_t(split * outputs.rows + row) * size_t(outputs.size) + size_t(output);
  product += float(y[at]);
  if (is_gated(outputs)) up += float(y[at + size_t(output_width(outputs))]);
}
write_output(outputs, row, output, product, up);
