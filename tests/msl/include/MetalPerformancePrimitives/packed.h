// The form of matmul2d that multiplies two tensors in device memory, of which the right one has packed 4-bit integers.
// MLX does not use it. The calls and the layout of the result are those that TensorFold's matmul relies on.
#pragma once

namespace metal {

struct uint4b_format {};
struct tensor_inline {};

template <typename Index, int RANK>
struct dextents {
  Index columns, rows;
  dextents(Index columns, Index rows) : columns(columns), rows(rows) {}
};

template <typename Element>
struct tensor_storage {
  typedef Element type;
};
template <>
struct tensor_storage<device uint4b_format> {
  typedef device uchar type;
};

template <typename T>
inline float tensor_element(device T* data, long index) {
  return float(data[index]);
}
inline float tensor_element(device uchar* data, long index) { return float(data[index / 2] >> (index % 2 * 4) & 15); }

// A slice reaches to the ends of its tensor. Beyond those, the operation takes zeros.
template <typename Element, typename Extents, typename Kind>
struct tensor {
  typename tensor_storage<Element>::type* data;
  Extents extents;
  int first_column = 0, first_row = 0;

  tensor(typename tensor_storage<Element>::type* data, Extents extents) : data(data), extents(extents) {}
  tensor slice(int column, int row) const {
    tensor part = *this;
    part.first_column += column, part.first_row += row;
    return part;
  }
  float at(int column, int row) const {
    column += first_column, row += first_row;
    if (column >= extents.columns || row >= extents.rows) return 0;
    return tensor_element(data, long(row) * extents.columns + column);
  }
};

}  // namespace metal

namespace mpp::tensor_ops {

template <matmul2d_descriptor D, typename Scope>
  requires(D.transpose_right && D.kind == matmul2d_descriptor::mode::multiply)
struct matmul2d<D, Scope> {
  static_assert(D.m == 16 && D.n == 32 && D.k % 32 == 0 && !D.transpose_left, "only this form is emulated");

  template <typename Left, typename Right, typename C>
  cooperative_tensor<C, 16> get_destination_cooperative_tensor() { return {}; }

  template <typename Left, typename Extents>
  void run(Left& a, tensor<device uint4b_format, Extents, tensor_inline>& b, cooperative_tensor<float, 16>& c, HERE) {
    deposit(0, line);  // All lanes must take part.
    int lane = emulator_lane();
    for (float& element : c.elements) element = 0;
    for (int k = 0; k < D.k; k++) {
      float left[2] = {a.at(k, owned_row(lane)), a.at(k, owned_row(lane) + 8)};
      for (int n = 0; n < 8; n++) {
        float code = b.at(k, n / 4 * 16 + 4 * owned_pair(lane) + n % 4);
        for (int m = 0; m < 2; m++) c.elements[n / 4 * 8 + m * 4 + n % 4] += left[m] * code;
      }
    }
  }
};

}  // namespace mpp::tensor_ops
