// Chooses the next token of each row. The native library scores it, and torch draws as it does in transformers.
#pragma once

#include <ATen/core/Generator.h>

#include "runner/request.h"

namespace modcache::detail {

class TokenChoice {
 public:
  // `mask` is that of the decoder's prompt.
  TokenChoice(const Request& request, const at::Tensor& mask, std::optional<std::uint64_t> seed);

  at::Tensor next(const at::Tensor& logits, const at::Tensor& sequence) const;
  at::Tensor is_an_end(const at::Tensor& tokens) const;

 private:
  at::Tensor scores_for(const at::Tensor& logits, const at::Tensor& sequence) const;

  const Request& request_;
  const Settings& settings_;
  at::Tensor ends_;
  Tokens mask_, sources_, bad_words_, forced_first_;  // as interface.h has them
  std::optional<at::Generator> generator_;
};

}  // namespace modcache::detail
