// Just enough of Metal's standard library, and of MLX's preamble, to compile a kernel as C++.
// Add a function only in a form that working Metal code is known to use.
#pragma once

typedef __SIZE_TYPE__ size_t;
typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef _Float16 half, float16_t;
typedef __bf16 bfloat, bfloat16_t;

#define INFINITY __builtin_inff()
// Turns off the access checks, which are meant for the kernel and not for this header.
#define UNCHECKED __attribute__((no_sanitize("kernel-address"), noinline))
#define HERE int line = __builtin_LINE()

struct EmulatedSlot {
  float values[24];
};

extern "C" {
// Every lane deposits a value. Returns all 32 slots, once all lanes have come to the same line.
const EmulatedSlot* emulator_exchange(const void* value, int size, int line);
int emulator_lane(), emulator_thread(), emulator_threads();
void emulator_count_tensor(int products);
void emulator_fault(const char* what);
void emulator_barrier(int flags, bool whole_threadgroup, int line);
void emulator_atomic(const void* address, int kind);
float expf(float), exp2f(float), logf(float), sinf(float), cosf(float), sqrtf(float), fmaf(float, float, float);
}

namespace metal {

template <typename A, typename B>
constexpr bool is_same_v = __is_same(A, B);

template <typename T, int N>
using vec = T __attribute__((ext_vector_type(N)));
// Metal's constructors of several arguments, such as float2(a, b), do not exist in C++. Write float2{a, b}.
#define VECTORS(T)        \
  typedef vec<T, 2> T##2; \
  typedef vec<T, 4> T##4;
VECTORS(float) VECTORS(half) VECTORS(int) VECTORS(uint) VECTORS(short) VECTORS(ushort) VECTORS(uchar)
typedef vec<uint, 3> uint3;

// One overload for each type, so that mixed arguments are ambiguous, as they are in Metal.
#define ORDERED(T)                                   \
  inline T min(T a, T b) { return b < a ? b : a; }   \
  inline T max(T a, T b) { return b > a ? b : a; }
ORDERED(int) ORDERED(uint) ORDERED(half)
inline float min(float a, float b) { return b < a || a != a ? b : a; }
inline float max(float a, float b) { return b > a || a != a ? b : a; }
inline int abs(int x) { return x < 0 ? -x : x; }
inline float abs(float x) { return __builtin_fabsf(x); }
inline float exp(float x) { return expf(x); }
inline float exp2(float x) { return exp2f(x); }
inline float log(float x) { return logf(x); }
inline float sqrt(float x) { return sqrtf(x); }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float dot(float4 a, float4 b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]; }
inline uint popcount(uint x) { return __builtin_popcount(x); }
inline uint clz(uint x) { return x == 0 ? 32 : __builtin_clz(x); }
inline uint ctz(uint x) { return x == 0 ? 32 : __builtin_ctz(x); }

namespace fast {
inline float exp(float x) { return expf(x); }
inline float exp2(float x) { return exp2f(x); }
}  // namespace fast

namespace precise {
inline float exp(float x) { return expf(x); }
inline float sqrt(float x) { return sqrtf(x); }
inline float log(float x) { return logf(x); }
inline float sin(float x) { return sinf(x); }
inline float cos(float x) { return cosf(x); }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
}  // namespace precise

template <typename To, typename From>
inline To as_type(From value) { return __builtin_bit_cast(To, value); }

enum class mem_flags { mem_none = 0, mem_threadgroup = 1, mem_device = 2 };
inline void threadgroup_barrier(mem_flags flags, HERE) { emulator_barrier(int(flags), true, line); }
inline void simdgroup_barrier(mem_flags flags, HERE) { emulator_barrier(int(flags), false, line); }

template <typename T>
UNCHECKED const EmulatedSlot* deposit(T value, int line) {
  static_assert(sizeof(T) <= 4, "SIMD operations take no 64-bit values");
  return emulator_exchange(&value, sizeof value, line);
}

#define REDUCTION(name, combined)                         \
  template <typename T>                                   \
  UNCHECKED T name(T value, HERE) {                       \
    const EmulatedSlot* slots = deposit(value, line);     \
    T a = *(const T*)slots;                               \
    for (int lane = 1; lane < 32; lane++) {               \
      T b = *(const T*)(slots + lane);                    \
      a = combined;                                       \
    }                                                     \
    return a;                                             \
  }
REDUCTION(simd_sum, a + b)
REDUCTION(simd_max, max(a, b))
REDUCTION(simd_min, min(a, b))
REDUCTION(simd_any, a || b)
REDUCTION(simd_all, a && b)

