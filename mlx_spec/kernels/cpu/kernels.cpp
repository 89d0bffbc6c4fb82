// The CPU kernels, which setup.py builds once for each instruction set. They depend on neither MLX nor Python.

#include <string_view>

#include "attention.h"
#include "delta.h"
#include "elementwise.h"
#include "experts.h"
#include "frontier.h"
#include "gradients.h"
#include "linear.h"
#include "sampling.h"
#include "selection.h"
#include "tower.h"
#include "transformer.h"

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

// Returns whether this CPU can run the build of that name in builds.py. Python calls it in the portable build.
EXPORT int can_run(const char* name) {
  std::string_view build = name;
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512vl");
  if (build == "avx2") return avx2;
  if (build == "avx512bw") return avx512;
  if (build == "avx512") return avx512 && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__)
  if (build == "neon") return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  return build == "portable";
}

EXPORT void set_threads(int count) { Pool::instance().grow_to(count); }
