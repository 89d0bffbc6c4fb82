// Gated DeltaNet on a tree of up to 64 nodes, followed by the gated norm. It uses the closed form of ReferenceDeltaNet
// in kernels/delta.py, so the state is read but never copied for a branch. One threadgroup handles one value head,
// with one thread for each of its channels.
//
//   x, steps  as in delta_steps.metal
//   state     [VALUE_HEADS][VALUE_DIM][KEY_DIM]
//   visible   [rows][rows]: each node's ancestors and itself
//   out       [rows][VALUE_HEADS][VALUE_DIM]

// kernel(x, steps, state, visible, norm, eps) -> (out)
constexpr int KEYS = 2 * KEY_HEADS * KEY_DIM, CHANNELS = KEYS + VALUE_HEADS * VALUE_DIM;
constexpr int INPUT = CHANNELS + VALUE_HEADS * (VALUE_DIM + 2), STEP = CHANNELS + 2 * VALUE_HEADS;
const int channel = thread_position_in_grid.x, head = thread_position_in_grid.y, rows = steps_shape[0];
const device float* q = steps + head / (VALUE_HEADS / KEY_HEADS) * KEY_DIM;
const device float* k = q + KEYS / 2;

// For an ancestor j of t, gram[t][j] is the decayed k_j . k_t; and gram[j][t] is the decayed k_j . q_t, also if j is t.
threadgroup float gram[64][64];
threadgroup float decay[64];
threadgroup float squares[64][VALUE_DIM / 32];

for (int t = channel; t < rows; t += VALUE_DIM) {
  float sum = 0.0f;
  for (int j = 0; j <= t; j++) sum += visible[t * rows + j] ? steps[j * STEP + CHANNELS + VALUE_HEADS + head] : 0.0f;
  decay[t] = sum;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int pair = channel; pair < rows * rows; pair += VALUE_DIM) {
  const int t = pair / rows, j = pair % rows;
  if (j > t) continue;
  float with_key = 0.0f, with_query = 0.0f, weight = 0.0f;
  if (visible[pair]) {
    weight = exp(decay[t] - decay[j]);
    for (int i = 0; i < KEY_DIM; i++) {
      with_key += k[j * STEP + i] * k[t * STEP + i];
      with_query += k[j * STEP + i] * q[t * STEP + i];
    }
  }
  gram[j][t] = weight * with_query;
  if (j < t) gram[t][j] = weight * with_key;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

float u[64], outputs[64];
for (int first = 0; first < rows; first += 8) {
  float recalled_k[8], recalled_q[8];
  UNROLL for (int n = 0; n < 8; n++) recalled_k[n] = recalled_q[n] = 0.0f;
  for (int i = 0; i < KEY_DIM; i += 4) {
    float s[4];
    load4(state + (head * VALUE_DIM + channel) * KEY_DIM + i, s);
    UNROLL for (int n = 0; n < 8; n++) {
      const int at = min(first + n, rows - 1) * STEP + i;
      UNROLL for (int e = 0; e < 4; e++) {
        recalled_k[n] += s[e] * k[at + e];
        recalled_q[n] += s[e] * q[at + e];
      }
    }
  }
  UNROLL for (int n = 0; n < 8; n++) {
    const int t = first + n;
    if (t >= rows) continue;
    float known = exp(decay[t]) * recalled_k[n], o = exp(decay[t]) * recalled_q[n];
    for (int j = 0; j < t; j++) {
      known += gram[t][j] * u[j];
      o += gram[j][t] * u[j];
    }
    u[t] = steps[t * STEP + CHANNELS + head] * (steps[t * STEP + KEYS + head * VALUE_DIM + channel] - known);
    outputs[t] = o + gram[t][t] * u[t];
    const float square = simd_sum(outputs[t] * outputs[t]);
    if (channel % 32 == 0) squares[t][channel / 32] = square;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int t = 0; t < rows; t++) {
  float sum = 0.0f;
  for (int part = 0; part < VALUE_DIM / 32; part++) sum += squares[t][part];
  const float z = float(x[t * INPUT + CHANNELS + head * VALUE_DIM + channel]);
  const float normed = outputs[t] * precise::rsqrt(sum / float(VALUE_DIM) + eps) * float(norm[channel]);
  out[(t * VALUE_HEADS + head) * VALUE_DIM + channel] = T(z * logistic(z) * normed);
}
