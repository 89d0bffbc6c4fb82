// The steps after a Hadamard-rotated matrix: the Hadamard transform, the signs, the bias (`offsets`), and then SwiGLU
// or the residual. `y` is [rows][size], and `out` is half as wide if GATED. One thread computes one value of `out`.

// kernel(y, signs, offsets, residual) -> (out)
const int lane = thread_index_in_simdgroup, i = thread_position_in_grid.x, row = thread_position_in_grid.y;
const int size = y_shape[1], width = GATED ? size / 2 : size;

float value = hadamard32(y[row * size + i], lane) * signs[i] + (BIASED ? offsets[i] : 0.0f);
if (GATED) {
  const int up = width + i;
  value *= logistic(value) * (hadamard32(y[row * size + up], lane) * signs[up] + (BIASED ? offsets[up] : 0.0f));
}
out[row * width + i] = T(RESIDUAL ? value + float(residual[row * width + i]) : value);
