#include "runner/generation.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/isin.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

namespace modcache::detail {
namespace {

constexpr double kNever = -std::numeric_limits<double>::infinity();

// A tensor of a key/value cache, with its growing dimension outermost and room for further rows.
class GrowingTensor {
 public:
  GrowingTensor(const at::Tensor& tensor, std::int64_t dim, std::int64_t spare = 0)
      : dim_(dim), stop_(tensor.size(dim)) {
    auto shape = tensor.movedim(dim, 0).sizes().vec();
    shape[0] += std::max<std::int64_t>({stop_ / 2, spare, 64});
    memory_ = tensor.new_empty(shape).movedim(0, dim);
    view = memory_.narrow(dim, 0, stop_).copy_(tensor);
  }

  void append(const at::Tensor& rows, std::int64_t length) {
    if (stop_ + rows.size(dim_) > memory_.size(dim_)) *this = GrowingTensor(view, dim_, rows.size(dim_));
    memory_.narrow(dim_, stop_, rows.size(dim_)).copy_(rows);
    stop_ += rows.size(dim_);
    view = memory_.narrow(dim_, stop_ - length, length);
  }

  at::Tensor view;

 private:
  std::int64_t dim_, stop_;
  at::Tensor memory_;
};

// Runs one plan after another on values that it keeps by name.
class Steps {
 public:
  Steps(const Generation& generation, const std::vector<Program>& programs)
      : plans_(generation.plans), programs_(programs) {}

  // `needed_mask` names the mask that hides something, if one does.
  void run(const std::string& stage, const std::string& needed_mask) {
    std::optional<std::size_t> best;
    Sizes sizes;
    for (std::size_t n = 0; n < plans_.size(); ++n) {
      const Plan& plan = plans_[n];
      const auto is_the_mask = [&](const Leaf& leaf) { return leaf.path == needed_mask; };
      const bool can_hide =
          needed_mask.empty() || std::any_of(plan.arguments.begin(), plan.arguments.end(), is_the_mask);
      const bool is_simpler = !best || plan.inputs.size() < plans_[*best].inputs.size();
      if (Sizes found; plan.stage == stage && can_hide && is_simpler && fits(plan, found)) best = n, sizes = found;
    }
    if (!best) {
      const at::Tensor& given = values.at(stage == "encode" ? "source" : "tokens");
      throw InputMismatchError(c10::str("no packed plan takes ", needed_mask.empty() ? "" : "padded ",
                                        name_of(given.scalar_type()), given.sizes(), " at the stage ", stage,
                                        "; call warmup(fast.generate, ...) before packing"));
    }
    run_plan(plans_[*best], programs_[*best], sizes);
  }

  std::map<std::string, at::Tensor> values;

 private:
  bool fits(const Plan& plan, Sizes& sizes) const {
    for (const Leaf& leaf : plan.arguments) {
      if (!leaf.tensor || leaf.path == "unused") continue;
      const TensorSpec& spec = plan.inputs[*leaf.tensor];
      const auto found = values.find(leaf.path);
      if (found == values.end()) return false;
      const at::Tensor& tensor = found->second;
      if (tensor.sizes().size() != spec.shape.size() || tensor.scalar_type() != dtype_named(spec.dtype)) return false;
      for (std::size_t dim = 0; dim < spec.shape.size(); ++dim) {
        if (spec.shape[dim].is_symbol()) sizes.emplace(spec.shape[dim].name, tensor.size(dim));
        if (spec.strides[dim].is_symbol()) sizes.emplace(spec.strides[dim].name, tensor.stride(dim));
        if (spec.shape[dim].integer(sizes) != tensor.size(dim)) return false;
      }
    }
    return all_hold(plan.conditions, sizes);
  }

