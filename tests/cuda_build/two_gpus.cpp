// Stands in for NVIDIA's driver, on a machine with two models of GPU.
#include <cstdio>

extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGet(int* device, int index) { return *device = index, index > 1; }
int cuDeviceGetName(char* name, int room, int device) {
  return std::snprintf(name, room, device ? "Tesla T4" : "NVIDIA A10"), 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  constexpr int kMajorVersion = 75, kVersions[] = {86, 75};
  return *value = attribute == kMajorVersion ? kVersions[device] / 10 : kVersions[device] % 10, 0;
}
}
