// Looks up rows of a quantized table, for which MLX needs three gathers and a dequantization. One thread handles one
// value.
//
//   words, scales, biases  the table, in MLX's affine format of 4 or 8 BITS
//   ids                    [rows]
//   values                 [rows][size]

// kernel(words, scales, biases, ids) -> (values)
constexpr int CODES = 32 / BITS;  // in one word
const int column = thread_position_in_grid.x, row = thread_position_in_grid.y, size = words_shape[1] * CODES;
const size_t at = size_t(ids[row]) * size_t(size) + size_t(column);
const uint code = (words[at / CODES] >> (BITS * (column % CODES))) & ((1u << BITS) - 1u);
values[row * size + column] = T(float(code) * float(scales[at / GROUP]) + float(biases[at / GROUP]));
