#include "torch_api.h"

#include <dlfcn.h>

#include <utility>

#include "errors.h"

namespace modcache::native {
namespace {

template <class Function>
bool find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function;
}

template <class Function>
void require_function(void* library, const std::string& name, Function& function) {
  if (!find(library, name.c_str(), function)) refuse("this torch lacks the function " + name);
}

std::int32_t constant(void* library, const std::string& name) {
  std::int32_t (*function)();
  require_function(library, "aoti_torch_" + name, function);
  return function();
}

void require_known_dtypes(void* library) {
  const std::pair<const char*, Dtype> dtypes[] = {{"uint8", Dtype::kUint8},     {"int8", Dtype::kInt8},
                                                  {"int16", Dtype::kInt16},     {"int32", Dtype::kInt32},
                                                  {"int64", Dtype::kInt64},     {"float16", Dtype::kFloat16},
                                                  {"float32", Dtype::kFloat32}, {"float64", Dtype::kFloat64},
                                                  {"bool", Dtype::kBool},       {"bfloat16", Dtype::kBfloat16}};
  for (const auto& [name, dtype] : dtypes) {
    require(Dtype(constant(library, std::string("dtype_") + name)) == dtype, "this torch numbers its dtypes anew");
  }
}

}  // namespace

TorchApi torch_api;

void find_torch() {
  // Looking in this library also looks in those that it needs, and so finds the very OpenMP that torch uses.
  void* const library = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
  require(library, "torch is not loaded in this process");
  TorchApi api{};
  require_function(library, "aoti_torch_get_dim", api.get_dim);
  require_function(library, "aoti_torch_get_sizes", api.get_sizes);
  require_function(library, "aoti_torch_get_strides", api.get_strides);
  require_function(library, "aoti_torch_get_dtype", api.get_dtype);
  require_function(library, "aoti_torch_dtype_element_size", api.element_size);
  require_function(library, "aoti_torch_get_device_type", api.get_device_type);
  require_function(library, "aoti_torch_get_device_index", api.get_device_index);
  require_function(library, "torch_get_const_data_ptr", api.get_data);
  require_function(library, "aoti_torch_is_defined", api.is_defined);
  require_function(library, "aoti_torch_delete_tensor_object", api.delete_tensor);
  require_function(library, "aoti_torch_empty_strided", api.empty_strided);
  require_function(library, "aoti_torch_create_tensor_from_blob", api.from_blob);
  require_function(library, "aoti_torch_new_tensor_handle", api.new_handle);
  require_function(library, "aoti_torch__reinterpret_tensor", api.reinterpret);
  require_function(library, "aoti_torch_copy_", api.copy);
  require_function(library, "aoti_torch_cpu_mm_out", api.mm_out);
  require_function(library, "aoti_torch_cpu_bmm_out", api.bmm_out);
  require_function(library, "aoti_torch_cpu_addmm_out", api.addmm_out);
  require_function(library, "torch_call_dispatcher", api.call_dispatcher);
  require_function(library, "torch_new_list_reserve_size", api.new_list);
  require_function(library, "torch_list_push_back", api.list_push_back);
  require_function(library, "torch_list_size", api.list_size);
  require_function(library, "torch_list_get_item", api.list_get_item);
  require_function(library, "torch_delete_list", api.delete_list);
  require_function(library, "torch_new_string_handle", api.new_string);
  require_function(library, "aoti_torch_grad_mode_is_enabled", api.is_grad_enabled);
  require_function(library, "aoti_torch_grad_mode_set_enabled", api.set_grad_enabled);
  require_function(library, "torch_get_num_threads", api.get_num_threads);
  api.cpu = constant(library, "device_type_cpu");
  require_known_dtypes(library);
  find(library, "torch_exception_get_what_without_backtrace", api.latest_error);
  // LLVM's and Intel's OpenMP have GNU's names too.
  const bool has_threads = find(library, "GOMP_parallel", api.parallel) && find(library, "GOMP_barrier", api.barrier) &&
                           find(library, "omp_get_thread_num", api.thread_number) &&
                           find(library, "omp_get_num_threads", api.team_size);
  if (!has_threads) api.parallel = nullptr;
  torch_api = api;
}

void require_success(int status) {
  if (status) refuse(torch_api.latest_error ? torch_api.latest_error() : "one of torch's functions has failed");
}

}  // namespace modcache::native
