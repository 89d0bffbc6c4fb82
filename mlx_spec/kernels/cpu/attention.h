// Tree attention for several sequences: the head norms, RoPE, the write to the KV cache, and the weighted sum.
//
// A KV cache is laid out as [block of 16 slots][KV head][keys as [dim][slot], then values as [slot][dim]]. The
// committed positions come first, and then the pending rows. A node's ancestors lie in position order, and every other
// slot gets a weight of exactly zero, so a node's sums are exactly those of plain decoding.
#pragma once

#include "launch.h"
#include "rows.h"
#include "threads.h"

constexpr int SLOTS = PANEL;

// A view of one sequence's KV cache. CpuKVCache in attention.py owns the memory.
struct KvCache {
  float* data;
  int kv_heads, dim;

  float* keys(int block, int head) const { return data + (size_t(block) * kv_heads + head) * 2 * SLOTS * dim; }
  float* values(int block, int head) const { return keys(block, head) + SLOTS * dim; }
  float* key(int slot, int head) const { return keys(slot / SLOTS, head) + slot % SLOTS; }  // Its stride is SLOTS.
  float* value(int slot, int head) const { return values(slot / SLOTS, head) + slot % SLOTS * dim; }
};

// One sequence's rows in a launch, with its TreeLayout and its KV cache.
struct Sequence {
  int first_row, rows;
  int length, pending;    // The numbers of committed and pending slots. This pass's rows are the last pending ones.
  int start;              // The position of a row at depth 0.
  const int32_t* depths;  // [rows]
  const bool* visible;    // [rows, pending]
  KvCache cache;
};

// The arguments of one launch. AttentionSpec in ../attention.py describes the layer's settings.
struct AttentionJob {
  int heads, kv_heads, dim;
  bool gated;  // Each head's query is followed by its output gate.
  int window;  // The sliding window, or 0 for none.
  bool anchored;  // The window is measured from depth 0, and hides no pending row.
  float scale, eps;
  int rope_dims;
  bool interleaved;
  float rope_scale;
  const float *qkv, *q_norm, *k_norm, *periods;
  std::vector<Sequence> sequences;
  float *out, *queries;  // Both are [row][head][dim].
  int rows = 0;

  explicit AttentionJob(Arguments& args)
      : heads(args.integer()), kv_heads(args.integer()), dim(args.integer()), gated(args.integer()),
        window(args.integer()), anchored(args.integer()), scale(args.real()), eps(args.real()),
        rope_dims(args.integer()), interleaved(args.integer()), rope_scale(args.real()), qkv(args.buffer<float>()) {
    bool normed = args.integer();
    q_norm = args.buffer_if<float>(normed), k_norm = args.buffer_if<float>(normed);
    periods = args.buffer_if<float>(rope_dims);
    sequences.resize(args.integer());
    for (auto& s : sequences) {
      s = {rows, args.integer(), args.integer(), args.integer(), args.integer(), args.buffer<int32_t>(),
           args.buffer<bool>(), {}};
      rows += s.rows;
    }
    for (auto& s : sequences) s.cache = {args.buffer<float>(), kv_heads, dim};
    out = args.buffer_if<float>(heads);
    static thread_local std::vector<float> scratch;
    queries = at_least(scratch, size_t(rows) * heads * dim);
  }

  int query_stride() const { return gated ? 2 * dim : dim; }
  const float* input(int row) const { return qkv + size_t(row) * (heads * query_stride() + 2 * kv_heads * dim); }

  void norm_and_rotate(const float* x, const float* norm, const float* cos, const float* sin, float* y) const {
    norm ? rms_norm(x, dim, norm, nullptr, eps, y) : (void)std::copy_n(x, dim, y);
    auto rotate = [&](int i, float& a, float& b) {
      float first = a * cos[i] - b * sin[i];
      b = a * sin[i] + b * cos[i], a = first;
    };
    int half = rope_dims / 2;
    if (interleaved)
      for (int i = 0; i < half; i++) rotate(i, y[2 * i], y[2 * i + 1]);
    else
      for (int i = 0; i < half; i++) rotate(i, y[i], y[i + half]);
  }

