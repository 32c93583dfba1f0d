// Calls one of torch's operators through libtorch's dispatcher, with arguments as a file has them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "runner/values.h"

namespace modcache::detail {

// What a node's arguments refer to.
struct Scope {
  std::vector<c10::IValue> values;
  Sizes sizes;
};

class OperatorCall {
 public:
  // What the node makes on `home`, it makes on `device` instead. The node must outlive the call.
  OperatorCall(const Node& node, std::string home, c10::Device device);

  // Several results come as a tuple.
  c10::IValue operator()(const Scope& scope) const;
  // Whether a program may make this call: each argument has the schema's type and refers only to what the scope has,
  // and the operator changes nothing and returns only tensors. packing/programs.py has the same rules.
  bool suits_a_program(const Scope& scope) const;

 private:
  const Argument* given_for(std::size_t position) const;
  c10::IValue convert(const Argument& given, c10::TypePtr type, const Scope& scope) const;

  const Node& node_;
  c10::OperatorHandle handle_;
  std::string home_;
  c10::Device device_;
};

// In order. None is an undefined tensor.
void append_tensors(const c10::IValue& result, Tensors& tensors);

}  // namespace modcache::detail
