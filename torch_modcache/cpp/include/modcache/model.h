// Loads and runs what torch_modcache.pack wrote.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "modcache/errors.h"
#include "modcache/keys.h"

namespace modcache {

struct Options {
  // With any of these, a file that none of them has signed is refused.
  std::vector<VerifyKey> trusted;
  // In order of preference. Empty: those that the model was packed with.
  std::vector<std::string> devices;
  // Where the packed code does not fit this machine, run the graphs on libtorch's kernels instead of throwing.
  bool allow_graphs = false;
  // Where there are no memory files, load a GPU's code (never weights) from a temporary file that has no name.
  bool allow_temporary_file = false;
  // The path of a licence. The key is then the customer's private key.
  std::optional<std::filesystem::path> license = std::nullopt;
};

// By name. What is nested in Python is spelled as a path: "states[0]", "batch.ids".
using Arguments = std::map<std::string, c10::IValue>;

// The tensors of a result, in order.
struct Outputs : std::vector<at::Tensor> {
  using std::vector<at::Tensor>::at;
  const at::Tensor& at(const std::string& name) const;

  std::vector<std::string> names;
  // The parts that are not tensors.
  std::map<std::string, c10::IValue> values;
};

struct Subgraph {
  std::string name;
  std::string device;
  std::string backend;      // "native" for a program, and "eager" where it runs from its graph
  std::string loaded_from;  // "memory", "memory file" or "temporary file"
};

// What is left out takes the value that the model had when it was packed. The settings work as in transformers.
struct GenerateOptions {
  std::optional<std::int64_t> max_new_tokens;
  std::optional<std::int64_t> min_new_tokens;
  std::optional<at::Tensor> attention_mask;
  std::optional<bool> do_sample;
  std::optional<double> temperature, top_p;
  std::optional<std::int64_t> top_k, pad_token;
  std::optional<std::vector<std::int64_t>> end_tokens;
  // Without one, it draws from libtorch's default generator.
  std::optional<std::uint64_t> seed;
  // Gets each new token, one for each row. Generation stops if it returns false.
  std::function<bool(const at::Tensor&)> on_token;
  std::optional<std::int64_t> max_length, min_length, no_repeat_ngram_size, encoder_no_repeat_ngram_size;
  std::optional<double> min_p, repetition_penalty;
  std::optional<std::vector<std::vector<std::int64_t>>> bad_words;
  std::optional<std::vector<std::int64_t>> suppress_tokens, begin_suppress_tokens, forced_end_tokens;
  // A negative one switches the model's own off.
  std::optional<std::int64_t> forced_first_token;
  // Only for an encoder-decoder.
  std::optional<std::int64_t> start_token;
  // Only for Whisper.
  std::optional<std::string> language, task;
};

// Any number of threads may call one model. Copies share it.
class Model {
 public:
  // A packed model can call any of libtorch's operators, so load only what you trust.
  static Model load(const std::filesystem::path& path, const Key& key, const Options& options = {});
  static Model load(const std::vector<std::uint8_t>& bytes, const Key& key, const Options& options = {});
  static Model load(const void* bytes, std::size_t size, const Key& key, const Options& options = {});

  // The tensors in the order of forward's parameters.
  Outputs run(const std::vector<at::Tensor>& inputs) const;
  Outputs run_named(const Arguments& arguments) const;
  // The prompt and then the new tokens, or for an encoder-decoder its start token and the new tokens. Whisper
  // returns only the new tokens.
  at::Tensor generate(const at::Tensor& input_ids, const GenerateOptions& options = {}) const;

  // The arguments that each plan takes, as text.
  std::vector<std::string> signatures() const;
  // Those of the plan last used, each as it would run now. All are "eager" if the code refused the latest call.
  std::vector<Subgraph> subgraphs() const;

 private:
  struct State;
  explicit Model(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace modcache
