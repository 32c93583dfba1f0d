#include "token_scores.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "errors.h"
#include "tensor.h"

namespace modcache::native {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();

template <class Number>
struct Span {
  Number* begin() const { return first; }
  Number* end() const { return first + size; }
  Number& operator[](Index position) const { return first[position]; }
  bool has(Index position) const { return position >= 0 && position < size; }

  Number* first;
  Index size;
};
using Scores = Span<float>;  // of one row
using Tokens = Span<const Index>;

Tokens tokens_of(const ModcacheTokens& list) { return {list.tokens, list.count}; }

void ban(Scores scores, Tokens tokens) {
  for (const Index token : tokens) {
    if (scores.has(token)) scores[token] = kNever;
  }
}

void force(Scores scores, Tokens tokens) {
  if (tokens.size) std::fill(scores.begin(), scores.end(), kNever);
  for (const Index token : tokens) {
    require(scores.has(token), "a forced token is not in the vocabulary");
    scores[token] = 0;
  }
}

// A token pays once, however often it has come.
void penalize(Scores scores, Tokens seen, float penalty) {
  std::vector<bool> has_paid(scores.size);
  for (const Index token : seen) {
    if (!scores.has(token) || has_paid[token]) continue;
    scores[token] = scores[token] < 0 ? scores[token] * penalty : scores[token] / penalty;
    has_paid[token] = true;
  }
}

// Bans the last token of the run, if the sequence ends in all the others.
void ban_completion(Scores scores, Tokens sequence, Tokens run) {
  const Index begun = run.size - 1;
  if (begun <= sequence.size && std::equal(run.first, run.first + begun, sequence.end() - begun))
    ban(scores, {run.first + begun, 1});
}

void ban_ngrams(Scores scores, Tokens sequence, Tokens source, Index size) {
  if (size <= 0) return;
  for (Index start = 0; start <= source.size - size; ++start)
    ban_completion(scores, sequence, {source.first + start, size});
}

void ban_words(Scores scores, Tokens sequence, Tokens words, Tokens ends) {
  for (Index position = 0; position < words.size;) {
    const Index size = words[position++];
    require(size > 0 && size <= words.size - position, "a bad word has a wrong length");
    const bool is_an_end = size == 1 && std::count(ends.begin(), ends.end(), words[position]);
    if (!is_an_end) ban_completion(scores, sequence, {words.first + position, size});
    position += size;
  }
}

void apply_rules(const ModcacheTokenRules& rules, Index row, Tokens sequence, Scores scores) {
  const Index prompt = rules.prompt_length, length = sequence.size, source_length = rules.sources.count / rules.rows;
  if (rules.repetition_penalty != 1) {
    const Index* const mask = rules.prompt_mask.tokens + row * prompt;
    const Index found = std::find_if(mask, mask + prompt, [](Index shown) { return shown; }) - mask;
    const Index padding = found < prompt ? found : 0;
    penalize(scores, {sequence.first + padding, length - padding}, rules.repetition_penalty);
  }
  ban_ngrams(scores, sequence, sequence, rules.no_repeat_ngram_size);
  ban_ngrams(scores, sequence, {rules.sources.tokens + row * source_length, source_length},
             rules.encoder_no_repeat_ngram_size);
  ban_words(scores, sequence, tokens_of(rules.bad_words), tokens_of(rules.ends));
  if (length < rules.least_length) ban(scores, tokens_of(rules.ends));
  if (length == 1) force(scores, tokens_of(rules.forced_first));
  if (length == rules.most_length - 1) force(scores, tokens_of(rules.forced_last));
  ban(scores, tokens_of(rules.suppressed));
  const Index first_free = prompt + (prompt == 1 && rules.forced_first.count);
  if (length == first_free) ban(scores, tokens_of(rules.suppressed_at_first));
}

class Softmax {
 public:
  explicit Softmax(Scores scores) : largest_(*std::max_element(scores.begin(), scores.end())) {
    double sum = 0;
    for (const float score : scores) sum += score == kNever ? 0 : std::exp(score - largest_);
    best_chance = 1 / static_cast<float>(sum);
  }

