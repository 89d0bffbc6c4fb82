// Helpers that are put before both matmul kernels. A threadgroup computes a tile of 32 output columns for up to 16
// rows. Its eight SIMD-groups take turns at runs of 64 inputs, so each weight is read once. Their partial sums are
// added up in threadgroup memory.
//
//   x                      [rows][inputs]
//   words, scales, biases  a matrix [outputs][inputs] in MLX's 4-bit affine format
//   layer_bias             [outputs]: the layer's bias, which is read only if BIASED
//   residual               has the shape of `out`, and is read only if RESIDUAL
//   out                    [rows][outputs], or [rows][outputs / 2] if GATED

// Returns the matrix row for a column of the tile. A gated tile has 16 gate columns, and then their 16 up columns.
inline int weight_row(int tile, int column, int outputs, bool gated) {
  if (!gated) return min(32 * tile + column, outputs - 1);
  return min(16 * tile + column % 16, outputs / 2 - 1) + column / 16 * (outputs / 2);
}

// Adds up `sums` [SIMD-group][16 rows][32 columns], applies the bias, SwiGLU and the residual, and writes the tile.
template <typename T, bool GATED, bool BIASED, bool RESIDUAL>
inline void finish_tile(const threadgroup float* sums, int t, int tile, int rows, int outputs,
                        const device T* layer_bias, const device T* residual, device T* out) {
  const int span = GATED ? 16 : 32, width = GATED ? outputs / 2 : outputs;
  for (int i = t; i < rows * span; i += 256) {
    const int row = i / span, column = span * tile + i % span;
    if (column >= width) continue;
    float y = BIASED ? float(layer_bias[column]) : 0.0f;
    float up = BIASED && GATED ? float(layer_bias[width + column]) : 0.0f;
    for (int part = 0; part < 8; part++) {
      y += sums[(16 * part + row) * 32 + i % span];
      if (GATED) up += sums[(16 * part + row) * 32 + 16 + i % span];
    }
    if (GATED) y *= logistic(y) * up;
    out[row * width + column] = T(RESIDUAL ? y + float(residual[row * width + column]) : y);
  }
}
