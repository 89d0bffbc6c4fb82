// Loads a build of the kernels, and runs the launches that arrive on the standard input. qemu.py is the other end.

#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

// Reads a number of bytes, and then those bytes. The end of the input ends the program.
std::string read_field() {
  uint64_t size;
  if (std::fread(&size, sizeof size, 1, stdin) != 1) std::exit(0);
  std::string bytes(size, 0);
  if (std::fread(bytes.data(), 1, size, stdin) != size) std::exit(1);
  return bytes;
}

// Usage: runner LIBRARY [BUILD]. With a build's name, it only prints whether the emulated CPU can run that build.
int main(int count, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  if (count > 2) return std::printf("%d", ((int (*)(const char*))dlsym(library, "can_run"))(arguments[2])), 0;
  ((void (*)(int))dlsym(library, "set_threads"))(2);
  for (;;) {
    std::string name = read_field(), numbers = read_field();
    std::vector<std::string> buffers(std::stoi(read_field()));
    std::vector<void*> addresses;
    for (auto& buffer : buffers) addresses.push_back((buffer = read_field()).data());
    auto kernel = (void (*)(void* const*, const double*))dlsym(library, ("kernel_" + name).c_str());
    kernel(addresses.data(), (const double*)numbers.data());
    for (auto& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
    std::fflush(stdout);
  }
}