  void run_plan(const Plan& plan, const Program& program, const Sizes& sizes) {
    Tensors inputs(plan.inputs.size());
    for (const Leaf& leaf : plan.arguments) {
      if (!leaf.tensor) continue;
      const TensorSpec& spec = plan.inputs[*leaf.tensor];
      at::Tensor tensor = leaf.path == "unused"
                              ? at::zeros(integers(spec.shape, plan.examples), dtype_named(spec.dtype))
                              : values.at(leaf.path);
      for (const Append& append : plan.appends) {
        if (append.input == *leaf.tensor) tensor = growing(leaf.path, tensor, append.dim).view;
      }
      inputs[*leaf.tensor] = with_strides(tensor, integers(spec.strides, sizes));
    }
    const Outputs outputs = program.run(inputs, sizes);
    for (const Leaf& leaf : plan.result) {
      if (!leaf.tensor) continue;
      at::Tensor& value = values[leaf.path] = outputs.at(leaf.path);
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
  std::map<std::string, GrowingTensor> growing_;
};

// It draws as Python does.
class Sampler {
 public:
  Sampler(const Generation& packed, const GenerateOptions& options)
      : do_sample_(options.do_sample.value_or(packed.do_sample)),
        temperature_(options.temperature.value_or(packed.temperature)),
        top_p_(options.top_p.value_or(packed.top_p)),
        top_k_(options.top_k.value_or(packed.top_k)) {
    if (do_sample_ && !(temperature_ > 0 && top_k_ >= 0 && 0 <= top_p_ && top_p_ <= 1))
      throw std::invalid_argument(
          "sampling needs a temperature above 0, a top_k of 0 or more, and a top_p from 0 to 1");
    if (options.seed) generator_ = at::detail::createCPUGenerator(*options.seed);
  }

  at::Tensor choose(at::Tensor scores) const {
    if (!do_sample_) return scores.argmax(1);
    scores = scores / temperature_;
    if (0 < top_k_ && top_k_ < scores.size(1))
      scores = scores.masked_fill(scores < std::get<0>(scores.topk(top_k_)).slice(1, -1), kNever);
    if (top_p_ < 1) {
      const auto [rising, order] = scores.sort(1);
      const at::Tensor is_unlikely = rising.softmax(1).cumsum(1) <= 1 - top_p_;
      is_unlikely.slice(1, -1).fill_(false);
      scores = scores.masked_fill(is_unlikely.scatter(1, order, is_unlikely), kNever);
    }
    return scores.softmax(1).cpu().multinomial(1, false, generator_).select(1, 0).to(scores.device());
  }

 private:
  bool do_sample_;
  double temperature_, top_p_;
  std::int64_t top_k_;
  std::optional<at::Generator> generator_;
};

}  // namespace

at::Tensor generate(const Generation& generation, const std::vector<Program>& programs, const at::Tensor& given,
                    const GenerateOptions& options) {
  if (programs.empty()) throw InputMismatchError("this model had not generated when it was packed");
  if (!given.defined() || given.dim() < 2 || !given.numel())
    throw InputMismatchError("input_ids: expected a tensor with a row for each prompt, which is not empty");
  if (options.attention_mask && given.dim() == 2 && options.attention_mask->sizes() != given.sizes())
    throw InputMismatchError("attention_mask: expected the shape of input_ids");
  const Sampler sampler(generation, options);
  const auto whole = at::device(home_device(generation.plans[0].subgraphs.at(0).home)).dtype(at::kLong);
  const auto end_tokens = options.end_tokens.value_or(generation.end_tokens);
  const at::Tensor ends = at::tensor(end_tokens, whole);
  const auto pad = options.pad_token.value_or(generation.pad_token.value_or(end_tokens.empty() ? 0 : end_tokens[0]));

  Steps steps(generation, programs);
  auto& values = steps.values;
  at::Tensor tokens = given.to(whole.device());
  at::Tensor mask = options.attention_mask.value_or(at::full(given.sizes().slice(0, 2), 1, whole)).to(whole);
  const bool has_own_pad =
      (options.pad_token || generation.pad_token) && !std::count(end_tokens.begin(), end_tokens.end(), pad);
  if (!options.attention_mask && has_own_pad && given.dim() == 2 && !given.is_floating_point())
    mask = (given != pad).to(whole);  // as transformers infers it
  const std::string needed_mask = mask.all().item<bool>() ? "" : generation.start_token ? "source mask" : "mask";
  const at::Tensor ones = at::full({given.size(0), 1}, 1, whole);
  if (generation.start_token) {
    values = {{"source", tokens}, {"source mask", mask}};
    steps.run("encode", needed_mask);
    tokens = ones * *generation.start_token, mask = ones;
  }
  at::Tensor positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, 0), has_ended = ones.select(1, 0) == 0;
  Tensors columns{tokens};
  for (std::int64_t count = 0, past = 0; count < options.max_new_tokens.value_or(generation.max_new_tokens); ++count) {
    values["tokens"] = tokens, values["positions"] = positions, values["mask"] = mask;
    values["steps"] = at::arange(past, past + tokens.size(1), whole);
    values["past"] = at::zeros({}, at::kByte).expand({past});
    steps.run(count ? "token" : "prompt", needed_mask);
    at::Tensor scores = values.at("logits").select(1, -1).to(at::kFloat);
    if (count < options.min_new_tokens)
      scores = scores.index_fill(1, ends.masked_select(ends < scores.size(1)), kNever);
    const at::Tensor chosen = sampler.choose(scores).masked_fill(has_ended, pad);
    has_ended = has_ended | at::isin(chosen, ends);
    past += tokens.size(1);
    columns.push_back(tokens = chosen.unsqueeze(1).clone());
    positions = positions.slice(1, -1) + 1, mask = at::cat({mask, ones}, 1);
    if ((options.on_token && !options.on_token(chosen)) || has_ended.all().item<bool>()) break;
  }
  return at::cat(columns, 1);
}

}  // namespace modcache::detail
