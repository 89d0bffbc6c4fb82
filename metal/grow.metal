// One expansion step of a draft tree. It records the best children of the nodes [first, first + count), and then turns
// the `width` best children that are still open into the nodes to expand next. A single SIMD-group does all of it.
//
//   logprobs                 [count][pool]: the scores of the candidates for each node's children
//   pool_ids                 [depths][pool]: the candidate pool at each depth
//   old_table, table         the frontier before and after, laid out as in TableFrontier in kernels/frontier.py
//   sizes                    first and width
//   tokens, depths, visible  the next ExpansionStep

// Gives every lane the best key that any lane holds, and its index.
inline void best_across_lanes(thread uint& key, thread int& index) {
  const uint best = simd_max(key);
  index = simd_min(key == best ? index : 0x7fffffff);
  key = best;
}

// kernel(logprobs, pool_ids, old_table, sizes) -> (table, tokens, depths, visible)
const int lane = thread_index_in_simdgroup, first = sizes[0], width = sizes[1];
const int count = logprobs_shape[0], pool = logprobs_shape[1], max_depth = pool_ids_shape[0];
const int children = old_table_shape[1] - 1, stride = 3 * (1 + children), known = first + count;
const int closed = as_type<int>(-INFINITY);

for (int i = lane; i < old_table_shape[0] * stride; i += 32) table[i] = old_table[i];
threadgroup_barrier(mem_flags::mem_device);

for (int n = first; n < known; n++) {
  const int depth = old_table[n * stride + 1];
  uint last_key = 0xffffffffu;
  int last_index = -1;
  for (int c = 0; c < children; c++) {
    uint key = 0u;
    int index = pool - 1;
    for (int i = lane; i < pool; i += 32) {
      const uint own = ordered_bits(logprobs[(n - first) * pool + i]);
      if (ranks_before(last_key, last_index, own, i) && ranks_before(own, i, key, index)) {
        key = own;
        index = i;
      }
    }
    best_across_lanes(key, index);
    last_key = key;
    last_index = index;
    if (lane == 0) {
      const float logprob = logprobs[(n - first) * pool + index],
                  score = as_type<float>(old_table[n * stride + 2]) + logprob;
      device int* child = table + n * stride + 3 * (1 + c);
      child[0] = pool_ids[depth * pool + index];
      child[1] = as_type<int>(logprob);
      child[2] = depth + 1 < max_depth && score > -INFINITY ? as_type<int>(score) : closed;
    }
  }
}

// With a width of 0, the outputs still have one row, which nothing reads.
for (int i = lane; i < max(width, 1) * (known + width); i += 32) visible[i] = false;
if (width == 0 && lane == 0) tokens[0] = depths[0] = 0;

for (int w = 0; w < width; w++) {
  threadgroup_barrier(mem_flags::mem_device);
  uint key = 0u;
  int best = 0;
  for (int i = lane; i < known * children; i += 32) {
    const uint own = ordered_bits(as_type<float>(table[i / children * stride + 3 * (1 + i % children) + 2]));
    best = own > key ? i : best;
    key = max(key, own);
  }
  best_across_lanes(key, best);
  threadgroup_barrier(mem_flags::mem_device);
  if (lane == 0) {
    device int* child = table + best / children * stride + 3 * (1 + best % children);
    device int* node = table + (known + w) * stride;
    const bool live = child[2] != closed;
    node[0] = live ? best : -1;
    node[1] = depths[w] = live ? table[best / children * stride + 1] + 1 : 0;
    node[2] = child[2];
    child[2] = closed;
    tokens[w] = child[0];
    for (int n = known + w; n >= 0; n = table[n * stride] < 0 ? -1 : table[n * stride] / children)
      visible[w * (known + width) + n] = true;
  }
}