  float chance_of(float score) const { return std::exp(score - largest_) * best_chance; }

  float best_chance;

 private:
  float largest_;
};

void keep_top_k(Scores scores, Index count) {
  std::vector<float> best(count);
  std::partial_sort_copy(scores.begin(), scores.end(), best.begin(), best.end(), std::greater<>());
  for (float& score : scores) score = score < best.back() ? kNever : score;
}

// Torch's sort for the CPU is not stable, and it decides which of some equal scores transformers keeps.
std::vector<Index> sorted_by_torch(Scores scores) {
  const Index stride = 1;
  Handle given;
  require_success(
      torch_api.from_blob(scores.first, 1, &scores.size, &stride, 0, Dtype::kFloat32, torch_api.cpu, 0, &given));
  StackValue stack[] = {reinterpret_cast<StackValue>(given), 0, false};  // with the dimension, and not descending
  require_success(torch_api.call_dispatcher("aten::sort", "", stack, kEncodingVersion));
  const OwnedHandle values(reinterpret_cast<Handle>(stack[0])), order(reinterpret_cast<Handle>(stack[1]));
  const Index* const tokens = borrowed_from_torch(order.get()).as<Index>();
  return {tokens, tokens + scores.size};
}

void keep_top_p(Scores scores, double share, bool sorts_stably) {
  std::vector<Index> rising;
  for (Index token = 0; token < scores.size; ++token) {
    if (scores[token] != kNever) rising.push_back(token);
  }
  std::stable_sort(rising.begin(), rising.end(), [&](Index one, Index other) { return scores[one] < scores[other]; });
  const Softmax softmax(scores);
  std::size_t dropped = 0;
  for (double sum = 0; dropped + 1 < rising.size(); ++dropped) {  // the best always stays
    sum += softmax.chance_of(scores[rising[dropped]]);
    if (static_cast<float>(sum) > static_cast<float>(1 - share)) break;
  }
  if (dropped && !sorts_stably && scores[rising[dropped - 1]] == scores[rising[dropped]]) {
    dropped += scores.size - rising.size();
    rising = sorted_by_torch(scores);
  }
  ban(scores, {rising.data(), static_cast<Index>(dropped)});
}

void keep_min_p(Scores scores, float share) {
  const Softmax softmax(scores);
  for (float& score : scores) {
    if (score != kNever && softmax.chance_of(score) < share * softmax.best_chance) score = kNever;
  }
}

void narrow_for_sampling(const ModcacheTokenRules& rules, Scores scores) {
  for (float& score : scores) score /= static_cast<float>(rules.temperature);
  // Such scores cannot be ordered or give no chances, and the host's draw refuses them.
  if (!std::all_of(scores.begin(), scores.end(), [](float score) { return score < -kNever; })) return;
  if (std::all_of(scores.begin(), scores.end(), [](float score) { return score == kNever; })) return;
  if (rules.top_k > 0 && rules.top_k < scores.size) keep_top_k(scores, rules.top_k);
  if (rules.top_p < 1) keep_top_p(scores, rules.top_p, rules.sorts_stably);
  if (rules.min_p > 0) keep_min_p(scores, rules.min_p);
}

}  // namespace

void adjust_scores(const ModcacheTokenRules& rules, const Index* sequences, Index length, float* scores,
                   Index vocabulary) {
  require(rules.prompt_length >= 0 && length >= rules.prompt_length, "a sequence is shorter than its prompt");
  require(rules.prompt_mask.count == rules.rows * rules.prompt_length, "the mask does not fit the prompts");
  for (Index row = 0; row < rules.rows; ++row) {
    const Scores of_row{scores + row * vocabulary, vocabulary};
    apply_rules(rules, row, {sequences + row * length, length}, of_row);
    if (rules.do_sample) narrow_for_sampling(rules, of_row);
  }
}

}  // namespace modcache::native
