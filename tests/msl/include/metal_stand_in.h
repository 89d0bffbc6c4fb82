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
int emulator_lane();
void emulator_barrier(int flags, bool whole_threadgroup, int line);
void emulator_atomic(const void* address, int kind);
float expf(float), logf(float), sinf(float), cosf(float), sqrtf(float);
}

namespace metal {

template <typename T, int N>
using vec = T __attribute__((ext_vector_type(N)));
typedef vec<float, 2> float2;
typedef vec<float, 4> float4;
typedef vec<uint, 3> uint3;
typedef vec<uint, 4> uint4;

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

namespace precise {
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

template <typename T>
UNCHECKED T simd_shuffle_xor(T value, ushort mask, HERE) {
  return *(const T*)(deposit(value, line) + (emulator_lane() ^ mask));
}

// Lane layouts are undocumented. These are the ones that MLX's own kernels rely on.
constexpr int owned_row(int lane) { return (lane / 4 & 4) + lane / 2 % 4; }
constexpr int owned_pair(int lane) { return (lane / 4 & 2) + lane % 2; }
constexpr int owner(int row, int pair) { return row / 4 * 16 + pair / 2 * 8 + row % 4 * 2 + pair % 2; }

template <typename T, int ROWS, int COLUMNS>
struct simdgroup_matrix {
  vec<T, 2> elements = T(__builtin_nanf(""));
  vec<T, 2>& thread_elements() { return elements; }
};

typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;

UNCHECKED inline void simdgroup_multiply_accumulate(simdgroup_float8x8& d, simdgroup_float8x8 a, simdgroup_float8x8 b,
                                                    simdgroup_float8x8 c, HERE) {
  float own[4] = {a.elements[0], a.elements[1], b.elements[0], b.elements[1]};
  const EmulatedSlot* slots = emulator_exchange(own, sizeof own, line);
  int lane = emulator_lane(), row = owned_row(lane), pair = owned_pair(lane);
#pragma clang loop unroll(full)
  for (int k = 0; k < 8; k++)
    for (int e = 0; e < 2; e++)
      c.elements[e] += slots[owner(row, k / 2)].values[k % 2] * slots[owner(k, pair)].values[2 + e];
  d = c;
}

struct execution_simdgroup {};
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
