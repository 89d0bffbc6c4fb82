// The form of matmul2d with which MLX's attention multiplies probabilities by values. The right operand is not
// transposed, and the left one may have another type.
#pragma once

namespace mpp::tensor_ops {

template <matmul2d_descriptor D, typename Scope>
  requires(!D.transpose_right)
struct matmul2d<D, Scope> {
  static_assert(D.m == 16 && D.n == 32 && D.k == 16 && !D.transpose_left &&
                D.kind == matmul2d_descriptor::mode::multiply_accumulate, "only this form is emulated");

  template <typename A, typename B, typename C>
  cooperative_tensor<A, 8> get_left_input_cooperative_tensor() { return {}; }
  template <typename A, typename B, typename C>
  cooperative_tensor<B, 16> get_right_input_cooperative_tensor() { return {}; }
  template <typename Left, typename Right, typename C>
  cooperative_tensor<C, 16> get_destination_cooperative_tensor() { return {}; }

  // The right operand and the result are two 16x16 fragments each: columns 0 to 15, and then columns 16 to 31.
  template <typename A, typename B>
  UNCHECKED void run(cooperative_tensor<A, 8>& a, cooperative_tensor<B, 16>& b, cooperative_tensor<float, 16>& c,
                     HERE) {
    float own[24];
    for (int i = 0; i < 24; i++) own[i] = i < 8 ? float(a.elements[i]) : float(b.elements[i - 8]);
    const EmulatedSlot* slots = emulator_exchange(own, sizeof own, line);
    int lane = emulator_lane();
    for (int k = 0; k < 16; k++) {
      const float* left = slots[owner(owned_row(lane), k / 4)].values + k % 4;
      const float* right = slots[owner(k % 8, owned_pair(lane))].values + 8 + k / 8 * 4;
      for (int i = 0; i < 16; i++) c.elements[i] += left[i / 4 % 2 * 4] * right[i / 8 * 8 + i % 4];
    }
  }
};

}  // namespace mpp::tensor_ops
