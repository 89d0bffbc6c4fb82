// The first of the three attention kernels. It applies the RMS norm and RoPE to each query and key head, and copies the
// value heads. One SIMD-group handles one head of one row. HEADS is 0 when there are only keys and values.
//
//   qkv      [rows][queries, keys, values]; if GATED, each query head is followed by its gate
//   norms    [2][DIM]: the weights of the query norm and of the key norm
//   periods  [ROPE_DIMS / 2]: RoPE turns each pair of values by position / period
//   depths   [rows]: a row's position is start + its depth
//   numbers  the norm's epsilon, and RoPE's scale
//   placed   [HEADS + 2 * KV_HEADS][rows][DIM]: the query heads, then the key heads, then the value heads

// kernel(qkv, norms, periods, depths, start, numbers) -> (placed)
const int lane = thread_index_in_simdgroup;
const int head = thread_position_in_grid.y, row = thread_position_in_grid.z, rows = qkv_shape[0];
const float eps = numbers[0], rope_scale = numbers[1];
const int query_stride = GATED ? 2 * DIM : DIM;
const bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
const device T* x =
    qkv + row * qkv_shape[1] + (is_query ? head * query_stride : HEADS * query_stride + (head - HEADS) * DIM);
const device float* weights = norms + (is_query ? 0 : DIM);
const bool normed = NORMED && !is_value;

float squares = 0.0f;
for (int i = lane; i < DIM; i += 32) squares += float(x[i]) * float(x[i]);
const float scale = precise::rsqrt(simd_sum(squares) / float(DIM) + eps);

for (int i = lane; i < DIM; i += 32) {
  float value = float(x[i]) * (normed ? scale * weights[i] : 1.0f);
  if (i < ROPE_DIMS && !is_value) {
    const bool second = INTERLEAVED ? (i & 1) != 0 : i >= ROPE_DIMS / 2;
    const int distance = INTERLEAVED ? 1 : ROPE_DIMS / 2, partner = second ? i - distance : i + distance;
    const int pair = INTERLEAVED ? i / 2 : min(i, partner);
    const float other = float(x[partner]) * (normed ? scale * weights[partner] : 1.0f);
    const float angle = float(start + depths[row]) * (1.0f / periods[pair]);
    value = rope_scale * (value * precise::cos(angle) + (second ? other : -other) * precise::sin(angle));
  }
  placed[(head * rows + row) * DIM + i] = T(value);
}
