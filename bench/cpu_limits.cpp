// Loops that do nothing but read memory, or nothing but multiply. cpu_kernels.py compiles this with a build's flags.

#include "int8_dot.h"
#include "launch.h"
#include "threads.h"

constexpr int PARTS = 64;  // Each job is split into this many parts for the threads.
constexpr int CHAINS = 12;  // This many independent sums hide the latency of an instruction.

EXPORT void set_threads(int count) { Pool::instance().grow_to(count); }

KERNEL(read_memory) {
  size_t words = args.integer() / PARTS;
  const uint32_t* data = args.buffer<uint32_t>();
  uint32_t* out = args.buffer<uint32_t>();
  parallel_for(PARTS, [&](int part) {
    Words merged{};
    for (const uint32_t *at = data + part * words, *end = at + words; at < end; at += 16) {
      __builtin_prefetch(at + 1024);
      UNROLL for (int i = 0; i < 16; i += LANES) merged ^= load<Words>(at + i);
    }
    out[part] = merged[0];
  });
}

// Does about as many multiply-adds as the launch asks for, `per_step` of them in each call of `step`.
template <class Step>
void repeat(Arguments& args, int per_step, const Step& step) {
  long steps = long(args.real()) / (PARTS * CHAINS * per_step);
  uint32_t* out = args.buffer<uint32_t>();
  parallel_for(PARTS, [&](int part) {
    Words sums[CHAINS], operand{};
    UNROLL for (Words& sum : sums) keep_in_register(sum = Words{});
    for (long i = 0; i < steps; i++) {
      keep_in_register(operand);  // This hides its value from the compiler.
      UNROLL for (Words& sum : sums) keep_in_register(sum = step(sum, operand));
    }
    out[part] = sums[0][0];
  });
}

KERNEL(multiply_int8) {
  repeat(args, 4 * LANES, [](Words sum, Words operand) { return add_dot(sum, operand, operand); });
}

KERNEL(multiply_float) {
  repeat(args, LANES, [](Words sum, Words operand) {
    return (Words)multiply_add((Floats)operand, (Floats)operand, (Floats)sum);
  });
}
