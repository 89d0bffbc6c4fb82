// One expansion step of a draft tree. It records the best children of the nodes [first, first + count), and then
// chooses the `width` nodes to expand next. One threadgroup of 256 threads does all of it. kernels/frontier.py explains
// the search and its guesses.
//
//   logprobs                 [count][pool]: the scores of the candidates for each node's children
//   pool_ids                 [depths][pool]: the candidate pool at each depth
//   pool_logprobs            [depths][pool]: the scores from which children are guessed
//   old_table, table         the frontier before and after, laid out as in TableFrontier in kernels/frontier.py
//   sizes                    first, count, width, whether to guess, and the root's token
//   tokens, depths, visible  the next ExpansionStep
//
// A search that guesses has a width of at most 32. It starts with a launch in which `first` and `count` are 0.
// Until its parent has been scored, a guessed node has the triple (-2 - parent, depth, token) in the table.

// Gives every lane the best key that any lane holds, and its index.
inline void best_across_lanes(thread uint& key, thread int& index) {
  const uint best = simd_max(key);
  index = simd_min(key == best ? index : 0x7fffffff);
  key = best;
}

// Returns where a child's triple starts in the table.
inline int child_offset(int child_number, int children) {
  return 3 * (child_number + child_number / children + 1);
}

// Returns the parent of a node with this origin, or -1 if it has none.
inline int parent_of(int origin, int children) { return origin >= 0 ? origin / children : -2 - origin; }

// kernel(logprobs, pool_ids, pool_logprobs, old_table, sizes) -> (table, tokens, depths, visible)
constexpr float LEAST_GUESS_LOGPROB = -30.0f, GREATEST_GUESS_LOGPROB = -0.001f;
const int t = thread_position_in_grid.x, lane = thread_index_in_simdgroup;
const int first = sizes[0], known = first + sizes[1], width = sizes[2];
const bool guesses = sizes[3] != 0;
const int max_depth = pool_ids_shape[0], pool = pool_ids_shape[1];
const int children = old_table_shape[1] - 1, stride = 3 * (1 + children), recorded = known * children;
const int closed = as_type<int>(-INFINITY);

for (int i = t; i < old_table_shape[0] * stride; i += 256)
  if (i < first * stride || i >= known * stride) table[i] = old_table[i];

// Each SIMD-group takes one node at a time, and records the tokens and log-probabilities of its best children.
for (int node = first + t / 32; node < known; node += 8) {
  const int depth = old_table[node * stride + 1], row = (node - first) * pool;
  uint last_key = 0xffffffffu;
  int last_index = -1;
  for (int c = 0; c < children; c++) {
    uint key = 0u;
    int index = pool - 1;
    for (int i = lane; i < pool; i += 32) {
      const uint own = ordered_bits(logprobs[row + i]);
      if (ranks_before(last_key, last_index, own, i) && ranks_before(own, i, key, index)) {
        key = own;
        index = i;
      }
    }
    best_across_lanes(key, index);
    last_key = key;
    last_index = index;
    if (lane == 0) {
      const int at = child_offset(node * children + c, children);
      table[at] = pool_ids[depth * pool + index];
      table[at + 1] = as_type<int>(logprobs[row + index]);
    }
  }
}
threadgroup_barrier(mem_flags::mem_device);

