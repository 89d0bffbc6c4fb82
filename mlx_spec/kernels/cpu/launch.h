// How a kernel is declared, how it receives its arguments, and where it gets scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

// Hands out a launch's buffers and numbers in the order in which the Python launcher listed them.
struct Arguments {
  void* const* buffers;
  const double* numbers;

  template <class T>
  T* buffer() { return static_cast<T*>(*buffers++); }
  template <class T>
  T* buffer_if(bool present) { return present ? buffer<T>() : nullptr; }
  int integer() { return int(*numbers++); }
  float real() { return float(*numbers++); }
};

// Declares a kernel, whose body reads its arguments from `args`. Python launches it as library["name"].
#define KERNEL(name)                                                          \
  static void run_##name(Arguments args);                                     \
  EXPORT void kernel_##name(void* const* buffers, const double* numbers) {    \
    run_##name({buffers, numbers});                                           \
  }                                                                           \
  static void run_##name(Arguments args)

// Returns room for `count` values, in a vector that a thread keeps between launches. It starts at a cache line.
template <class T>
T* at_least(std::vector<T>& scratch, size_t count) {
  constexpr size_t LINE = 64;
  size_t padded = count + LINE / sizeof(T) + 1;
  if (scratch.size() < padded) scratch.resize(padded);
  return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(scratch.data()) + LINE - 1) / LINE * LINE);
}
