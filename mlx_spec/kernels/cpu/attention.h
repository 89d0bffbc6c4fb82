// Tree attention for several sequences: the head norms, RoPE, the write to the KV cache, and the weighted sum.
//
// In a KV cache, a node's ancestors lie in position order, and every other slot gets a weight of exactly zero. So a
// node's sums are exactly those of plain decoding.
#pragma once

#include "kv_formats.h"
#include "launch.h"
#include "rows.h"
#include "threads.h"

constexpr int PREFETCH_BLOCKS = 2;
constexpr int MAX_TASK_PANELS = 4;  // More would push their scores out of the second-level cache.

// The scores of one query. Those of up to PANEL_ROWS queries are laid out together, as [block][query][slot].
struct Scores {
  static constexpr int BLOCK_STRIDE = PANEL_ROWS * SLOTS;
  float* first;

  float& operator[](unsigned slot) const { return first[slot / SLOTS * BLOCK_STRIDE + slot % SLOTS]; }
};

// The arguments of one launch. AttentionSpec in ../attention.py describes the layer's settings.
struct AttentionJob {
  // One sequence's rows in the launch, with its TreeLayout and its KV cache.
  struct Sequence {
    int first_row, rows;
    int length, pending;    // The numbers of committed and pending slots. This pass's rows are the last pending ones.
    int start;              // The position of a row at depth 0.
    int window, sinks;      // The cache's SlidingWindow.
    int bits, group_size;   // The cache's format.
    const int32_t* depths;  // [rows]
    const bool* visible;    // [rows, pending]
    int sees_ahead;         // Whether the window hides only earlier rows.
    int selected_count;     // It is 0 unless the attention is sparse.
    const int32_t* selected;  // [rows, selected_count]
    void* cache;
  };

  // Some panels of the queries that share a KV head.
  struct Task {
    const Sequence* sequence;
    int kv_head, first_panel, end_panel;
  };

  int heads, kv_heads, dim;
  bool gated;  // Each head's query is followed by its output gate.
  bool anchored;  // The window is measured from depth 0, and hides no pending row.
  float scale, eps;
  int rope_dims;
  bool interleaved;
  float rope_scale;
  bool normed_values, shares_cache;
  const float *qkv, *q_norm, *k_norm, *periods, *sink_logits;
  std::vector<Sequence> sequences;
  float* out;             // [row][head][dim]
  const float* rotations;  // [row][cosines, then sines]
  int rows = 0;

  explicit AttentionJob(Arguments& args)
      : heads(args.integer()), kv_heads(args.integer()), dim(args.integer()), gated(args.integer()),
        anchored(args.integer()), scale(args.real()), eps(args.real()),
        rope_dims(args.integer()), interleaved(args.integer()), rope_scale(args.real()),
        normed_values(args.integer()), shares_cache(args.integer()), qkv(args.buffer<float>()) {
    bool normed = args.integer();
    q_norm = args.buffer_if<float>(normed), k_norm = args.buffer_if<float>(normed);
    periods = args.buffer_if<float>(rope_dims);
    sink_logits = args.buffer_if<float>(args.integer());
    sequences.resize(args.integer());
    for (auto& s : sequences) {
      s = {rows, args.integer(), args.integer(), args.integer(), args.integer(), args.integer(), args.integer(),
           args.integer(), args.integer(), args.buffer<int32_t>(), args.buffer<bool>(), args.integer(), args.integer(),
           nullptr, nullptr};
      s.selected = args.buffer_if<int32_t>(s.selected_count);
      rows += s.rows;
    }
    for (auto& s : sequences) s.cache = args.buffer<void>();
    out = args.buffer_if<float>(heads);
    rotations = find_rotations();
  }

  // Returns the rotations of all rows. The layers of a pass mostly have the same, so the last ones are kept.
  const float* find_rotations() const {
    static thread_local std::vector<float> key, last_key, table;
    int half = rope_dims / 2;
    key.assign(periods, periods + half);
    key.push_back(rope_scale);
    size_t first_position = key.size();
    for (auto& s : sequences)
      for (int row = 0; row < s.rows; row++) key.push_back(s.start + s.depths[row]);
    key.push_back(half);
    if (key == last_key) return table.data();
    table.resize(size_t(rows) * rope_dims);
    for (size_t row = 0; row < size_t(rows); row++)
      for (int i = 0; i < half; i++) {
        float angle = key[first_position + row] * (1 / periods[i]);
        table[row * rope_dims + i] = std::cos(angle) * rope_scale;
        table[row * rope_dims + half + i] = std::sin(angle) * rope_scale;
      }
    last_key = key;
    return table.data();
  }

