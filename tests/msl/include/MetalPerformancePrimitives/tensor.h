// Tensors in device memory, in the forms that working Metal code is known to use.
#pragma once

namespace metal {

struct uint4b_format {};
struct int4b_format {};
struct tensor_inline {};

template <typename Index, int RANK>
struct dextents {
  Index columns, rows;
  dextents(Index columns, Index rows) : columns(columns), rows(rows) {}
};

// `Value` is the element without its address space, and `Stored` is what a pointer to the tensor points to.
template <typename Element>
struct tensor_element {
  typedef Element Value, Stored;
};
template <typename T>
struct tensor_element<__attribute__((address_space(1))) T> {  // `device`, in the compilation that checks address spaces
  typedef T Value;
  typedef device T Stored;
};
template <>
struct tensor_element<device uint4b_format> {
  typedef uint4b_format Value;
  typedef device uchar Stored;
};

// A slice of a static size. An operation does not check its edges, so it must lie inside its tensor.
template <typename Element, int COLUMNS, int ROWS>
struct tensor_slice {
  typedef typename tensor_element<Element>::Value Value;
  static constexpr bool IS_PACKED = is_same_v<Value, uint4b_format>;
  static constexpr int columns = COLUMNS, rows = ROWS;
  typename tensor_element<Element>::Stored* data;
  long first, stride;  // in elements

  // The row is copied in one access, which is checked, and is then unpacked without checks.
  void read_row(int row, float* to) const {
    const long start = first + row * stride;
    alignas(16) uchar bytes[IS_PACKED ? COLUMNS / 2 : COLUMNS * sizeof(Value)];
    __builtin_memcpy(bytes, (const void*)size_t(data + (IS_PACKED ? start / 2 : start)), sizeof bytes);
    unpack(bytes, to);
  }
  UNCHECKED static void unpack(const uchar* bytes, float* to) {
    for (int k = 0; k < COLUMNS; k++) {
      if constexpr (IS_PACKED) to[k] = float(bytes[k / 2] >> (k % 2 * 4) & 15);
      else to[k] = float(((const Value*)bytes)[k]);
    }
  }
};

template <typename Element, typename Extents, typename Kind>
struct tensor {
  typename tensor_element<Element>::Stored* data;
  Extents extents;

  tensor(typename tensor_element<Element>::Stored* data, Extents extents) : data(data), extents(extents) {}

  template <int COLUMNS, int ROWS>
  tensor_slice<Element, COLUMNS, ROWS> slice(int column, int row) const {
    if (column < 0 || row < 0 || column + COLUMNS > extents.columns || row + ROWS > extents.rows)
      emulator_fault("a static slice reaches beyond its tensor");
    return {data, long(row) * extents.columns + column, extents.columns};
  }
};

}  // namespace metal