// Each thread takes one of those children, and works out its path score.
for (int child = first * children + t; child < recorded; child += 256) {
  const int node = child / children, at = child_offset(child, children);

  // Walk up through the guessed nodes. A guess that is not among its parent's best children was wrong.
  int origin = max(old_table[node * stride], -1);
  float node_score = 0.0f;
  int ancestor = node;
  while (old_table[ancestor * stride] < -1) {
    const int parent = parent_of(old_table[ancestor * stride], children), token = old_table[ancestor * stride + 2];
    float logprob = -INFINITY;
    for (int sibling = parent * children; sibling < (parent + 1) * children; sibling++) {
      const int sibling_at = child_offset(sibling, children);
      if (table[sibling_at] != token) continue;
      logprob = as_type<float>(table[sibling_at + 1]);
      origin = ancestor == node ? sibling : origin;
    }
    node_score += logprob;
    ancestor = parent;
  }
  node_score += as_type<float>(old_table[ancestor * stride + 2]);

  const int depth = old_table[node * stride + 1];
  const float score = node_score + as_type<float>(table[at + 1]);
  bool is_open = depth + 1 < max_depth && score > -INFINITY;
  for (int other = node + 1; other < known; other++)
    if (old_table[other * stride] == -2 - node && old_table[other * stride + 2] == table[at]) is_open = false;
  table[at + 2] = is_open ? as_type<int>(score) : closed;
  if (child % children == 0) {
    table[node * stride] = origin;
    table[node * stride + 1] = depth;
    table[node * stride + 2] = as_type<int>(node_score);
  }
}
threadgroup_barrier(mem_flags::mem_device);

// The first SIMD-group chooses the next nodes, best first. Each lane looks after every 32nd recorded child, and lane w
// also holds the guessed child of the w-th new node. In the first launch, the root stands in for lane 0's guess.
if (t < 32) {
  float guess_score = known == 0 && lane == 0 ? 0.0f : -INFINITY;
  int guess_token = sizes[4], guess_depth = 0;
  for (int w = 0; w < width; w++) {
    uint key = ordered_bits(guess_score);
    int best = recorded + lane;
    for (int child = lane; child < recorded; child += 32) {
      const uint own = ordered_bits(as_type<float>(table[child_offset(child, children) + 2]));
      if (ranks_before(own, child, key, best)) {
        key = own;
        best = child;
      }
    }
    best_across_lanes(key, best);

    const bool is_guess = best >= recorded;
    const int owner = is_guess ? best - recorded : best % 32;
    float score = guess_score;
    int depth = guess_depth;
    if (lane == owner) {
      device int* node = table + (known + w) * stride;
      if (is_guess) {
        const bool is_root = depth == 0;
        node[0] = is_root ? -1 : -2 - (known + owner);
        node[2] = is_root ? as_type<int>(0.0f) : guess_token;
        tokens[w] = guess_token;
        guess_score = -INFINITY;
      } else {
        const int at = child_offset(best, children);
        const bool is_padding = table[at + 2] == closed;
        score = as_type<float>(table[at + 2]);
        depth = is_padding ? 0 : table[best / children * stride + 1] + 1;
        node[0] = is_padding ? -1 : best;
        node[2] = table[at + 2];
        tokens[w] = table[at];
        table[at + 2] = closed;
      }
      node[1] = depth;
      depths[w] = depth;
    }
    score = simd_shuffle(score, ushort(owner));
    depth = simd_shuffle(depth, ushort(owner));
    if (!guesses || depth + 1 >= max_depth) continue;

    key = 0u;
    int column = 0;
    for (int i = lane; i < pool; i += 32) {
      const uint own = ordered_bits(pool_logprobs[depth * pool + i]);
      column = own > key ? i : column;
      key = max(key, own);
    }
    best_across_lanes(key, column);
    if (lane == w) {
      const float logprob = pool_logprobs[depth * pool + column];
      const bool is_likely = logprob > LEAST_GUESS_LOGPROB;  // This is false for a NaN.
      guess_score = score + (is_likely ? min(logprob, GREATEST_GUESS_LOGPROB) : LEAST_GUESS_LOGPROB);
      guess_token = pool_ids[depth * pool + column];
      guess_depth = depth + 1;
    }
  }
}
threadgroup_barrier(mem_flags::mem_device);

// Each thread writes one row of the mask. With a width of 0, the outputs still have one row, which nothing reads.
for (int w = t; w < max(width, 1); w += 256) {
  device bool* row = visible + w * (known + width);
  for (int node = 0; node < known + width; node++) row[node] = false;
  if (width == 0) {
    tokens[0] = 0;
    depths[0] = 0;
  } else {
    for (int node = known + w; node >= 0; node = parent_of(table[node * stride], children)) row[node] = true;
  }
}
