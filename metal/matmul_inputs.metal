// Loads the inputs of a matmul, and applies the steps that come before it: the RMS norm and the Hadamard rotation.
// A threadgroup of 256 threads works on ROWS rows, and a thread takes a block of 32 values at a time.

// The template parameter STEPS is a sum of these flags. They must stay the same as `Step` in kernels/metal/steps.py.
enum MatmulStep {
  STEP_NORM = 1,
  STEP_NORM_BIAS = 2,
  STEP_ROTATE_INPUT = 4,
  STEP_LATE_NORM = 8,  // The products are divided by the root mean square, and not the inputs.
  STEP_ROTATE_OUTPUT = 16,
  STEP_BIAS = 32,
  STEP_SWIGLU = 64,
  STEP_RESIDUAL = 128
};

// An array of a step that is not in STEPS is never read.
template <typename T>
struct MatmulInputs {
  const device T* x;            // [rows][size]
  const device T* norm_weight;  // [size]
  const device T* norm_bias;    // [size]
  const device T* signs;        // [size]
  float eps;
  int rows;
  int size;  // a multiple of 32
};

// Reads COUNT consecutive values, eight in each load. The offset of `from` in its array must be a multiple of eight.
template <int COUNT, typename T, typename U>
inline void load_values(const device T* from, thread U* to) {
  UNROLL for (int first = 0; first < COUNT; first += 8) {
    const vec<T, 8> values = *(const device vec<T, 8>*)(from + first);
    UNROLL for (int i = 0; i < 8; i++) to[first + i] = U(values[i]);
  }
}

// Returns the address of one input. Beyond the last row it repeats that row, so that all lanes can take the same path.
template <typename T>
inline const device T* input_at(const thread MatmulInputs<T>& inputs, int row, int k) {
  return inputs.x + min(row, inputs.rows - 1) * inputs.size + k;
}

inline float add_squares(const thread float* block, float sum) {
  UNROLL for (int i = 0; i < 32; i++) sum = fma(block[i], block[i], sum);
  return sum;
}

// Adds up the threads' sums of squares into `squares` [32]. After a barrier, `norm_factor` can read them.
template <int ROWS>
inline void share_squares(float sum, int t, threadgroup float* squares) {
  constexpr int LANES = ROWS < 8 ? 32 : 256 / ROWS;
  UNROLL for (int bit = 1; bit < LANES; bit *= 2) sum += simd_shuffle_xor(sum, ushort(bit));
  if (t % LANES == 0) squares[t / LANES] = sum;
}

// Returns the reciprocal of the root mean square of one of the ROWS rows.
template <int ROWS, typename T>
inline float norm_factor(const thread MatmulInputs<T>& inputs, int row, const threadgroup float* squares) {
  constexpr int PARTS = ROWS < 8 ? 8 / ROWS : 1;
  float sum = 0.0f;
  UNROLL for (int part = 0; part < PARTS; part++) sum += squares[PARTS * row + part];
  return precise::rsqrt(sum / float(inputs.size) + inputs.eps);
}

// Returns the factor by which the norm multiplies the inputs of this thread's row. All 256 threads must call it.
template <int STEPS, int ROWS, typename T>
inline float input_factor(const thread MatmulInputs<T>& inputs, int first_row, int t, threadgroup float* squares) {
  if ((STEPS & STEP_NORM) == 0 || (STEPS & STEP_LATE_NORM) != 0) return 1.0f;
  constexpr int THREADS = 256 / ROWS;  // for each row
  float sum = 0.0f;
  for (int k = 32 * (t % THREADS); k < inputs.size; k += 32 * THREADS) {
    float block[32];
    load_values<32>(input_at(inputs, first_row + t / THREADS, k), block);
    sum = add_squares(block, sum);
  }
  share_squares<ROWS>(sum, t, squares);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return norm_factor<ROWS>(inputs, t / THREADS, squares);
}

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

// Applies the norm and the rotation to the block that starts at input `k`.
template <int STEPS, typename T>
inline void transform_block(const thread MatmulInputs<T>& inputs, int k, float factor, thread float* block) {
  T parameters[32];
  if ((STEPS & STEP_NORM) != 0) {
    load_values<32>(inputs.norm_weight + k, parameters);
    UNROLL for (int i = 0; i < 32; i++) block[i] = block[i] * factor * float(parameters[i]);
  }
  if ((STEPS & STEP_NORM_BIAS) != 0) {
    load_values<32>(inputs.norm_bias + k, parameters);
    UNROLL for (int i = 0; i < 32; i++) block[i] += float(parameters[i]);
  }
  if ((STEPS & STEP_ROTATE_INPUT) != 0) {
    load_values<32>(inputs.signs + k, parameters);
    UNROLL for (int i = 0; i < 32; i++) block[i] *= float(parameters[i]);
    hadamard_in_registers(block);
  }
}

// Returns four consecutive values, rounded to T.
template <typename T>
inline vec<T, 4> round4(const thread float* from) {
  vec<T, 4> values;
  UNROLL for (int i = 0; i < 4; i++) values[i] = T(from[i]);
  return values;
}
