// What all matmul kernels share: the tile, the staging of its inputs, and the steps that come after the matmul. It
// needs matmul_inputs.metal before it.
//
//   x                            [rows][inputs]
//   words, scales, biases        a matrix [outputs][inputs] in MLX's affine format, with BITS bits and groups of GROUP
//   norm_weight, norm_bias, eps  the RMS norm of `x`
//   signs                        [inputs + outputs]: those of the input rotation, and then of the output rotation
//   layer_bias                   [outputs]
//   residual                     has the shape of `out`
//   out                          [rows][outputs], or [rows][outputs / 2] with SwiGLU
//
// A threadgroup of eight SIMD-groups computes a tile of ROWS rows and 32 * STRIPS columns. A SIMD-group takes 32
// columns, up to 16 rows, and a slice of the inputs. The partial sums of the slices are added up in threadgroup memory.
// The order of a row's sums does not depend on the other rows or on its place among them.
//
// If a norm or a rotation comes first, the threadgroup applies it once to a chunk of the inputs, and stages the result
// in threadgroup memory for all its SIMD-groups. Otherwise they read `x` directly, and the loop has no barrier.

template <typename T, int STEPS, int ROWS, int STRIPS>
struct MatmulTile {
  enum {
    COLUMNS = 32 * STRIPS,
    SIMD_ROWS = ROWS < 16 ? ROWS : 16,
    ROW_GROUPS = ROWS / SIMD_ROWS,
    SLICES = ROWS == 1 ? 1 : 8 / (STRIPS * ROW_GROUPS),
    IS_STAGED = (STEPS & (STEP_NORM | STEP_ROTATE_INPUT)) != 0,
    CHUNK = ROWS == 1 ? 4096 : 16384 / (ROWS * int(sizeof(T))),
    // Staged blocks and rows are padded, so that the lanes of a SIMD-group use different banks of the memory.
    BLOCK_STRIDE = 32 + 4,
    ROW_STRIDE = CHUNK / 32 * BLOCK_STRIDE + 8,
    // The staged inputs need more bytes than the partial sums, which later take their place.
    BYTES = IS_STAGED != 0 ? ROWS * ROW_STRIDE * int(sizeof(T)) : 4 * SLICES * ROWS * COLUMNS
  };

  MatmulInputs<T> inputs;
  threadgroup T* staged;       // [ROWS][ROW_STRIDE]
  threadgroup float* sums;     // [SLICES][ROWS][COLUMNS]
  threadgroup float* squares;  // [32]
  int t;                       // the thread's index in the threadgroup
  int first_row;               // of `x`
  int index;                   // among the tiles that have the same rows
  int own_row;                 // the SIMD-group's first row in the tile
  int own_column;              // its first column in the tile
  int slice;                   // its slice of the inputs
  float factor;                // see `input_factor`
  float sum_of_squares;        // of the inputs that this thread has staged
};

// `memory` has BYTES bytes. All 256 threads must call this function, and also `start_chunk`, `finish_chunk`
// and `finish_tile`.
template <typename T, int STEPS, int ROWS, int STRIPS>
inline void start_tile(thread MatmulTile<T, STEPS, ROWS, STRIPS>& tile, MatmulInputs<T> inputs,
                       threadgroup float4* memory, threadgroup float* squares, uint3 position, int t) {
  constexpr int ROW_GROUPS = MatmulTile<T, STEPS, ROWS, STRIPS>::ROW_GROUPS;
  const int simd_group = t / 32;
  tile.inputs = inputs;
  tile.staged = (threadgroup T*)memory;
  tile.sums = (threadgroup float*)memory;
  tile.squares = squares;
  tile.t = t;
  tile.first_row = ROWS * int(position.x);
  tile.index = int(position.y);
  tile.own_row = 16 * (simd_group / STRIPS % ROW_GROUPS);
  tile.own_column = 32 * (simd_group % STRIPS);
  tile.slice = simd_group / (STRIPS * ROW_GROUPS);
  tile.factor = input_factor<STEPS, ROWS>(inputs, tile.first_row, t, squares);
  tile.sum_of_squares = 0.0f;
}