  int query_stride() const { return gated ? 2 * dim : dim; }
  int row_size() const { return heads * query_stride() + (shares_cache ? 0 : 2 * kv_heads * dim); }
  const float* input(int row) const { return qkv + size_t(row) * row_size(); }

  // Applies a norm and RoPE to one head of a row of the launch.
  void norm_and_rotate(int row, const float* x, const float* norm, float* __restrict y) const {
    int half = rope_dims / 2;
    const float *cos = rotations + size_t(row) * rope_dims, *sin = cos + half;
    norm ? rms_norm(x, dim, norm, nullptr, eps, y) : (void)std::copy_n(x, dim, y);
    auto rotate = [&](int i, float& a, float& b) {
      float first = a * cos[i] - b * sin[i];
      b = a * sin[i] + b * cos[i], a = first;
    };
    if (interleaved)
      for (int i = 0; i < half; i++) rotate(i, y[2 * i], y[2 * i + 1]);
    else
      for (int i = 0; i < half; i++) rotate(i, y[i], y[i + half]);
  }

  template <class Format>
  KvCache<typename Format::Entry> cache_of(const Sequence& s, Format format) const {
    return {static_cast<typename Format::Entry*>(s.cache), kv_heads, format.width()};
  }

  // Writes the keys and values of one head to the cache, for all of a sequence's rows.
  template <class Format>
  void write(const Sequence& s, Format format, int kv_head) const {
    static thread_local std::vector<float> float_scratch;
    static thread_local std::vector<typename Format::Entry> entry_scratch;
    float* rotated = at_least(float_scratch, dim);
    auto *key = at_least(entry_scratch, 2 * format.width()), *value = key + format.width();
    for (int row = 0; row < s.rows; row++) {
      const float* x = input(s.first_row + row) + heads * query_stride() + kv_head * dim;
      norm_and_rotate(s.first_row + row, x, k_norm, rotated);
      format.encode(rotated, key);
      const float* raw_value = x + kv_heads * dim;
      float factor = normed_values ? inverse_rms(raw_value, dim, eps) : 1;
      for (int i = 0; i < dim; i++) rotated[i] = raw_value[i] * factor;
      format.encode(rotated, value);
      cache_of(s, format).set(s.length + s.pending - s.rows + row, kv_head, key, 1, value);
    }
  }

  // Returns the slot from which a row's window is measured. It is the one that the row would have in plain decoding.
  int window_end(const Sequence& s, int row) const { return s.length + (anchored ? 0 : s.depths[row]); }

  // Masks one query's scores for the keys whose positions its row has not selected.
  void mask_unselected(const Sequence& s, int row, Scores scores, int end) const {
    const int32_t *next = s.selected + size_t(row) * s.selected_count, *last = next + s.selected_count;
    for (int slot = 0, position = 0; slot < end; slot++) {
      if (slot >= s.length && !s.visible[size_t(row) * s.pending + slot - s.length]) continue;
      if (next != last && *next == position) next++;
      else scores[slot] = -INFINITY;
      position++;
    }
  }

