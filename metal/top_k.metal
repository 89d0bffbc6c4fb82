// Finds the k <= 512 likeliest tokens of each row of `logits`, best first, and their log-probabilities. One threadgroup
// of 256 threads handles one row, or one of `parts` runs of it, as if that were a row. Then top_k_merge.metal follows,
// for which `totals` has each part's largest logit and its sum of exp(logit - largest).
//
// The k-th best of any list of a row's entries is a lower bound for the k-th best of the row. The first list is the
// maxima of 1,024 disjoint sets, and few entries pass its bound. If more pass than fit in threadgroup memory, those
// that did fit are the next list.

// kernel(logits, k, parts) -> (ids, logprobs, totals)
constexpr int SETS = 1024, CAPACITY = 3072;
const int t = thread_position_in_grid.x, part = thread_position_in_grid.y;  // counted over all rows
const int part_size = (logits_shape[1] + parts - 1) / parts, first_id = part % parts * part_size;
const int size = min(part_size, logits_shape[1] - first_id);
const size_t first = size_t(part / parts) * size_t(logits_shape[1]) + size_t(first_id);

threadgroup uint keys[CAPACITY];
threadgroup int indices[CAPACITY];
threadgroup float tops[8];
threadgroup float sums[8];
threadgroup uint floor_key;
threadgroup int floor_index;
threadgroup atomic_uint passed;

float top = -INFINITY;
for (int set = t; set < SETS; set += 256) {
  uint best = 0u;
  int best_index = set;
  for (int i = set; i < size; i += SETS) {
    const float x = float(logits[first + i]);
    top = max(top, x);
    best_index = ordered_bits(x) > best ? i : best_index;
    best = max(best, ordered_bits(x));
  }
  keys[set] = best;
  indices[set] = best_index;
}
top = simd_max(top);
if (t % 32 == 0) tops[t / 32] = top;
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int group = 0; group < 8; group++) top = max(top, tops[group]);
float sum = 0.0f;
for (int i = t; i < size; i += 256) sum += exp(float(logits[first + i]) - top);
sum = simd_sum(sum);
if (t % 32 == 0) sums[t / 32] = sum;

int listed = min(size, SETS);
for (bool complete = size <= SETS;;) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  sum = 0.0f;
  for (int group = 0; group < 8; group++) sum += sums[group];
  for (int entry = t; entry < listed; entry += 256) {
    const uint key = keys[entry];
    const int index = indices[entry];
    int rank = 0;
    for (int other = 0; other < listed && rank < k; other++)
      rank += ranks_before(keys[other], indices[other], key, index) ? 1 : 0;
    if (complete && rank < k) {
      ids[part * k + rank] = first_id + index;
      logprobs[part * k + rank] = float(logits[first + index]) - top - precise::log(sum);
    } else if (rank == k - 1) {
      floor_key = key;
      floor_index = index;
    }
  }
  if (complete) break;
  if (t == 0) atomic_store_explicit(&passed, 0u, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const uint least_key = floor_key;
  const int least_index = floor_index;
  for (int i = t; i < size; i += 256) {
    const uint key = ordered_bits(float(logits[first + i]));
    if (ranks_before(least_key, least_index, key, i)) continue;
    const int place = int(atomic_fetch_add_explicit(&passed, 1u, memory_order_relaxed));
    if (place < CAPACITY) {
      keys[place] = key;
      indices[place] = i;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const int count = int(atomic_load_explicit(&passed, memory_order_relaxed));
  complete = count <= CAPACITY;
  listed = min(count, CAPACITY);
}
if (t == 0) {
  totals[2 * part] = top;
  totals[2 * part + 1] = sum;
}