// Makes the inputs from `start` on available to `load_inputs`, and returns where this chunk of them ends.
template <typename T, int STEPS, int ROWS, int STRIPS>
inline int start_chunk(thread MatmulTile<T, STEPS, ROWS, STRIPS>& tile, int start) {
  typedef MatmulTile<T, STEPS, ROWS, STRIPS> Tile;
  if (Tile::IS_STAGED == 0) return tile.inputs.size;
  const int end = min(start + int(Tile::CHUNK), tile.inputs.size);
  const int row = tile.t / (256 / ROWS);
  const int block_index = tile.t % (256 / ROWS);
  const int k = start + 32 * block_index;
  if (k < end) {
    float block[32];
    load_values<32>(input_at(tile.inputs, tile.first_row + row, k), block);
    if ((STEPS & STEP_LATE_NORM) != 0) tile.sum_of_squares = add_squares(block, tile.sum_of_squares);
    transform_block<STEPS>(tile.inputs, k, tile.factor, block);
    threadgroup T* to = tile.staged + row * Tile::ROW_STRIDE + block_index * Tile::BLOCK_STRIDE;
    UNROLL for (int i = 0; i < 32; i += 4) *(threadgroup vec<T, 4>*)(to + i) = round4<T>(block + i);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return end;
}

// Waits until the staged inputs may be overwritten.
template <typename T, int STEPS, int ROWS, int STRIPS>
inline void finish_chunk(const thread MatmulTile<T, STEPS, ROWS, STRIPS>& tile) {
  if (MatmulTile<T, STEPS, ROWS, STRIPS>::IS_STAGED == 0) return;
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Gives COUNT inputs of a row of the tile, from input `k` of the current chunk on. Beyond the last input it repeats the
// last ones, whose weights are then zeros.
template <int COUNT, typename T, int STEPS, int ROWS, int STRIPS, typename U>
inline void load_inputs(const thread MatmulTile<T, STEPS, ROWS, STRIPS>& tile, int row, int k, thread U* to) {
  typedef MatmulTile<T, STEPS, ROWS, STRIPS> Tile;
  const int first = min(k, tile.inputs.size - COUNT);
  if (Tile::IS_STAGED == 0) {
    load_values<COUNT>(input_at(tile.inputs, tile.first_row + row, first), to);
    return;
  }
  const int block_index = first % Tile::CHUNK / 32;
  const threadgroup T* from = tile.staged + row * Tile::ROW_STRIDE + block_index * Tile::BLOCK_STRIDE + first % 32;
  UNROLL for (int offset = 0; offset < COUNT; offset += 4) {
    const vec<T, 4> values = *(const threadgroup vec<T, 4>*)(from + offset);
    UNROLL for (int i = 0; i < 4; i++) to[offset + i] = U(values[i]);
  }
}

// Returns the matrix row for a column of the tile. With SwiGLU, a tile has gate columns and then their up columns.
// Beyond the matrix it returns the first of the last COUNT rows.
template <int COUNT, typename T, int STEPS, int ROWS, int STRIPS>
inline int weight_row(const thread MatmulTile<T, STEPS, ROWS, STRIPS>& tile, int column, int outputs) {
  if ((STEPS & STEP_SWIGLU) == 0) return min(32 * STRIPS * tile.index + column, outputs - COUNT);
  constexpr int SPAN = 16 * STRIPS;
  return min(SPAN * tile.index + column % SPAN, outputs / 2 - COUNT) + column / SPAN * (outputs / 2);
}

// Returns the place of a partial sum, given its row and its column in the SIMD-group's part of the tile.
template <typename T, int STEPS, int ROWS, int STRIPS>
inline threadgroup float* own_sum(const thread MatmulTile<T, STEPS, ROWS, STRIPS>& tile, int row, int column) {
  return tile.sums + (tile.slice * ROWS + tile.own_row + row) * 32 * STRIPS + tile.own_column + column;
}

// An array of a step that is not in STEPS is never read.
template <typename T, typename OUT>
struct MatmulOutputs {
  const device T* signs;
  const device T* bias;
  const device T* residual;
  device OUT* out;
  int size;  // the number of the matrix's rows
};

// Returns one output before SwiGLU. With a rotation, the lanes of the SIMD-group must hold one block of 32 outputs.
template <typename T, int STEPS, int ROWS, int STRIPS, typename OUT>
inline float add_up(const thread MatmulTile<T, STEPS, ROWS, STRIPS>& tile, const thread MatmulOutputs<T, OUT>& outputs,
                    int row, int column, int output) {
  constexpr int SLICES = MatmulTile<T, STEPS, ROWS, STRIPS>::SLICES;
  float y = 0.0f;
  UNROLL for (int slice = 0; slice < SLICES; slice++) y += tile.sums[(slice * ROWS + row) * 32 * STRIPS + column];
  if ((STEPS & STEP_LATE_NORM) != 0) y *= norm_factor<ROWS>(tile.inputs, row, tile.squares);
  if ((STEPS & STEP_ROTATE_OUTPUT) != 0) y = hadamard32(y, output % 32) * float(outputs.signs[output]);
  if ((STEPS & STEP_BIAS) != 0) y += float(outputs.bias[output]);
  return y;
}

// Adds up the partial sums, applies the steps after the matmul, and writes the tile.
template <typename T, int STEPS, int ROWS, int STRIPS, typename OUT>
inline void finish_tile(const thread MatmulTile<T, STEPS, ROWS, STRIPS>& tile,
                        const thread MatmulOutputs<T, OUT>& outputs) {
  constexpr bool GATED = (STEPS & STEP_SWIGLU) != 0;
  constexpr int SPAN = GATED ? 16 * STRIPS : 32 * STRIPS;
  if ((STEPS & STEP_LATE_NORM) != 0) share_squares<ROWS>(tile.sum_of_squares, tile.t, tile.squares);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const int width = GATED ? outputs.size / 2 : outputs.size;
  const int column = tile.t % SPAN;
  const int output = SPAN * tile.index + column;
  const int rows = min(ROWS, tile.inputs.rows - tile.first_row);
  if (output >= width) return;
  for (int row = tile.t / SPAN; row < rows; row += 256 / SPAN) {
    const size_t at = size_t(tile.first_row + row) * size_t(width) + size_t(output);
    float y = add_up(tile, outputs, row, column, output);
    if (GATED) y *= logistic(y) * add_up(tile, outputs, row, SPAN + column, width + output);
    if ((STEPS & STEP_RESIDUAL) != 0) y += float(outputs.residual[at]);
    outputs.out[at] = OUT(y);
  }
}
