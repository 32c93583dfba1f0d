// Prints why code that was packed for the first argument does not suit the GPU whose number is the second.
#include <cstdio>

#include "runner/gpu.cpp"

int main(int, char** arguments) {
  try {
    modcache::detail::require_same_gpu(arguments[1], std::stoi(arguments[2]));
  } catch (const modcache::UnfitCodeError& error) {
    std::puts(error.what());
  }
}
