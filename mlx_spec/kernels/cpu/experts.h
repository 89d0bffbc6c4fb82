// The experts of a mixture-of-experts layer. Each chosen expert's weights are read once, for all the rows that chose
// it.
#pragma once

#include <numeric>

#include "linear.h"

// The experts' matrices lie one after another, and each is a whole number of tiles. The inputs are gathered in the
// order of their experts, each expert overwrites its inputs with its outputs, and those are summed into their rows.
KERNEL(experts) {
  Packed gate_up(args), down(args);
  bool int8_up = args.integer(), int8_down = args.integer();
  int count = args.integer(), rows = args.integer(), k = args.integer(), choices = rows * k;
  const float* x = args.buffer<float>();
  const int32_t* chosen = args.buffer<int32_t>();
  const float* weights = args.buffer<float>();
  float* out = args.buffer<float>();
  size_t size = gate_up.inputs;

  std::vector<int> order(choices), place(choices);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int a, int b) { return chosen[a] < chosen[b]; });
  static thread_local std::vector<float> scratch;
  float *gathered = at_least(scratch, choices * size + size_t(rows) * down.inputs), *inner = gathered + choices * size;
  for (int i = 0; i < choices; i++) {
    place[order[i]] = i;
    std::copy_n(x + order[i] / k * size, size, gathered + i * size);
  }
  for (int first = 0, end = 0; first < choices; first = end) {
    int expert = chosen[order[first]];
    while (end < choices && end - first < rows && chosen[order[end]] == expert) end++;
    float* own = gathered + first * size;
    LinearJob(gate_up.part(expert, count), end - first, int8_up, true, own, inner).run();
    LinearJob(down.part(expert, count), end - first, int8_down, false, inner, own).run();
  }
  std::fill_n(out, rows * size, 0.0f);
  for (int choice = 0; choice < choices; choice++)
    for (size_t i = 0; i < size; i++)
      out[choice / k * size + i] += weights[choice] * gathered[place[choice] * size + i];
}
