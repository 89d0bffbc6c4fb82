// Helpers that are put before every kernel. The kernels use only a small part of Metal on purpose, because the
// emulator in tests/msl/ also compiles them as C++ and runs them on a CPU.

#define UNROLL _Pragma("clang loop unroll(full)")

inline float logistic(float x) { return 1.0f / (1.0f + exp(-x)); }

// Reads four consecutive values in one load. The offset of `from` in its array must be a multiple of four.
template <typename T>
inline void load4(const device T* from, thread float* to) {
  vec<T, 4> values = *(const device vec<T, 4>*)from;
  UNROLL for (int i = 0; i < 4; i++) to[i] = float(values[i]);
}

// Each lane holds two elements of an 8x8 SIMD-group matrix: those in this row, at this column and the next.
inline int matrix_row(int lane) { return 4 * (lane >> 4) + ((lane >> 1) & 3); }
inline int matrix_column(int lane) { return 4 * ((lane >> 3) & 1) + 2 * (lane & 1); }

inline simdgroup_matrix<float, 8, 8> matrix_of(float first, float second) {
  simdgroup_matrix<float, 8, 8> result;
  result.thread_elements()[0] = first;
  result.thread_elements()[1] = second;
  return result;
}

// Maps floats to unsigned integers that sort in the same order.
inline uint ordered_bits(float x) {
  uint bits = as_type<uint>(x);
  return (bits >> 31) != 0u ? ~bits : bits | 0x80000000u;
}

// The order of top-k: the larger key comes first, and at a tie the lower index does.
inline bool ranks_before(uint key, int index, uint other_key, int other_index) {
  return key > other_key || (key == other_key && index < other_index);
}

// An integer hash.
inline uint scramble(uint x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// Gumbel noise for one token. It must stay the same as that of gumbel() in kernels/sampling.py.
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
