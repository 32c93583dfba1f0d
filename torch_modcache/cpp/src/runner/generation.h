// The loop of generation, over the plans that were packed for it.
#pragma once

#include <mutex>

#include "runner/program.h"

namespace modcache::detail {

// `programs` has one for each of the generation's plans. If they change a buffer, each step takes `turns`.
at::Tensor generate(const Generation& generation, const std::vector<Program>& programs, std::mutex* turns,
                    const at::Tensor& given, const GenerateOptions& options);

}  // namespace modcache::detail
