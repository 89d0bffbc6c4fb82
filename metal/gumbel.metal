// The target's noise for the drafter's candidates. One thread for each.

// kernel(tokens, keys) -> (noise)
const int row = thread_position_in_grid.y, at = row * tokens_shape[1] + int(thread_position_in_grid.x);
noise[at] = gumbel_noise(uint(tokens[at]), keys[2 * row], keys[2 * row + 1]);
