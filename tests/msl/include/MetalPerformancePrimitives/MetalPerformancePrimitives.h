// Metal 4's matmul2d, in two forms. In one, every operand is in registers, as in MLX's own kernels. In the other, the
// two inputs are tensors in device memory.
#pragma once

#include "tensor.h"

namespace mpp::tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };
  int m, n, k;
  bool transpose_left, transpose_right, relaxed_precision;
  mode kind;
};

}  // namespace mpp::tensor_ops

#include "rules.h"

namespace mpp::tensor_ops {

struct element_index {
  int column, row;
  int operator[](int axis) const { return axis == 0 ? column : row; }
};

// The layout on which MLX relies. A 16x16 fragment has eight elements in each lane, and further fragments lie to the
// right of it or below it.
template <bool GROWS_DOWN>
struct fragment_layout {
  static element_index index(int i) {
    const int lane = emulator_lane(), fragment = 16 * (i / 8);
    return {4 * owned_pair(lane) + i % 4 + (GROWS_DOWN ? 0 : fragment),
            owned_row(lane) + i / 4 % 2 * 8 + (GROWS_DOWN ? fragment : 0)};
  }
};

// Apple promises no layout for any other result. This one is unlike MLX's, so a kernel that does not ask for it fails.
template <int ROWS, int COLUMNS, int SIZE>
struct scattered_layout {
  static constexpr int OWN_ROWS = SIZE / 4, ACROSS = COLUMNS / 4;
  static element_index index(int i) {
    const int t = emulator_thread() ^ 21;
    return {t % ACROSS + ACROSS * (3 - i % 4), t / ACROSS + ROWS / OWN_ROWS * (i / 4)};
  }
};

// `Left` and `Right` are the types that the operation's inputs were declared to have.
template <typename T, int SIZE, typename Layout, typename Left, typename Right>
struct cooperative_tensor {
  typedef T Value;
  T elements[SIZE];
  cooperative_tensor() {
    for (T& element : elements) element = T(__builtin_nanf(""));
  }
  cooperative_tensor(const cooperative_tensor&) = delete;  // Apple's copy constructor does not compile.
  T& operator[](short index) { return elements[index]; }
  element_index get_multidimensional_index(ushort i) const { return Layout::index(i); }
};

template <matmul2d_descriptor D, typename Scope>
struct matmul2d {
  static constexpr int SIZE = D.m * D.n / (32 * Scope::SIMD_GROUPS);
  static constexpr bool ACCUMULATES = D.kind == matmul2d_descriptor::mode::multiply_accumulate;
  static_assert(!D.transpose_left, "this form is not emulated");

  matmul2d() { check_sizes<D>(); }

  template <typename A, typename B, typename C>
  cooperative_tensor<A, 8, fragment_layout<false>, A, B> get_left_input_cooperative_tensor() const {
    check_cooperative_inputs<D, Scope>(), check_types<A, B, C>();
    return {};
  }
  template <typename A, typename B, typename C>
  cooperative_tensor<B, 16, fragment_layout<D.transpose_right>, A, B> get_right_input_cooperative_tensor() const {
    check_cooperative_inputs<D, Scope>(), check_types<A, B, C>();
    return {};
  }
  template <typename Left, typename Right, typename C>
  auto get_destination_cooperative_tensor() const {
    typedef typename Left::Value A;
    typedef typename Right::Value B;
    check_types<A, B, C>();
    if constexpr (requires { Left::IS_PACKED; })
      return cooperative_tensor<C, SIZE, scattered_layout<D.m, D.n, SIZE>, A, B>();
    else
      return cooperative_tensor<C, SIZE, fragment_layout<false>, A, B>();
  }

  // All three operands must have been declared with the same types of inputs.
  template <typename A, typename B, typename RightLayout>
  UNCHECKED void run(cooperative_tensor<A, 8, fragment_layout<false>, A, B>& a,
                     cooperative_tensor<B, 16, RightLayout, A, B>& b,
                     cooperative_tensor<float, 16, fragment_layout<false>, A, B>& c, HERE) const {
    static_assert(D.m == 16 && D.n == 32 && D.k == 16 && ACCUMULATES, "this form is not emulated");
    emulator_count_tensor(SIZE * D.k);
    float own[24];
    for (int i = 0; i < 24; i++) own[i] = i < 8 ? float(a.elements[i]) : float(b.elements[i - 8]);
    const EmulatedSlot* slots = emulator_exchange(own, sizeof own, line);
    const int lane = emulator_lane();
    for (int i = 0; i < 16; i++) {
      const int n = i / 8 * 16 + 4 * owned_pair(lane) + i % 4;
      float sum = 0;
      for (int quarter = 0; quarter < 4; quarter++) {
        const float* left = slots[owner(owned_row(lane), quarter)].values + i / 4 % 2 * 4;
        for (int j = 0; j < 4; j++) {
          const int k = 4 * quarter + j;
          sum += left[j] * (D.transpose_right ? slots[owner(n % 8, quarter)].values[8 + n / 8 * 4 + j]
                                              : slots[owner(k % 8, owned_pair(lane))].values[8 + k / 8 * 4 + i / 8 * 8 + i % 4]);
        }
      }
      c.elements[i] += sum;
    }
  }

  template <typename Left, typename Right, typename Layout>
    requires(Left::columns == D.k && Left::rows == D.m && Right::columns == D.k && Right::rows == D.n)
  __attribute__((noinline)) void run(
      Left& a, Right& b, cooperative_tensor<float, SIZE, Layout, typename Left::Value, typename Right::Value>& c,
      HERE) const {
    static_assert(D.transpose_right && !ACCUMULATES, "this form is not emulated");
    check_scope<Scope>(line);
    emulator_count_tensor(SIZE * D.k);
    float left[SIZE / 4][D.k], right[4][D.k];
    for (int i = 0; i < SIZE / 4; i++) a.read_row(Layout::index(4 * i).row, left[i]);
    for (int i = 0; i < 4; i++) b.read_row(Layout::index(i).column, right[i]);
    multiply_rows(left, right, c.elements);
  }

  UNCHECKED static void multiply_rows(const float (*left)[D.k], const float (*right)[D.k], float* products) {
    for (int i = 0; i < SIZE; i++) products[i] = 0;
    for (int k = 0; k < D.k; k++)
      for (int i = 0; i < SIZE; i++) products[i] += left[i / 4][k] * right[i % 4][k];
  }
};

}  // namespace mpp::tensor_ops
