// The second of the three attention kernels: tree attention over one split of the keys, with an online softmax. The
// last split is the pending rows, which are not yet in the KV cache, and of which a row sees only its ancestors and
// itself. The queries that share a KV head are stacked, eight to a SIMD-group, and all SIMD-groups of a threadgroup
// read the same keys. attention_merge.metal combines the splits, and describes the outputs.
//
// The sums for a wide head would not fit in one SIMD-group's registers. So with PARTS = 2, two neighboring SIMD-groups
// share their eight queries. Each takes half of the head's dimensions, and they add up their partial scores.
//
// A dot product does not depend on the order of the dimensions, so each lane loads neighboring ones.
//
//   placed                    the output of attention_prepare.metal, of which the queries are read
//   cache_keys, cache_values  [KV_HEADS][capacity][DIM]
//   new_keys, new_values      [KV_HEADS][pending][DIM]
//   visible                   [rows][pending]: which pending rows each row attends to
//   sizes                     the cache's length, the position at depth 0, the first key inside the window, the length
//                             of a split, and the number of splits of the cache

// kernel(placed, cache_keys, cache_values, new_keys, new_values, visible, depths, sizes, scale) -> (partials, weights)
const int lane = thread_index_in_simdgroup, r = matrix_row(lane), c = matrix_column(lane);
const int kv_head = thread_position_in_grid.y, split = thread_position_in_grid.z;
const int cached = sizes[0], start = sizes[1], oldest = sizes[2], span = sizes[3], cache_splits = sizes[4];
const int rows = visible_shape[0], pending = visible_shape[1], stacked = rows * (HEADS / KV_HEADS);
constexpr int OWN_DIMS = DIM / PARTS;
const int simd_group = int(thread_position_in_grid.x) / 32;
const int first_query = simd_group / PARTS * 8, first_dim = simd_group % PARTS * OWN_DIMS;
threadgroup float exchanged[PARTS > 1 ? 8 * 256 : 1];
if (PARTS == 1 && first_query >= stacked) return;  // with PARTS > 1, even a spare one must reach the barriers

const int query = min(first_query + r, stacked - 1), row = query % rows, here = start + depths[row];
const bool is_new = split == cache_splits;
const int begin = is_new ? 0 : oldest + split * span, end = is_new ? pending : min(begin + span, cached);
const size_t head_offset = size_t(kv_head) * size_t(is_new ? pending : cache_keys_shape[1]) * DIM;
const device T* keys = (is_new ? new_keys : cache_keys) + head_offset + first_dim;
const device T* values = (is_new ? new_values : cache_values) + head_offset + first_dim;
const device T* own_query = placed + (kv_head * stacked + query) * DIM + first_dim;

// The running maximum starts finite, so that a tile in which every key is masked gives no NaN.
float top = -1e30f, total = 0.0f;
simdgroup_matrix<float, 8, 8> mixed[OWN_DIMS / 8];
UNROLL for (int m = 0; m < OWN_DIMS / 8; m++) mixed[m] = matrix_of(0.0f, 0.0f);

for (int tile = begin; tile < end; tile += 32) {
  simdgroup_matrix<float, 8, 8> scores[4];
  UNROLL for (int j = 0; j < 4; j++) scores[j] = matrix_of(0.0f, 0.0f);
  for (int d = 0; d < OWN_DIMS; d += 32) {
    float q[8];
    load4(own_query + d + 4 * c, q);
    load4(own_query + d + 4 * c + 4, q + 4);
    UNROLL for (int j = 0; j < 4; j++) {
      float k[8];
      load4(keys + min(tile + 8 * j + c, end - 1) * DIM + d + 4 * r, k);
      load4(keys + min(tile + 8 * j + c + 1, end - 1) * DIM + d + 4 * r, k + 4);
      UNROLL for (int i = 0; i < 4; i++)
        simdgroup_multiply_accumulate(scores[j], matrix_of(q[i], q[4 + i]), matrix_of(k[i], k[4 + i]), scores[j]);
    }
  }

  float p[8], new_top = top;
  UNROLL for (int e = 0; e < 8; e++) p[e] = scores[e / 2].thread_elements()[e % 2];
  if (PARTS > 1) {
    const int t = thread_index_in_threadgroup;
    UNROLL for (int e = 0; e < 8; e++) exchanged[256 * e + t] = p[e];
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (int e = 0; e < 8; e++) p[e] += exchanged[256 * e + (t ^ 32)];
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  UNROLL for (int e = 0; e < 8; e++) {
    const int key = tile + 8 * (e / 2) + c + e % 2;
    bool seen = key < end && (!is_new || visible[row * pending + key]);
    if (WINDOW > 0 && seen) seen = abs(here - (is_new ? cached + depths[key] : key)) < WINDOW;
    p[e] = seen ? p[e] * scale : -INFINITY;
    new_top = max(new_top, p[e]);
  }
  new_top = max(new_top, simd_shuffle_xor(new_top, ushort(1)));
  new_top = max(new_top, simd_shuffle_xor(new_top, ushort(8)));
  const float fade = exp(top - new_top);
  top = new_top;
  total *= fade;
  UNROLL for (int e = 0; e < 8; e++) {
    p[e] = p[e] > -1e30f ? exp(p[e] - top) : 0.0f;
    total += p[e];
  }

  UNROLL for (int d = 0; d < OWN_DIMS; d += 32) {
    UNROLL for (int m = d / 8; m < d / 8 + 4; m++)
      mixed[m] = matrix_of(mixed[m].thread_elements()[0] * fade, mixed[m].thread_elements()[1] * fade);
    UNROLL for (int j = 0; j < 4; j++) {
      float v[8];
      const device T* value = values + min(tile + 8 * j + r, end - 1) * DIM + d + 4 * c;
      load4(value, v);
      load4(value + 4, v + 4);
      UNROLL for (int m = 0; m < 4; m++)
        simdgroup_multiply_accumulate(
            mixed[d / 8 + m], matrix_of(p[2 * j], p[2 * j + 1]), matrix_of(v[2 * m], v[2 * m + 1]), mixed[d / 8 + m]);
    }
  }
}

total += simd_shuffle_xor(total, ushort(1));
total += simd_shuffle_xor(total, ushort(8));
if (first_query + r >= stacked) return;
const int slot = (split * KV_HEADS + kv_head) * stacked + query;
UNROLL for (int m = 0; m < OWN_DIMS / 8; m++)
  UNROLL for (int e = 0; e < 2; e++)
    partials[slot * DIM + first_dim + m / 4 * 32 + 4 * c + m % 4 * 2 + e] = mixed[m].thread_elements()[e];
if (c == 0 && first_dim == 0) {
  weights[2 * slot] = top;
  weights[2 * slot + 1] = total;
}