  // Masks one query's scores for the slots [begin, end), turns them into unnormalized softmax weights, and returns
  // their sum. `begin` is the start of a block. The order of the additions must be that of plain decoding. So a pending
  // key's weight is added to the partial sum of the slot that plain decoding would give it, its `plain_slot`.
  float weigh(const Sequence& s, int row, int head, Scores scores, int begin, int end) const {
    if (s.selected) mask_unselected(s, row, scores, end);
    const bool* visible = s.visible + size_t(row) * s.pending;
    int here = window_end(s, row);
    for (int slot = std::max(begin, s.sinks); s.window && slot < std::min(here - s.window + 1, s.length); slot++)
      scores[slot] = -INFINITY;
    for (int slot = s.length, plain_slot = s.length; slot < end; slot++) {
      bool seen = visible[slot - s.length];
      int distance = s.sees_ahead ? here - plain_slot : std::abs(here - plain_slot);
      bool is_outside = s.window && !anchored && plain_slot >= s.sinks && distance >= s.window;
      if (!seen || is_outside) scores[slot] = -INFINITY;
      plain_slot += seen;
    }
    if (end % SLOTS) std::fill_n(&scores[end], SLOTS - end % SLOTS, -INFINITY);
    Floats tops = splat(-INFINITY), sums[SUM_VECTORS] = {};
    for (int slot = begin; slot < end; slot += SLOTS)
      UNROLL for (int v = 0; v < SUM_VECTORS; v++) tops = larger(load(&scores[slot] + v * LANES), tops);
    float sink = sink_logits ? sink_logits[head] : -INFINITY, top = std::max(largest(tops), sink);
    int whole = s.length / SLOTS * SLOTS;
    for (int slot = begin; slot < end; slot += SLOTS)
      UNROLL for (int v = 0; v < SUM_VECTORS; v++) {
        Floats weight = exponential(load(&scores[slot] + v * LANES) - top);
        store(&scores[slot] + v * LANES, weight);
        if (slot < whole) sums[v] += weight;
      }
    float lanes[PARTIAL_SUMS];
    std::memcpy(lanes, sums, sizeof lanes);
    for (unsigned slot = whole, plain_slot = whole; int(slot) < end; slot++)
      if (int(slot) < s.length || visible[slot - s.length]) lanes[plain_slot++ % PARTIAL_SUMS] += scores[slot];
    std::memcpy(sums, lanes, sizeof lanes);
    return total(sums) + exponential(splat(sink - top))[0];
  }

  // Computes the outputs of a task's queries. Each block of the cache is made ready once, for all of its panels.
  template <class Format>
  void attend(const Task& task, Format format) const {
    const Sequence& s = *task.sequence;
    auto cache = cache_of(s, format);
    int group = heads / kv_heads, begin = s.length, end = s.length, panels = task.end_panel - task.first_panel;
    auto first_of = [&](int panel) { return first_query(s, task.first_panel + panel); };
    auto count_of = [&](int panel) { return first_of(panel + 1) - first_of(panel); };
    for (int row = first_of(0) / group; row <= (first_of(panels) - 1) / group; row++) {
      begin = s.window && !s.sinks ? std::clamp(window_end(s, row) - s.window + 1, 0, begin) : 0;
      int last = s.pending;
      while (last > 0 && !s.visible[size_t(row) * s.pending + last - 1]) last--;
      end = std::max(end, s.length + last);
    }
    int first_block = begin / SLOTS, end_block = (end + SLOTS - 1) / SLOTS, blocks = end_block - first_block;

    // Each panel has its queries as [dim][query], its outputs as [query][dim], and then its scores.
    static thread_local std::vector<float> scratch;
    size_t panel_size = size_t(PANEL_ROWS) * (2 * dim + end_block * SLOTS);
    float* dequantized = at_least(scratch, SLOTS * dim + panels * panel_size);
    float sums[MAX_TASK_PANELS][PANEL_ROWS];
    int counts[MAX_TASK_PANELS];
    auto q_of = [&](int panel) { return dequantized + SLOTS * dim + panel * panel_size; };
    auto mixed_of = [&](int panel) { return q_of(panel) + PANEL_ROWS * dim; };
    auto scores_of = [&](int panel, int b) { return mixed_of(panel) + PANEL_ROWS * dim + b * Scores::BLOCK_STRIDE; };
    auto head_of = [&](int query) { return task.kv_head * group + query % group; };
    auto input_of = [&](int query) { return input(s.first_row + query / group) + head_of(query) * query_stride(); };
    // All blocks of keys are read, and then all blocks of values. This returns the one to prefetch at a step.
    auto later = [&](int step) {
      step = std::min(step + PREFETCH_BLOCKS, 2 * blocks - 1);
      if (step < blocks) return cache.keys(first_block + step, task.kv_head);
      return cache.values(first_block + step - blocks, task.kv_head);
    };

    for (int panel = 0; panel < panels; panel++) {
      counts[panel] = count_of(panel);
      for (int i = 0, query = first_of(panel); i < counts[panel]; i++, query++) {
        norm_and_rotate(s.first_row + query / group, input_of(query), q_norm, dequantized);
        for (int d = 0; d < dim; d++) q_of(panel)[d * PANEL_ROWS + i] = dequantized[d] * scale;
      }
      std::fill_n(mixed_of(panel), counts[panel] * dim, 0.0f);
    }
    for (int b = first_block; b < end_block; b++) {
      auto keys = format.keys(cache.keys(b, task.kv_head), later(b - first_block), dequantized);
      for (int panel = 0; panel < panels; panel++) score(scores_of(panel, b), q_of(panel), counts[panel], keys);
    }
    for (int panel = 0; panel < panels; panel++)
      for (int i = 0, query = first_of(panel); i < counts[panel]; i++, query++)
        sums[panel][i] =
            weigh(s, query / group, head_of(query), {scores_of(panel, 0) + i * SLOTS}, first_block * SLOTS, end);
    for (int b = first_block; b < end_block; b++) {
      auto values = format.values(cache.values(b, task.kv_head), later(blocks + b - first_block), dequantized);
      for (int panel = 0; panel < panels; panel++)
        mix(mixed_of(panel), scores_of(panel, b), counts[panel], values, std::min(SLOTS, end - b * SLOTS));
    }
    for (int panel = 0; panel < panels; panel++)
      for (int i = 0, query = first_of(panel); i < counts[panel]; i++, query++) {
        float* y = out + (size_t(s.first_row + query / group) * heads + head_of(query)) * dim;
        for (int d = 0; d < dim; d += LANES) {
          Floats value = load(mixed_of(panel) + i * dim + d) / sums[panel][i];
          store(y + d, gated ? value * sigmoid(load(input_of(query) + dim + d)) : value);
        }
      }
  }

