// The steps before a matmul: the RMS norm, and the signs and the Hadamard transform of a rotation. It also adds up the
// results of each quantization group, because a kernel that multiplies by raw codes applies a group's bias to that sum.
// A threadgroup of 256 threads takes one row.
//
//   x                              [rows][size], where the size is a multiple of 32
//   norm_weight, norm_bias, signs  [size]; an array of a step that is not in `steps` is never read
//   sizes                          `steps`, the size of a group, and the number of padded rows
//   out                            [padded rows][size]; the padding repeats the last row
//   sums                           [groups][padded rows]
// uses matmul_steps.metal

// The Hadamard transform of 32 values that one thread holds.
inline void hadamard_in_registers(thread float* block) {
  UNROLL for (int level = 0; level < 5; level++) {
    const int bit = 1 << level;
    UNROLL for (int i = 0; i < 32; i++) {
      if ((i & bit) != 0) continue;
      const float difference = block[i] - block[i | bit];
      block[i] += block[i | bit];
      block[i | bit] = difference;
    }
  }
  UNROLL for (int i = 0; i < 32; i++) block[i] *= 0.17677670f;
}

// kernel(x, norm_weight, norm_bias, eps, signs, sizes) -> (out, sums)
const int steps = sizes[0];
const int group_size = sizes[1];
const int padded_rows = sizes[2];
const int size = x_shape[1];
const int t = thread_index_in_threadgroup;
const int row = threadgroup_position_in_grid.y;
const device T* own_x = x + size_t(min(row, x_shape[0] - 1)) * size_t(size);
device T* own_out = out + size_t(row) * size_t(size);
threadgroup float squares[8];

float factor = 1.0f;
if ((steps & STEP_NORM) != 0) {
  float sum_of_squares = 0.0f;
  for (int k = 8 * t; k < size; k += 8 * 256) {
    float values[8];
    load_values<8>(own_x + k, values);
    UNROLL for (int i = 0; i < 8; i++) sum_of_squares = fma(values[i], values[i], sum_of_squares);
  }
  sum_of_squares = simd_sum(sum_of_squares);
  if (t % 32 == 0) squares[t / 32] = sum_of_squares;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float total = 0.0f;
  UNROLL for (int i = 0; i < 8; i++) total += squares[i];
  factor = precise::rsqrt(total / float(size) + eps);
}

for (int group = t; group * group_size < size; group += 256) {
  float sum = 0.0f;
  for (int k = group * group_size; k < (group + 1) * group_size; k += 32) {
    float block[32];
    T parameters[32];
    load_values<32>(own_x + k, block);
    if ((steps & STEP_NORM) != 0) {
      load_values<32>(norm_weight + k, parameters);
      UNROLL for (int i = 0; i < 32; i++) block[i] = block[i] * factor * float(parameters[i]);
    }
    if ((steps & STEP_NORM_BIAS) != 0) {
      load_values<32>(norm_bias + k, parameters);
      UNROLL for (int i = 0; i < 32; i++) block[i] += float(parameters[i]);
    }
    if ((steps & STEP_ROTATE_INPUT) != 0) {
      load_values<32>(signs + k, parameters);
      UNROLL for (int i = 0; i < 32; i++) block[i] *= float(parameters[i]);
      hadamard_in_registers(block);
    }
    // The sum must be that of the rounded values, or it would not cancel the offset of the codes.
    UNROLL for (int first = 0; first < 32; first += 4) {
      vec<T, 4> rounded;
      UNROLL for (int i = 0; i < 4; i++) rounded[i] = T(block[first + i]);
      UNROLL for (int i = 0; i < 4; i++) sum += float(rounded[i]);
      *(device vec<T, 4>*)(own_out + k + first) = rounded;
    }
  }
  sums[group * padded_rows + row] = sum;
}
