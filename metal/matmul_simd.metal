// The matmul for M1 to M4, with 8x8 SIMD-group matrices whose operands have the type OPERAND. It multiplies by the raw
// codes of a group. The group's scale is then applied to that product, and its bias to the sum of the group's inputs.
//
// A threadgroup has four SIMD-groups: two strips of 32 columns, each in two slices. A SIMD-group computes the transpose
// of its strip, so four lanes share a matrix row, and each of them loads a quarter of a group. Of each eight codes
// that a lane holds, step j multiplies codes j and j + 4.
// uses matmul_steps.metal
// uses matmul_weights.metal
// uses matmul.metal

// Returns `left` times `right`, plus `sum`. Each argument is the lane's two elements of a matrix. The sum is kept as
// plain floats, because a SIMD-group matrix whose elements are read inside a loop may not stay in registers.
template <typename OPERAND>
inline float2 multiply_add(vec<OPERAND, 2> left, vec<OPERAND, 2> right, float2 sum) {
  simdgroup_matrix<OPERAND, 8, 8> left_matrix;
  simdgroup_matrix<OPERAND, 8, 8> right_matrix;
  UNROLL for (int e = 0; e < 2; e++) {
    left_matrix.thread_elements()[e] = left[e];
    right_matrix.thread_elements()[e] = right[e];
  }
  simdgroup_matrix<float, 8, 8> result = matrix_of(sum[0], sum[1]);
  simdgroup_multiply_accumulate(result, left_matrix, right_matrix, result);
  UNROLL for (int e = 0; e < 2; e++) sum[e] = result.thread_elements()[e];
  return sum;
}

// Returns what `code_pair` adds to each code. The bfloat 128 has room for a code in its mantissa, as the half 1024 has.
template <typename OPERAND, typename T, int BITS>
inline float pair_offset() {
  return BITS == 4 && is_same_v<OPERAND, bfloat16_t> ? 128.0f : code_offset<T, BITS>();
}

// Returns the codes i and i + 4 of a run. With 4 bits and 16-bit operands, a shift and two masks give both.
template <typename OPERAND, typename T, int BITS, int COUNT>
inline vec<OPERAND, 2> code_pair(const thread WeightRun<T, BITS, COUNT>& run, int i) {
  if constexpr (BITS == 4 && sizeof(OPERAND) == 2) {
    constexpr uint OFFSETS = is_same_v<OPERAND, bfloat16_t> ? 0x43004300u : 0x64006400u;
    return as_type<vec<OPERAND, 2>>(((run.words[i / 8] >> (4 * (i % 8))) & 0x000f000fu) | OFFSETS);
  } else {
    vec<OPERAND, 2> pair;
    UNROLL for (int e = 0; e < 2; e++) pair[e] = OPERAND(code_at(run, i + 4 * e));
    return pair;
  }
}

// kernel(x, input_sums, words, scales, biases, signs, layer_bias, residual, sizes) -> (out)
const MatmulOutputs<T, OUT> outputs = {signs, layer_bias, residual, out, sizes[0], sizes[1], sizes[2], sizes[3]};
constexpr int ROW_TILES = ROWS / 8;
constexpr int COUNT = GROUP / 4;
threadgroup float sums[2 * ROWS * 64];

const uint3 position = threadgroup_position_in_grid;
const int t = thread_index_in_threadgroup;
const int r = matrix_row(t % 32);
const int c = matrix_column(t % 32);
const int first_column = t / 32 % 2 * 32 + r;
const int slice = t / 64;
const int first_row = ROWS * int(position.x) + c;
const int padded_rows = x_shape[0];
const int inputs = x_shape[1];
const int groups = inputs / GROUP;
const int part = 2 * int(position.z) + slice;
const int begin = part_start(groups, part, 2 * outputs.splits);
const int end = part_start(groups, part + 1, 2 * outputs.splits);
// The lane's row of the right operand pairs with the codes of this quarter, and of this half of each eight.
const device T* own_x = x + size_t(first_row) * size_t(inputs) + size_t(r / 2 * COUNT + r % 2 * 4);
const int own_input = c / 2 * COUNT;

int weight_rows[4];
WeightRun<T, BITS, COUNT> next[4];
float2 totals[ROW_TILES][4];
UNROLL for (int n = 0; n < 4; n++) {
  weight_rows[n] = weight_row<64>(outputs, int(position.y), first_column + 8 * n);
  load_run<GROUP>(words, scales, biases, weight_rows[n], begin * GROUP + own_input, inputs, next[n]);
  UNROLL for (int m = 0; m < ROW_TILES; m++) totals[m][n] = 0.0f;
}

for (int group = begin; group < end; group++) {
  // The next group's weights are requested now, so that they arrive while this group is multiplied.
  const int next_input = min(group + 1, end - 1) * GROUP + own_input;
  WeightRun<T, BITS, COUNT> runs[4];
  float2 products[ROW_TILES][4];
  UNROLL for (int n = 0; n < 4; n++) {
    runs[n] = next[n];
    load_run<GROUP>(words, scales, biases, weight_rows[n], next_input, inputs, next[n]);
    UNROLL for (int m = 0; m < ROW_TILES; m++) products[m][n] = 0.0f;
  }

  UNROLL for (int first = 0; first < COUNT; first += 8) {
    vec<T, 4> values[ROW_TILES][2];
    UNROLL for (int m = 0; m < ROW_TILES; m++) {
      UNROLL for (int e = 0; e < 2; e++)
        values[m][e] = *(const device vec<T, 4>*)(own_x + (8 * m + e) * inputs + group * GROUP + first);
    }
    UNROLL for (int j = 0; j < 4; j++) {
      vec<OPERAND, 2> right[ROW_TILES];
      UNROLL for (int m = 0; m < ROW_TILES; m++) {
        UNROLL for (int e = 0; e < 2; e++) right[m][e] = OPERAND(values[m][e][j]);
      }
      UNROLL for (int n = 0; n < 4; n++) {
        const vec<OPERAND, 2> left = code_pair<OPERAND>(runs[n], first + j);
        UNROLL for (int m = 0; m < ROW_TILES; m++)
          products[m][n] = multiply_add<OPERAND>(left, right[m], products[m][n]);
      }
    }
  }

  UNROLL for (int m = 0; m < ROW_TILES; m++) {
    const float2 input_sum = *(const device float2*)(input_sums + group * padded_rows + first_row + 8 * m);
    UNROLL for (int n = 0; n < 4; n++) {
      const float bias = bias_without(runs[n], pair_offset<OPERAND, T, BITS>());
      UNROLL for (int e = 0; e < 2; e++)
        totals[m][n][e] = fma(runs[n].scale, products[m][n][e], fma(bias, input_sum[e], totals[m][n][e]));
    }
  }
}

UNROLL for (int m = 0; m < ROW_TILES; m++) {
  UNROLL for (int n = 0; n < 4; n++) {
    UNROLL for (int e = 0; e < 2; e++)
      sums[(slice * ROWS + 8 * m + c + e) * 64 + first_column + 8 * n] = totals[m][n][e];
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);
write_tile<2, ROWS, 64, 128>(outputs, sums, 1.0f, position, t);
