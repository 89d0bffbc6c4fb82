// Computes the Gumbel noise that the target's sampler will add to each of the drafter's candidates, `tokens`
// [rows][pool]. `keys` [rows][2] holds the random key of each row's position. One thread handles one candidate.

// kernel(tokens, keys) -> (noise)
const int row = thread_position_in_grid.y, at = row * tokens_shape[1] + int(thread_position_in_grid.x);
noise[at] = gumbel_noise(uint(tokens[at]), keys[2 * row], keys[2 * row + 1]);
