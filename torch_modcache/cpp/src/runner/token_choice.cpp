#include "runner/token_choice.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/isin.h>
#include <ATen/ops/tensor.h>

#include "interface.h"

namespace modcache::detail {
namespace {

Tokens tokens_in(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.to(at::kCPU, at::kLong).contiguous();
  return Tokens(plain.const_data_ptr<std::int64_t>(), plain.const_data_ptr<std::int64_t>() + plain.numel());
}

ModcacheTokens lent(const Tokens& tokens) { return {tokens.data(), static_cast<std::int64_t>(tokens.size())}; }

}  // namespace

TokenChoice::TokenChoice(const Request& request, const at::Tensor& mask, std::optional<std::uint64_t> seed)
    : request_(request),
      settings_(request.settings),
      ends_(at::tensor(settings_.end_tokens, mask.options())),
      mask_(tokens_in(mask)) {
  if (request.given.dim() == 2 && !request.given.is_floating_point()) sources_ = tokens_in(request.given);
  for (const Tokens& word : settings_.bad_words) {
    bad_words_.push_back(word.size());
    bad_words_.insert(bad_words_.end(), word.begin(), word.end());
  }
  if (settings_.forced_first_token) forced_first_ = {*settings_.forced_first_token};
  if (seed) generator_ = at::detail::createCPUGenerator(*seed);
}

at::Tensor TokenChoice::next(const at::Tensor& logits, const at::Tensor& sequence) const {
  const at::Tensor scores = scores_for(logits, sequence);
  const at::Tensor chosen =
      settings_.do_sample ? scores.softmax(1).multinomial(1, false, generator_).select(1, 0) : scores.argmax(1);
  return chosen.to(logits.device());
}

at::Tensor TokenChoice::is_an_end(const at::Tensor& tokens) const { return at::isin(tokens, ends_); }

at::Tensor TokenChoice::scores_for(const at::Tensor& logits, const at::Tensor& sequence) const {
  if (logits.dim() != 2 || logits.size(0) != sequence.size(0))
    throw std::invalid_argument("the logits do not have one row for each prompt");
  ModcacheTokenRules rules{};
  rules.rows = sequence.size(0), rules.prompt_length = request_.prompt_length;
  rules.least_length = request_.least_length, rules.most_length = request_.most_length;
  rules.prompt_mask = lent(mask_), rules.sources = lent(sources_);
  rules.bad_words = lent(bad_words_), rules.ends = lent(settings_.end_tokens);
  rules.suppressed = lent(settings_.suppress_tokens), rules.suppressed_at_first = lent(settings_.begin_suppress_tokens);
  rules.forced_first = lent(forced_first_), rules.forced_last = lent(settings_.forced_end_tokens);
  rules.no_repeat_ngram_size = settings_.no_repeat_ngram_size;
  rules.encoder_no_repeat_ngram_size = settings_.encoder_no_repeat_ngram_size;
  rules.repetition_penalty = settings_.repetition_penalty;
  rules.do_sample = settings_.do_sample, rules.temperature = settings_.temperature;
  rules.top_k = settings_.top_k, rules.top_p = settings_.top_p, rules.min_p = settings_.min_p;
  rules.sorts_stably = !logits.is_cpu();

  const at::Tensor scores = logits.to(at::kCPU, at::kFloat, false, true).contiguous();
  if (modcache_adjust_scores(&rules, tokens_in(sequence).data(), sequence.size(1), scores.data_ptr<float>(),
                             scores.size(1)))
    throw std::invalid_argument(modcache_error());
  return scores;
}

}  // namespace modcache::detail
