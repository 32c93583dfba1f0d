#include "runner/token_choice.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/isin.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include <algorithm>

namespace modcache::detail {
namespace {

constexpr double kNever = -std::numeric_limits<double>::infinity();

bool has_runs(const at::Tensor& tokens, std::int64_t length) { return 0 < length && length <= tokens.size(1); }

at::Tensor has_a_score(const at::Tensor& tokens, const at::Tensor& scores) {
  return (tokens >= 0) & (tokens < scores.size(1));
}

void ban(const at::Tensor& scores, const at::Tensor& tokens) {
  scores.index_fill_(1, tokens.masked_select(has_a_score(tokens, scores)), kNever);
}

void ban_completions(const at::Tensor& scores, const at::Tensor& sequence, const at::Tensor& runs) {
  const std::int64_t begun = runs.size(2) - 1, start = sequence.size(1) - begun;
  if (start < 0) return;
  const at::Tensor last = runs.select(2, -1).expand({scores.size(0), -1});
  const at::Tensor is_begun =
      (runs.slice(2, 0, begun) == sequence.slice(1, start).unsqueeze(1)).all(2) & has_a_score(last, scores);
  const c10::List<std::optional<at::Tensor>> places{is_begun.nonzero().select(1, 0), last.masked_select(is_begun)};
  scores.index_put_(places, scores.new_full({}, kNever));
}

void force(const at::Tensor& scores, const at::Tensor& tokens) {
  if (!has_a_score(tokens, scores).all().item<bool>())
    throw std::invalid_argument("a forced token is not in the vocabulary");
  scores.fill_(kNever).index_fill_(1, tokens, 0);
}

}  // namespace

TokenChoice::TokenChoice(const Request& request, const at::Tensor& mask, std::optional<std::uint64_t> seed)
    : request_(request),
      settings_(request.settings),
      padding_((mask != 0).to(at::kInt).argmax(1, true)),
      ends_(tensor_of(settings_.end_tokens)),
      suppressed_(tensor_of(settings_.suppress_tokens)) {
  const Tokens& ends = settings_.end_tokens;
  std::map<std::int64_t, Tokens> words;  // by length, one after another
  for (const Tokens& word : settings_.bad_words) {
    if (word.size() == 1 && std::count(ends.begin(), ends.end(), word[0])) continue;
    Tokens& alike = words[word.size()];
    alike.insert(alike.end(), word.begin(), word.end());
  }
  for (const auto& [length, tokens] : words) banned_runs_.push_back(tensor_of(tokens).view({1, -1, length}));
  const at::Tensor& given = request.given;
  if (given.dim() == 2 && !given.is_floating_point() && has_runs(given, settings_.encoder_no_repeat_ngram_size))
    banned_runs_.push_back(given.to(at::kLong).unfold(1, settings_.encoder_no_repeat_ngram_size, 1));
  if (seed) generator_ = at::detail::createCPUGenerator(*seed);
}

at::Tensor TokenChoice::next(const at::Tensor& logits, const at::Tensor& sequence) const {
  const at::Tensor scores = with_rules(logits.to(at::kFloat, false, true), sequence);
  return settings_.do_sample ? drawn(scores) : scores.argmax(1);
}

at::Tensor TokenChoice::is_an_end(const at::Tensor& tokens) const { return at::isin(tokens, ends_); }

at::Tensor TokenChoice::with_rules(at::Tensor scores, const at::Tensor& sequence) const {
  const std::int64_t length = sequence.size(1), prompt = request_.prompt_length;
  if (settings_.repetition_penalty != 1) scores = penalized(scores, sequence);
  if (has_runs(sequence, settings_.no_repeat_ngram_size))
    ban_completions(scores, sequence, sequence.unfold(1, settings_.no_repeat_ngram_size, 1));
  for (const at::Tensor& runs : banned_runs_) ban_completions(scores, sequence, runs);
  if (length < request_.least_length) ban(scores, ends_);
  if (length == 1 && settings_.forced_first_token) force(scores, tensor_of({*settings_.forced_first_token}));
  if (length == request_.most_length - 1 && !settings_.forced_end_tokens.empty())
    force(scores, tensor_of(settings_.forced_end_tokens));
  if (suppressed_.numel()) ban(scores, suppressed_);
  const std::int64_t first_free = prompt + (prompt == 1 && settings_.forced_first_token);
  if (length == first_free) ban(scores, tensor_of(settings_.begin_suppress_tokens));
  return scores;
}

// The padding, and tokens that have no score, go to a spare column.
at::Tensor TokenChoice::penalized(const at::Tensor& scores, const at::Tensor& sequence) const {
  const double penalty = settings_.repetition_penalty;
  const std::int64_t spare = scores.size(1);
  const at::Tensor is_padding = at::arange(sequence.size(1), padding_.options()) < padding_;
  const at::Tensor tokens = sequence.masked_fill(is_padding, spare).clamp_max(spare);
  const at::Tensor wider = at::constant_pad_nd(scores, {0, 1}), seen = wider.gather(1, tokens);
  return wider.scatter_(1, tokens, at::where(seen < 0, seen * penalty, seen / penalty)).slice(1, 0, spare);
}

at::Tensor TokenChoice::drawn(at::Tensor scores) const {
  scores = scores / settings_.temperature;
  if (0 < settings_.top_k && settings_.top_k < scores.size(1))
    scores = scores.masked_fill(scores < std::get<0>(scores.topk(settings_.top_k)).slice(1, -1), kNever);
  if (settings_.top_p < 1) {
    const auto [rising, order] = scores.sort(1);
    const at::Tensor is_unlikely = rising.softmax(1).cumsum(1) <= 1 - settings_.top_p;
    is_unlikely.slice(1, -1).fill_(false);
    scores = scores.masked_fill(is_unlikely.scatter(1, order, is_unlikely), kNever);
  }
  if (settings_.min_p > 0) {
    const at::Tensor chances = scores.softmax(1);
    scores = scores.masked_fill(chances < chances.amax(1, true) * settings_.min_p, kNever);
  }
  return scores.softmax(1).cpu().multinomial(1, false, generator_).select(1, 0).to(scores.device());
}

at::Tensor TokenChoice::tensor_of(const Tokens& tokens) const { return at::tensor(tokens, request_.mask.options()); }

}  // namespace modcache::detail
