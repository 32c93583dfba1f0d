#include "runner/host.h"

#include <c10/core/Device.h>
#include <sys/prctl.h>
#include <sys/utsname.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <fstream>
#include <iterator>
#include <sstream>

#include "modcache/errors.h"
#include "reader/bytes.h"
#include "runner/gpu.h"

namespace modcache::detail {
namespace {

std::set<std::string> read_cpu_flags() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  std::string line;
  while (std::getline(cpuinfo, line) && !starts_with(line, "flags") && !starts_with(line, "Features")) {
  }
  utsname system{};
  uname(&system);
#ifdef __aarch64__
  if (const int length = prctl(PR_SVE_GET_VL); length > 0)
    line += " sve_" + std::to_string(8 * (length & PR_SVE_VL_LEN_MASK));
#endif
  std::istringstream words(line + " " + system.machine);
  return {std::istream_iterator<std::string>(words), {}};
}

// Of the library that is loaded, which need not be the one whose headers were compiled.
std::string libtorch_version() {
  const std::uint64_t version = aoti_torch_abi_version();
  return std::to_string(version >> 56) + "." + std::to_string(version >> 48 & 255) + "." +
         std::to_string(version >> 40 & 255);
}

}  // namespace

void require_fit(const Code& code) {
  static const std::set<std::string> flags = read_cpu_flags();
  std::string missing = code.platform == "linux" ? "" : " " + code.platform;
  for (const std::string& flag : code.cpu_flags) missing += flags.count(flag) ? "" : " " + flag;
  if (!missing.empty()) {
    throw CpuFeatureError("the packed code needs what this machine lacks:" + missing +
                          "; pack it on such a machine, or set allow_graphs");
  }
  if (code.torch_version.substr(0, code.torch_version.find_first_not_of("0123456789.")) != libtorch_version()) {
    throw TorchVersionError("the packed code was built with torch " + code.torch_version + ", and libtorch is " +
                            libtorch_version() + "; pack it again, or set allow_graphs");
  }
  if (!code.gpu.empty()) require_same_gpu(code.gpu, c10::Device(code.target).index());
}

}  // namespace modcache::detail
