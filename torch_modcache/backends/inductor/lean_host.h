// Stands in for AOTInductor's model container, which takes most of a library's build time. The container manages
// constants and hands out model instances. A subgraph has no constants and keeps no state, so it needs neither.
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <array>

namespace torch::aot_inductor {

using DeviceStreamType = void*;

class AOTInductorModelKernelsBase {};

struct AOTInductorModel {
  void run_impl(AtenTensorHandle*, AtenTensorHandle*, DeviceStreamType, AOTIProxyExecutorHandle);

  std::int32_t device_type_ = aoti_torch_device_type_cpu(), device_idx_ = -1;
};

// The runtime checks every layout before a call.
constexpr bool _check_aoti_runtime_check_inputs_env() { return false; }
inline void __check_inputs_outputs(AtenTensorHandle*, AtenTensorHandle*) {}

}  // namespace torch::aot_inductor

using namespace torch::aot_inductor;

namespace {
extern const std::size_t input_count, output_count;
thread_local char last_error[512];

// Torch's runner calls with the GIL held, which would stop every other Python thread. A C++ program has no Python.
class Gil {
 public:
  void* release() const { return is_initialized_ && is_initialized_() && is_held_() ? save_() : nullptr; }
  void take_back(void* thread) const {
    if (thread) restore_(thread);
  }

 private:
  template <class Function>
  static Function* find(const char* name) {
    return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
  }

  int (*is_initialized_)() = find<int()>("Py_IsInitialized");
  int (*is_held_)() = find<int()>("PyGILState_Check");
  void* (*save_)() = find<void*()>("PyEval_SaveThread");
  void (*restore_)(void*) = find<void(void*)>("PyEval_RestoreThread");
};

const Gil gil;
}  // namespace

// What libtorch's runner looks for. Zero means success.
extern "C" {

int AOTInductorModelContainerCreateWithDevice(void** container, std::size_t, const char*, const char*) {
  *container = last_error;
  return 0;
}

int AOTInductorModelContainerDelete(void*) { return 0; }

int AOTInductorModelContainerGetNumOutputs(void*, std::size_t* count) {
  *count = output_count;
  return 0;
}

int AOTInductorGetLastError(const char** message) {
  *message = last_error;
  return 0;
}

int AOTInductorModelContainerRun(void*, AtenTensorHandle* inputs, std::size_t given, AtenTensorHandle* outputs,
                                 std::size_t, void*, AOTIProxyExecutorHandle dispatcher) {
  const bool had_gradients = aoti_torch_grad_mode_is_enabled();
  aoti_torch_grad_mode_set_enabled(false);
  void* const thread = gil.release();
  int status = 0;
  try {
    if (given != input_count) throw std::runtime_error("the number of inputs is wrong");
    AOTInductorModel().run_impl(inputs, outputs, nullptr, dispatcher);
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof(last_error), "%s", error.what());
    status = 1;
  }
  aoti_torch_grad_mode_set_enabled(had_gradients);
  gil.take_back(thread);  // not in a destructor: while Python exits, this ends a daemon thread by unwinding
  return status;
}
}
