#include "runner/matching.h"

#include <algorithm>
#include <sstream>

namespace modcache::detail {
namespace {

// The plan that the call came closest to is the one worth describing.
enum Closeness { kCount, kNames, kKinds, kDtypes, kSizes };

struct Mismatch {
  Closeness closeness;
  std::string argument, expected, came;
};

template <typename Items, typename Show>
std::string joined(const Items& items, const std::string& separator, Show show) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : separator) + show(item);
  return text;
}

std::string shown(const std::vector<Expression>& expressions, const std::string& separator) {
  return joined(expressions, separator, [](const Expression& one) { return one.shown(); });
}

std::string describe(const TensorSpec& spec, const std::vector<Expression>& conditions = {}) {
  return spec.dtype + "[" + shown(spec.shape, ", ") + "] on " + home_device(spec.device).str() +
         (conditions.empty() ? "" : " with " + shown(conditions, " and "));
}

std::string describe(const c10::IValue& value) {
  if (!value.isTensor()) return c10::str(value);
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.defined() || tensor.layout() != c10::kStrided || tensor.is_nested()) return "a tensor that is not dense";
  return c10::str(name_of(tensor.scalar_type()), tensor.sizes(), " on ", tensor.device());
}

std::string describe(const Plan& plan, const Leaf& leaf) {
  return leaf.tensor ? describe(plan.inputs[*leaf.tensor]) : describe(literal_of(leaf.value, {}));
}

bool is_literal(const c10::IValue& given, const Argument& expected) {
  const c10::IValue wanted = literal_of(expected, {});
  return given.tagKind() == wanted.tagKind() && c10::str(given) == c10::str(wanted);
}

// Tries one plan. It tells of a mismatch by returning false, since most calls meet a plan that is not theirs.
class Matcher {
 public:
  Matcher(const Manifest& manifest, std::size_t plan)
      : match{plan, Tensors(manifest.plans[plan].inputs.size()), {}},
        manifest_(manifest),
        plan_(manifest.plans[plan]),
        names_(plan_.inputs.size()) {
    if (plan_.autocast != "None") assumed = "autocast=" + plan_.autocast;
  }

  bool takes(const Arguments& arguments) {
    return has_only_known(arguments) && take_all(arguments) && find_sizes() && lay_out();
  }

  bool takes(const Tensors& positional) {
    Arguments arguments;
    std::vector<std::string> names;
    for (const Leaf& leaf : plan_.arguments) {
      if (leaf.tensor) names.push_back(leaf.path);
    }
    const std::string listed = joined(names, ", ", [](const std::string& name) { return name; });
    if (names.size() != positional.size()) return refuse(kCount, "tensors", listed, std::to_string(positional.size()));
    for (std::size_t n = 0; n < names.size(); ++n) arguments[names[n]] = positional[n];
    meaning = listed;
    return takes(arguments);
  }

  Match match;
  Mismatch mismatch;
  std::string assumed;  // the values that the plan was packed with and the call leaves out
  std::string meaning;  // the names that positional tensors get

 private:
  bool refuse(Closeness closeness, std::string argument, std::string expected, std::string came) {
    mismatch = {closeness, std::move(argument), std::move(expected), std::move(came)};
    return false;
  }

  bool has_only_known(const Arguments& arguments) {
    for (const auto& [name, value] : arguments) {
      const auto is_it = [&name = name](const Leaf& leaf) { return leaf.path == name; };
      const bool is_default = manifest_.defaults.count(name) && is_literal(value, manifest_.defaults.at(name));
      if (!is_default && std::none_of(plan_.arguments.begin(), plan_.arguments.end(), is_it)) {
        return refuse(kNames, name, "it to be left out", describe(value));
      }
    }
    return true;
  }

  bool take_all(const Arguments& arguments) {
    for (const Leaf& leaf : plan_.arguments) {
      const auto given = arguments.find(leaf.path);
      if (given == arguments.end()) {
        // Where forward has a default, leaving an argument out means that default, and this plan is for another value.
        const bool is_required = manifest_.required.count(leaf.path.substr(0, leaf.path.find_first_of(".[")));
        if (leaf.tensor || !is_required) return refuse(kNames, leaf.path, describe(plan_, leaf), "nothing");
        assumed += (assumed.empty() ? "" : ", ") + leaf.path + "=" + describe(plan_, leaf);
      } else if (leaf.tensor ? !given->second.isTensor() : !is_literal(given->second, leaf.value)) {
        return refuse(kKinds, leaf.path, describe(plan_, leaf), describe(given->second));
      } else if (leaf.tensor && !take_tensor(leaf.path, *leaf.tensor, given->second.toTensor())) {
        return false;
      }
    }
    return true;
  }

