#include "runner/values.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "modcache/errors.h"

namespace modcache::detail {

c10::ScalarType dtype_named(const std::string& name) {
  const auto found = c10::getStringToDtypeMap().find(name);
  if (found == c10::getStringToDtypeMap().end()) throw DamagedFileError("the file names an unknown dtype");
  return found->second;
}

std::string name_of(c10::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

c10::IValue to_ivalue(const Number& number) {
  return std::visit([](auto value) { return c10::IValue(value); }, number);
}

c10::IValue literal_of(const Argument& argument, const Sizes& sizes) {
  switch (argument.kind) {
    case Argument::Kind::kNone:
      return {};
    case Argument::Kind::kNumber:
      return to_ivalue(argument.number.evaluate(sizes));
    case Argument::Kind::kComplex:
      return c10::complex<double>(argument.complex);
    case Argument::Kind::kList: {
      std::vector<c10::IValue> items;
      for (const Argument& item : argument.items) items.push_back(literal_of(item, sizes));
      return c10::ivalue::Tuple::create(std::move(items));
    }
    default:
      return argument.text;
  }
}

std::optional<c10::Device> present_device(const std::string& name) {
  if (name == "cpu") return c10::Device(c10::kCPU);
  try {
    const c10::Device device(name);
    if (c10::impl::hasDeviceGuardImpl(device.type()) &&
        device.index() < c10::impl::getDeviceGuardImpl(device.type())->deviceCount()) {
      return device;
    }
  } catch (const c10::Error&) {  // not one of torch's, as OpenVINO's are not
  }
  return std::nullopt;
}

c10::Device home_device(const std::string& name) { return present_device(name).value_or(c10::kCPU); }

at::Tensor moved_to(const at::Tensor& tensor, c10::Device device) {
  if (tensor.device() == device) return tensor;
  if (tensor.is_contiguous() || !tensor.numel()) return tensor.to(device);
  std::int64_t span = 1;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) span += (tensor.size(dim) - 1) * tensor.stride(dim);
  return tensor.as_strided({span}, {1}).to(device).as_strided(tensor.sizes(), tensor.strides());
}

bool has_strides(const at::Tensor& tensor, c10::IntArrayRef strides) {
  for (std::int64_t dim = 0; dim < tensor.dim() && tensor.numel(); ++dim) {
    if (tensor.size(dim) != 1 && tensor.stride(dim) != strides[dim]) return false;
  }
  return true;
}

at::Tensor with_strides(const at::Tensor& tensor, c10::IntArrayRef strides) {
  if (tensor.strides() == strides) return tensor;
  if (has_strides(tensor, strides)) return tensor.as_strided(tensor.sizes(), strides);
  return at::empty_strided(tensor.sizes(), strides, tensor.options()).copy_(tensor);
}

at::Tensor conform(const at::Tensor& tensor, const TensorSpec& spec, const Sizes& sizes) {
  if (tensor.sizes() != integers(spec.shape, sizes) || tensor.scalar_type() != dtype_named(spec.dtype)) {
    throw Error("a subgraph returned another shape or dtype than was planned");
  }
  return with_strides(tensor, integers(spec.strides, sizes));
}

Tensors picked(const Tensors& tensors, const std::vector<std::size_t>& positions) {
  Tensors chosen;
  for (const std::size_t position : positions) chosen.push_back(tensors.at(position));
  return chosen;
}

}  // namespace modcache::detail
