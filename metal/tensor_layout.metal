// Asks where the elements of a tensor operation's operands lie, for `mlx-spec doctor`. The operation is that of
// matmul_tensor.metal. One SIMD-group runs it.
//
//   coordinates  [32 lanes][40 elements][2]: the column and the row of each element that a lane holds. The 8 of the
//                left operand come first, then the 16 of the right one, and then the 16 of the result.

#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

// kernel(unused) -> (coordinates)
constexpr auto descriptor = mpp::tensor_ops::matmul2d_descriptor(
    16, 32, 16, false, true, true, mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
mpp::tensor_ops::matmul2d<descriptor, metal::execution_simdgroup> multiply;
auto left = multiply.template get_left_input_cooperative_tensor<T, T, float>();
auto right = multiply.template get_right_input_cooperative_tensor<T, T, float>();
auto products = multiply.template get_destination_cooperative_tensor<
    metal::remove_addrspace_t<decltype(left)>, metal::remove_addrspace_t<decltype(right)>, float>();

device int* own = coordinates + 80 * int(thread_index_in_simdgroup);
UNROLL for (int axis = 0; axis < 2; axis++) {
  UNROLL for (ushort i = 0; i < 8; i++) own[2 * i + axis] = int(left.get_multidimensional_index(i)[axis]);
  UNROLL for (ushort i = 0; i < 16; i++) {
    own[2 * (8 + i) + axis] = int(right.get_multidimensional_index(i)[axis]);
    own[2 * (24 + i) + axis] = int(products.get_multidimensional_index(i)[axis]);
  }
}
