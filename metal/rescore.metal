// Computes Weaver's score for each candidate of each node: the candidate's logit, plus the dot product of the node's
// query and the candidate's row of a table, such as the LM head. The rows are read as they are stored.
//
//   queries                 [nodes][size], where the size is a multiple of 16
//   words, scales, biases   the table, in MLX's affine format of BITS bits. If BITS is 0, `words` is a dense table.
//   pool_ids, logits        [depths][pool]: the candidate pool at each depth
//   depths                  [nodes]: selects each node's candidate pool
//   scores                  [nodes][pool]
//
// With NORMALIZE, one threadgroup of 256 threads handles one node, and then takes the log-softmax of its scores.
// Without it, a threadgroup handles 32 candidates of one node.

// Returns the dot product of 16 values of the query and 16 consecutive entries of a dense table, from entry `at`.
template <int BITS, typename W>
inline float dot16(const device W* table, size_t at, const thread float* query) {
  float weights[16];
  UNROLL for (int i = 0; i < 16; i += 4) load4(table + at + i, weights + i);
  float sum = 0.0f;
  UNROLL for (int i = 0; i < 16; i++) sum += query[i] * weights[i];
  return sum;
}

// Does the same for the codes of a quantized table, without their scale and bias.
template <int BITS>
inline float dot16(const device uint* table, size_t at, const thread float* query) {
  constexpr int CODES = 32 / BITS;  // in one word
  const vec<uint, BITS / 2> words = *(const device vec<uint, BITS / 2>*)(table + at / CODES);
  float sum = 0.0f;
  UNROLL for (int i = 0; i < 16; i++)
    sum += query[i] * float((words[i / CODES] >> (BITS * (i % CODES))) & ((1u << BITS) - 1u));
  return sum;
}

// kernel(queries, words, scales, biases, pool_ids, logits, depths) -> (scores)
constexpr int ROWS = 4;  // candidates that a SIMD-group takes at once, so that they share the loads of the query
const int lane = thread_index_in_simdgroup, simd_group = int(thread_position_in_grid.x) / 32;
const int node = thread_position_in_grid.y, size = queries_shape[1];
const int pool = pool_ids_shape[1], pool_start = depths[node] * pool;
device float* node_scores = scores + node * pool;

for (int first = ROWS * simd_group; first < pool; first += NORMALIZE ? 8 * ROWS : pool) {
  size_t starts[ROWS];
  float sums[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    starts[r] = size_t(pool_ids[pool_start + min(first + r, pool - 1)]) * size_t(size);
    sums[r] = 0.0f;
  }
  for (int column = 16 * lane; column < size; column += 16 * 32) {
    float query[16];
    UNROLL for (int i = 0; i < 16; i += 4) load4(queries + node * size + column + i, query + i);
    float query_sum = 0.0f;
    UNROLL for (int i = 0; i < 16; i++) query_sum += query[i];
    UNROLL for (int r = 0; r < ROWS; r++) {
      const size_t at = starts[r] + size_t(column);
      const float product = dot16<BITS>(words, at, query);
      sums[r] += BITS == 0 ? product : product * float(scales[at / GROUP]) + query_sum * float(biases[at / GROUP]);
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++) {
    const float sum = simd_sum(sums[r]);
    if (lane == 0 && first + r < pool) node_scores[first + r] = float(logits[pool_start + first + r]) + sum;
  }
}

if (NORMALIZE) {
  threadgroup_barrier(mem_flags::mem_device);
  if (simd_group == 0) {
    float top = -INFINITY;
    for (int i = lane; i < pool; i += 32) top = max(top, node_scores[i]);
    top = simd_max(top);
    float total = 0.0f;
    for (int i = lane; i < pool; i += 32) total += exp(node_scores[i] - top);
    const float normalizer = top + precise::log(simd_sum(total));
    for (int i = lane; i < pool; i += 32) node_scores[i] -= normalizer;
  }
}
