"""Split a PyTorch model into subgraphs, compile each once, and start warm ever after."""

from torch_modcache import testing
from torch_modcache.backends import register_backend
from torch_modcache.devices import disable, enable, register_device
from torch_modcache.errors import CaptureError, CompileError, ModcacheError, ModcacheWarning, NoDeviceError
from torch_modcache.runtime.api import report, wait, warmup, wrap
from torch_modcache.runtime.report import Report
from torch_modcache.version import __version__

__all__ = [
    "CaptureError",
    "CompileError",
    "ModcacheError",
    "ModcacheWarning",
    "NoDeviceError",
    "Report",
    "__version__",
    "disable",
    "enable",
    "register_backend",
    "register_device",
    "report",
    "testing",
    "wait",
    "warmup",
    "wrap",
]
