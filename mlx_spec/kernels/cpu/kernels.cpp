// The CPU kernels, which setup.py builds once for each instruction set. They depend on neither MLX nor Python.

#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "frontier.h"
#include "gradients.h"
#include "linear.h"
#include "sampling.h"

// Returns the best build for this CPU: 0 for portable, 1 for AVX2, 2 for AVX-512 and 3 for AVX-512 with VNNI. Python
// calls it in the portable build, which runs on any CPU.
EXPORT int best_instruction_set() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512vl");
  if (!avx512) return 1;
  return __builtin_cpu_supports("avx512vnni") ? 3 : 2;
#else
  return 0;
#endif
}

EXPORT void set_threads(int count) { Pool::instance().grow_to(count); }