  // Sets the scores of a panel of `count` queries for one block of keys. If this and `mix` are inlined, their sums no
  // longer stay in registers.
  template <class T>
  NEVER_INLINE void score(float* scores, const float* q, int count, ReadyBlock<T> keys) const {
    with_constant<PANEL_ROWS>(count, [&](auto size) {
      Product<T>{scores, SLOTS, q, 1, PANEL_ROWS, keys.channels, SLOTS, dim, true, keys.later}
          .template run<size>(SLOTS);
    });
  }

  // Adds the first `slots` values of a block, times their weights, to the outputs of a panel of `count` queries.
  template <class T>
  NEVER_INLINE void mix(float* mixed, const float* weights, int count, ReadyBlock<T> values, int slots) const {
    with_constant<PANEL_ROWS>(count, [&](auto size) {
      Product<T>{mixed, size_t(dim), weights, SLOTS, 1, values.channels, size_t(dim), slots, false, values.later}
          .template run<size>(dim);
    });
  }

  // A KV head's queries are numbered row by row, and divided evenly into panels of at most PANEL_ROWS.
  int query_count(const Sequence& s) const { return s.rows * heads / kv_heads; }
  int panel_count(const Sequence& s) const { return (query_count(s) + PANEL_ROWS - 1) / PANEL_ROWS; }
  int first_query(const Sequence& s, int panel) const { return int64_t(query_count(s)) * panel / panel_count(s); }

  // Divides the panels into tasks. On a quantized cache a task has several, so that they share the dequantization, but
  // it never reaches across the end of one thread's share of the sequence's work.
  std::vector<Task> plan() const {
    std::vector<Task> tasks;
    int threads = Pool::instance().size();
    for (auto& s : sequences) {
      int panels = panel_count(s), share = (panels * kv_heads + threads - 1) / threads;
      int most = s.bits < 16 ? MAX_TASK_PANELS : 1;
      for (int head = 0; head < kv_heads; head++)
        for (int first = 0; first < panels; first = tasks.back().end_panel) {
          int left_in_share = share - (head * panels + first) % share;
          tasks.push_back({&s, head, first, std::min({panels, first + most, first + left_in_share})});
        }
    }
    return tasks;
  }

  // Writes every row's keys and values, and then attends. With no query heads, it only writes.
  void run() const {
    parallel_for(shares_cache ? 0 : sequences.size() * kv_heads, [&](int i) {
      const Sequence& s = sequences[i / kv_heads];
      with_format(s.bits, dim, s.group_size, [&](auto format) { write(s, format, i % kv_heads); });
    }, rows > 16);
    std::vector<Task> tasks = plan();
    parallel_for(tasks.size(), [&](int i) {
      const Sequence& s = *tasks[i].sequence;
      with_format(s.bits, dim, s.group_size, [&](auto format) { attend(tasks[i], format); });
    });
  }
};

KERNEL(attention) { AttentionJob(args).run(); }
