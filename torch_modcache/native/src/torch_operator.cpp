#include "torch_operator.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace modcache::native {
namespace {

using Kind = BoundArgument::Kind;

BoundArgument read_argument(Line& line, const std::vector<Slot>& operands) {
  BoundArgument argument;
  argument.kind = Kind(line.choice({"none", "some", "[", "tensor", "integer", "real", "text"}));
  if (argument.kind == Kind::kOptional) argument.items.push_back(read_argument(line, operands));
  while (argument.kind == Kind::kList && !line.skip("]")) argument.items.push_back(read_argument(line, operands));
  if (argument.kind == Kind::kTensor) argument.slot = operands[line.integer(0, Index(operands.size()) - 1)];
  if (argument.kind == Kind::kInteger) argument.integer = line.size();
  if (argument.kind == Kind::kReal) argument.real = line.real();
  if (argument.kind == Kind::kText) argument.text = line.word();
  return argument;
}

// Torch frees all that is allocated here.
StackValue encoded(const BoundArgument& argument, const Frame& frame) {
  void* made = nullptr;
  switch (argument.kind) {
    case Kind::kNone:
      break;
    case Kind::kInteger:
      return argument.integer.value(frame.symbols.data());
    case Kind::kReal: {
      StackValue bits;
      std::memcpy(&bits, &argument.real, sizeof bits);
      return bits;
    }
    case Kind::kOptional:
      made = new StackValue(encoded(argument.items[0], frame));
      break;
    case Kind::kTensor:
      made = for_torch(frame[argument.slot]).release();
      break;
    case Kind::kText:
      require_success(torch_api.new_string(argument.text.data(), argument.text.size(), &made));
      break;
    case Kind::kList:
      require_success(torch_api.new_list(argument.items.size(), &made));
      for (const BoundArgument& item : argument.items)
        require_success(torch_api.list_push_back(made, encoded(item, frame)));
  }
  return reinterpret_cast<StackValue>(made);
}

void take_list(void* list, std::vector<OwnedHandle>& handles) {
  std::size_t length = 0;
  require_success(torch_api.list_size(list, &length));
  for (std::size_t n = 0; n < length; ++n) {
    StackValue item;
    require_success(torch_api.list_get_item(list, n, &item));
    handles.emplace_back(reinterpret_cast<Handle>(item));
  }
  torch_api.delete_list(list);
}

}  // namespace

void TorchOperator::bind(Line line) {
  BoundCall read;
  read.name = line.word();
  read.overload = line.skip("default") ? "" : line.word();
  while (!line.skip("->")) read.arguments.push_back(read_argument(line, operands));
  while (!line.is_at_end()) read.returns_list.push_back(line.choice({"tensor", "list"}));
  bound = std::move(read);
}

void TorchOperator::call(Frame& frame) const {
  std::vector<StackValue> stack(std::max(bound->arguments.size(), bound->returns_list.size()));
  for (std::size_t n = 0; n < bound->arguments.size(); ++n) stack[n] = encoded(bound->arguments[n], frame);
  require_success(
      torch_api.call_dispatcher(bound->name.c_str(), bound->overload.c_str(), stack.data(), kEncodingVersion));
  std::vector<OwnedHandle> handles;
  for (std::size_t n = 0; n < bound->returns_list.size(); ++n) {
    void* const returned = reinterpret_cast<void*>(stack[n]);
    bound->returns_list[n] ? take_list(returned, handles) : static_cast<void>(handles.emplace_back(returned));
  }
  keep(frame, std::move(handles));
}

void TorchOperator::keep(Frame& frame, std::vector<OwnedHandle> handles) const {
  require(handles.size() == results.size(), "an operator has returned another number of tensors");
  for (std::size_t n = 0; n < results.size(); ++n) {
    Tensor& result = frame.values[results[n]] = handles[n] ? taken_from_torch(std::move(handles[n])) : Tensor();
    for (const Slot operand : operands) {
      const SharedMemory& own = frame.values[operand].memory;
      const SharedMemory& source = own && own->lender ? own->lender : own;
      if (result.memory && source && (source->contains(result.data) || own->contains(result.data)))
        result.memory->lender = source;
    }
  }
}

}  // namespace modcache::native