  // Applies the norms and RoPE to one row, saves its scaled queries, and writes its keys and values to the cache.
  void prepare(const Sequence& s, int row) const {
    static thread_local std::vector<float> scratch;
    float *key = at_least(scratch, 2 * dim), *cos = key + dim, *sin = cos + dim / 2;
    for (int i = 0; i < rope_dims / 2; i++) {
      float angle = float(s.start + s.depths[row]) * (1 / periods[i]);
      cos[i] = std::cos(angle) * rope_scale, sin[i] = std::sin(angle) * rope_scale;
    }
    const float* x = input(s.first_row + row);
    for (int h = 0; h < heads; h++, x += query_stride()) {
      float* query = queries + (size_t(s.first_row + row) * heads + h) * dim;
      norm_and_rotate(x, q_norm, cos, sin, query);
      for (int i = 0; i < dim; i++) query[i] *= scale;
    }
    int slot = s.length + s.pending - s.rows + row;
    for (int h = 0; h < kv_heads; h++) {
      norm_and_rotate(x + h * dim, k_norm, cos, sin, key);
      float* column = s.cache.key(slot, h);
      for (int i = 0; i < dim; i++) column[i * SLOTS] = key[i];
      std::copy_n(x + (kv_heads + h) * dim, dim, s.cache.value(slot, h));
    }
  }

  // Masks one query's scores for the slots [begin, end), turns them into unnormalized softmax weights, and returns
  // their sum. A weight is added to the lane of its position modulo LANES, and not to that of its slot. A pending
  // slot's number is not its position, and the order of the additions must be that of plain decoding.
  float weigh(const Sequence& s, int row, float* scores, int begin, int end, int padded_end) const {
    const bool* visible = s.visible + size_t(row) * s.pending;
    int here = s.start + (anchored ? 0 : s.depths[row]);
    if (window) std::fill(scores + begin, scores + std::clamp(here - window + 1, begin, s.length), -INFINITY);
    for (int slot = s.length, position = s.length; slot < end; slot++) {
      bool seen = visible[slot - s.length];
      if (!seen || (window && !anchored && std::abs(here - position) >= window)) scores[slot] = -INFINITY;
      position += seen;
    }
    std::fill(scores + end, scores + padded_end, -INFINITY);
    float top = row_max(scores + begin, padded_end - begin);
    int whole = s.length / LANES * LANES;
    Floats sum{};
    for (int slot = begin; slot < padded_end; slot += LANES) {
      Floats weight = exponential(load(scores + slot) - top);
      store(scores + slot, weight);
      if (slot < whole) sum += weight;
    }
    float lanes[LANES];
    store(lanes, sum);
    for (int slot = whole, position = whole; slot < end; slot++)
      if (slot < s.length || visible[slot - s.length]) lanes[position++ % LANES] += scores[slot];
    return total(load(lanes));
  }

