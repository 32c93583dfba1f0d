"""Two A100s that compute nothing. Inductor, Triton, ptxas and g++ are the real ones, on torch's build for the CPU."""

import contextlib
import os
import subprocess
import types
from pathlib import Path

import torch

PROPERTIES = types.SimpleNamespace(
    **{"name": "Pretend A100", "gcnArchName": "", "major": 8, "minor": 0, "warp_size": 32},
    **{"multi_processor_count": 108, "regs_per_multiprocessor": 2**16, "L2_cache_size": 40 * 2**20},
    **{"max_threads_per_multi_processor": 2048, "max_threads_per_block": 1024, "total_memory": 40 * 2**30},
    **{"shared_memory_per_block": 48 * 2**10, "shared_memory_per_block_optin": 163 * 2**10},
    shared_memory_per_multiprocessor=164 * 2**10,
)
_ANSWERS = {
    **dict.fromkeys(("is_available", "is_bf16_supported", "_is_compiled"), True),
    **dict.fromkeys(("set_device", "synchronize", "_lazy_init", "set_rng_state")),
    **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), 0),
    **{"device_count": 2, "get_device_properties": PROPERTIES, "get_device_capability": (8, 0)},
    **{"get_device_name": PROPERTIES.name, "get_rng_state": torch.zeros(1), "is_current_stream_capturing": False},
}


def build_runtime(folder):
    """One library stands for the driver, the runtime and torch's CUDA library. Returns its path."""
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("runtime.cpp")
    torch_folder = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{torch_folder / 'include'}"]
    torch_library = f'-DTORCH_LIBRARY="{torch_folder / "lib" / "libtorch_cpu.so"}"'
    c10 = torch_folder / "lib" / "libc10.so"
    subprocess.run(["g++", *flags, torch_library, source, c10, "-o", library], check=True)
    (folder / "libtorch_cuda.so").symlink_to(library)
    return library


class _DeviceGuard(contextlib.nullcontext):
    def __init__(self, *_):
        super().__init__()


def _answering(value):
    return lambda *args, **kwargs: value


def install(patch, runtime):
    """`patch` is a pytest.MonkeyPatch."""
    import torch._inductor.codegen.wrapper
    import torch._inductor.runtime.triton_heuristics
    import torch._subclasses.fake_tensor
    from torch._dynamo.device_interface import CudaInterface

    for name, value in _ANSWERS.items():
        patch.setattr(torch.cuda, name, _answering(value))
    for name in ("device", "_DeviceGuard"):
        patch.setattr(torch.cuda, name, _DeviceGuard)
    # Dynamo has kept the real ones since it was imported.
    for name in ("current_device", "set_device", "device_count", "synchronize", "get_device_properties"):
        patch.setattr(CudaInterface, name, staticmethod(_answering(_ANSWERS[name])))
    for name in ("exchange_device", "maybe_exchange_device", "get_raw_stream"):
        patch.setattr(CudaInterface, name, staticmethod(_answering(0)))
    patch.setattr(CudaInterface, "is_bf16_supported", staticmethod(_answering(True)))
    patch.setattr(CudaInterface, "device", _DeviceGuard)
    patch.setattr(torch.version, "cuda", "13.0")
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", _answering(0), raising=False)
    fakes = torch._subclasses.fake_tensor
    patch.setattr(fakes, "init_gpu_context", _answering(None))
    patch.setattr(fakes.FakeTensorMode, "avoid_device_init", True)
    # These time or trace real tensors on the GPU.
    for option in ("shape_padding", "pattern_matcher", "use_joint_graph_passes"):
        setattr(torch._inductor.config, option, False)
    patch.setattr(torch._inductor.runtime.triton_heuristics.CachingAutotuner, "bench", _answering(1.0))
    patch.setattr(torch._inductor.codegen.wrapper, "exec", _with_tensors_on_the_host, raising=False)
    # As for a user who has only the driver.
    patch.setenv("LIBRARY_PATH", str(runtime.parent))
    patch.setenv("TRITON_LIBCUDA_PATH", str(runtime.parent))
    patch.setenv("PATH", os.pathsep.join(one for one in os.get_exec_path() if not Path(one, "nvcc").exists()))


def _with_tensors_on_the_host(code, scope):
    for device in ("cuda:0", "cuda:1"):
        code = code.replace(f", '{device}', torch.", ", 'cpu', torch.")
    exec(code, scope)
