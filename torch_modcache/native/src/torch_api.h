// The functions of torch's stable C interface, and of its OpenMP, that the runtime calls.
#pragma once

#include <cstddef>
#include <memory>

#include "view.h"

namespace modcache::native {

using Handle = void*;  // points to an at::Tensor
using StackValue = std::uint64_t;
// The release of torch whose encoding of arguments the runtime follows: 2.11.
constexpr std::uint64_t kEncodingVersion = (std::uint64_t{2} << 56) | (std::uint64_t{11} << 48);

// Those that return an int give zero for success.
struct TorchApi {
  int (*get_dim)(Handle, Index*);
  int (*get_sizes)(Handle, Index**);
  int (*get_strides)(Handle, Index**);
  int (*get_dtype)(Handle, Dtype*);
  std::size_t (*element_size)(Dtype);
  int (*get_device_type)(Handle, std::int32_t*);
  int (*get_device_index)(Handle, std::int32_t*);
  int (*get_data)(Handle, char**);  // as a constant pointer, since torch takes any other request for a write
  int (*is_defined)(Handle, bool*);
  int (*delete_tensor)(Handle);
  int (*empty_strided)(Index rank, const Index* sizes, const Index* strides, Dtype, std::int32_t device_type,
                       std::int32_t device_index, Handle*);
  int (*from_blob)(void* data, Index rank, const Index* sizes, const Index* strides, Index offset, Dtype,
                   std::int32_t device_type, std::int32_t device_index, Handle*);
  int (*new_handle)(Handle, Handle*);
  int (*reinterpret)(Handle, Index rank, const Index* sizes, const Index* strides, Index added_offset, Handle*);
  int (*copy)(Handle to, Handle from, std::int32_t non_blocking);
  int (*mm_out)(Handle out, Handle left, Handle right);
  int (*bmm_out)(Handle out, Handle left, Handle right);
  int (*addmm_out)(Handle out, Handle added, Handle left, Handle right, double beta, double alpha);
  int (*call_dispatcher)(const char* name, const char* overload, StackValue* stack, std::uint64_t version);
  int (*new_list)(std::size_t capacity, void** list);
  int (*list_push_back)(void* list, StackValue);
  int (*list_size)(void* list, std::size_t*);
  int (*list_get_item)(void* list, std::size_t, StackValue*);
  int (*delete_list)(void* list);
  int (*new_string)(const char*, std::size_t, void** string);
  bool (*is_grad_enabled)();
  void (*set_grad_enabled)(bool);
  int (*get_num_threads)(std::uint32_t*);
  std::int32_t cpu;

  const char* (*latest_error)();  // null before torch 2.13

  // All null if torch has no OpenMP.
  void (*parallel)(void (*work)(void*), void* context, unsigned threads, unsigned flags);
  void (*barrier)();
  int (*thread_number)();
  int (*team_size)();
};

extern TorchApi torch_api;

void find_torch();
// Throws with torch's own message.
void require_success(int status);

struct HandleDeleter {
  void operator()(Handle handle) const { torch_api.delete_tensor(handle); }
};
using OwnedHandle = std::unique_ptr<void, HandleDeleter>;

}  // namespace modcache::native
