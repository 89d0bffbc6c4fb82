// The first kernel of Gated DeltaNet. For each node it computes the convolution over the node and its nearest
// ancestors, SiLU, the L2 norms of q and k, and the two gates. One SIMD-group handles one head of one row. TAPS is the
// convolution width.
//
//   x        [rows][q, k, v, z, b, a]: the projections
//   saved    [TAPS - 1][CHANNELS]: the convolution's inputs from before this pass
//   conv     [TAPS][CHANNELS]: its weights
//   windows  [rows][TAPS]: each node's inputs, as indices into the rows of `saved` followed by those of `x`
//   steps    [rows][...]: q, k and v for all heads, then each value head's beta, then each value head's log g

// kernel(x, saved, conv, a_log, dt_bias, windows, eps) -> (steps)
constexpr int KEYS = 2 * KEY_HEADS * KEY_DIM, CHANNELS = KEYS + VALUE_HEADS * VALUE_DIM;
constexpr int INPUT = CHANNELS + VALUE_HEADS * (VALUE_DIM + 2),
              OWNED = (KEY_DIM > VALUE_DIM ? KEY_DIM : VALUE_DIM) / 32;
const int lane = thread_index_in_simdgroup, head = thread_position_in_grid.y, row = thread_position_in_grid.z;
const int value_head = head - 2 * KEY_HEADS;
const int first = value_head < 0 ? head * KEY_DIM : KEYS + value_head * VALUE_DIM,
          size = value_head < 0 ? KEY_DIM : VALUE_DIM;
device float* out = steps + row * (CHANNELS + 2 * VALUE_HEADS);

float mixed[OWNED], squares = 0.0f;
UNROLL for (int i = 0; i < OWNED; i++) {
  const int channel = first + 32 * i + lane;
  float sum = 0.0f;
  for (int tap = 0; tap < TAPS && 32 * i < size; tap++) {
    const int index = windows[row * TAPS + tap];
    const float source =
        index < TAPS - 1 ? float(saved[index * CHANNELS + channel]) : float(x[(index - TAPS + 1) * INPUT + channel]);
    sum += source * conv[tap * CHANNELS + channel];
  }
  mixed[i] = sum * logistic(sum);
  squares += mixed[i] * mixed[i];
}
const float unit = precise::rsqrt((simd_sum(squares) + eps) * (head < KEY_HEADS ? float(KEY_DIM) : 1.0f));
UNROLL for (int i = 0; i < OWNED; i++)
  if (32 * i < size) out[first + 32 * i + lane] = value_head < 0 ? mixed[i] * unit : mixed[i];

if (value_head >= 0 && lane == 0) {
  const device T* gates = x + (row + 1) * INPUT - 2 * VALUE_HEADS + value_head;
  const float a = float(gates[VALUE_HEADS]) + dt_bias[value_head], small = exp(-abs(a));
  const float series = small * (1.0f - small * (0.5f - small / 3.0f));
  const float softplus = max(a, 0.0f) + (small < 1e-2f ? series : precise::log(1.0f + small));
  out[CHANNELS + value_head] = logistic(float(gates[0]));
  out[CHANNELS + VALUE_HEADS + value_head] = -exp(a_log[value_head]) * softplus;
}
