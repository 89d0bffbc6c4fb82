// Argmax, top-k and Gumbel-max sampling over rows of logits, without sorting a whole row. ../sampling.py explains the
// sampling.
#pragma once

#include <functional>

#include "launch.h"
#include "rows.h"
#include "threads.h"

// Hashes each word with Chris Wellons's lowbias32.
INLINE Words scramble(Words x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// Returns the noise of `tokens` at the position whose two key words are given: see gumbel() in ../sampling.py.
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

// A value with its index in the row. Sorting puts the largest values first, and equal ones in index order.
struct Entry {
  float value;
  int32_t index;
  bool operator<(const Entry& other) const { return value != other.value ? value > other.value : index < other.index; }
};

// Fills `entries` with the values of `x` that are at least `floor`.
inline void collect(const float* x, int size, float floor, std::vector<Entry>& entries) {
  entries.clear();
  for (int i = 0; i < size; i += LANES)
    if (any(load_some(x + i, size - i, -INFINITY) >= floor))
      for (int j = i; j < std::min(i + LANES, size); j++)
        if (x[j] >= floor) entries.push_back({x[j], j});
}

// Returns a vector that starts with the k largest entries, largest first and with ties in index order. The vector is
// valid until this thread's next call.
inline const std::vector<Entry>& best_entries(const float* x, int size, int k) {
  static thread_local std::vector<Entry> entries;
  static thread_local std::vector<float> peaks;
  // Take the maxima of at least 2k disjoint sets of entries. The k-th largest of them is a threshold that at least k
  // entries reach, and few more.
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
  if (int(entries.size()) < k) entries.resize(k, {-INFINITY, 0});  // This happens only if the row holds NaN.
  std::partial_sort(entries.begin(), entries.begin() + k, entries.end());
  return entries;
}

// Returns the threshold of top-p: the smallest logit with less than top_p of the probability mass above it. It is found
// by halving the candidates repeatedly. `top` is the largest logit.
inline float nucleus_floor(const float* x, int size, float top, float top_p) {
  static thread_local std::vector<Entry> entries;
  float mass = sum_exp(x, size, top);
  // The entries below this threshold have too little mass, even together, for any of them to be in the nucleus.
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

// Returns the token with the largest score(logits, tokens). The lowest id wins a tie.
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
  const float* tokens = args.buffer<float>();  // These are int32. They are loaded as floats and cast back, bit for bit.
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
    float normalizer = entries[0].value + std::log(sum_exp(x, size, entries[0].value));
    for (int i = 0; i < k; i++)
      ids[row * k + i] = entries[i].index, logprobs[row * k + i] = entries[i].value - normalizer;
  });
}
