#include "runner/generation.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "interface.h"
#include "runner/token_choice.h"

namespace modcache::detail {
namespace {

// The tensor of a key/value cache, in one of the native library's buffers.
class GrowingTensor {
 public:
  GrowingTensor(at::Tensor tensor, std::int64_t dim) : cache_(nullptr, modcache_free_cache) {
    void* const handle = &tensor;
    cache_.reset(modcache_new_cache(&handle, 1, dim));
    if (!cache_) throw std::runtime_error(modcache_error());
    take_view();
  }

  void append(at::Tensor rows, std::int64_t length) {
    void* const handle = &rows;
    if (modcache_append_rows(cache_.get(), &handle, length)) throw std::runtime_error(modcache_error());
    take_view();
  }

  at::Tensor view;

 private:
  void take_view() {
    const std::unique_ptr<at::Tensor> stacked(static_cast<at::Tensor*>(modcache_view_of_cache(cache_.get())));
    if (!stacked) throw std::runtime_error(modcache_error());
    view = stacked->select(0, 0);
  }

  std::unique_ptr<ModcacheCache, decltype(&modcache_free_cache)> cache_;
};

// Runs one plan after another on values that it keeps by name.
class Steps {
 public:
  // `needed_mask` names the mask that hides something, if one does.
  Steps(const Generation& generation, const std::vector<Program>& programs, std::mutex* turns, std::string needed_mask)
      : plans_(generation.plans), programs_(programs), turns_(turns), needed_mask_(std::move(needed_mask)) {}

  bool has_cache() const {
    return std::none_of(plans_.begin(), plans_.end(), [](const Plan& plan) { return plan.stage == "uncached"; });
  }

  void encode(const at::Tensor& source, const at::Tensor& mask) {
    values_ = {{"source", source}, {"source mask", mask}};
    run("encode");
  }

  // At each position of `sequence` after the first `past`, which the cache holds, or only at the last.
  at::Tensor logits(const at::Tensor& sequence, const at::Tensor& mask, const at::Tensor& positions,
                    std::int64_t past) {
    values_["tokens"] = sequence.slice(1, past).contiguous();
    values_["positions"] = positions.slice(1, past).contiguous();
    values_["mask"] = mask;
    values_["steps"] = at::arange(past, sequence.size(1), positions.options());
    values_["past"] = at::zeros({}, at::kByte).expand({past});
    run(past ? "token" : has_cache() ? "prompt" : "uncached");
    return values_.at("logits");
  }

 private:
  void run(const std::string& stage) {
    std::optional<std::size_t> best;
    Sizes sizes;
    for (std::size_t n = 0; n < plans_.size(); ++n) {
      const Plan& plan = plans_[n];
      const auto is_the_mask = [&](const Leaf& leaf) { return leaf.path == needed_mask_; };
      const bool can_hide =
          needed_mask_.empty() || std::any_of(plan.arguments.begin(), plan.arguments.end(), is_the_mask);
      const bool is_simpler = !best || plan.inputs.size() < plans_[*best].inputs.size();
      if (Sizes found; plan.stage == stage && can_hide && is_simpler && fits(plan, found)) best = n, sizes = found;
    }
    if (!best) {
      const at::Tensor& given = values_.at(stage == "encode" ? "source" : "tokens");
      throw InputMismatchError(c10::str("no packed plan takes ", needed_mask_.empty() ? "" : "padded ",
                                        name_of(given.scalar_type()), given.sizes(), " at the stage ", stage,
                                        "; call warmup(fast.generate, ...) before packing"));
    }
    run_plan(plans_[*best], programs_[*best], sizes);
  }

  bool fits(const Plan& plan, Sizes& sizes) const {
    for (const Leaf& leaf : plan.arguments) {
      if (!leaf.tensor || leaf.path == "unused") continue;
      const TensorSpec& spec = plan.inputs[*leaf.tensor];
      const auto found = values_.find(leaf.path);
      if (found == values_.end()) return false;
      const at::Tensor& tensor = found->second;
      if (tensor.sizes().size() != spec.shape.size() || tensor.scalar_type() != dtype_named(spec.dtype)) return false;
      for (std::size_t dim = 0; dim < spec.shape.size(); ++dim) {
        if (spec.shape[dim].is_symbol()) sizes.emplace(spec.shape[dim].name, tensor.size(dim));
        if (spec.strides[dim].is_symbol()) sizes.emplace(spec.strides[dim].name, tensor.stride(dim));
        if (spec.shape[dim].integer(sizes) != tensor.size(dim)) return false;
      }
    }
    sizes.insert(plan.examples.begin(), plan.examples.end());  // for those that only an unused input has
    return all_hold(plan.conditions, sizes);
  }