  // Computes the outputs of COUNT queries that share a KV head. That head's queries are numbered row by row, and these
  // start at number `first`.
  template <int COUNT>
  void attend(const Sequence& s, int kv_head, int first) const {
    int group = heads / kv_heads, begin = s.length, end = s.length;
    for (int row = first / group; row <= (first + COUNT - 1) / group; row++) {
      begin = window ? std::clamp(s.start + (anchored ? 0 : s.depths[row]) - window + 1, 0, begin) : 0;
      int last = s.pending;
      while (last > 0 && !s.visible[size_t(row) * s.pending + last - 1]) last--;
      end = std::max(end, s.length + last);
    }
    int first_block = begin / SLOTS, end_block = (end + SLOTS - 1) / SLOTS, stride = end_block * SLOTS;
    static thread_local std::vector<float> scratch;
    float *scores = at_least(scratch, size_t(COUNT) * (stride + 2 * dim)), *q = scores + COUNT * stride;
    float *mixed = q + COUNT * dim, sums[COUNT];
    auto row_of = [&](int i) { return (first + i) / group; };
    auto head_of = [&](int i) { return kv_head * group + (first + i) % group; };
    auto offset_of = [&](int i) { return (size_t(s.first_row + row_of(i)) * heads + head_of(i)) * dim; };
    auto prefetch = [&](const float* block) {
      if (first == 0)
        for (int i = 0; i < SLOTS * dim; i += 16) __builtin_prefetch(block + i);
    };

    for (int i = 0; i < COUNT; i++) {
      std::copy_n(queries + offset_of(i), dim, q + i * dim);
      std::fill(scores + i * stride + first_block * SLOTS, scores + (i + 1) * stride, 0.0f);
    }
    for (int b = first_block; b < end_block; b++) {
      prefetch(b + 1 < end_block ? s.cache.keys(b + 1, kv_head) : s.cache.values(first_block, kv_head));
      add_product<COUNT>(scores + b * SLOTS, stride, q, dim, s.cache.keys(b, kv_head), SLOTS, dim);
    }
    for (int i = 0; i < COUNT; i++)
      sums[i] = weigh(s, row_of(i), scores + i * stride, first_block * SLOTS, end, stride);
    std::fill_n(mixed, COUNT * dim, 0.0f);
    for (int b = first_block; b < end_block; b++) {
      if (b + 1 < end_block) prefetch(s.cache.values(b + 1, kv_head));
      for (int d = 0; d < dim; d += PANEL)
        add_product<COUNT>(mixed + d, dim, scores + b * SLOTS, stride, s.cache.values(b, kv_head) + d, dim,
                           std::min(SLOTS, end - b * SLOTS));
    }
    for (int i = 0; i < COUNT; i++) {
      const float* gate = input(s.first_row + row_of(i)) + head_of(i) * query_stride() + dim;
      for (int d = 0; d < dim; d += LANES) {
        Floats value = load(mixed + i * dim + d) / sums[i];
        store(out + offset_of(i) + d, gated ? value * sigmoid(load(gate + d)) : value);
      }
    }
  }
};

// Writes every row's keys and values, and then attends. With no query heads, it only writes.
KERNEL(attention) {
  AttentionJob job(args);
  struct Task { const Sequence* sequence; int index, first, count; };
  std::vector<Task> tasks;
  for (auto& s : job.sequences)
    for (int row = 0; row < s.rows; row++) tasks.push_back({&s, row, 0, 0});
  parallel_for(tasks.size(), [&](int i) { job.prepare(*tasks[i].sequence, tasks[i].index); }, job.rows >= 32);

  tasks.clear();
  for (auto& s : job.sequences)
    for (int head = 0, queries = s.rows * job.heads / job.kv_heads; head < job.kv_heads; head++)
      for (int first = 0; first < queries; first += PANEL_ROWS) tasks.push_back({&s, head, first, queries - first});
  parallel_for(tasks.size(), [&](int i) {
    const Task& task = tasks[i];
    with_constant<PANEL_ROWS>(task.count,
                              [&](auto count) { job.attend<count>(*task.sequence, task.index, task.first); });
  });
}

// Moves pending slot path[i] to pending slot i. A path ascends, so no source is overwritten before it has been moved.
KERNEL(commit) {
  KvCache cache{args.buffer<float>(), args.integer(), args.integer()};
  int length = args.integer(), count = args.integer();
  for (int i = 0; i < count; i++) {
    int from = length + args.integer(), to = length + i;
    for (int h = 0; from != to && h < cache.kv_heads; h++) {
      const float* source = cache.key(from, h);
      float* target = cache.key(to, h);
      for (int d = 0; d < cache.dim; d++) target[d * SLOTS] = source[d * SLOTS];
      std::copy_n(cache.value(from, h), cache.dim, cache.value(to, h));
    }
  }
}
