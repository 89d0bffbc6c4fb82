// The steps after a Hadamard-rotated matrix, where MLX's built-in matmul has run: the Hadamard transform, the signs,
// the bias, SwiGLU and the residual. `y` is [rows][size], and `out` is half as wide if GATED. A thread gives one value.

// kernel(y, signs, layer_bias, residual) -> (out)
const int lane = thread_index_in_simdgroup;
const int i = thread_position_in_grid.x;
const int row = thread_position_in_grid.y;
const int size = y_shape[1];
const int width = GATED ? size / 2 : size;

float value = hadamard32(float(y[row * size + i]), lane) * float(signs[i]);
if (BIASED) value += float(layer_bias[i]);
if (GATED) {
  float up = hadamard32(float(y[row * size + width + i]), lane) * float(signs[width + i]);
  if (BIASED) up += float(layer_bias[width + i]);
  value *= logistic(value) * up;
}
if (RESIDUAL) value += float(residual[row * width + i]);
out[row * width + i] = T(value);
