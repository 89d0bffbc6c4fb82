// How a kernel is declared, how it receives its arguments, and where it gets scratch memory.
#pragma once

#include <cstddef>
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

// Returns room for `count` values, in a vector that a thread keeps between launches.
template <class T>
T* at_least(std::vector<T>& scratch, size_t count) {
  if (scratch.size() < count) scratch.resize(count);
  return scratch.data();
}