template <typename T>
UNCHECKED T simd_shuffle_xor(T value, ushort mask, HERE) {
  return *(const T*)(deposit(value, line) + (emulator_lane() ^ mask));
}

// On a GPU, a lane outside the SIMD-group gives an undefined value. Here, the index check reports it.
template <typename T>
UNCHECKED T simd_shuffle(T value, ushort lane, HERE) {
  const EmulatedSlot(&slots)[32] = *(const EmulatedSlot(*)[32])deposit(value, line);
  return *(const T*)slots[lane].values;
}

template <typename T>
UNCHECKED T simd_broadcast(T value, ushort lane, HERE) {
  return simd_shuffle(value, lane, line);
}

template <typename T>
UNCHECKED T simd_broadcast_first(T value, HERE) {
  return simd_shuffle(value, 0, line);
}

// A lane that has no source keeps its own value.
template <typename T>
UNCHECKED T simd_shuffle_down(T value, ushort delta, HERE) {
  int lane = emulator_lane();
  return simd_shuffle(value, lane + delta < 32 ? lane + delta : lane, line);
}

template <typename T>
UNCHECKED T simd_shuffle_up(T value, ushort delta, HERE) {
  int lane = emulator_lane();
  return simd_shuffle(value, lane >= delta ? lane - delta : lane, line);
}

template <typename T>
UNCHECKED T simd_prefix_exclusive_sum(T value, HERE) {
  const EmulatedSlot* slots = deposit(value, line);
  T sum = 0;
  for (int lane = 0; lane < emulator_lane(); lane++) sum += *(const T*)(slots + lane);
  return sum;
}

template <typename T>
UNCHECKED T simd_prefix_inclusive_sum(T value, HERE) {
  return simd_prefix_exclusive_sum(value, line) + value;
}

// Lane layouts are undocumented. These are the ones that MLX's own kernels rely on.
constexpr int owned_row(int lane) { return (lane / 4 & 4) + lane / 2 % 4; }
constexpr int owned_pair(int lane) { return (lane / 4 & 2) + lane % 2; }
constexpr int owner(int row, int pair) { return row / 4 * 16 + pair / 2 * 8 + row % 4 * 2 + pair % 2; }

template <typename T, int ROWS, int COLUMNS>
struct simdgroup_matrix {
  static_assert(ROWS == 8 && COLUMNS == 8, "a SIMD-group matrix is 8x8");
  static_assert(is_same_v<T, float> || is_same_v<T, half> || is_same_v<T, bfloat>, "a SIMD-group matrix holds floats");
  vec<T, 2> elements = T(__builtin_nanf(""));
  vec<T, 2>& thread_elements() { return elements; }
};

typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;

template <typename T>
UNCHECKED void simdgroup_multiply_accumulate(simdgroup_float8x8& d, simdgroup_matrix<T, 8, 8> a,
                                             simdgroup_matrix<T, 8, 8> b, simdgroup_float8x8 c, HERE) {
  float own[4] = {float(a.elements[0]), float(a.elements[1]), float(b.elements[0]), float(b.elements[1])};
  const EmulatedSlot* slots = emulator_exchange(own, sizeof own, line);
  int lane = emulator_lane(), row = owned_row(lane), pair = owned_pair(lane);
#pragma clang loop unroll(full)
  for (int k = 0; k < 8; k++)
    for (int e = 0; e < 2; e++)
      c.elements[e] += slots[owner(row, k / 2)].values[k % 2] * slots[owner(k, pair)].values[2 + e];
  d = c;
}

template <int N>
struct execution_simdgroups {
  static constexpr int SIMD_GROUPS = N;
};
typedef execution_simdgroups<1> execution_simdgroup;
template <typename T>
using remove_addrspace_t = T;

enum class atomic_uint : uint {};
enum memory_order { memory_order_relaxed };
enum { ATOMIC_LOAD, ATOMIC_STORE, ATOMIC_UPDATE };

UNCHECKED inline uint atomic_load_explicit(threadgroup atomic_uint* at, memory_order) {
  emulator_atomic((const void*)size_t(at), ATOMIC_LOAD);
  return uint(*at);
}
UNCHECKED inline void atomic_store_explicit(threadgroup atomic_uint* at, uint value, memory_order) {
  emulator_atomic((const void*)size_t(at), ATOMIC_STORE);
  *at = atomic_uint(value);
}
UNCHECKED inline uint atomic_fetch_add_explicit(threadgroup atomic_uint* at, uint value, memory_order) {
  emulator_atomic((const void*)size_t(at), ATOMIC_UPDATE);
  *at = atomic_uint(uint(*at) + value);
  return uint(*at) - value;
}

}  // namespace metal

using namespace metal;
