#include "call.h"

#include <algorithm>

#include "best_tokens.h"
#include "copying.h"
#include "prefetch.h"
#include "variants.h"

namespace modcache::native {
namespace {

constexpr auto kTimeBetweenPauses = std::chrono::milliseconds(100);
constexpr char kCachesDoNotFit[] = "the caches do not fit the programs";

Handle handle_at(ModcacheTensors tensors, Index position) {
  return const_cast<void**>(static_cast<void* const*>(tensors)) + position;
}

// What holds for this thread while steps run.
class Running {
 public:
  explicit Running(Arena* arena) { Arena::current = arena, torch_api.set_grad_enabled(false); }
  ~Running() { Arena::current = outer_arena_, torch_api.set_grad_enabled(had_gradients_); }

 private:
  Arena* const outer_arena_ = Arena::current;
  const bool had_gradients_ = torch_api.is_grad_enabled();
};

}  // namespace

Call::Call(const Sequence& sequence, const CallArguments& arguments, const std::vector<GrowingCache*>& caches)
    : sequence_(sequence), arguments_(arguments), values_(sequence.value_count - sequence.given_count) {
  frame_.kernels = &kernels_in_use(), frame_.arena = arena_.get();
  require(caches.size() == sequence.cache_sizes.size(), kCachesDoNotFit);
  for (std::size_t n = 0; n < caches.size(); ++n) {
    const Tensor& stacked = caches_.emplace_back(Cache{caches[n], taken_from_torch(caches[n]->stacked())}).stacked;
    require(stacked.sizes[0] == sequence.cache_sizes[n] && bytes_of(stacked.dtype), kCachesDoNotFit);
    stacked.memory->holds_a_result = true;
  }
}

int Call::advance(ModcacheStop& stop) {
  require(!waits_for_operator_, "the call still waits for an operator's results");
  const Running running(arena_.get());
  const Clock::time_point next_pause = Clock::now() + kTimeBetweenPauses;
  while (stage_number_ < sequence_.stages.size()) {
    if (!has_started_stage_) start_stage();
    while (step_number_ < stage().program->steps.size()) {
      const Step& next = step();
      prefetch(next.dead);
      if (next.action) {
        next.action(frame_);
      } else if (const TorchOperator& needed = stage().program->operators[next.operator_number]; needed.bound) {
        const Clock::time_point start = Clock::now();
        needed.call(frame_);
        frame_.time_in_torch += Clock::now() - start;
      } else {
        ask_host(needed, stop);
        return MODCACHE_NEEDS_OPERATOR;
      }
      finish_step();
      if (arguments_.may_pause && !next.is_view && Clock::now() > next_pause) return MODCACHE_PAUSED;
    }
    finish_stage();
  }
  hand_over_results();
  return MODCACHE_DONE;
}

void Call::take_results_of_operator(ModcacheTensors tensors, Index count) {
  if (!waits_for_operator_) return;
  std::vector<OwnedHandle> handles;
  for (Index n = 0; n < count; ++n) {
    Handle own = nullptr;
    const Handle given = handle_at(tensors, n);
    if (*static_cast<void**>(given)) require_success(torch_api.new_handle(given, &own));
    handles.emplace_back(own);
  }
  stage().program->operators[step().operator_number].keep(frame_, std::move(handles));
  frame_.time_in_torch += Clock::now() - operator_start_;
  waits_for_operator_ = false;
  finish_step();
}

void Call::start_stage() {
  const Stage& next = stage();
  stage_start_ = Clock::now(), frame_.time_in_torch = {};
  frame_.symbols.clear();
  for (const Index position : next.symbols) frame_.symbols.push_back(arguments_.sizes[position]);
  frame_.values.resize(std::max<std::size_t>(frame_.values.size(), next.program->value_count));
  frame_.will_leave = next.will_leave;
  // The weights have pushed torch's objects out of the processor's caches. In so short a loop the misses overlap.
  for (const Index value : next.reads) {
    if (char* data; value < sequence_.given_count && sequence_.cache_places[value].cache == CachePlace::kNoCache)
      torch_api.get_data(handle_at(arguments_.given, value), &data);
  }
  for (std::size_t slot = 0; slot < next.reads.size(); ++slot) {
    const Index value = next.reads[slot], made = value - sequence_.given_count;
    frame_.values[slot] = made < 0 ? given_value(value) : values_[made];
  }
  // The frame holds them now, and lets go of each after its last use.
  for (const Index value : next.dead) values_[value - sequence_.given_count].memory.reset();
  has_started_stage_ = true, step_number_ = 0;
}

Tensor Call::given_value(Index value) const {
  const CachePlace place = sequence_.cache_places[value];
  if (place.cache == CachePlace::kNoCache) return borrowed_from_torch(handle_at(arguments_.given, value));
  Tensor tensor = caches_[place.cache].stacked;
  select(tensor, 0, place.tensor);
  return tensor;
}

void Call::finish_step() {
  for (const Slot slot : step().dead) frame_.values[slot].memory.reset();
  ++step_number_;
}

void Call::finish_stage() {
  const Stage& done = stage();
  Index value = done.first_write;
  for (const Result& result : done.program->results) prefetch(result.shape);
  for (const Result& result : done.program->results) {
    const Tensor& tensor = frame_[result.slot];
    const Dims shape = values_of(result.shape, frame_.symbols.data());
    require(std::equal(shape.numbers, shape.numbers + shape.rank, tensor.sizes, tensor.sizes + tensor.rank),
            "a result has another shape than was planned");
    Tensor& kept = values_[value - sequence_.given_count] = tensor;
    if (sequence_.is_result[value]) {
      kept = fit_to_leave(tensor, values_of(result.strides, frame_.symbols.data()));
      kept.memory->holds_a_result = true;
    }
    if (const CachePlace place = sequence_.cache_places[value]; place.cache != CachePlace::kNoCache)
      copy(frame_, tensor, caches_[place.cache].growing->room_for(place.tensor, tensor));
    ++value;
  }
  // Its steps have let go of all others.
  for (Slot slot = 0; slot < done.program->input_count; ++slot) frame_.values[slot].memory.reset();
  for (const Result& result : done.program->results) frame_.values[result.slot].memory.reset();
  for (const Index dead : done.dead) values_[dead - sequence_.given_count].memory.reset();
  if (double* const seconds = arguments_.seconds) {
    seconds[2 * stage_number_] = std::chrono::duration<double>(Clock::now() - stage_start_).count();
    seconds[2 * stage_number_ + 1] = std::chrono::duration<double>(frame_.time_in_torch).count();
  }
  has_started_stage_ = false, ++stage_number_;
}

void Call::ask_host(const TorchOperator& needed, ModcacheStop& stop) {
  operator_start_ = Clock::now();
  std::vector<OwnedHandle> handles;
  for (const Slot slot : needed.operands) handles.push_back(for_torch(frame_[slot]));
  operands_for_host_.resize(handles.size());
  for (std::size_t n = 0; n < handles.size(); ++n) operands_for_host_[n] = handles[n].release();
  stop.stage = stage_number_, stop.number = step().operator_number, stop.sizes = frame_.symbols.data();
  stop.operand_count = operands_for_host_.size(), stop.operands = operands_for_host_.data();
  waits_for_operator_ = true;
}

// With the planned strides, in memory of torch's that no input and no other result shares.
Tensor Call::fit_to_leave(const Tensor& tensor, const Dims& strides) const {
  require(strides.rank == tensor.rank, "a result has another number of dimensions than was planned");
  if (!bytes_of(tensor.dtype)) {  // which only torch can copy, and the program has asked it to
    require(tensor.memory->owns_handle && !tensor.memory->lender, "a result does not own its memory");
    return tensor;
  }
  if (!can_be_handed_over(tensor) || !has_strides(tensor, strides)) return copy_with(frame_, nullptr, tensor, strides);
  Tensor same = tensor;
  std::copy_n(strides.numbers, strides.rank, same.strides);
  span_of(same);  // which checks the strides
  return same;
}

void Call::hand_over_results() {
  if (arguments_.best_tokens) {
    const Tensor& logits = values_[sequence_.results.at(0) - sequence_.given_count];
    return find_best_tokens(logits, arguments_.best_tokens, arguments_.rows);
  }
  std::vector<OwnedHandle> handles;
  for (const Index value : sequence_.results) handles.push_back(for_torch(values_[value - sequence_.given_count]));
  for (std::size_t n = 0; n < handles.size(); ++n) arguments_.results[n] = handles[n].release();
}

}  // namespace modcache::native
