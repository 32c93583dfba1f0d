#include "runner/native.h"

#include <cstdlib>
#include <numeric>

#include "modcache/errors.h"

namespace modcache::detail {
namespace {

static_assert(sizeof(at::Tensor) == sizeof(void*), "the library takes an array of tensors as one of pointers");

// docs/format.md has the shapes that follow from these.
constexpr std::int64_t kFeaturesInPanel = 64, kWinogradPoints = 36, kWinogradTrailer = 16;

[[noreturn]] void refuse_program(const std::string& reason) {
  throw DamagedFileError("the file has a malformed program (" + reason + ")");
}

at::Tensor taken(ModcacheOwnedTensor tensor) {
  return std::move(*std::unique_ptr<at::Tensor>(static_cast<at::Tensor*>(tensor)));
}

std::vector<std::int64_t> numbers_from(std::int64_t first, std::int64_t count) {
  std::vector<std::int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

// Ends its call, if an operator has thrown.
struct StoppedCall : ModcacheStop {
  StoppedCall() : ModcacheStop{} {}
  StoppedCall(const StoppedCall&) = delete;
  ~StoppedCall() { modcache_abandon(this); }
};

// The step's result is contiguous, with one or two dimensions.
at::Tensor run_one_step(const std::string& step, Tensors operands, c10::IntArrayRef shape) {
  const std::string text =
      c10::str("program 1 symbols ", shape.size(), " inputs ", operands.size(), "\n%", operands.size(), " = ", step,
               "\nreturn %", operands.size(), shape.size() == 2 ? " [s0 s1] [s1 1]" : " [s0] [1]");
  return ProgramSequence(std::make_shared<NativeProgram>(text, std::vector<Node>())).run(std::move(operands), shape)[0];
}

}  // namespace

void open_native_library() {
  static const std::string failure = []() -> std::string {
    if (modcache_interface_version() != MODCACHE_INTERFACE_VERSION)
      return "libmodcache_native.so is of another release than the one that this program was built with";
    const char* const variant = std::getenv("TORCH_MODCACHE_KERNELS");
    const bool is_open =
        modcache_open() == MODCACHE_DONE && (!variant || !*variant || modcache_use_variant(variant) == MODCACHE_DONE);
    return is_open ? "" : modcache_error();
  }();
  if (!failure.empty()) throw Error(failure);
}

void throw_native_error() { throw Error(modcache_error()); }

NativeProgram::NativeProgram(const std::string& text, std::vector<Node> operators)
    : handle_(modcache_load_program(text.data(), text.size()), modcache_free_program),
      operators_(std::move(operators)) {
  if (!handle_) refuse_program(modcache_error());
  counts_ = modcache_counts(handle());
  if (static_cast<std::size_t>(counts_.operators) != operators_.size()) refuse_program("it lists other operators");
  const Sizes sizes = named(std::vector<std::int64_t>(counts_.symbols).data());
  for (const Node& node : operators_) {
    const Scope scope{std::vector<c10::IValue>(modcache_operand_count(handle(), calls_.size())), sizes};
    if (!calls_.emplace_back(node, "cpu", c10::kCPU).suits_a_program(scope))
      refuse_program("its call of " + node.name + " does not fit that operator");
  }
}

Tensors NativeProgram::call_operator(const ModcacheStop& stop) const {
  Scope scope;
  for (std::int64_t n = 0; n < stop.operand_count; ++n) scope.values.push_back(taken(stop.operands[n]));
  scope.sizes = named(stop.sizes);
  Tensors results;
  append_tensors(calls_[stop.number](scope), results);
  return results;
}

Sizes NativeProgram::named(const std::int64_t* sizes) const {
  Sizes by_name;
  for (std::int64_t n = 0; n < counts_.symbols; ++n) by_name["s" + std::to_string(n)] = sizes[n];
  return by_name;
}

ProgramSequence::ProgramSequence(std::vector<Stage> stages, std::size_t given_count, std::size_t size_count,
                                 const std::vector<std::int64_t>& results)
    : stages_(std::move(stages)), given_count_(given_count), size_count_(size_count), result_count_(results.size()) {
  std::vector<ModcacheProgram*> programs;
  std::vector<std::int64_t> wiring;
  for (const Stage& stage : stages_) {
    programs.push_back(stage.program->handle());
    wiring.insert(wiring.end(), stage.reads.begin(), stage.reads.end());
    wiring.insert(wiring.end(), stage.symbols.begin(), stage.symbols.end());
  }
  wiring.insert(wiring.end(), results.begin(), results.end());
  handle_.reset(modcache_join(programs.data(), programs.size(), given_count, size_count, results.size(), wiring.data(),
                              wiring.size()),
                modcache_free_sequence);
  if (!handle_) refuse_program(modcache_error());
}

ProgramSequence::ProgramSequence(const std::shared_ptr<const NativeProgram>& by_itself)
    : ProgramSequence(
          {{by_itself, numbers_from(0, by_itself->counts().inputs), numbers_from(0, by_itself->counts().symbols)}},
          by_itself->counts().inputs, by_itself->counts().symbols,
          numbers_from(by_itself->counts().inputs, by_itself->counts().results)) {}

Tensors ProgramSequence::run(Tensors given, c10::IntArrayRef sizes) const {
  if (given.size() != given_count_ || sizes.size() != size_count_)
    throw Error("the program takes another number of tensors or sizes");
  for (at::Tensor& tensor : given) {
    if (tensor.is_neg()) tensor = tensor.resolve_neg();  // kernels read the memory as it lies
  }
  std::vector<ModcacheOwnedTensor> results(result_count_);
  StoppedCall stop;
  int status = modcache_run(handle_.get(), sizes.data(), given.data(), results.data(), nullptr, false, &stop);
  while (status == MODCACHE_NEEDS_OPERATOR) {
    const Tensors made = stages_[stop.stage].program->call_operator(stop);
    status = modcache_resume(&stop, made.data(), made.size());
  }
  if (status != MODCACHE_DONE) throw_native_error();
  Tensors tensors;
  for (const ModcacheOwnedTensor result : results) tensors.push_back(taken(result));
  return tensors;
}

at::Tensor panels(const at::Tensor& weights, const at::Tensor& factors) {
  const std::int64_t features = (weights.size(0) + kFeaturesInPanel - 1) / kFeaturesInPanel * kFeaturesInPanel;
  const std::int64_t shape[] = {features, weights.size(1) * weights.size(2)};
  return factors.defined() ? run_one_step("panels %0 %1", {weights, factors}, shape)
                           : run_one_step("panels %0 _", {weights}, shape);
}

at::Tensor winograd_panels(const at::Tensor& panels) {
  return run_one_step("winograd_panels %0", {panels}, {panels.numel() / 9 * kWinogradPoints + kWinogradTrailer});
}

}  // namespace modcache::detail
