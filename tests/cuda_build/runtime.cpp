// What generated code and Triton call of CUDA. It notes the calls that matter, and keeps tensors on the host.
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <string>

namespace {

constexpr int most_threads = 0;  // CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK

// Indexing a tensor, even a fake one, asks for a guard of its device, which torch's build for the CPU lacks.
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>)

int current_device = 0;
std::string calls, told;

int note(const std::string& call) { return calls += call + "\n", 0; }
int note(const std::string& call, long number) { return note(call + " " + std::to_string(number)); }
int switch_device(int device, void** guard) {
  *guard = new int(current_device), current_device = device;
  return 0;
}
int switch_back(void* guard) { return current_device = *static_cast<int*>(guard), 0; }

}  // namespace

#define SUCCEEDS(name) \
  int name() { return 0; }
#define NOTED(name) \
  int name() { return note(#name); }

extern "C" {

const char* pretend_calls() { return told = calls, calls.clear(), told.c_str(); }

int cudaGetDevice(int* device) { return *device = current_device, 0; }
int cudaSetDevice(int device) { return current_device = device, 0; }
const char* cudaGetErrorString(int) { return "pretend"; }
int cuModuleLoadData(void** module, const void*) { return *module = &calls, note("load on", current_device); }
int cuModuleGetFunction(void** function, void*, const char*) { return *function = &calls, 0; }
// Triton asks for limits, such as that on shared memory, and refuses a kernel that would break one.
int cuDeviceGetAttribute(int* value, int, int) { return *value = 163 << 10, 0; }
int cuFuncGetAttribute(int* value, int attribute, void*) { return *value = attribute == most_threads ? 1024 : 0, 0; }
int cuLaunchKernel(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void* stream) {
  return note("launch on " + std::to_string(current_device) + " in stream", reinterpret_cast<long>(stream));
}

NOTED(cudaEventSynchronize);
NOTED(cudaEventQuery);
NOTED(cudaStreamSynchronize);
NOTED(cudaDeviceSynchronize);
NOTED(cudaMalloc);
NOTED(cudaMemcpy);
SUCCEEDS(cudaGetLastError);
SUCCEEDS(cudaEventCreate);
SUCCEEDS(cudaEventRecord);
SUCCEEDS(cudaEventDestroy);
SUCCEEDS(cudaFree);
SUCCEEDS(cuGetErrorString);
SUCCEEDS(cuFuncSetAttribute);
SUCCEEDS(cuModuleLoad);
SUCCEEDS(cuModuleUnload);
SUCCEEDS(aoti_torch_cuda_addmm_out);
SUCCEEDS(aoti_torch_cuda_mm_out);
// Only Triton calls these, as it tunes kernels.
SUCCEEDS(cuLaunchKernelEx);
SUCCEEDS(cuCtxGetCurrent);
SUCCEEDS(cuCtxGetLimit);
SUCCEEDS(cuCtxSetCurrent);
SUCCEEDS(cuCtxSetLimit);
SUCCEEDS(cuDeviceGet);
SUCCEEDS(cuDevicePrimaryCtxRetain);
SUCCEEDS(cuDriverGetVersion);
SUCCEEDS(cuFuncSetCacheConfig);
SUCCEEDS(cuPointerGetAttribute);
}

// Torch declares these only in a build for CUDA.
extern "C" {
int aoti_torch_create_cuda_guard(int device, void** guard) { return switch_device(device, guard); }
int aoti_torch_delete_cuda_guard(void* guard) { return switch_back(guard); }
int aoti_torch_create_cuda_stream_guard(void*, int device, void** guard) { return switch_device(device, guard); }
int aoti_torch_delete_cuda_stream_guard(void* guard) { return switch_back(guard); }
int aoti_torch_get_current_cuda_stream(int device, void** stream) {
  return *stream = reinterpret_cast<void*>(100L + device), 0;
}

AOTITorchError aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                                        int32_t, int32_t device, AtenTensorHandle* result) {
  note("allocate on", device);
  const auto torchs = reinterpret_cast<decltype(&aoti_torch_empty_strided)>(
      dlsym(dlopen(TORCH_LIBRARY, RTLD_LAZY), "aoti_torch_empty_strided"));
  return torchs(rank, sizes, strides, dtype, 0, -1, result);
}
}
