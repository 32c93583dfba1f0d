#include "tensor.h"

#include <algorithm>

#include "errors.h"

namespace modcache::native {
namespace {

constexpr char kTooManyDims[] = "a tensor has too many dimensions";

// A dtype that is not listed has come from torch.
Index bytes_in(const View& view) {
  return span_of(view) * (bytes_of(view.dtype) ? bytes_of(view.dtype) : Index(torch_api.element_size(view.dtype)));
}

}  // namespace

void Dims::push_back(Index number) {
  require(rank < kMostDims, kTooManyDims);
  numbers[rank++] = number;
}

SharedMemory SharedMemory::make() {
  SharedMemory shared;
  shared.memory_ = new Memory;
  return shared;
}

void SharedMemory::destroy(Memory* memory) { delete memory; }

Memory::~Memory() {
  if (arena) arena->give_back(start, bytes);
  if (owns_handle) torch_api.delete_tensor(handle);
}

void require_valid_shape(const Index* sizes, int rank) {
  Index count = 1;
  for (int dim = 0; dim < rank; ++dim) {
    require(sizes[dim] >= 0, "a size is negative");
    require(!__builtin_mul_overflow(count, std::max<Index>(sizes[dim], 1), &count) && count <= kMostElements,
            "a tensor is too large");
  }
}

bool have_same_shape(const View& one, const View& other) {
  return std::equal(one.sizes, one.sizes + one.rank, other.sizes, other.sizes + other.rank);
}

Dims contiguous_strides(const Dims& sizes) {
  require_valid_shape(sizes.numbers, sizes.rank);
  Dims strides = sizes;
  Index stride = 1;
  for (int dim = sizes.rank; dim-- > 0; stride *= std::max<Index>(sizes[dim], 1)) strides[dim] = stride;
  return strides;
}

bool has_strides(const View& view, const Dims& strides) {
  for (int dim = 0; dim < view.rank; ++dim) {
    if (view.sizes[dim] != 1 && view.strides[dim] != strides[dim]) return view.count() == 0;
  }
  return true;
}

Index span_of(const View& view) {
  Index span = 1;
  for (int dim = 0; dim < view.rank; ++dim) {
    Index length = 0;
    require(view.strides[dim] >= 0 && view.strides[dim] <= kMostElements &&
                !__builtin_mul_overflow(std::max<Index>(view.sizes[dim] - 1, 0), view.strides[dim], &length) &&
                length <= kMostElements - span,
            "a stride is out of range");
    span += length;
  }
  return view.count() ? span : 0;
}

void select(View& view, int dim, Index index) {
  if (view.count()) view.data += index * view.strides[dim] * bytes_of(view.dtype);
  for (--view.rank; dim < view.rank; ++dim)
    view.sizes[dim] = view.sizes[dim + 1], view.strides[dim] = view.strides[dim + 1];
}

Tensor new_tensor(Arena* arena, Dtype dtype, const Dims& sizes, const Dims& strides) {
  require(bytes_of(dtype) && sizes.rank == strides.rank, "a new tensor's dtype or strides are not valid");
  require_valid_shape(sizes.numbers, sizes.rank);
  Tensor tensor;
  tensor.dtype = dtype, tensor.rank = sizes.rank;
  std::copy_n(sizes.numbers, sizes.rank, tensor.sizes);
  std::copy_n(strides.numbers, sizes.rank, tensor.strides);
  tensor.memory = SharedMemory::make();
  Memory& memory = *tensor.memory;
  memory.bytes = bytes_in(tensor);
  if (arena) {
    memory.start = arena->take(memory.bytes);
    memory.arena = arena;
  } else {
    require_success(
        torch_api.empty_strided(tensor.rank, tensor.sizes, tensor.strides, dtype, torch_api.cpu, 0, &memory.handle));
    memory.owns_handle = true;
    require_success(torch_api.get_data(memory.handle, &memory.start));
    prefer_huge_pages(memory.start, memory.bytes);
  }
  tensor.data = memory.start;
  return tensor;
}

Tensor borrowed_from_torch(Handle handle) {
  Tensor tensor;
  Index rank = 0, *sizes = nullptr, *strides = nullptr;
  std::int32_t device;
  require_success(torch_api.get_device_type(handle, &device) || torch_api.get_dim(handle, &rank) ||
                  torch_api.get_sizes(handle, &sizes) || torch_api.get_strides(handle, &strides) ||
                  torch_api.get_dtype(handle, &tensor.dtype) || torch_api.get_data(handle, &tensor.data));
  require(device == torch_api.cpu, "a tensor is not on the CPU");
  require(rank <= kMostDims, kTooManyDims);
  require_valid_shape(sizes, rank);
  tensor.rank = rank;
  std::copy_n(sizes, rank, tensor.sizes);
  std::copy_n(strides, rank, tensor.strides);
  require(tensor.data || !tensor.count(), "a tensor has no data");
  tensor.memory = SharedMemory::make();
  tensor.memory->start = tensor.data, tensor.memory->bytes = bytes_in(tensor), tensor.memory->handle = handle;
  return tensor;
}

Tensor taken_from_torch(OwnedHandle handle) {
  bool is_defined = false;
  require_success(torch_api.is_defined(handle.get(), &is_defined));
  if (!is_defined) return {};
  Tensor tensor = borrowed_from_torch(handle.get());
  tensor.memory->owns_handle = true;
  static_cast<void>(handle.release());
  return tensor;
}

OwnedHandle for_torch(const Tensor& tensor) {
  const Memory& memory = *tensor.memory;
  Handle handle;
  if (memory.handle) {
    // A second handle on the very tensor that Python holds would make torch take the GIL.
    const Index offset = tensor.data == memory.start ? 0 : (tensor.data - memory.start) / bytes_of(tensor.dtype);
    require_success(torch_api.reinterpret(memory.handle, tensor.rank, tensor.sizes, tensor.strides, offset, &handle));
  } else {
    require_success(torch_api.from_blob(tensor.data, tensor.rank, tensor.sizes, tensor.strides, 0, tensor.dtype,
                                        torch_api.cpu, 0, &handle));
  }
  return OwnedHandle(handle);
}

bool can_be_handed_over(const Tensor& tensor) {
  const Memory& memory = *tensor.memory;
  const bool is_free = memory.owns_handle && !memory.lender && !memory.holds_a_result;
  return is_free && tensor.count() && bytes_in(tensor) == memory.bytes;
}

}  // namespace modcache::native
