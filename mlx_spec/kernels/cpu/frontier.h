// The two halves of an expansion step of a draft tree: scoring each node's candidates, and growing the frontier.
// ../frontier.py explains the search.
#pragma once

#include "sampling.h"

// Adds the dot product of a node's query and a candidate's vector to the candidate's logit, and takes the log-softmax.
KERNEL(rescore) {
  int nodes = args.integer(), pool = args.integer(), size = args.integer();
  const float *queries = args.buffer<float>(), *vectors = args.buffer<float>(), *logits = args.buffer<float>();
  const int32_t* depths = args.buffer<int32_t>();
  float* out = args.buffer<float>();
  parallel_for(nodes, [&](int node) {
    float* scores = out + size_t(node) * pool;
    size_t first = size_t(depths[node]) * pool;
    for (int i = 0; i < pool; i++)
      scores[i] = logits[first + i] + dot(queries + size_t(node) * size, vectors + (first + i) * size, size);
    float normalizer = log_sum_exp(scores, pool);
    for (int i = 0; i < pool; i++) scores[i] -= normalizer;
  }, pool * size > 1 << 17);
}

// Records the best children of the nodes [first, first + count), and then turns the best `width` children that are
// still open into nodes. TableFrontier in ../frontier.py describes `table`.
KERNEL(grow) {
  int first = args.integer(), count = args.integer(), width = args.integer(), children = args.integer();
  int max_depth = args.integer(), pool = args.integer();
  const float* logprobs = args.buffer<float>();
  const int32_t* pool_ids = args.buffer<int32_t>();
  int32_t* table = args.buffer<int32_t>();
  int32_t *tokens = args.buffer_if<int32_t>(width), *depths = args.buffer_if<int32_t>(width);
  bool* visible = args.buffer_if<bool>(width);

  struct Child { int32_t token; float logprob, open_score; };
  struct Node { int32_t origin, depth; float score; };
  auto node = [&](int index) { return reinterpret_cast<Node*>(table + size_t(index) * 3 * (1 + children)); };
  auto child = [&](int index) { return reinterpret_cast<Child*>(node(index / children) + 1) + index % children; };

  int known = first + count;
  for (int n = first; n < known; n++) {
    const Node& parent = *node(n);
    const auto& best = best_entries(logprobs + size_t(n - first) * pool, pool, children);
    for (int c = 0; c < children; c++)
      *child(n * children + c) = {pool_ids[parent.depth * pool + best[c].index], best[c].value,
                                  parent.depth + 1 < max_depth ? parent.score + best[c].value : -INFINITY};
  }
  std::fill_n(visible, size_t(width) * (known + width), false);
  for (int w = 0; w < width; w++) {
    int best = 0;
    for (int i = 1; i < known * children; i++)
      if (child(i)->open_score > child(best)->open_score) best = i;
    float score = child(best)->open_score;
    bool live = score > -INFINITY;
    *node(known + w) = {live ? best : -1, live ? node(best / children)->depth + 1 : 0, live ? score : -INFINITY};
    child(best)->open_score = -INFINITY;
    tokens[w] = child(best)->token, depths[w] = node(known + w)->depth;
    for (int n = known + w; n >= 0; n = node(n)->origin < 0 ? -1 : node(n)->origin / children)
      visible[size_t(w) * (known + width) + n] = true;
  }
}
