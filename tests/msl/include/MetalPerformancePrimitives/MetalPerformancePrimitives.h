// The form of Metal 4's matmul2d that MLX's matmuls use: 16x32x16, with every operand in registers.
#pragma once

namespace mpp::tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };
  int m, n, k;
  bool transpose_left, transpose_right, relaxed_precision;
  mode kind;
};

template <typename T, int SIZE>
struct cooperative_tensor {
  T elements[SIZE];
  cooperative_tensor() {
    for (T& element : elements) element = T(__builtin_nanf(""));
  }
  T& operator[](short index) { return elements[index]; }
};

template <matmul2d_descriptor D, typename Scope>
struct matmul2d {
  static_assert(D.m == 16 && D.n == 32 && D.k == 16 && !D.transpose_left && D.transpose_right &&
                D.kind == matmul2d_descriptor::mode::multiply_accumulate, "only this form is emulated");

  template <typename A, typename B, typename C>
  cooperative_tensor<A, 8> get_left_input_cooperative_tensor() { return {}; }
  template <typename A, typename B, typename C>
  cooperative_tensor<B, 16> get_right_input_cooperative_tensor() { return {}; }
  template <typename Left, typename Right, typename C>
  cooperative_tensor<C, 16> get_destination_cooperative_tensor() { return {}; }

  // Element i of a 16x16 fragment is at row owned_row + 8 * (i / 4), column 4 * owned_pair + i % 4.
  template <typename T>
  UNCHECKED void run(cooperative_tensor<T, 8>& a, cooperative_tensor<T, 16>& b, cooperative_tensor<float, 16>& c,
                     HERE) {
    float own[24];
    for (int i = 0; i < 24; i++) own[i] = float(i < 8 ? a.elements[i] : b.elements[i - 8]);
    const EmulatedSlot* slots = emulator_exchange(own, sizeof own, line);
    int lane = emulator_lane();
    for (int i = 0; i < 16; i++) {
      int n = i / 8 * 16 + 4 * owned_pair(lane) + i % 4;
      float sum = 0;
      for (int quarter = 0; quarter < 4; quarter++) {
        const float* left = slots[owner(owned_row(lane), quarter)].values + i / 4 % 2 * 4;
        const float* right = slots[owner(n % 8, quarter)].values + 8 + n / 8 * 4;
        sum += left[0] * right[0] + left[1] * right[1] + left[2] * right[2] + left[3] * right[3];
      }
      c.elements[i] += sum;
    }
  }
};

}  // namespace mpp::tensor_ops

#include "untransposed.h"
#include "packed.h"
