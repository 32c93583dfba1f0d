// Runs programs on the Arm build of the library, under qemu, for tests/support/arm.py. It stands in for libtorch: it
// has the tensors, and sends each of torch's operators back to Python.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "interface.h"

namespace {

using Index = std::int64_t;
using Numbers = std::vector<Index>;

enum Order { kRun, kDrawMask };
enum TorchFunction { kCopy = 4, kMm, kBmm, kAddmm };  // they follow the library's statuses

// By torch's numbers for dtypes.
constexpr Index kElementBytes[] = {1, 1, 2, 4, 8, 2, 4, 8, 4, 8, 16, 1, 0, 0, 0, 2};

struct Tensor {
  int dtype;
  Numbers sizes, strides;
  char* data = nullptr;
  std::shared_ptr<char> memory = {};

  Index bytes() const {
    Index span = 1;
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
      if (!sizes[dim]) return 0;
      span += (sizes[dim] - 1) * strides[dim];
    }
    return span * kElementBytes[dtype];
  }

  void allocate() {
    memory.reset(static_cast<char*>(std::aligned_alloc(64, (bytes() / 64 + 1) * 64)), std::free);
    data = memory.get();
  }
};

// As an at::Tensor is one pointer.
using Held = std::unique_ptr<Tensor>;
using Handle = Held*;

int threads = 1;

int give(Tensor tensor, Handle* handle) { return *handle = new Held(new Tensor(std::move(tensor))), 0; }

void read_bytes(void* to, Index count) {
  if (count && std::fread(to, count, 1, stdin) != 1) std::exit(0);
}
Index read_number() {
  Index number;
  return read_bytes(&number, sizeof number), number;
}
template <class Container>
Container read_all() {
  Container items(read_number(), 0);
  return read_bytes(items.data(), items.size() * sizeof items[0]), items;
}
std::vector<Held> read_tensors() {
  std::vector<Held> tensors(read_number());
  for (Held& tensor : tensors) {
    const int dtype = read_number();
    if (dtype < 0) continue;
    tensor.reset(new Tensor{dtype, read_all<Numbers>(), read_all<Numbers>()});
    tensor->allocate();
    read_bytes(tensor->data, tensor->bytes());
  }
  return tensors;
}

void write_number(Index number) { std::fwrite(&number, sizeof number, 1, stdout); }
template <class Container>
void write_all(const Container& items) {
  write_number(items.size());
  std::fwrite(items.data(), sizeof items[0], items.size(), stdout);
}
void write_tensors(const std::vector<void*>& handles) {
  write_number(handles.size());
  for (void* handle : handles) {
    const Tensor& tensor = **static_cast<Handle>(handle);
    write_number(tensor.dtype), write_all(tensor.sizes), write_all(tensor.strides);
    std::fwrite(tensor.data, 1, tensor.bytes(), stdout);
  }
  std::fflush(stdout);
}
void hand_over(const std::vector<void*>& handles) {
  write_tensors(handles);
  for (void* handle : handles) delete static_cast<Handle>(handle);
}

// The first operand is the one that it writes.
int ask_python(TorchFunction function, const std::vector<void*>& operands) {
  write_number(function), write_tensors(operands);
  const Held result = std::move(read_tensors().at(0));
  std::memcpy((*static_cast<Handle>(operands[0]))->data, result->data, result->bytes());
  return 0;
}

void run_sequence() {
  threads = read_number();
  std::vector<std::string> texts(read_number());
  for (std::string& text : texts) text = read_all<std::string>();
  const Numbers wiring = read_all<Numbers>(), sizes = read_all<Numbers>();
  std::vector<void*> results(read_number());
  const std::vector<Held> given = read_tensors();

  std::vector<ModcacheProgram*> programs;
  for (const std::string& text : texts) programs.push_back(modcache_load_program(text.data(), text.size()));
  ModcacheSequence* const sequence = modcache_join(programs.data(), programs.size(), given.size(), sizes.size(),
                                                   results.size(), wiring.data(), wiring.size());
  ModcacheStop stop;
  int status = modcache_run(sequence, sizes.data(), given.data(), results.data(), nullptr, 0, &stop);
  while (write_number(status), status == MODCACHE_NEEDS_OPERATOR) {
    write_number(stop.stage), write_number(stop.number);
    write_all(Numbers(stop.sizes, stop.sizes + modcache_counts(programs[stop.stage]).symbols));
    hand_over(std::vector<void*>(stop.operands, stop.operands + stop.operand_count));
    const std::vector<Held> made = read_tensors();
    status = modcache_resume(&stop, made.data(), made.size());
  }
  status == MODCACHE_DONE ? hand_over(results) : write_all(std::string(modcache_error()));
  modcache_free_sequence(sequence);
  for (ModcacheProgram* program : programs) modcache_free_program(program);
}

