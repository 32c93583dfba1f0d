#include "runner/gpu.h"

#include <dlfcn.h>

#include "modcache/errors.h"

namespace modcache::detail {
namespace {

// Such as "NVIDIA A10 sm_86". It is empty if the driver does not answer, as for AMD's GPUs.
std::string model_of_gpu(int index) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto call = [](const char* name, auto... arguments) {
    const auto function = reinterpret_cast<int (*)(decltype(arguments)...)>(driver ? dlsym(driver, name) : nullptr);
    return function && function(arguments...) == 0;
  };
  constexpr int kMajorVersion = 75, kMinorVersion = 76, kLongestName = 255;
  char name[kLongestName + 1] = {};
  int device = 0, major = 0, minor = 0;
  const bool has_answered = call("cuInit", 0u) && call("cuDeviceGet", &device, index) &&
                            call("cuDeviceGetName", name, kLongestName, device) &&
                            call("cuDeviceGetAttribute", &major, kMajorVersion, device) &&
                            call("cuDeviceGetAttribute", &minor, kMinorVersion, device);
  return has_answered ? name + (" sm_" + std::to_string(major) + std::to_string(minor)) : "";
}

}  // namespace

void require_same_gpu(const std::string& packed_for, int index) {
  const std::string wanted = packed_for.substr(0, packed_for.rfind(" CUDA ")), present = model_of_gpu(index);
  if (!present.empty() && present != wanted) {
    throw UnfitCodeError("the packed code is for the GPU " + wanted + ", and this one is " + present +
                         "; pack it on such a GPU, or set allow_graphs");
  }
}

}  // namespace modcache::detail
