#include "runner/operators.h"

#include <ATen/ScalarOps.h>

#include <algorithm>

#include "modcache/errors.h"

namespace modcache::detail {
namespace {

c10::OperatorHandle find_operator(std::string name) {
  // An eager kernel may return other strides than were traced. In a pure graph a copy serves as well as a view.
  if (name == "aten.view.default" || name == "aten._unsafe_view.default") name = "aten.reshape.default";
  if (std::count(name.begin(), name.end(), '.') != 2) throw DamagedFileError("an operator's name is malformed");
  const std::size_t first = name.find('.'), last = name.rfind('.');
  const std::string overload = name.substr(last + 1);
  const auto found = c10::Dispatcher::singleton().findSchema(
      {name.substr(0, first) + "::" + name.substr(first + 1, last - first - 1), overload == "default" ? "" : overload});
  if (!found) throw Error("the model needs the operator " + name + "; link the library that registers it");
  return *found;
}

const std::map<std::string, c10::MemoryFormat>& memory_formats() {
  static const std::map<std::string, c10::MemoryFormat> formats = {
      {"contiguous_format", c10::MemoryFormat::Contiguous},
      {"preserve_format", c10::MemoryFormat::Preserve},
      {"channels_last", c10::MemoryFormat::ChannelsLast},
      {"channels_last_3d", c10::MemoryFormat::ChannelsLast3d}};
  return formats;
}

c10::IValue torch_constant(const std::string& name) {
  if (name == "strided") return c10::kStrided;
  return memory_formats().count(name) ? c10::IValue(memory_formats().at(name)) : dtype_named(name);
}

bool holds_only_tensors(const c10::TypePtr& type) {
  const bool has_elements = type->kind() == c10::TypeKind::OptionalType || type->kind() == c10::TypeKind::ListType;
  return has_elements ? holds_only_tensors(type->containedType(0)) : type->kind() == c10::TypeKind::TensorType;
}

// The dispatcher takes any integer for a dtype, a layout or a memory format, and kernels index tables with it.
bool is_of_type(const Argument& given, const c10::TypePtr& type, const Scope& scope) {
  using Kind = Argument::Kind;
  const auto is_an_element = [&](const Argument& one) { return is_of_type(one, type->containedType(0), scope); };
  const bool is_number =
      given.kind == Kind::kComplex || (given.kind == Kind::kNumber && given.number.uses_only(scope.sizes));
  switch (type->kind()) {
    case c10::TypeKind::OptionalType:
      return given.kind == Kind::kNone || is_an_element(given);
    case c10::TypeKind::ListType:
      return given.kind == Kind::kList && std::all_of(given.items.begin(), given.items.end(), is_an_element);
    case c10::TypeKind::TensorType:
      return given.kind == Kind::kValue ? given.value < scope.values.size() : is_number || given.kind == Kind::kNone;
    case c10::TypeKind::IntType:
    case c10::TypeKind::SymIntType:
    case c10::TypeKind::FloatType:
    case c10::TypeKind::SymFloatType:
    case c10::TypeKind::BoolType:
    case c10::TypeKind::SymBoolType:
    case c10::TypeKind::NumberType:
    case c10::TypeKind::ComplexType:
      return is_number;
    case c10::TypeKind::ScalarTypeType:
      return given.kind == Kind::kTorchName && c10::getStringToDtypeMap().count(given.text);
    case c10::TypeKind::LayoutType:
      return given.kind == Kind::kTorchName && given.text == "strided";
    case c10::TypeKind::MemoryFormatType:
      return given.kind == Kind::kTorchName && memory_formats().count(given.text);
    case c10::TypeKind::DeviceObjType:
      return given.kind == Kind::kDevice && given.text == "cpu";
    case c10::TypeKind::StringType:
      return given.kind == Kind::kText;
    default:
      return false;
  }
}

}  // namespace

OperatorCall::OperatorCall(const Node& node, std::string home, c10::Device device)
    : node_(node), handle_(find_operator(node.name)), home_(std::move(home)), device_(device) {}

c10::IValue OperatorCall::operator()(const Scope& scope) const {
  torch::jit::Stack stack;
  for (const c10::Argument& declared : handle_.schema().arguments()) {
    const Argument* const given = given_for(stack.size());
    stack.push_back(given ? convert(*given, declared.type(), scope) : declared.default_value().value());
  }
  handle_.callBoxed(stack);
  return stack.size() == 1 ? stack[0] : c10::ivalue::Tuple::create(std::move(stack));
}

bool OperatorCall::suits_a_program(const Scope& scope) const {
  const c10::FunctionSchema& schema = handle_.schema();
  std::size_t taken = 0;
  for (std::size_t position = 0; position < schema.arguments().size(); ++position) {
    const c10::Argument& declared = schema.arguments()[position];
    const Argument* const given = given_for(position);
    if (given ? !is_of_type(*given, declared.real_type(), scope) : !declared.default_value()) return false;
    taken += given != nullptr;
  }
  const auto is_of_tensors = [](const c10::Argument& result) { return holds_only_tensors(result.real_type()); };
  return taken == node_.args.size() + node_.kwargs.size() && !schema.is_mutable() &&
         std::all_of(schema.returns().begin(), schema.returns().end(), is_of_tensors);
}

const Argument* OperatorCall::given_for(std::size_t position) const {
  if (position < node_.args.size()) return &node_.args[position];
  const auto keyword = node_.kwargs.find(handle_.schema().arguments()[position].name());
  return keyword == node_.kwargs.end() ? nullptr : &keyword->second;
}

c10::IValue OperatorCall::convert(const Argument& given, c10::TypePtr type, const Scope& scope) const {
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  if (given.kind == Argument::Kind::kValue) return scope.values[given.value];
  if (given.kind == Argument::Kind::kTorchName) return torch_constant(given.text);
  if (given.kind == Argument::Kind::kDevice) {
    return given.text == home_ || given.text == home_.substr(0, home_.find(':')) ? device_ : c10::Device(given.text);
  }
  if (given.kind == Argument::Kind::kList) {
    c10::impl::GenericList list(type->containedType(0));
    for (const Argument& item : given.items) list.push_back(convert(item, type->containedType(0), scope));
    return list;
  }
  const c10::IValue literal = literal_of(given, scope.sizes);
  if (type->kind() == c10::TensorType::Kind) {  // as in `x + 1`, where the number does not affect the dtype
    return literal.isNone() ? at::Tensor() : at::native::wrapped_scalar_tensor(literal.toScalar());
  }
  return type->kind() == c10::FloatType::Kind && literal.isInt() ? literal.toScalar().toDouble() : literal;
}

void append_tensors(const c10::IValue& result, Tensors& tensors) {
  if (result.isTuple()) {
    for (const c10::IValue& item : result.toTupleRef().elements()) append_tensors(item, tensors);
  } else if (result.isList()) {
    for (const c10::IValue& item : result.toListRef()) append_tensors(item, tensors);
  } else {
    tensors.push_back(result.isTensor() ? result.toTensor() : at::Tensor());
  }
}

}  // namespace modcache::detail
