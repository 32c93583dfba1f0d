#include "growing_cache.h"

#include <algorithm>
#include <cstring>

#include "errors.h"

namespace modcache::native {
namespace {

constexpr Index kFewestSpareRows = 64;

}  // namespace

struct GrowingCache::Operand {
  explicit Operand(Handle handle) {
    require_success(torch_api.get_dim(handle, &rank) || torch_api.get_sizes(handle, &sizes) ||
                    torch_api.get_strides(handle, &strides) || torch_api.get_dtype(handle, &dtype) ||
                    torch_api.get_device_type(handle, &device_type));
  }

  Index rank, *sizes, *strides;
  Dtype dtype;
  std::int32_t device_type;
};

GrowingCache::GrowingCache(const Handle* tensors, Index count, Index dim) : count_(count), dim_(dim) {
  require(count > 0, "a cache needs a tensor");
  const Operand first(tensors[0]);
  require(dim >= 0 && dim < first.rank && first.rank < kMostDims, "a cache cannot grow in that dimension");
  require_success(torch_api.get_device_index(tensors[0], &device_index_));
  dtype_ = first.dtype, device_type_ = first.device_type, length_ = first.sizes[dim];
  sizes_ = strides_ = Dims(first.sizes, first.rank);
  require_valid_shape(sizes_.numbers, sizes_.rank);
  Index stride = 1;
  for (int other = sizes_.rank; other-- > 0;) {
    if (other != dim_) strides_[other] = stride, stride *= std::max<Index>(sizes_[other], 1);
  }
  strides_[dim_] = stride;
  memory_ = new_buffer(length_, 0);
  write(tensors, 0, length_);
}

void GrowingCache::append(const Handle* rows, Index length) {
  make_room(checked(rows[0]).sizes[dim_]);
  write(rows, start_ + length_, added_);
  keep_rows(length);
}

View GrowingCache::room_for(Index tensor, const View& rows) {
  require_alike(rows.sizes, rows.rank, rows.dtype, torch_api.cpu);
  make_room(rows.sizes[dim_]);
  View room = rows;
  room.data = memory_.data + (tensor * memory_.capacity + start_ + length_) * strides_[dim_] * bytes_of(dtype_);
  std::copy_n(strides_.numbers, strides_.rank, room.strides);
  return room;
}

void GrowingCache::keep_rows(Index length) {
  require(length >= 0 && length - length_ <= added_, "a cache would be longer than its rows");
  start_ += length_ + added_ - length, length_ = length, added_ = 0;
}

GrowingCache::Operand GrowingCache::checked(Handle handle) const {
  const Operand operand(handle);
  require_alike(operand.sizes, operand.rank, operand.dtype, operand.device_type);
  return operand;
}

void GrowingCache::require_alike(const Index* sizes, Index rank, Dtype dtype, std::int32_t device_type) const {
  bool is_alike = rank == sizes_.rank && dtype == dtype_ && device_type == device_type_;
  for (int dim = 0; is_alike && dim < sizes_.rank; ++dim) is_alike = dim == dim_ || sizes[dim] == sizes_[dim];
  require(is_alike, "a tensor is unlike the others of its cache");
}

void GrowingCache::make_room(Index added) {
  if (added > memory_.capacity - start_ - length_) {
    Buffer larger = new_buffer(length_, added);
    require_success(torch_api.copy(view(larger, 0, count_, 0, length_).get(), stacked().get(), 0));
    memory_ = std::move(larger), start_ = 0;
  }
  added_ = added;
}

GrowingCache::Buffer GrowingCache::new_buffer(Index length, Index added) const {
  require(added <= kMostElements, "a tensor is too large");
  const Index capacity = length + std::max({length / 2, added, kFewestSpareRows});
  const Dims sizes{count_, capacity, strides_[dim_]}, strides = contiguous_strides(sizes);
  Handle handle;
  require_success(torch_api.empty_strided(sizes.rank, sizes.numbers, strides.numbers, dtype_, device_type_,
                                          device_index_, &handle));
  Buffer buffer{OwnedHandle(handle), nullptr, capacity};
  if (device_type_ == torch_api.cpu) require_success(torch_api.get_data(handle, &buffer.data));
  return buffer;
}

OwnedHandle GrowingCache::view(const Buffer& buffer, Index first_tensor, Index tensors, Index first_row,
                               Index rows) const {
  Dims sizes{tensors}, strides{buffer.capacity * strides_[dim_]};
  for (int dim = 0; dim < sizes_.rank; ++dim) {
    sizes.push_back(dim == dim_ ? rows : sizes_[dim]);
    strides.push_back(strides_[dim]);
  }
  const Index offset = first_tensor * strides[0] + first_row * strides_[dim_];
  Handle handle;
  require_success(
      torch_api.reinterpret(buffer.handle.get(), sizes.rank, sizes.numbers, strides.numbers, offset, &handle));
  return OwnedHandle(handle);
}

void GrowingCache::write(const Handle* tensors, Index first_row, Index rows) {
  const Index row_bytes = strides_[dim_] * bytes_of(dtype_);
  for (Index n = 0; n < count_; ++n) {
    const Operand operand = checked(tensors[n]);
    require(operand.sizes[dim_] == rows, "the tensors of a cache differ in length");
    bool can_copy_bytes = memory_.data && row_bytes;
    for (int dim = 0; can_copy_bytes && dim < sizes_.rank; ++dim) {
      can_copy_bytes = operand.sizes[dim] == 1 || (operand.sizes[dim] && operand.strides[dim] == strides_[dim]);
    }
    char* data = nullptr;
    if (can_copy_bytes) require_success(torch_api.get_data(tensors[n], &data));
    if (data) {
      std::memcpy(memory_.data + (n * memory_.capacity + first_row) * row_bytes, data, rows * row_bytes);
    } else {
      require_success(torch_api.copy(view(memory_, n, 1, first_row, rows).get(), tensors[n], 0));
    }
  }
}

}  // namespace modcache::native
