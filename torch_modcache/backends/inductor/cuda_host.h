// Follows AOTInductor's code for a GPU, and takes the place of two of its entry points.
//
// Torch's container gives a model to one run at a time, and waits on the host until the GPU has finished the last. So
// equal blocks, which share their code, would wait for each other. A subgraph keeps nothing between runs, so only the
// launching has to take turns.
#undef AOTInductorModelContainerCreateWithDevice
#undef AOTInductorModelContainerRun

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace {

std::mutex launching;
std::map<const void*, int> device_of_container;

// Torch's own guard, which opens no context on the device that it goes back to.
class OnDevice {
 public:
  explicit OnDevice(int device)
      : is_set(!aoti_torch_create_cuda_guard(device, &guard_) && !cudaSetDevice(device)) {}  // for a new thread too
  ~OnDevice() {
    if (guard_) aoti_torch_delete_cuda_guard(guard_);
  }

 private:
  CUDAGuardHandle guard_ = nullptr;

 public:
  const bool is_set;
};

}  // namespace

extern "C" {

__attribute__((visibility("default"))) AOTIRuntimeError AOTInductorModelContainerCreateWithDevice(
    AOTInductorModelContainerHandle* container, size_t, const char* device_name, const char* cubin_folder) {
  const char* const colon = std::strchr(device_name, ':');
  int device = colon ? std::atoi(colon + 1) : 0;
  if (!colon && cudaGetDevice(&device)) return AOTI_RUNTIME_FAILURE;
  const OnDevice on_device(device);  // torch would leave it as the current one
  if (!on_device.is_set || torchs_create(container, 1, device_name, cubin_folder)) return AOTI_RUNTIME_FAILURE;
  const std::lock_guard lock(launching);
  device_of_container[*container] = device;
  return AOTI_RUNTIME_SUCCESS;
}

// The stream that torch's runner passes is that of the current device, which need not be the model's.
__attribute__((visibility("default"))) AOTIRuntimeError AOTInductorModelContainerRun(
    AOTInductorModelContainerHandle container, AtenTensorHandle* inputs, size_t input_count, AtenTensorHandle* outputs,
    size_t output_count, AOTInductorStreamHandle, AOTIProxyExecutorHandle dispatcher) {
  const std::lock_guard lock(launching);
  const int device = device_of_container[container];
  const OnDevice on_device(device);
  void* stream = nullptr;
  if (!on_device.is_set || aoti_torch_get_current_cuda_stream(device, &stream)) return AOTI_RUNTIME_FAILURE;
  return AOTInductorModelContainerRunSingleThreaded(container, inputs, input_count, outputs, output_count,
                                                    static_cast<AOTInductorStreamHandle>(stream), dispatcher);
}
}