  bool take_tensor(const std::string& name, std::size_t position, const at::Tensor& tensor) {
    const TensorSpec& spec = plan_.inputs[position];
    if (!tensor.defined() || tensor.layout() != c10::kStrided || tensor.is_nested() ||
        tensor.scalar_type() != dtype_named(spec.dtype) || tensor.device() != home_device(spec.device) ||
        tensor.sizes().size() != spec.shape.size()) {
      return refuse(kDtypes, name, describe(spec), describe(tensor));
    }
    // Forward may have asked whether two arguments are one tensor.
    for (std::size_t other = 0; other < match.inputs.size(); ++other) {
      if (match.inputs[other].defined() && (other == position) != match.inputs[other].is_same(tensor)) {
        return refuse(kDtypes, name,
                      (other == position ? "the same tensor as " : "another tensor than ") + names_[other],
                      "the opposite");
      }
    }
    match.inputs[position] = tensor;
    names_[position] = name;
    return true;
  }

  bool find_sizes() {
    for (std::size_t position = 0; position < plan_.inputs.size(); ++position) {
      const TensorSpec& spec = plan_.inputs[position];
      const at::Tensor& tensor = match.inputs[position];
      std::vector<Expression> broken;
      bool agrees = true;
      for (std::size_t dim = 0; dim < spec.shape.size(); ++dim) {
        const Expression &size = spec.shape[dim], &stride = spec.strides[dim];
        if (size.is_symbol()) match.sizes.emplace(size.name, tensor.size(dim));
        if (stride.is_symbol()) match.sizes.emplace(stride.name, tensor.stride(dim));
        if (size.integer(match.sizes) == tensor.size(dim)) continue;
        agrees = false;
        if (size.is_symbol()) broken.push_back({false, "==", {size, {size.integer(match.sizes), "", {}}}});
      }
      for (const Expression& condition : plan_.conditions) {
        if (condition.uses_only(match.sizes) && !condition.holds(match.sizes)) broken.push_back(condition);
      }
      if (!agrees || !broken.empty()) return refuse(kSizes, names_[position], describe(spec, broken), describe(tensor));
    }
    return true;
  }

  bool lay_out() {
    for (std::size_t position = 0; position < plan_.inputs.size(); ++position) {
      at::Tensor& tensor = match.inputs[position];
      const auto strides = integers(plan_.inputs[position].strides, match.sizes);
      if (has_strides(tensor, strides) && !tensor.is_conj() && !tensor.is_neg()) continue;
      if (is_shared_with_caller(position) || std::count(strides.begin(), strides.end(), 0)) {
        return refuse(kSizes, names_[position], c10::str("the strides ", c10::IntArrayRef(strides)),
                      c10::str(tensor.strides()));
      }
      tensor = with_strides(tensor.resolve_conj().resolve_neg(), strides);
    }
    return true;
  }

  bool is_shared_with_caller(std::size_t value) const {
    return std::any_of(plan_.updates.begin(), plan_.updates.end(),
                       [&](const auto& one) { return one.first == value; }) ||
           std::any_of(plan_.outputs.begin(), plan_.outputs.end(), [&](const auto& one) { return one.value == value; });
  }

  const Manifest& manifest_;
  const Plan& plan_;
  std::vector<std::string> names_;
};

[[noreturn]] void explain(const std::vector<Mismatch>& mismatches) {
  const Mismatch& closest = *std::max_element(mismatches.begin(), mismatches.end(),
                                              [](const auto& a, const auto& b) { return a.closeness < b.closeness; });
  std::set<std::string> expected;
  for (const Mismatch& one : mismatches) {
    if (one.closeness == closest.closeness && one.argument == closest.argument) expected.insert(one.expected);
  }
  const std::string alternatives = joined(expected, ", or ", [](const std::string& one) { return one; });
  throw InputMismatchError(closest.argument + ": expected " + alternatives + "; got " + closest.came);
}

template <typename Call>
Match match_any_plan(const Manifest& manifest, const Call& call) {
  std::vector<Mismatch> mismatches;
  std::map<std::string, Match> exact, assuming;  // by what the call would mean
  for (std::size_t plan = 0; plan < manifest.plans.size(); ++plan) {
    Matcher matcher(manifest, plan);
    if (matcher.takes(call)) {
      const std::string meaning =
          matcher.meaning + (matcher.meaning.empty() || matcher.assumed.empty() ? "" : ", ") + matcher.assumed;
      (matcher.assumed.empty() ? exact : assuming).emplace(meaning, std::move(matcher.match));
    } else {
      mismatches.push_back(std::move(matcher.mismatch));
    }
  }
  auto& best = exact.empty() ? assuming : exact;
  if (best.empty()) explain(mismatches);
  if (best.size() > 1) {
    throw InputMismatchError("the call could mean " +
                             joined(best, " or ", [](const auto& one) { return "(" + one.first + ")"; }) +
                             "; say which with run_named");
  }
  return std::move(best.begin()->second);
}

}  // namespace

Match match_call(const Manifest& manifest, const Arguments& arguments) { return match_any_plan(manifest, arguments); }

Match match_call(const Manifest& manifest, const Tensors& positional) { return match_any_plan(manifest, positional); }

std::string signature_of(const Plan& plan) {
  return joined(plan.arguments, ", ", [&](const Leaf& leaf) { return leaf.path + ": " + describe(plan, leaf); }) +
         (plan.conditions.empty() ? "" : "; " + shown(plan.conditions, " and "));
}

}  // namespace modcache::detail
