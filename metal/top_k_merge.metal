// Merges the likeliest tokens that top_k.metal has found in each part of a row into those of the whole row. One thread
// handles one token of one part. Its rank is the number of tokens that come before it in the parts' sorted lists.
//
//   logits          [rows][size]
//   part_ids        [rows][parts][k], best first
//   part_totals     [rows][parts][2]: each part's largest logit, and its sum of exp(logit - largest)
//   ids, logprobs   [rows][k]

// kernel(logits, part_ids, part_totals) -> (ids, logprobs)
const int parts = part_ids_shape[1], k = part_ids_shape[2], row = thread_position_in_grid.y;
const size_t first = size_t(row) * size_t(logits_shape[1]);
const int id = part_ids[row * parts * k + int(thread_position_in_grid.x)];
const float logit = float(logits[first + id]);

int rank = 0;
for (int part = row * parts; part < (row + 1) * parts; part++) {
  int low = 0, high = k;
  while (low < high) {
    const int middle = (low + high) / 2, other = part_ids[part * k + middle];
    if (ranks_before(ordered_bits(float(logits[first + other])), other, ordered_bits(logit), id)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  rank += low;
}
if (rank >= k) return;

float top = -INFINITY;
for (int part = row * parts; part < (row + 1) * parts; part++) top = max(top, part_totals[2 * part]);
float sum = 0.0f;
for (int part = row * parts; part < (row + 1) * parts; part++)
  if (part_totals[2 * part] > -INFINITY) sum += part_totals[2 * part + 1] * exp(part_totals[2 * part] - top);
ids[row * k + rank] = id;
logprobs[row * k + rank] = logit - top - precise::log(sum);
