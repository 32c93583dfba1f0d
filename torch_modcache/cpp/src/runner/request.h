// A call of generate, with its options checked and merged with the model's settings.
#pragma once

#include "modcache/model.h"
#include "reader/generation_config.h"

namespace modcache::detail {

struct Request {
  // Throws InputMismatchError for a tensor, and std::invalid_argument for a setting.
  Request(const GenerationConfig& config, const at::Tensor& input, const GenerateOptions& options, c10::Device device);

  Settings settings;
  at::Tensor given, mask;
  std::vector<std::optional<std::int64_t>> start_tokens;  // of an encoder-decoder
  std::int64_t prompt_length, least_length, most_length;  // of a whole row
  std::int64_t filler;                                    // the token for a row that has ended
};

}  // namespace modcache::detail
