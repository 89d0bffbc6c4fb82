// Put before both matmul kernels. A threadgroup makes 32 columns for up to 16 rows. Its eight SIMD-groups take
// turns at runs of 64 inputs, so each weight is read once, and their sums meet in threadgroup memory.

// The matrix's row for a column of the tile. A gated tile has 16 gate columns, and then their 16 up columns.
inline int weight_row(int tile, int column, int outputs, bool gated) {
  if (!gated) return min(32 * tile + column, outputs - 1);
  return min(16 * tile + column % 16, outputs / 2 - 1) + column / 16 * (outputs / 2);
}

// `sums` is [SIMD-group][16 rows][32 columns].
template <typename T, bool GATED, bool BIASED, bool RESIDUAL>
inline void finish_tile(const threadgroup float* sums, int t, int tile, int rows, int outputs,
                        const device T* offsets, const device T* residual, device T* out) {
  const int span = GATED ? 16 : 32, width = GATED ? outputs / 2 : outputs;
  for (int i = t; i < rows * span; i += 256) {
    const int row = i / span, column = span * tile + i % span;
    if (column >= width) continue;
    float y = BIASED ? float(offsets[column]) : 0.0f, up = BIASED && GATED ? float(offsets[width + column]) : 0.0f;
    for (int part = 0; part < 8; part++) {
      y += sums[(16 * part + row) * 32 + i % span];
      if (GATED) up += sums[(16 * part + row) * 32 + 16 + i % span];
    }
    if (GATED) y *= logistic(y) * up;
    out[row * width + column] = T(RESIDUAL ? y + float(residual[row * width + column]) : y);
  }
}
