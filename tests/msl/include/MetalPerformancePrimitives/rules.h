// What Apple's headers demand of a matmul2d, as assertions. The types are from the table in MPPTensorOpsMatMul2d.h of
// the macOS 26.5 SDK. The other rules are those that its implementation header asserts.
#pragma once

namespace mpp::tensor_ops {

template <typename T, typename... Allowed>
constexpr bool is_one_of = (is_same_v<T, Allowed> || ...);

// Only the combinations with a float result are listed, since our kernels use no others. A const type is in none.
template <typename Left, typename Right, typename Result>
constexpr void check_types() {
  constexpr bool is_plain =
      is_one_of<Left, half, bfloat, float> && is_one_of<Right, half, bfloat, float, int8_t, uint8_t>;
  constexpr bool is_packed = is_one_of<Left, half, bfloat> && is_one_of<Right, uint4b_format, int4b_format>;
  static_assert(is_same_v<Result, float> && (is_plain || is_packed), "matmul2d does not take these types");
}

template <matmul2d_descriptor D>
constexpr void check_sizes() {
  static_assert(D.m % 8 == 0 && D.n % 8 == 0, "M and N must be multiples of 8");
  static_assert(D.m % 16 == 0 || D.n % 16 == 0, "M or N must be a multiple of 16");
  static_assert(D.k % 16 == 0, "K must be a multiple of 16");
}

template <matmul2d_descriptor D, typename Scope>
constexpr void check_cooperative_inputs() {
  static_assert(Scope::SIMD_GROUPS == 1, "a cooperative input needs a scope of one SIMD-group");
  static_assert((D.m == 16 || D.m == 32) && (D.n == 16 || D.n == 32) && (D.k == 16 || D.k == 32),
                "with two cooperative inputs, M, N and K must be 16 or 32");
  static_assert(D.m == 32 || D.n == 32 || D.k == 32, "with two cooperative inputs, one of M, N and K must be 32");
}

// A scope of several SIMD-groups must be the whole threadgroup. Anything else is undefined behavior.
template <typename Scope>
inline void check_scope(int line) {
  if (Scope::SIMD_GROUPS == 1) {
    deposit(0, line);  // All lanes must take part.
    return;
  }
  if (emulator_threads() != 32 * Scope::SIMD_GROUPS) emulator_fault("the operation's scope is not the threadgroup");
  emulator_barrier(0, true, line);
}

}  // namespace mpp::tensor_ops
