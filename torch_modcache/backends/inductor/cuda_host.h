// Follows AOTInductor's code for a GPU, and takes the place of three of its entry points.
//
// Torch's container gives a model to one run at a time, and waits on the host until the GPU has finished the last. So
// equal blocks, which share their code, would wait for each other. A subgraph keeps nothing between runs, so only the
// launching has to take turns. The container's single-threaded run still waits the first time, after it has folded
// constants. We fold none, so a model of our own runs instead, and the container only answers the runner's questions.
#undef AOTInductorModelContainerCreateWithDevice
#undef AOTInductorModelContainerDelete
#undef AOTInductorModelContainerRun

#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

namespace {

struct LoadedModel {
  int device;
  std::unique_ptr<torch::aot_inductor::AOTInductorModel> model;
};

std::mutex launching;
// Never destroyed, since a runner may be deleted while the process exits.
auto& model_of_container = *new std::map<const void*, LoadedModel>;

auto new_model(const char* device_name) {
  using namespace torch::aot_inductor;
  auto model = AOTInductorModel::Create(std::make_shared<ConstantMap>(),
                                        std::make_shared<std::vector<ConstantHandle>>(), device_name, std::nullopt);
  model->load_constants();
  return model;
}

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
  LoadedModel& loaded = model_of_container[*container];
  loaded.device = device;
  CONVERT_EXCEPTION_TO_ERROR_CODE({ loaded.model = new_model(device_name); })
}

__attribute__((visibility("default"))) AOTIRuntimeError AOTInductorModelContainerDelete(
    AOTInductorModelContainerHandle container) {
  const std::lock_guard lock(launching);
  model_of_container.erase(container);
  return torchs_delete(container);
}

// The stream that torch's runner passes is that of the current device, which need not be the model's.
__attribute__((visibility("default"))) AOTIRuntimeError AOTInductorModelContainerRun(
    AOTInductorModelContainerHandle container, AtenTensorHandle* inputs, size_t input_count, AtenTensorHandle* outputs,
    size_t output_count, AOTInductorStreamHandle, AOTIProxyExecutorHandle dispatcher) {
  const std::lock_guard lock(launching);
  const auto& [device, model] = model_of_container[container];
  if (input_count != model->num_inputs() || output_count != model->num_outputs()) return AOTI_RUNTIME_FAILURE;
  const OnDevice on_device(device);
  void* stream = nullptr;
  if (!on_device.is_set || aoti_torch_get_current_cuda_stream(device, &stream)) return AOTI_RUNTIME_FAILURE;
  CONVERT_EXCEPTION_TO_ERROR_CODE({
    const AOTINoGradGuard no_gradients;
    model->run_single_threaded(inputs, outputs, static_cast<cudaStream_t>(stream), dispatcher);
  })
}
}
