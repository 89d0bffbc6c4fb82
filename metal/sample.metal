// Samples one token from each row of `logits`, by the Gumbel-max trick among the tokens that pass the filters. The
// noise depends only on the token and on `keys` [rows][2], the random key of the row's position. `settings` holds the
// temperature, top-p, top-k and min-p. One threadgroup of 256 threads handles one row, and always adds in one order.
//
// Top-p and top-k both keep a token if the tokens above it weigh less than a limit. A token's weight is its probability
// for top-p, and 1 for top-k. So no sort is needed: the kernel finds the token with the best noisy score, and weighs
// the tokens above it. If that token fails, so does every token below it, and the best of those above is tried next.
// The first try usually passes, so a row is read three times.

// kernel(logits, keys, settings) -> (picks)
constexpr int LOADS = 8;  // logits that a thread loads before it uses any, so that it waits for the memory only once
constexpr float NOISE_RANGE = 25.1f;  // No token's noise exceeds that of another by this much.
const int t = thread_position_in_grid.x, row = thread_position_in_grid.y, size = logits_shape[1];
const size_t first = size_t(row) * size_t(size);
const float temperature = settings[0], top_p = settings[1], top_k = settings[2], min_p = settings[3];

// Each of these has an entry for each SIMD-group.
threadgroup float tops[8];
threadgroup float masses[8];
threadgroup float counts[8];
threadgroup float best_scores[8];
threadgroup int best_tokens[8];

float top = -INFINITY;
for (int start = t; start < size; start += 256 * LOADS)
  UNROLL for (int e = 0; e < LOADS; e++) top = max(top, float(logits[first + min(start + 256 * e, size - 1)]));
top = simd_max(top);
if (t % 32 == 0) tops[t / 32] = top;
threadgroup_barrier(mem_flags::mem_threadgroup);
for (int part = 0; part < 8; part++) top = max(top, tops[part]);

// A token that is further below the top is dropped by min-p, or cannot win whatever its noise.
const float least_gap = max(min_p > 0.0f ? precise::log(min_p) : -INFINITY, -NOISE_RANGE * temperature);
int pick = -1;
float pick_logit = -INFINITY, total_mass = 0.0f;
while (true) {
  // Weigh the tokens above the pick, and find the best of them.
  float mass = 0.0f, count = 0.0f, best = -INFINITY;
  int token = 0;
  for (int start = t; start < size; start += 256 * LOADS) {
    float values[LOADS];
    UNROLL for (int e = 0; e < LOADS; e++) values[e] = float(logits[first + min(start + 256 * e, size - 1)]);
    UNROLL for (int e = 0; e < LOADS; e++) {
      const int i = start + 256 * e;
      if (i >= size || !(values[e] > pick_logit)) continue;
      const float gap = values[e] - top;
      mass += exp(gap);
      count += 1.0f;
      if (gap < least_gap) continue;
      const float score = gap + temperature * gumbel_noise(uint(i), keys[2 * row], keys[2 * row + 1]);
      token = score > best ? i : token;
      best = max(best, score);
    }
  }
  mass = simd_sum(mass);
  count = simd_sum(count);
  const float group_best = simd_max(best);
  token = simd_min(best == group_best ? token : size - 1);
  if (t % 32 == 0) {
    masses[t / 32] = mass;
    counts[t / 32] = count;
    best_scores[t / 32] = group_best;
    best_tokens[t / 32] = token;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Every thread adds up the same numbers, so all of them leave the loop together.
  mass = masses[0];
  count = counts[0];
  best = best_scores[0];
  token = best_tokens[0];
  for (int part = 1; part < 8; part++) {
    mass += masses[part];
    count += counts[part];
    if (ranks_before(ordered_bits(best_scores[part]), best_tokens[part], ordered_bits(best), token)) {
      best = best_scores[part];
      token = best_tokens[part];
    }
  }
  if (pick < 0) {
    total_mass = mass;
  } else {
    const bool passes = (top_p >= 1.0f || mass < top_p * total_mass) && (top_k == 0.0f || count < top_k);
    if (passes || best == -INFINITY) break;
  }
  pick = token;
  pick_logit = float(logits[first + pick]);
  if (pick_logit == top || (top_p >= 1.0f && top_k == 0.0f)) break;
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
if (t == 0) picks[row] = pick;
