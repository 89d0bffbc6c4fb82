// Commits the accepted path of Gated DeltaNet: it replays the path's steps on the state, and saves the convolution's
// last inputs. One SIMD-group handles one value channel, with the key channels spread over its lanes.
//
//   x, steps, saved  as in delta_steps.metal
//   state            [VALUE_HEADS][VALUE_DIM][KEY_DIM]
//   path             the accepted rows, from the root down

// kernel(x, steps, state, saved, path) -> (new_state, new_saved)
constexpr int KEYS = 2 * KEY_HEADS * KEY_DIM, CHANNELS = KEYS + VALUE_HEADS * VALUE_DIM;
constexpr int INPUT = CHANNELS + VALUE_HEADS * (VALUE_DIM + 2), STEP = CHANNELS + 2 * VALUE_HEADS, OWNED = KEY_DIM / 32;
const int lane = thread_index_in_simdgroup, channel = thread_position_in_grid.y, head = channel / VALUE_DIM;
const int count = path_shape[0], first = channel * KEY_DIM + lane * OWNED;

float s[OWNED];
UNROLL for (int i = 0; i < OWNED; i++) s[i] = state[first + i];
for (int n = 0; n < count; n++) {
  const device float* row = steps + path[n] * STEP;
  const device float* k = row + KEYS / 2 + head / (VALUE_HEADS / KEY_HEADS) * KEY_DIM + lane * OWNED;
  const float g = exp(row[CHANNELS + VALUE_HEADS + head]);
  float recalled = 0.0f;
  UNROLL for (int i = 0; i < OWNED; i++) recalled += s[i] * k[i];
  const float u = row[CHANNELS + head] * (row[KEYS + channel] - g * simd_sum(recalled));
  UNROLL for (int i = 0; i < OWNED; i++) s[i] = g * s[i] + u * k[i];
}
UNROLL for (int i = 0; i < OWNED; i++) new_state[first + i] = s[i];

for (int i = 32 * channel + lane; i < (TAPS - 1) * CHANNELS; i += 32 * VALUE_HEADS * VALUE_DIM) {
  const int n = i / CHANNELS + count - (TAPS - 1);
  new_saved[i] = n < 0 ? saved[i + count * CHANNELS] : x[path[n] * INPUT + i % CHANNELS];
}
