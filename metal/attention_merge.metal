// The last of the three attention kernels. It combines the splits of attention_split.metal into one softmax, and
// applies the output gate. One thread computes one output value.
//
//   partials  [splits][HEADS * rows][DIM]: each split's weighted sum of values, not yet normalized
//   weights   [splits][HEADS * rows][2]: each split's largest score, and its sum of exp(score - largest)
//   qkv       [rows][...]: the projections, of which only the gates are read
//   out       [rows][HEADS][DIM]

// kernel(partials, weights, qkv) -> (out)
const int d = thread_position_in_grid.x, head = thread_position_in_grid.y, row = thread_position_in_grid.z;
const int rows = qkv_shape[0], splits = partials_shape[0], query = head * rows + row;

float top = -1e30f, total = 0.0f, sum = 0.0f;
for (int split = 0; split < splits; split++) top = max(top, weights[2 * (split * HEADS * rows + query)]);
for (int split = 0; split < splits; split++) {
  const int slot = split * HEADS * rows + query;
  const float share = exp(weights[2 * slot] - top);
  total += share * weights[2 * slot + 1];
  sum += share * partials[slot * DIM + d];
}
const float gate = GATED ? logistic(float(qkv[row * qkv_shape[1] + (2 * head + 1) * DIM + d])) : 1.0f;
out[(row * HEADS + head) * DIM + d] = T(gate * sum / total);
