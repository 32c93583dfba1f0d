// A step that runs on torch's own kernel.
//
// Torch's C interface cannot pass every type of argument, and trusts its caller to follow the operator's schema. So a
// program names only the operands. The host, which can read schemas, either binds the rest or makes each call itself.
#pragma once

#include <optional>

#include "frame.h"

namespace modcache::native {

struct BoundArgument {
  enum class Kind { kNone, kOptional, kList, kTensor, kInteger, kReal, kText };

  Kind kind = Kind::kNone;
  Slot slot = kNoSlot;
  Size integer;  // also for a bool, a dtype or a memory format
  double real = 0;
  std::string text;
  std::vector<BoundArgument> items;
};

struct BoundCall {
  std::string name, overload;
  std::vector<BoundArgument> arguments;
  std::vector<bool> returns_list;
};

struct TorchOperator {
  void bind(Line line);
  // Only if it is bound.
  void call(Frame& frame) const;
  // Takes the results of a call, whoever has made it. A null handle is None.
  void keep(Frame& frame, std::vector<OwnedHandle> handles) const;

  std::vector<Slot> operands, results;
  std::optional<BoundCall> bound;
};

}  // namespace modcache::native
