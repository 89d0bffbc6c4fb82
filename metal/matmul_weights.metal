// Loads and unpacks the weights of a matmul. It needs matmul_steps.metal before it.

// COUNT consecutive weights of one matrix row, which are in one group. A weight is its code times `scale`, plus `bias`.
// A matrix that is not quantized has 0 bits, and its weights count as codes.
template <typename T, int BITS, int COUNT>
struct WeightRun {
  uint words[BITS == 0 ? 1 : (COUNT * BITS + 31) / 32];
  T weights[BITS == 0 ? COUNT : 1];
  float scale;
  float bias;
};

// Reads WORDS consecutive words in as few loads as their alignment allows.
template <int WORDS>
inline void load_words(const device uint* from, thread uint* to) {
  if constexpr (WORDS % 2 == 0) {
    constexpr int AT_ONCE = WORDS % 4 == 0 ? 4 : 2;
    UNROLL for (int first = 0; first < WORDS; first += AT_ONCE) {
      const vec<uint, AT_ONCE> loaded = *(const device vec<uint, AT_ONCE>*)(from + first);
      UNROLL for (int i = 0; i < AT_ONCE; i++) to[first + i] = loaded[i];
    }
  } else {
    UNROLL for (int i = 0; i < WORDS; i++) to[i] = from[i];
  }
}

// Loads the run from input `k` on, out of a matrix in MLX's layout. `k` is a multiple of COUNT.
template <int GROUP, typename W, typename T, int BITS, int COUNT>
inline void load_run(const device W* words, const device T* scales, const device T* biases, int row, int k, int inputs,
                     thread WeightRun<T, BITS, COUNT>& run) {
  const uint index = uint(row) * (uint(inputs) / COUNT) + uint(k) / COUNT;
  if constexpr (BITS == 0) {
    load_values<COUNT>(words + size_t(index) * COUNT, run.weights);
    run.scale = 1.0f;
    run.bias = 0.0f;
  } else {
    if constexpr (COUNT * BITS % 32 == 0) {
      load_words<COUNT * BITS / 32>(words + size_t(index) * (COUNT * BITS / 32), run.words);
    } else {  // eight codes of six bits
      const device ushort* from = (const device ushort*)words + size_t(index) * 3;
      run.words[0] = uint(from[0]) | (uint(from[1]) << 16);
      run.words[1] = uint(from[2]);
    }
    run.scale = float(scales[index / (GROUP / COUNT)]);
    run.bias = float(biases[index / (GROUP / COUNT)]);
  }
}

// A matrix in tiles has 4 bits, and is an array [tiles][groups][words]. For each group, a tile of 64 columns holds the
// codes of each column in turn, and then a word with the scale and the bias of each. kernels/metal/tiles.py makes it.
template <int GROUP>
inline const device uint* tile_group(const device uint* tiles, int tile, int group, int groups) {
  return tiles + size_t(tile * groups + group) * size_t(8 * GROUP + 64);
}

template <typename T, int GROUP>
inline vec<T, 2> scale_and_bias(const device uint* group_words, int column) {
  return as_type<vec<T, 2>>(group_words[8 * GROUP + column]);
}

// Returns what `code_at` adds to each code.
template <typename T, int BITS>
inline float code_offset() {
  return BITS > 0 && sizeof(T) == 2 ? 1024.0f : 0.0f;
}

// Returns code i of a run, plus `code_offset`. The code is put into the mantissa of the half 1024, two codes at a time
// where they lie 16 bits apart. In a 16-bit model the 1024 stays, and `bias_without` cancels it. That would cost a
// float32 model some of its precision.
template <typename T, int BITS, int COUNT>
inline float code_at(const thread WeightRun<T, BITS, COUNT>& run, int i) {
  if constexpr (BITS == 0) {
    return float(run.weights[i]);
  } else {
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
}

// Returns the bias for codes to which `offset` has been added.
template <typename T, int BITS, int COUNT>
inline float bias_without(const thread WeightRun<T, BITS, COUNT>& run, float offset) {
  return fma(-offset, run.scale, run.bias);
}
