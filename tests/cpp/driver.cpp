// Uses the public interface on behalf of the tests and benchmarks: one JSON request a line, and one reply.
#include <ATen/ops/from_blob.h>
#include <modcache/model.h>

#include <chrono>
#include <fstream>
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>

#include "error_name.h"

using Json = nlohmann::json;
using Clock = std::chrono::steady_clock;

std::optional<modcache::Model> model;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

c10::IValue decode(const Json& value) {
  if (value.is_null()) return {};
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number_integer()) return value.get<std::int64_t>();
  if (value.is_number()) return value.get<double>();
  if (value.is_string()) return value.get<std::string>();
  std::vector<double> numbers = value["numbers"];
  const std::vector<std::int64_t> shape = value["shape"], strides = value["strides"];
  const at::Tensor flat = at::from_blob(numbers.data(), {static_cast<std::int64_t>(numbers.size())}, at::kDouble);
  return flat.to(c10::getStringToDtypeMap().at(value["dtype"]), false, true).as_strided(shape, strides);
}

Json encode(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.to(at::kDouble).contiguous();
  return {{"dtype", std::string(c10::getDtypeNames(tensor.scalar_type()).first)},
          {"shape", tensor.sizes().vec()},
          {"numbers", std::vector(flat.data_ptr<double>(), flat.data_ptr<double>() + flat.numel())}};
}

Json load(const Json& request) {
  modcache::Options options;
  for (const std::string path : request.value("trusted", Json::array()))
    options.trusted.push_back(modcache::VerifyKey::from_file(path));
  options.devices = request.value("devices", options.devices);
  options.allow_graphs = request.value("allow_graphs", false);
  options.allow_temporary_file = request.value("allow_temporary_file", false);
  if (request.contains("license")) options.license = request["license"].get<std::string>();
  const std::string path = request["load"];
  const auto key =
      request["key"].is_null() ? modcache::Key::from_environment() : modcache::Key::from_file(request["key"]);
  model.reset();
  const auto start = Clock::now();
  if (request.value("from_bytes", false)) {
    std::ifstream file(path, std::ios::binary);
    model = modcache::Model::load(std::vector<std::uint8_t>(std::istreambuf_iterator<char>(file), {}), key, options);
  } else {
    model = modcache::Model::load(path, key, options);
  }
  return {{"seconds", seconds_since(start)}, {"signatures", model->signatures()}};
}

Json run(const Json& call) {
  std::vector<at::Tensor> positional;
  modcache::Arguments named;
  for (const auto& item : call.items()) {
    if (call.is_array()) positional.push_back(decode(item.value()).toTensor());
    if (call.is_object()) named[item.key()] = decode(item.value());
  }
  const auto start = Clock::now();
  const auto outputs = call.is_array() ? model->run(positional) : model->run_named(named);
  Json reply = {{"seconds", seconds_since(start)}};
  for (const std::string& name : outputs.names) reply["outputs"][name] = encode(outputs.at(name));
  for (const auto& [name, value] : outputs.values) reply["values"][name] = c10::str(value);
  for (const at::Tensor& tensor : positional) reply["inputs"].push_back(encode(tensor));
  for (const auto& part : model->subgraphs())
    reply["subgraphs"].push_back({part.device, part.backend, part.loaded_from});
  return reply;
}

Json generate(const Json& request) {
  modcache::GenerateOptions options;
  const auto take = [&](const char* name, auto& option) {
    if (request.contains(name)) request[name].get_to(option.emplace());
  };
  take("max_new_tokens", options.max_new_tokens);
  take("min_new_tokens", options.min_new_tokens);
  take("max_length", options.max_length);
  take("min_length", options.min_length);
  take("do_sample", options.do_sample);
  take("temperature", options.temperature);
  take("top_k", options.top_k);
  take("top_p", options.top_p);
  take("min_p", options.min_p);
  take("repetition_penalty", options.repetition_penalty);
  take("no_repeat_ngram_size", options.no_repeat_ngram_size);
  take("encoder_no_repeat_ngram_size", options.encoder_no_repeat_ngram_size);
  take("bad_words_ids", options.bad_words);
  take("suppress_tokens", options.suppress_tokens);
  take("begin_suppress_tokens", options.begin_suppress_tokens);
  take("forced_bos_token_id", options.forced_first_token);
  take("forced_eos_token_id", options.forced_end_tokens);
  take("eos_token_id", options.end_tokens);
  take("pad_token_id", options.pad_token);
  take("decoder_start_token_id", options.start_token);
  take("language", options.language);
  take("task", options.task);
  take("seed", options.seed);
  if (request.contains("attention_mask")) options.attention_mask = decode(request["attention_mask"]).toTensor();
  Json reply;
  const auto start = Clock::now();
  options.on_token = [&](const at::Tensor& token) {
    reply["streamed"].push_back(encode(token));
    reply["times"].push_back(seconds_since(start));
    return reply["times"].size() != request.value("stop_after", 0u);
  };
  reply["tokens"] = encode(model->generate(decode(request["generate"]).toTensor(), options));
  for (const auto& part : model->subgraphs()) reply["backends"].push_back(part.backend);
  return reply;
}

Json run_in_threads(const Json& calls) {
  std::vector<std::future<Json>> threads;
  for (const Json& call : calls) threads.push_back(std::async(std::launch::async, run, call));
  Json replies;
  for (auto& thread : threads) replies.push_back(thread.get());
  return {{"replies", replies}};
}

int main() {
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    const Json request = Json::parse(line);
    Json reply;
    try {
      reply = request.contains("load")       ? load(request)
              : request.contains("generate") ? generate(request)
              : request.contains("run")      ? run(request["run"])
                                             : run_in_threads(request["threads"]);
    } catch (const std::exception& error) {
      reply = {{"error", error_name(error)}, {"message", error.what()}};
    }
    std::cout << reply.dump(-1, ' ', false, Json::error_handler_t::replace) << std::endl;
  }
  model.reset();
}
