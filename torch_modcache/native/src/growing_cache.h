// Key/value tensors that are alike, in one buffer with room to grow. It may lie on any of torch's devices.
#pragma once

#include "tensor.h"

namespace modcache::native {

class GrowingCache {
 public:
  // interface.h says what the arguments are.
  GrowingCache(const Handle* tensors, Index count, Index dim);

  void append(const Handle* rows, Index length);
  OwnedHandle stacked() const { return view(memory_, 0, count_, start_, length_); }

  // An append in two parts, for a cache on the CPU: the caller fills the room of each tensor, and then keeps them all.
  View room_for(Index tensor, const View& rows);
  void keep_rows(Index length);

 private:
  struct Operand;
  struct Buffer {
    OwnedHandle handle;
    char* data = nullptr;  // only on the CPU
    Index capacity = 0;    // in rows, for each tensor
  };

  Operand checked(Handle handle) const;
  void require_alike(const Index* sizes, Index rank, Dtype dtype, std::int32_t device_type) const;
  void make_room(Index added);
  Buffer new_buffer(Index length, Index added) const;
  // Rows of some of the tensors, stacked.
  OwnedHandle view(const Buffer& buffer, Index first_tensor, Index tensors, Index first_row, Index rows) const;
  void write(const Handle* tensors, Index first_row, Index rows);

  Index count_;
  int dim_;
  Dtype dtype_;
  std::int32_t device_type_, device_index_;
  Dims sizes_, strides_;  // of one tensor, whose growing dimension is outermost
  Buffer memory_;
  Index start_ = 0, length_;
  Index added_ = 0;  // the rows that wait to be kept
};

}  // namespace modcache::native
