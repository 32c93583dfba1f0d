// One run of a sequence. It can stop between two steps and go on later, so the runtime never calls its host back.
#pragma once

#include "growing_cache.h"
#include "interface.h"
#include "sequence.h"

namespace modcache::native {

struct CallArguments {
  const Index* sizes;
  ModcacheTensors given;
  ModcacheOwnedTensor* results;
  double* seconds;
  bool may_pause;
  Index* best_tokens;
  Index rows;
};

class Call {
 public:
  Call(const Sequence& sequence, const CallArguments& arguments, const std::vector<GrowingCache*>& caches);

  // Returns one of the statuses of interface.h, or throws.
  int advance(ModcacheStop& stop);
  void take_results_of_operator(ModcacheTensors tensors, Index count);

 private:
  struct Cache {
    GrowingCache* growing;
    Tensor stacked;  // as the call has found it. It keeps that memory alive if the cache moves.
  };

  const Stage& stage() const { return sequence_.stages[stage_number_]; }
  const Step& step() const { return stage().program->steps[step_number_]; }

  void start_stage();
  Tensor given_value(Index value) const;
  void finish_step();
  void finish_stage();
  void ask_host(const TorchOperator& needed, ModcacheStop& stop);
  Tensor fit_to_leave(const Tensor& tensor, const Dims& strides) const;
  void hand_over_results();

  const Sequence& sequence_;
  const CallArguments arguments_;
  Arena::Borrowed arena_ = Arena::borrow();  // before the values, which give their memory back to it
  std::vector<Tensor> values_;
  std::vector<Cache> caches_;
  Frame frame_;
  std::size_t stage_number_ = 0, step_number_ = 0;
  bool has_started_stage_ = false, waits_for_operator_ = false;
  std::vector<ModcacheOwnedTensor> operands_for_host_;
  Clock::time_point stage_start_, operator_start_;
};

}  // namespace modcache::native
