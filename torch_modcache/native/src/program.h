// A program as it is held once it has been checked: steps that are ready to run. docs/format.md has its text.
#pragma once

#include "frame.h"
#include "torch_operator.h"

namespace modcache::native {

struct Step {
  Action action;              // empty for one of torch's operators
  Index operator_number = 0;  // which that is
  bool is_view = false;
  std::vector<Slot> dead;  // the values that nothing needs once it has run
};

struct Result {
  Slot slot;
  std::vector<Size> shape;
  std::vector<Size> strides;  // that it gets if it leaves the call
  std::vector<Slot> sources;  // itself, and the values of which it may be a view that leaves nothing out
};

struct Program {
  explicit Program(std::string_view text);

  Index symbol_count = 0;
  Slot input_count = 0, value_count = 0;
  std::vector<Step> steps;
  std::vector<TorchOperator> operators;
  std::vector<Result> results;
};

}  // namespace modcache::native
