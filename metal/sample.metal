// Samples one token from each row of `logits`, by the Gumbel-max trick among the tokens that pass the filters. The
// noise depends only on the token and on `keys` [rows][2], the random key of the row's position. `settings` holds the
// temperature, top-p, top-k and min-p. One threadgroup of 256 threads handles one row.
//
// Top-p and top-k both keep a token if the tokens above it weigh less than a limit. A token's weight is its probability
// for top-p, and 1 for top-k. The lowest logit that is kept is found four bits at a time, without a sort. Each thread
// has its own bins, so the sums are always added in the same order.

// kernel(logits, keys, settings) -> (picks)
constexpr int LOWEST_BIT = sizeof(T) == 2 ? 12 : 0;  // a 16-bit logit has no information in lower bits
const int t = thread_position_in_grid.x, row = thread_position_in_grid.y, size = logits_shape[1];
const size_t first = size_t(row) * size_t(size);
const float temperature = settings[0], top_p = settings[1], top_k = settings[2], min_p = settings[3];

threadgroup float bins[16][256];
threadgroup float totals[16];
threadgroup float tops[8];
threadgroup float best_scores[8];
threadgroup int best_tokens[8];

float top = -INFINITY;
for (int i = t; i < size; i += 256) top = max(top, float(logits[first + i]));
top = simd_max(top);
if (t % 32 == 0) tops[t / 32] = top;
threadgroup_barrier(mem_flags::mem_threadgroup);
for (int part = 0; part < 8; part++) top = max(top, tops[part]);

uint least = 0u;
for (int by_mass = 0; by_mass < 2; by_mass++) {
  if (by_mass == 1 ? top_p >= 1.0f : top_k == 0.0f) continue;
  uint prefix = 0u;
  float above = 0.0f, limit = top_k;
  for (int shift = 28; shift >= LOWEST_BIT; shift -= 4) {
    for (int digit = 0; digit < 16; digit++) bins[digit][t] = 0.0f;
    for (int i = t; i < size; i += 256) {
      const float x = float(logits[first + i]);
      const uint leading = ordered_bits(x) >> shift;
      if (leading >> 4 == prefix) bins[leading & 15u][t] += by_mass == 1 ? exp(x - top) : 1.0f;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int digit = t / 32; digit < 16; digit += 8) {
      float sum = 0.0f;
      for (int i = t % 32; i < 256; i += 32) sum += bins[digit][i];
      sum = simd_sum(sum);
      if (t % 32 == 0) totals[digit] = sum;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (by_mass == 1 && shift == 28) {
      limit = 0.0f;
      for (int digit = 0; digit < 16; digit++) limit += top_p * totals[digit];
    }
    uint chosen = 0u;
    float running = above;
    for (int digit = 15; digit >= 0; digit--) {
      if (totals[digit] > 0.0f && running < limit) {
        chosen = uint(digit);
        above = running;
      }
      running += totals[digit];
    }
    prefix = prefix << 4 | chosen;
  }
  least = max(least, prefix);
}

const float least_gap = min_p > 0.0f ? precise::log(min_p) : -INFINITY;
float best = -INFINITY;
int token = 0;
for (int i = t; i < size; i += 256) {
  const float x = float(logits[first + i]);
  if (ordered_bits(x) >> LOWEST_BIT < least || x - top < least_gap) continue;
  const float score = x - top + temperature * gumbel_noise(uint(i), keys[2 * row], keys[2 * row + 1]);
  token = score > best ? i : token;
  best = max(best, score);
}
const float group_best = simd_max(best);
token = simd_min(best == group_best ? token : size);
if (t % 32 == 0) {
  best_scores[t / 32] = group_best;
  best_tokens[t / 32] = token;
}
threadgroup_barrier(mem_flags::mem_threadgroup);
if (t == 0) {
  int winner = 0;
  for (int part = 1; part < 8; part++)
    if (ranks_before(ordered_bits(best_scores[part]), best_tokens[part], ordered_bits(best_scores[winner]),
                     best_tokens[winner]))
      winner = part;
  picks[row] = best_tokens[winner];
}
