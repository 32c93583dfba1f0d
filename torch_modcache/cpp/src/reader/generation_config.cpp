#include "reader/generation_config.h"

#include "reader/fields.h"

namespace modcache::detail {
namespace {

void read_setting(const Json& data, bool& value) {
  require(data.is_boolean(), "setting of generation");
  value = data.get<bool>();
}

void read_setting(const Json& data, double& value) {
  require(data.is_number(), "setting of generation");
  value = data.get<double>();
}

void read_setting(const Json& data, std::int64_t& value) {
  require(data.is_number_integer() && std::abs(data.get<double>()) < kLargestSetting / 2, "setting of generation");
  value = data.get<std::int64_t>();
}

void read_setting(const Json& data, std::string& value) { value = as_text(data, "setting of generation"); }

template <typename Value>
void read_setting(const Json& data, std::optional<Value>& value) {
  if (!data.is_null()) read_setting(data, value.emplace());
}

template <typename Value>
void read_setting(const Json& data, std::vector<Value>& values) {
  for (const Json& item : as_list(data, "tokens")) read_setting(item, values.emplace_back());
}

void read_setting(const Json& data, std::map<std::string, std::int64_t>& tokens) {
  require(data.is_object(), "table of tokens");
  for (const auto& item : data.items()) read_setting(item.value(), tokens[item.key()]);
}

Settings parse_settings(const Json& data) {
  Settings settings;
  std::size_t known = 0;
  const auto take = [&](const char* name, auto& value) {
    if (!data.contains(name)) return;
    read_setting(data[name], value);
    ++known;
  };
  require(data.is_object(), "settings of generation");
  take("max_new_tokens", settings.max_new_tokens);
  take("max_length", settings.max_length);
  take("min_new_tokens", settings.min_new_tokens);
  take("min_length", settings.min_length);
  take("do_sample", settings.do_sample);
  take("temperature", settings.temperature);
  take("top_k", settings.top_k);
  take("top_p", settings.top_p);
  take("min_p", settings.min_p);
  take("repetition_penalty", settings.repetition_penalty);
  take("no_repeat_ngram_size", settings.no_repeat_ngram_size);
  take("encoder_no_repeat_ngram_size", settings.encoder_no_repeat_ngram_size);
  take("bad_words_ids", settings.bad_words);
  take("suppress_tokens", settings.suppress_tokens);
  take("begin_suppress_tokens", settings.begin_suppress_tokens);
  take("forced_bos_token_id", settings.forced_first_token);
  take("forced_eos_token_id", settings.forced_end_tokens);
  take("eos_token_id", settings.end_tokens);
  take("pad_token_id", settings.pad_token);
  take("decoder_start_token_id", settings.start_token);
  take("language", settings.language);
  take("task", settings.task);
  if (known != data.size())
    throw UnsupportedFileError("the packed model has a setting that this reader lacks; upgrade it");
  return settings;
}

Speech parse_speech(const Json& data) {
  Speech speech;
  read_setting(field(data, "languages"), speech.languages);
  read_setting(field(data, "tasks"), speech.tasks);
  read_setting(field(data, "default_tokens"), speech.default_tokens);
  read_setting(field(data, "no_timestamps_token"), speech.no_timestamps_token);
  return speech;
}

}  // namespace

GenerationConfig GenerationConfig::parse(const Json& data) {
  GenerationConfig config;
  config.settings = parse_settings(field(data, "settings"));
  read_setting(field(data, "has_encoder"), config.has_encoder);
  read_setting(field(data, "infers_mask"), config.infers_mask);
  read_setting(field(data, "position_limit"), config.position_limit);
  read_setting(field(data, "restart_length"), config.restart_length);
  if (const Json& speech = field(data, "speech"); !speech.is_null()) config.speech = parse_speech(speech);
  require(!config.speech || (config.has_encoder && config.position_limit), "description of speech");
  return config;
}

GenerationConfig GenerationConfig::parse_version_2(const Json& data) {
  GenerationConfig config;
  Settings& settings = config.settings;
  read_setting(field(data, "do_sample"), settings.do_sample);
  read_setting(field(data, "temperature"), settings.temperature);
  read_setting(field(data, "top_k"), settings.top_k);
  read_setting(field(data, "top_p"), settings.top_p);
  read_setting(field(data, "end_tokens"), settings.end_tokens);
  read_setting(field(data, "pad_token"), settings.pad_token);
  read_setting(field(data, "start_token"), settings.start_token);
  // The default was stored too, and must not overrule a call's max_length.
  if (const Json& most = field(data, "max_new_tokens"); most != kDefaultNewTokens)
    read_setting(most, settings.max_new_tokens);
  config.has_encoder = settings.start_token.has_value();
  return config;
}

}  // namespace modcache::detail