  void run_plan(const Plan& plan, const Program& program, const Sizes& sizes) {
    const auto turn = turns_ ? std::unique_lock(*turns_) : std::unique_lock<std::mutex>();
    Tensors inputs(plan.inputs.size());
    for (const Leaf& leaf : plan.arguments) {
      if (!leaf.tensor) continue;
      const TensorSpec& spec = plan.inputs[*leaf.tensor];
      at::Tensor tensor = leaf.path == "unused" ? at::zeros(integers(spec.shape, sizes), dtype_named(spec.dtype))
                                                : values_.at(leaf.path);
      for (const Append& append : plan.appends) {
        if (append.input == *leaf.tensor) tensor = growing(leaf.path, tensor, append.dim).view;
      }
      inputs[*leaf.tensor] = with_strides(tensor, integers(spec.strides, sizes));
    }
    const Outputs outputs = program.run(inputs, sizes);
    for (const Leaf& leaf : plan.result) {
      if (!leaf.tensor) continue;
      at::Tensor& value = values_[leaf.path] = outputs.at(leaf.path);
      for (const Append& append : plan.appends) {
        if (append.output != *leaf.tensor) continue;
        growing_.at(leaf.path).append(value, append.length.integer(sizes));
        value = growing_.at(leaf.path).view;
      }
    }
  }

  GrowingTensor& growing(const std::string& name, const at::Tensor& tensor, std::int64_t dim) {
    const auto known = growing_.find(name);
    if (known != growing_.end() && known->second.view.is_same(tensor)) return known->second;
    return growing_.insert_or_assign(name, GrowingTensor(tensor, dim)).first->second;
  }

  const std::vector<Plan>& plans_;
  const std::vector<Program>& programs_;
  std::mutex* turns_;
  std::string needed_mask_;
  std::map<std::string, at::Tensor> values_;
  std::map<std::string, GrowingTensor> growing_;
};

at::Tensor positions_for(const at::Tensor& mask) { return (mask.cumsum(1) - 1).masked_fill(mask == 0, 0); }

at::Tensor language_in(const at::Tensor& logits, const Speech& speech) {
  std::set<std::int64_t> distinct;
  for (const auto& language : speech.languages) distinct.insert(language.second);
  const at::Tensor tokens = at::tensor(Tokens(distinct.begin(), distinct.end()), logits.options().dtype(at::kLong));
  return tokens.index_select(0, logits.index_select(1, tokens).argmax(1));
}

at::Tensor decoder_prompt(const Request& request, const GenerationConfig& config, Steps& steps) {
  Tokens known;
  for (const auto& token : request.start_tokens) known.push_back(token.value_or(0));
  const at::Tensor prompt = at::tensor(known, request.mask.options()).repeat({request.given.size(0), 1});
  for (std::size_t n = 0; n < known.size(); ++n) {
    if (request.start_tokens[n]) continue;
    // The first position sees only the start token, so the prompt's own plan serves.
    const at::Tensor mask = at::ones_like(prompt), logits = steps.logits(prompt, mask, positions_for(mask), 0);
    prompt.select(1, n).copy_(language_in(logits.select(1, 0), config.speech.value()));
  }
  return prompt;
}

// After two timestamps in a row, transformers drops what follows and decodes the rest of the audio anew.
void require_one_segment(const Speech& speech, const at::Tensor& sequence) {
  if (speech.no_timestamps_token && (sequence.slice(1, -2) > *speech.no_timestamps_token).all(1).any().item<bool>())
    throw InputMismatchError("the model divides this audio by timestamps, which a packed generator cannot do");
}

}  // namespace

at::Tensor generate(const Generation& generation, const std::vector<Program>& programs, std::mutex* turns,
                    const at::Tensor& given, const GenerateOptions& options) {
  if (programs.empty()) throw InputMismatchError("this model had not generated when it was packed");
  const GenerationConfig& config = generation.config;
  const Request request(config, given, options, home_device(generation.plans[0].subgraphs.at(0).home));
  at::Tensor sequence = request.given, mask = request.mask;
  Steps steps(generation, programs, turns, mask.all().item<bool>() ? "" : config.has_encoder ? "source mask" : "mask");
  if (config.has_encoder) {
    steps.encode(request.given, mask);
    sequence = decoder_prompt(request, config, steps);
    mask = at::ones_like(sequence);
  }
  const TokenChoice choice(request, mask, options.seed);
  const at::Tensor ones = at::ones_like(mask.slice(1, 0, 1));
  at::Tensor positions = positions_for(mask), has_ended = ones.select(1, 0) == 0;
  // Whisper returns neither its start tokens nor an end token.
  Tensors columns{config.speech ? sequence.slice(1, 0, 0) : sequence};
  for (std::int64_t past = 0; sequence.size(1) < request.most_length;) {
    at::Tensor chosen = choice.next(steps.logits(sequence, mask, positions, past).select(1, -1), sequence);
    chosen = chosen.masked_fill(has_ended, request.filler);
    has_ended = has_ended | choice.is_an_end(chosen);
    past = steps.has_cache() && sequence.size(1) != config.restart_length ? sequence.size(1) : 0;
    sequence = at::cat({sequence, chosen.unsqueeze(1)}, 1);
    positions = at::cat({positions, positions.slice(1, -1) + 1}, 1);
    mask = at::cat({mask, ones}, 1);
    const bool is_last = has_ended.all().item<bool>();
    if (config.speech) {
      if (is_last) break;
      require_one_segment(*config.speech, sequence);
      chosen = chosen.masked_fill(has_ended, request.filler);
    }
    columns.push_back(chosen.unsqueeze(1).clone());
    if ((options.on_token && !options.on_token(chosen)) || is_last) break;
  }
  return at::cat(columns, 1);
}

}  // namespace modcache::detail
