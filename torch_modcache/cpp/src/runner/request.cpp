#include "runner/request.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <cctype>

namespace modcache::detail {
namespace {

void require_setting(bool holds, const std::string& message) {
  if (!holds) throw std::invalid_argument(message);
}

Settings merged(Settings settings, const GenerateOptions& options) {
  const auto take = [](auto& value, const auto& option) {
    if (option) value = *option;
  };
  take(settings.max_new_tokens, options.max_new_tokens);
  take(settings.max_length, options.max_length);
  take(settings.min_new_tokens, options.min_new_tokens);
  take(settings.min_length, options.min_length);
  take(settings.do_sample, options.do_sample);
  take(settings.temperature, options.temperature);
  take(settings.top_k, options.top_k);
  take(settings.top_p, options.top_p);
  take(settings.min_p, options.min_p);
  take(settings.repetition_penalty, options.repetition_penalty);
  take(settings.no_repeat_ngram_size, options.no_repeat_ngram_size);
  take(settings.encoder_no_repeat_ngram_size, options.encoder_no_repeat_ngram_size);
  take(settings.bad_words, options.bad_words);
  take(settings.suppress_tokens, options.suppress_tokens);
  take(settings.begin_suppress_tokens, options.begin_suppress_tokens);
  take(settings.forced_first_token, options.forced_first_token);
  take(settings.forced_end_tokens, options.forced_end_tokens);
  take(settings.end_tokens, options.end_tokens);
  take(settings.pad_token, options.pad_token);
  take(settings.start_token, options.start_token);
  take(settings.language, options.language);
  take(settings.task, options.task);
  if (settings.forced_first_token.value_or(0) < 0) settings.forced_first_token.reset();
  for (auto* length : {&settings.max_new_tokens, &settings.max_length, &settings.min_new_tokens}) {
    if (*length) *length = std::min(**length, kLargestSetting);
  }
  return settings;
}

void require_valid(const Settings& settings) {
  const auto is_a_share = [](double number) { return 0 <= number && number <= 1; };
  require_setting(
      !settings.do_sample || (settings.temperature > 0 && is_a_share(settings.top_p) && is_a_share(settings.min_p)),
      "sampling needs a temperature above 0, and a top_p and a min_p from 0 to 1");
  require_setting(settings.repetition_penalty > 0, "repetition_penalty must be above 0");
  require_setting(std::min({settings.max_new_tokens.value_or(0), settings.max_length.value_or(0),
                            settings.min_new_tokens.value_or(0), settings.min_length, settings.top_k,
                            settings.no_repeat_ngram_size, settings.encoder_no_repeat_ngram_size}) >= 0,
                  "lengths, sizes of n-grams and top_k must be 0 or more");
  for (const Tokens& word : settings.bad_words) require_setting(!word.empty(), "a bad word must not be empty");
}

std::int64_t token_for(const std::string& kind, std::string name, const std::map<std::string, std::int64_t>& tokens) {
  for (char& letter : name) letter = std::tolower(static_cast<unsigned char>(letter));
  require_setting(tokens.count(name), "the model has no " + kind + " '" + name + "'");
  return tokens.at(name);
}

std::vector<std::optional<std::int64_t>> start_of_speech(const Speech& speech, const Settings& settings) {
  std::vector tokens{settings.start_token};
  if (!settings.language && !settings.task) {
    tokens.insert(tokens.end(), speech.default_tokens.begin(), speech.default_tokens.end());
  } else {
    tokens.emplace_back();
    if (settings.language) tokens.back() = token_for("language", *settings.language, speech.languages);
    tokens.push_back(token_for("task", settings.task.value_or("transcribe"), speech.tasks));
  }
  if (speech.no_timestamps_token && speech.no_timestamps_token != tokens.back())
    tokens.push_back(speech.no_timestamps_token);
  return tokens;
}

at::Tensor mask_for(const GenerationConfig& config, const Settings& settings, const at::Tensor& given,
                    const std::optional<at::Tensor>& mask) {
  const auto whole = given.options().dtype(at::kLong);
  if (mask && !config.speech) {  // Whisper reads none
    if (given.dim() == 2 && mask->sizes() != given.sizes())
      throw InputMismatchError("attention_mask: expected the shape of input_ids");
    return mask->to(whole);
  }
  const Tokens& ends = settings.end_tokens;
  const bool has_own_pad = settings.pad_token && !std::count(ends.begin(), ends.end(), *settings.pad_token);
  if (config.infers_mask && has_own_pad && given.dim() == 2 && !given.is_floating_point())
    return (given != *settings.pad_token).to(whole);
  return at::ones(given.sizes().slice(0, 2), whole);
}

}  // namespace

Request::Request(const GenerationConfig& config, const at::Tensor& input, const GenerateOptions& options,
                 c10::Device device)
    : settings(merged(config.settings, options)) {
  if (!input.defined() || input.dim() < 2 || !input.numel())
    throw InputMismatchError("input_ids: expected a tensor with a row for each prompt, which is not empty");
  given = input.to(device);
  mask = mask_for(config, settings, given, options.attention_mask);
  filler = settings.pad_token.value_or(settings.end_tokens.empty() ? 0 : settings.end_tokens[0]);
  if (config.speech) settings.do_sample = options.temperature.value_or(0) > 0;
  require_valid(settings);
  require_setting(config.speech || !(settings.language || settings.task), "only Whisper takes a language and a task");
  require_setting(!config.has_encoder || settings.start_token, "an encoder-decoder needs a start_token");
  if (config.has_encoder)
    start_tokens = config.speech ? start_of_speech(*config.speech, settings) : std::vector{settings.start_token};

  prompt_length = config.has_encoder ? static_cast<std::int64_t>(start_tokens.size()) : given.size(1);
  least_length = settings.min_new_tokens ? prompt_length + *settings.min_new_tokens : settings.min_length;
  const std::int64_t limit = config.position_limit.value_or(kLargestSetting);
  if (settings.max_new_tokens) {
    most_length = prompt_length + *settings.max_new_tokens;
    require_setting(!config.speech || most_length <= limit,
                    c10::str("max_new_tokens can be ", limit - prompt_length, " at most"));
    return;
  }
  // Whisper's max_length leaves out the start tokens.
  most_length = config.speech ? std::min(prompt_length + settings.max_length.value_or(kDefaultNewTokens), limit)
                              : settings.max_length.value_or(std::min(prompt_length + kDefaultNewTokens, limit));
  require_setting(most_length > prompt_length, c10::str("the prompt has ", prompt_length, " tokens, and max_length is ",
                                                        most_length, "; give max_new_tokens"));
}

}  // namespace modcache::detail
