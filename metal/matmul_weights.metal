// Loads and dequantizes the weights of a matmul. It needs matmul_inputs.metal before it.

// Returns the bias of a quantization group.
template <int BITS, typename T>
inline float group_bias(const device T* biases, uint row, uint group, uint groups, float scale) {
  return float(biases[row * groups + group]);
}

// The same for a matrix with zero points: see `Matrix` in kernels/matrix.py.
template <int BITS>
inline float group_bias(const device uint8_t* zero_points, uint row, uint group, uint groups, float scale) {
  constexpr uint PER_BYTE = 8 / BITS;
  const uint pair = zero_points[row * ((groups + PER_BYTE - 1) / PER_BYTE) + group / PER_BYTE];
  const uint zero_point = (pair >> (BITS * (group % PER_BYTE))) & ((1u << BITS) - 1u);
  return -scale * float(zero_point);
}

// 32 consecutive weights of one matrix row. Weight i is `code_at(run, i) * run.scale + run.bias`.
template <typename T, int BITS>
struct WeightRun {
  uint words[BITS];
  float scale;
  float bias;
};

// Loads the run from input `k` on. Beyond the last input, its weights are zeros.
template <int GROUP, typename T, int BITS, typename B>
inline void load_run(const device uint* words, const device T* scales, const device B* biases, int row, int k,
                     int inputs, thread WeightRun<T, BITS>& run) {
  constexpr int WORDS_PER_LOAD = BITS % 4 == 0 ? 4 : 2;
  const uint first = uint(min(k, inputs - 32));
  const device uint* from = words + (uint(row) * (uint(inputs) / 32) + first / 32) * BITS;
  UNROLL for (int word = 0; word < BITS; word += WORDS_PER_LOAD) {
    const vec<uint, WORDS_PER_LOAD> loaded = *(const device vec<uint, WORDS_PER_LOAD>*)(from + word);
    UNROLL for (int i = 0; i < WORDS_PER_LOAD; i++) run.words[word + i] = loaded[i];
  }
  const uint groups = uint(inputs) / GROUP;
  const float scale = float(scales[uint(row) * groups + first / GROUP]);
  float bias = group_bias<BITS>(biases, uint(row), first / GROUP, groups, scale);
  if (sizeof(T) == 2) bias = fma(-1024.0f, scale, bias);  // see `code_at`
  run.scale = k < inputs ? scale : 0.0f;
  run.bias = k < inputs ? bias : 0.0f;
}

// Returns code i of a run. Converting an integer to a float is slow, so the code is put into the mantissa of the half
// 1024, two codes at a time where they lie 16 bits apart. In a 16-bit model the 1024 stays, and the run's bias cancels
// it. That would cost a float32 model some of its precision.
template <typename T, int BITS>
inline float code_at(const thread WeightRun<T, BITS>& run, int i) {
  constexpr uint MASK = (1u << BITS) - 1u;
  const int word = i * BITS / 32;
  const int shift = i * BITS % 32;
  float code;
  if (16 % BITS == 0) {
    const uint pair = (run.words[word] >> (shift % 16)) & (MASK | (MASK << 16));
    code = float(as_type<half2>(pair | 0x64006400u)[shift / 16]);
  } else {
    uint bits = run.words[word] >> shift;
    if (shift + BITS > 32) bits |= run.words[word + 1] << (32 - shift);
    code = float(as_type<half2>((bits & MASK) | 0x6400u)[0]);
  }
  return sizeof(T) == 2 ? code : code - 1024.0f;
}

template <typename T, int BITS>
inline float weight_at(const thread WeightRun<T, BITS>& run, int i) {
  return fma(code_at(run, i), run.scale, run.bias);
}

// A matrix that is not quantized has 0 bits, and its `words` are the weights themselves.
template <typename T>
struct WeightRun<T, 0> {
  T weights[32];
};

template <int GROUP, typename T>
inline void load_run(const device T* words, const device T* scales, const device T* biases, int row, int k, int inputs,
                     thread WeightRun<T, 0>& run) {
  if (k < inputs) {
    load_values<32>(words + (uint(row) * uint(inputs) + uint(k)), run.weights);
  } else {
    UNROLL for (int i = 0; i < 32; i++) run.weights[i] = T(0.0f);
  }
}

template <typename T>
inline float weight_at(const thread WeightRun<T, 0>& run, int i) {
  return float(run.weights[i]);
}