void draw_mask() {
  auto words = read_all<std::vector<std::uint64_t>>();
  const Index used = read_number(), bound = read_number();
  std::vector<std::uint8_t> mask(read_number());
  write_number(modcache_draw_mask(words.data(), used, bound, mask.data(), mask.size()));
  write_all(words), write_all(mask);
}

}  // namespace

#define CONSTANT(name, value) \
  int aoti_torch_##name() { return value; }
// Only an operator that has been bound needs these, and none is.
#define NEVER_CALLED(name) \
  void name() { std::abort(); }

extern "C" {
// clang-format off
CONSTANT(device_type_cpu, 0) CONSTANT(grad_mode_is_enabled, 0) CONSTANT(grad_mode_set_enabled, 0)
CONSTANT(dtype_uint8, 0) CONSTANT(dtype_int8, 1) CONSTANT(dtype_int16, 2) CONSTANT(dtype_int32, 3)
CONSTANT(dtype_int64, 4) CONSTANT(dtype_float16, 5) CONSTANT(dtype_float32, 6) CONSTANT(dtype_float64, 7)
CONSTANT(dtype_bool, 11) CONSTANT(dtype_bfloat16, 15)
NEVER_CALLED(torch_call_dispatcher) NEVER_CALLED(torch_new_string_handle) NEVER_CALLED(torch_new_list_reserve_size)
NEVER_CALLED(torch_list_push_back) NEVER_CALLED(torch_list_size) NEVER_CALLED(torch_list_get_item)
NEVER_CALLED(torch_delete_list)

int torch_get_num_threads(std::uint32_t* count) { return *count = threads, 0; }
int torch_get_const_data_ptr(Handle tensor, char** data) { return *data = (*tensor)->data, 0; }
int aoti_torch_get_dim(Handle tensor, Index* rank) { return *rank = (*tensor)->sizes.size(), 0; }
int aoti_torch_get_sizes(Handle tensor, Index** sizes) { return *sizes = (*tensor)->sizes.data(), 0; }
int aoti_torch_get_strides(Handle tensor, Index** strides) { return *strides = (*tensor)->strides.data(), 0; }
int aoti_torch_get_dtype(Handle tensor, int* dtype) { return *dtype = (*tensor)->dtype, 0; }
int aoti_torch_get_device_type(Handle, int* type) { return *type = 0, 0; }
int aoti_torch_get_device_index(Handle, int* index) { return *index = 0, 0; }
int aoti_torch_is_defined(Handle tensor, bool* is_defined) { return *is_defined = bool(*tensor), 0; }
std::size_t aoti_torch_dtype_element_size(int dtype) { return kElementBytes[dtype]; }
int aoti_torch_delete_tensor_object(Handle tensor) { return delete tensor, 0; }
int aoti_torch_new_tensor_handle(Handle tensor, Handle* made) { return give(**tensor, made); }
int aoti_torch_copy_(Handle to, Handle from, int) { return ask_python(kCopy, {to, from}); }
int aoti_torch_cpu_mm_out(Handle out, Handle left, Handle right) { return ask_python(kMm, {out, left, right}); }
int aoti_torch_cpu_bmm_out(Handle out, Handle left, Handle right) { return ask_python(kBmm, {out, left, right}); }
// clang-format on

int aoti_torch_cpu_addmm_out(Handle out, Handle added, Handle left, Handle right, double, double) {
  return ask_python(kAddmm, {out, added, left, right});
}

int aoti_torch_empty_strided(Index rank, const Index* sizes, const Index* strides, int dtype, int, int, Handle* made) {
  Tensor tensor{dtype, {sizes, sizes + rank}, {strides, strides + rank}};
  tensor.allocate();
  return give(tensor, made);
}

int aoti_torch_create_tensor_from_blob(char* data, Index rank, const Index* sizes, const Index* strides, Index offset,
                                       int dtype, int, int, Handle* made) {
  return give({dtype, {sizes, sizes + rank}, {strides, strides + rank}, data + offset * kElementBytes[dtype]}, made);
}

int aoti_torch__reinterpret_tensor(Handle handle, Index rank, const Index* sizes, const Index* strides, Index offset,
                                   Handle* made) {
  const Tensor& base = **handle;
  char* const data = base.data + offset * kElementBytes[base.dtype];
  return give({base.dtype, {sizes, sizes + rank}, {strides, strides + rank}, data, base.memory}, made);
}
}

// It first names the variant that the library chooses by itself.
int main(int, char** arguments) {
  if (modcache_open()) return std::fputs(modcache_error(), stderr), 1;
  Index count = 0;
  while (modcache_variant(count)) ++count;
  write_all(std::string(modcache_variant(count - 1)));
  if (modcache_use_variant(arguments[1])) return std::fputs(modcache_error(), stderr), 1;
  while (std::fflush(stdout) == 0) read_number() == kRun ? run_sequence() : draw_mask();
}
