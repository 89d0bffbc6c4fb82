// The matmul for one row, in a single dispatch. It takes `x` as it is, and applies an RMS norm itself: the weight to
// the inputs, and the root mean square to the products. With TILED, `words` is a matrix in tiles.
//
// A threadgroup of 256 threads has 32 columns and 32 slices. A thread takes four columns, and every 32nd run of 32
// inputs. It multiplies by the raw codes, and applies the scale and the bias once for each run.
// uses matmul_steps.metal
// uses matmul_weights.metal
// uses matmul.metal

// Does what `load_run` does, for a matrix in tiles.
template <int GROUP, typename T, typename OUT>
inline void load_tiled_run(const device uint* tiles, const thread MatmulOutputs<T, OUT>& outputs, int row, int k,
                           int inputs, thread WeightRun<T, 4, 32>& run) {
  const int width = output_width(outputs);
  const bool is_up = row >= width;
  const int output = is_up ? row - width : row;
  const int tile = is_gated(outputs) ? output / 32 : output / 64;
  const int column = is_gated(outputs) ? output % 32 + (is_up ? 32 : 0) : output % 64;
  const device uint* words = tile_group<GROUP>(tiles, tile, k / GROUP, inputs / GROUP);
  load_words<4>(words + (column * GROUP + k % GROUP) / 8, run.words);
  const vec<T, 2> pair = scale_and_bias<T, GROUP>(words, column);
  run.scale = float(pair[0]);
  run.bias = float(pair[1]);
}

// kernel(x, norm_weight, eps, words, scales, biases, layer_bias, residual, sizes) -> (out)
const MatmulOutputs<T, OUT> outputs = {x, layer_bias, residual, out, sizes[0], sizes[1], sizes[2], sizes[3]};
threadgroup float sums[32 * 32];
threadgroup float squares[32];

const uint3 position = threadgroup_position_in_grid;
const int t = thread_index_in_threadgroup;
const int inputs = x_shape[1];
const bool is_normed = (outputs.steps & STEP_NORM) != 0;
// Neighboring lanes read neighboring memory. That is the next column in a tile, and the next run in MLX's layout.
const int first_column = TILED ? t % 8 : t / 32;
const int slice = TILED ? t / 8 : t % 32;

int weight_rows[4];
float totals[4];
UNROLL for (int n = 0; n < 4; n++) {
  weight_rows[n] = weight_row<32>(outputs, int(position.y), first_column + 8 * n);
  totals[n] = 0.0f;
}

float sum_of_squares = 0.0f;
for (int k = 32 * slice; k < inputs; k += 32 * 32) {
  WeightRun<T, BITS, 32> runs[4];
  UNROLL for (int n = 0; n < 4; n++) {
    if constexpr (TILED) {
      load_tiled_run<GROUP>(words, outputs, weight_rows[n], k, inputs, runs[n]);
    } else {
      load_run<GROUP>(words, scales, biases, weight_rows[n], k, inputs, runs[n]);
    }
  }
  float values[32];
  load_values<32>(x + k, values);
  if (is_normed) {
    T weights[32];
    load_values<32>(norm_weight + k, weights);
    UNROLL for (int i = 0; i < 32; i++) {
      sum_of_squares = fma(values[i], values[i], sum_of_squares);
      values[i] *= float(weights[i]);
    }
  }
  float input_sum = 0.0f;
  UNROLL for (int i = 0; i < 32; i++) input_sum += values[i];
  UNROLL for (int n = 0; n < 4; n++) {
    float product = 0.0f;
    UNROLL for (int i = 0; i < 32; i++) product = fma(code_at(runs[n], i), values[i], product);
    totals[n] += fma(runs[n].scale, product, bias_without(runs[n], code_offset<T, BITS>()) * input_sum);
  }
}

UNROLL for (int n = 0; n < 4; n++) sums[slice * 32 + first_column + 8 * n] = totals[n];
if (first_column == 0) squares[slice] = sum_of_squares;
threadgroup_barrier(mem_flags::mem_threadgroup);
if (t >= 32) return;
const float factor = precise::rsqrt(simd_sum(squares[t]) / float(inputs) + eps);
write_tile<32, 1, 32, 32>(outputs, sums, is_normed ? factor : 1.0f, position, t);
