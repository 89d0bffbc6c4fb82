// All of attention in one kernel, for an expansion step over a short context: the norms, RoPE, the softmax and the gate.
// It also returns the earlier pending rows together with its own, so that no step has to concatenate them.
//
// One threadgroup takes one head of one row. Its SIMD-groups take the keys in turn, and then combine their results. A
// key of this step is normed and rotated by each threadgroup that sees it, which is cheaper than another dispatch.
//
// attention_prepare.metal describes `qkv`, `norms`, `periods`, `numbers` and `depths`. The other arrays are:
//
//   cache    [2][KV_HEADS][capacity][DIM]: the committed keys, and then their values
//   earlier  [2][KV_HEADS][...][DIM]: the pending rows of earlier steps, of which the first are kept
//   visible  [rows][kept rows + rows]: which pending rows each row attends to
//   sizes    the cache's length, and the position at depth 0
//   out      [rows][HEADS][DIM]
//   pending  [2][KV_HEADS][kept rows + rows][DIM]
// uses attention_common.metal

// kernel(qkv, norms, periods, numbers, depths, cache, earlier, visible, sizes, scale) -> (out, pending)
constexpr int OWN_DIMS = DIM / 32;
constexpr int QUERY_STRIDE = GATED ? 2 * DIM : DIM;
threadgroup float partials[SIMD_GROUPS * (DIM + 2)];

const int lane = thread_index_in_simdgroup;
const int simd_group = simdgroup_index_in_threadgroup;
const int head = thread_position_in_grid.y;
const int row = thread_position_in_grid.z;
const int kv_head = head / (HEADS / KV_HEADS);
const bool writes_pending = head % (HEADS / KV_HEADS) == 0;
const int rows = qkv_shape[0];
const int pending_rows = visible_shape[1];
const int kept = pending_rows - rows;
const int cached = sizes[0];
const int start = sizes[1];
const device T* own_query = qkv + row * qkv_shape[1] + head * QUERY_STRIDE;

float q[OWN_DIMS];
norm_and_rotate<T, DIM, ROPE_DIMS, INTERLEAVED, NORMED>(
    own_query, norms, numbers[0], periods, numbers[1], start + depths[row], lane, q);
float top = FIRST_MAXIMUM;
float total = 0.0f;
float mixed[OWN_DIMS];
UNROLL for (int e = 0; e < OWN_DIMS; e++) mixed[e] = 0.0f;

for (int key = simd_group; key < cached + pending_rows; key += SIMD_GROUPS) {
  const int slot = key - cached;  // among the pending rows
  const bool is_cached = slot < 0;
  const bool is_seen = is_cached || visible[row * pending_rows + slot];
  const bool is_written = writes_pending && !is_cached && slot % rows == row;
  if (!is_seen && !is_written) continue;

  float k[OWN_DIMS];
  const device T* value;
  if (slot < kept) {
    const int head_size = (is_cached ? cache_shape[2] : earlier_shape[2]) * DIM;
    const device T* stored = (is_cached ? cache + key * DIM : earlier + slot * DIM) + kv_head * head_size;
    UNROLL for (int e = 0; e < OWN_DIMS; e++) k[e] = float(stored[32 * e + lane]);
    value = stored + KV_HEADS * head_size;
  } else {
    const device T* projected = qkv + (slot - kept) * qkv_shape[1] + HEADS * QUERY_STRIDE + kv_head * DIM;
    norm_and_rotate<T, DIM, ROPE_DIMS, INTERLEAVED, NORMED>(
        projected, norms + DIM, numbers[0], periods, numbers[1], start + depths[slot - kept], lane, k);
    value = projected + KV_HEADS * DIM;
  }

  if (is_written) {
    device T* destination = pending + (kv_head * pending_rows + slot) * DIM;
    UNROLL for (int e = 0; e < OWN_DIMS; e++) {
      destination[32 * e + lane] = T(k[e]);
      destination[KV_HEADS * pending_rows * DIM + 32 * e + lane] = value[32 * e + lane];
    }
  }
  if (is_seen) {
    float product = 0.0f;
    UNROLL for (int e = 0; e < OWN_DIMS; e++) product += q[e] * k[e];
    const float score = simd_sum(product) * scale;
    const float new_top = max(top, score);
    const float fade = fast::exp2(top - new_top);
    const float weight = fast::exp2(score - new_top);
    top = new_top;
    total = total * fade + weight;
    UNROLL for (int e = 0; e < OWN_DIMS; e++) mixed[e] = mixed[e] * fade + weight * float(value[32 * e + lane]);
  }
}

UNROLL for (int e = 0; e < OWN_DIMS; e++) partials[simd_group * (DIM + 2) + 32 * e + lane] = mixed[e];
if (lane == 0) {
  partials[simd_group * (DIM + 2) + DIM] = top;
  partials[simd_group * (DIM + 2) + DIM + 1] = total;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

UNROLL for (int other = 0; other < SIMD_GROUPS; other++) top = max(top, partials[other * (DIM + 2) + DIM]);
for (int d = 32 * simd_group + lane; d < DIM; d += 32 * SIMD_GROUPS) {
  float weights = 0.0f;
  float sum = 0.0f;
  UNROLL for (int other = 0; other < SIMD_GROUPS; other++) {
    const float share = fast::exp2(partials[other * (DIM + 2) + DIM] - top);
    weights += share * partials[other * (DIM + 2) + DIM + 1];
    sum += share * partials[other * (DIM + 2) + d];
  }
  const float gate = GATED ? logistic(float(own_query[DIM + d])) : 1.0f;
  out[(row * HEADS + head) * DIM + d] = T(gate * sum / weights);
}
