// The steps before a Hadamard-rotated matrix: the RMS norm, the signs and the Hadamard transform. `weights` and
// `offsets` are the norm's weight and bias. `x` and `out` are [rows][size], and one thread computes one value.

// kernel(x, signs, weights, offsets, eps) -> (out)
const int lane = thread_index_in_simdgroup, i = thread_position_in_grid.x, size = x_shape[1];
const int first = int(thread_position_in_grid.y) * size;

float value = float(x[first + i]);
if (NORMED) {
  float squares = 0.0f;
  for (int j = lane; j < size; j += 32) squares += float(x[first + j]) * float(x[first + j]);
  value *= precise::rsqrt(simd_sum(squares) / float(size) + eps) * float(weights[i]);
  if (BIASED) value += float(offsets[i]);
}
out[first + i] = hadamard32(value * signs[i], lane);
