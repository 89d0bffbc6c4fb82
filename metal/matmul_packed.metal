// The 4-bit matmul for an M5 with macOS 26.4 or later, whose tensor operations read packed codes from device memory.
// One operation multiplies by the raw codes of one quantization group. The group's scale is applied to that product,
// and its bias to the sum of the group's inputs. The product has the layout that matmul_tensor.metal describes.
//
// ROWS is 16 or 32, and no step comes before the matmul. A SIMD-group's 32 columns must be consecutive rows of the
// matrix. ROWS times the number of groups must not exceed the number of the tile's partial sums.
// uses matmul_inputs.metal
// uses matmul_weights.metal
// uses matmul.metal

#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

// kernel(x, words, scales, biases, norm_weight, norm_bias, eps, signs, layer_bias, residual) -> (out)
typedef MatmulTile<T, STEPS, ROWS, STRIPS> Tile;
const MatmulInputs<T> inputs = {x, norm_weight, norm_bias, signs, eps, x_shape[0], x_shape[1]};
const MatmulOutputs<T, OUT> outputs = {signs + inputs.size, layer_bias, residual, out, words_shape[0]};
threadgroup float4 memory[Tile::BYTES / 16];
threadgroup float squares[32];
Tile tile;
start_tile(tile, inputs, memory, squares, threadgroup_position_in_grid, int(thread_index_in_threadgroup));

// Until the products are done, the memory of the partial sums holds the sums of the inputs, as [groups][ROWS].
const int groups = inputs.size / GROUP;
threadgroup float* input_sums = tile.sums;
for (int at = tile.t; at < groups * ROWS; at += 256) {
  float sum = 0.0f;
  UNROLL for (int k = 0; k < GROUP; k += 32) {
    float values[32];
    load_inputs<32>(tile, at % ROWS, at / ROWS * GROUP + k, values);
    UNROLL for (int i = 0; i < 32; i++) sum += values[i];
  }
  input_sums[at] = sum;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// A tensor's extents and offsets are in the order columns, rows. The operation reads nothing beyond the extents.
typedef dextents<int32_t, 2> Extents;
const int first_x_row = tile.first_row + tile.own_row;
const int first_weight_row = weight_row<32>(tile, tile.own_column, outputs.size);
tensor<device T, Extents, tensor_inline> activations((device T*)x + first_x_row * inputs.size,
                                                     Extents(inputs.size, inputs.rows - first_x_row));
tensor<device uint4b_format, Extents, tensor_inline> codes(
    (device uchar*)words + size_t(first_weight_row) * size_t(inputs.size / 2), Extents(inputs.size, 32));
constexpr auto descriptor = mpp::tensor_ops::matmul2d_descriptor(
    16, 32, GROUP, false, true, false, mpp::tensor_ops::matmul2d_descriptor::mode::multiply);
mpp::tensor_ops::matmul2d<descriptor, metal::execution_simdgroup> multiply;

const int lane = tile.t % 32;
const int r = matrix_row(lane);
const int quarter = matrix_column(lane) / 2;
float totals[16];
UNROLL for (short i = 0; i < 16; i++) totals[i] = 0.0f;

const int end = groups * (tile.slice + 1) / Tile::SLICES;
for (int group = groups * tile.slice / Tile::SLICES; group < end; group++) {
  // A lane loads the scale and the bias of the column with its own number, and the lanes then exchange them.
  const uint row = uint(first_weight_row + lane);
  const float own_scale = float(scales[row * uint(groups) + uint(group)]);
  const float own_bias = group_bias<BITS>(biases, row, uint(group), uint(groups), own_scale);
  auto left = activations.slice(group * GROUP, 0);
  auto right = codes.slice(group * GROUP, 0);
  auto products = multiply.template get_destination_cooperative_tensor<
      metal::remove_addrspace_t<decltype(left)>, metal::remove_addrspace_t<decltype(right)>, float>();
  multiply.run(left, right, products);
  float row_sums[2];
  UNROLL for (int m = 0; m < 2; m++) row_sums[m] = input_sums[group * ROWS + tile.own_row + 8 * m + r];
  UNROLL for (short n = 0; n < 8; n++) {
    const ushort column = ushort(16 * (n / 4) + 4 * quarter + n % 4);
    const float scale = simd_shuffle(own_scale, column);
    const float bias = simd_shuffle(own_bias, column);
    UNROLL for (short m = 0; m < 2; m++) {
      const short i = short(8 * (n / 4) + 4 * m + n % 4);
      totals[i] = fma(scale, products[i], fma(bias, row_sums[m], totals[i]));
    }
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

UNROLL for (short i = 0; i < 16; i++)
  *own_sum(tile, 8 * (i / 4 % 2) + r, 16 * (i / 8) + 4 * quarter + i % 4) = totals[i];
finish_tile(tile, outputs);
