// Computes Weaver's score for each candidate of each node: the candidate's logit, plus the dot product of its vector
// and the node's query. One SIMD-group handles one candidate of one node.
//
//   queries  [nodes][size]
//   vectors  [depths][pool][size]
//   logits   [depths][pool]
//   depths   [nodes]: selects each node's candidate pool
//   scores   [nodes][pool]

// kernel(queries, vectors, logits, depths) -> (scores)
const int lane = thread_index_in_simdgroup, candidate = thread_position_in_grid.y, node = thread_position_in_grid.z;
const int pool = vectors_shape[1], size = vectors_shape[2], entry = depths[node] * pool + candidate;

float sum = 0.0f;
for (int i = 4 * lane; i < size; i += 128) {
  float weights[4], query[4];
  load4(vectors + size_t(entry) * size_t(size) + i, weights);
  load4(queries + node * size + i, query);
  UNROLL for (int e = 0; e < 4; e++) sum += weights[e] * query[e];
}
sum = simd_sum(sum);
if (lane == 0) scores[node * pool + candidate] = logits[entry] + sum;
