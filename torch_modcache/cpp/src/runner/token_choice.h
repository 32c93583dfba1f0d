// Chooses the next token of each row, as transformers does.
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
  at::Tensor with_rules(at::Tensor scores, const at::Tensor& sequence) const;
  at::Tensor penalized(const at::Tensor& scores, const at::Tensor& sequence) const;
  at::Tensor drawn(at::Tensor scores) const;
  at::Tensor tensor_of(const Tokens& tokens) const;

  const Request& request_;
  const Settings& settings_;
  at::Tensor padding_, ends_, suppressed_;
  std::vector<at::Tensor> banned_runs_;  // runs of tokens that may not be completed, as [rows or 1, runs, length]
  std::optional<at::Generator> generator_;
};

}  // namespace modcache::detail
