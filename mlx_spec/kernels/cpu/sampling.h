// Argmax, top-k and position-keyed sampling over rows of logits, with no full sort.
#pragma once

#include <functional>

#include "launch.h"
#include "rows.h"
#include "threads.h"

INLINE Words scramble(Words x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// The noise of `tokens` at the position whose two key words are given: see gumbel() in sampling.py.
INLINE Floats gumbel(Words tokens, const uint32_t* key) {
  Words bits = scramble(scramble(tokens + key[0]) ^ key[1]);
  Floats u = (to_floats((Ints)(bits >> 1)) + 0.5f) * 0x1p-31f;
  u = u < 1.0f ? u : splat(1 - 0x1p-24f);
  Floats series = u * (1.0f + u * (0.5f + u * (1.0f / 3 + u * (0.25f + u * 0.2f))));
  return -logarithm(u < 0.05f ? series : -logarithm(1.0f - u));
}

INLINE Words lane_numbers() {
  Words numbers;
  for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

struct Entry {
  float value;
  int32_t index;
  bool operator<(const Entry& other) const { return value != other.value ? value > other.value : index < other.index; }
};

inline void collect(const float* x, int size, float floor, std::vector<Entry>& entries) {
  entries.clear();
  for (int i = 0; i < size; i += LANES)
    if (any(load_some(x + i, size - i, -INFINITY) >= floor))
      for (int j = i; j < std::min(i + LANES, size); j++)
        if (x[j] >= floor) entries.push_back({x[j], j});
}

// The k largest entries, best first, ties in index order.
inline const std::vector<Entry>& best_entries(const float* x, int size, int k) {
  static thread_local std::vector<Entry> entries;
  static thread_local std::vector<float> peaks;
  // The maxima of 2k disjoint sets of entries: the k-th of them is a floor that few entries pass.
  int sets = (2 * k + LANES - 1) / LANES * LANES;
  float floor = -INFINITY;
  if (2 * sets <= size) {
    peaks.assign(sets, -INFINITY);
    for (int base = 0; base + sets <= size; base += sets)
      for (int i = 0; i < sets; i += LANES) store(&peaks[i], larger(load(x + base + i), load(&peaks[i])));
    std::nth_element(peaks.begin(), peaks.begin() + k - 1, peaks.end(), std::greater<>());
    floor = peaks[k - 1];
  }
  collect(x, size, floor, entries);
  if (int(entries.size()) < k) entries.resize(k, {-INFINITY, 0});  // only if the row holds NaN
  std::partial_sort(entries.begin(), entries.begin() + k, entries.end());
  return entries;
}

// The smallest logit with less than top_p of the mass above it, found by halving the candidates.
inline float nucleus_floor(const float* x, int size, float top, float top_p) {
  static thread_local std::vector<Entry> entries;
  float mass = sum_exp(x, size, top);
  // Entries below this hold too little mass between them to reach the nucleus.
  collect(x, size, top + std::min(0.0f, std::log((1 - top_p) * mass / size)), entries);
  if (entries.empty()) return top;
  auto low = entries.begin(), high = entries.end();
  for (double above = 0; high - low > 1;) {
    auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high);
    double reached = above;
    for (auto entry = low; entry != middle; ++entry) reached += std::exp(entry->value - top);
    if (reached < double(top_p) * mass) low = middle, above = reached;
    else high = middle;
  }
  return low->value;
}

// The index of the largest score(logits, tokens), the first of equals.
template <class Score>
INLINE int best_token(const float* x, int size, const Score& score) {
  Floats best = splat(-INFINITY);
  Words tokens = lane_numbers(), winners{};
  for (int i = 0; i < size; i += LANES, tokens += LANES) {
    Floats scores = score(load_some(x + i, size - i, -INFINITY), tokens);
    winners = scores > best ? tokens : winners;
    best = larger(scores, best);
  }
  Entry winner{best[0], int32_t(winners[0])};
  for (int i = 1; i < LANES; i++) winner = std::min(winner, Entry{best[i], int32_t(winners[i])});
  return winner.index;
}

KERNEL(argmax) {
  int rows = args.integer(), size = args.integer();
  const float* logits = args.buffer<float>();
  int32_t* out = args.buffer<int32_t>();
  parallel_for(rows, [&](int row) {
    out[row] = best_token(logits + size_t(row) * size, size, [](Floats x, Words) { return x; });
  });
}

KERNEL(sample) {
  int rows = args.integer(), size = args.integer();
  float temperature = args.real(), top_p = args.real(), min_p = args.real();
  int top_k = args.integer();
  const float* logits = args.buffer<float>();
  const uint32_t* keys = args.buffer<uint32_t>();
  int32_t* out = args.buffer<int32_t>();
  parallel_for(rows, [&](int row) {
    const float* x = logits + size_t(row) * size;
    float top = row_max(x, size), floor = -INFINITY;
    if (top_p < 1) floor = nucleus_floor(x, size, top, top_p);
    if (min_p > 0) floor = std::max(floor, top + std::log(min_p));
    if (top_k > 0 && top_k < size) floor = std::max(floor, best_entries(x, size, top_k)[top_k - 1].value);
    out[row] = best_token(x, size, [&](Floats values, Words tokens) {
      Floats dropped = splat(-INFINITY);
      if (!any(values >= floor)) return dropped;
      return values >= floor ? values - top + temperature * gumbel(tokens, keys + 2 * row) : dropped;
    });
  });
}

KERNEL(gumbel) {
  int rows = args.integer(), size = args.integer();
  const float* tokens = args.buffer<float>();  // int32, moved as bits
  const uint32_t* keys = args.buffer<uint32_t>();
  float* out = args.buffer<float>();
  for (int row = 0; row < rows; row++, tokens += size, out += size)
    for (int i = 0; i < size; i += LANES)
      store_some(out + i, size - i, gumbel((Words)load_some(tokens + i, size - i), keys + 2 * row));
}

KERNEL(top_k) {
  int rows = args.integer(), size = args.integer(), k = args.integer();
  const float* logits = args.buffer<float>();
  int32_t* ids = args.buffer<int32_t>();
  float* logprobs = args.buffer<float>();
  parallel_for(rows, [&](int row) {
    const float* x = logits + size_t(row) * size;
    const auto& entries = best_entries(x, size, k);
    float normaliser = entries[0].value + std::log(sum_exp(x, size, entries[0].value));
    for (int i = 0; i < k; i++)
      ids[row * k + i] = entries[i].index, logprobs[row * k + i] = entries[i].value - normaliser;
  });
}
