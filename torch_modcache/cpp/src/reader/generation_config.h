// All that a packed generator knows of its model besides the plans.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

namespace modcache::detail {

using Tokens = std::vector<std::int64_t>;

constexpr std::int64_t kDefaultNewTokens = 20;
// Any two lengths can be added.
constexpr std::int64_t kLargestSetting = (1LL << 62) - 1;

// They have transformers' meanings. Each default is the value at which the setting does nothing.
struct Settings {
  std::optional<std::int64_t> max_new_tokens, max_length, min_new_tokens;
  std::int64_t min_length = 0;
  bool do_sample = false;
  double temperature = 1, top_p = 1, min_p = 0, repetition_penalty = 1;
  std::int64_t top_k = 0, no_repeat_ngram_size = 0, encoder_no_repeat_ngram_size = 0;
  std::vector<Tokens> bad_words;
  Tokens suppress_tokens, begin_suppress_tokens, forced_end_tokens, end_tokens;
  std::optional<std::int64_t> forced_first_token, pad_token, start_token;
  std::optional<std::string> language, task;
};

// Where Whisper differs. Among tokens, an empty one stands for the language that the model detects.
struct Speech {
  std::map<std::string, std::int64_t> languages, tasks;
  std::vector<std::optional<std::int64_t>> default_tokens;  // after the start token, with no language and no task
  std::optional<std::int64_t> no_timestamps_token;          // the tokens above it are timestamps
};

struct GenerationConfig {
  static GenerationConfig parse(const nlohmann::json& data);
  static GenerationConfig parse_version_2(const nlohmann::json& data);

  Settings settings;
  bool has_encoder = false;
  bool infers_mask = true;                     // from the pad tokens, in a call that has no mask
  std::optional<std::int64_t> position_limit;  // bounds the default length
  std::optional<std::int64_t> restart_length;  // a cache of this length is dropped, and the whole row is read again
  std::optional<Speech> speech;
};

}  // namespace modcache::detail
