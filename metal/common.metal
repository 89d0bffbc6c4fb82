// Put before every kernel. The dialect is plain on purpose: tests/msl/ runs it on a CPU.

#define UNROLL _Pragma("clang loop unroll(full)")

inline float logistic(float x) { return 1.0f / (1.0f + exp(-x)); }

// Four neighbours in one load. `from` must be a multiple of four values into its array.
template <typename T>
inline void load4(const device T* from, thread float* to) {
  vec<T, 4> values = *(const device vec<T, 4>*)from;
  UNROLL for (int i = 0; i < 4; i++) to[i] = float(values[i]);
}

// In an 8x8 SIMD-group matrix, a lane owns this row at this column and the next.
inline int matrix_row(int lane) { return 4 * (lane >> 4) + ((lane >> 1) & 3); }
inline int matrix_column(int lane) { return 4 * ((lane >> 3) & 1) + 2 * (lane & 1); }

inline simdgroup_matrix<float, 8, 8> matrix_of(float first, float second) {
  simdgroup_matrix<float, 8, 8> result;
  result.thread_elements()[0] = first;
  result.thread_elements()[1] = second;
  return result;
}

// An integer that is ordered as the float is.
inline uint ordered_bits(float x) {
  uint bits = as_type<uint>(x);
  return (bits >> 31) != 0u ? ~bits : bits | 0x80000000u;
}

// The order of top-k: by value, and then by the lower index.
inline bool ranks_before(uint key, int index, uint other_key, int other_index) {
  return key > other_key || (key == other_key && index < other_index);
}

inline uint scramble(uint x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// The same noise as gumbel() in kernels/sampling.py.
inline float gumbel_noise(uint token, uint first_key, uint second_key) {
  uint bits = scramble(scramble(token + first_key) ^ second_key);
  float u = min((float(bits >> 1) + 0.5f) / 2147483648.0f, 0.99999994f);
  float series = u * (1.0f + u * (0.5f + u * (0.33333334f + u * (0.25f + u * 0.2f))));
  return -precise::log(u < 0.05f ? series : -precise::log(1.0f - u));
}

// The Hadamard transform of the 32 values that a SIMD-group's lanes hold.
inline float hadamard32(float x, int lane) {
  UNROLL for (int bit = 1; bit < 32; bit *= 2) x = simd_shuffle_xor(x, ushort(bit)) + ((lane & bit) != 0 ? -x : x);
  return x * 0.17677670f;
}
