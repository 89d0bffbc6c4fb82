// What comes after a rotated matrix: the Hadamard transform, the signs, the bias, and then SwiGLU or the residual.
// One thread for each value of the result.

// kernel(y, signs, offsets, residual) -> (out)
const int lane = thread_index_in_simdgroup, i = thread_position_in_grid.x, row = thread_position_in_grid.y;
const int size = y_shape[1], width = GATED ? size / 2 : size;

float value = hadamard32(y[row * size + i], lane) * signs[i] + (BIASED ? offsets[i] : 0.0f);
if (GATED) {
  const int up = width + i;
  value *= logistic(value) * (hadamard32(y[row * size + up], lane) * signs[up] + (BIASED ? offsets[up] : 0.0f));
}
out[row * width + i] = T(RESIDUAL ? value + float(residual[row * width + i]) : value);
