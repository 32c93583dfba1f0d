"""Split a PyTorch model into subgraphs, compile each once, and start warm ever after."""

from torch_modcache import testing
from torch_modcache.api import explain, report, wait, warmup, wrap
from torch_modcache.backends import register_backend
from torch_modcache.devices import disable, enable, register_device
from torch_modcache.encryption.container import inspect_encrypted, rekey
from torch_modcache.encryption.folders import Folder, load_folder
from torch_modcache.encryption.issuing import issue_license
from torch_modcache.encryption.keys import Key, Passphrase, PrivateKey, PublicKey, SigningKey, VerifyKey, generate_key
from torch_modcache.encryption.weights import load_encrypted, save_encrypted
from torch_modcache.errors import (
    CaptureError,
    CheckError,
    CompileError,
    DamagedFileError,
    ExpiredError,
    InputMismatchError,
    ModcacheError,
    ModcacheWarning,
    NoDeviceError,
    OverwriteError,
    ServerError,
    SignatureError,
    UnsupportedFileError,
    WeightsMismatchError,
    WrongKeyError,
)
from torch_modcache.packing.reader import PackedModel, load
from torch_modcache.packing.writer import pack
from torch_modcache.reporting.report import Report
from torch_modcache.serving.client import ServedModel, connect
from torch_modcache.version import __version__

__all__ = [
    "CaptureError",
    "CheckError",
    "CompileError",
    "DamagedFileError",
    "ExpiredError",
    "Folder",
    "InputMismatchError",
    "Key",
    "ModcacheError",
    "ModcacheWarning",
    "NoDeviceError",
    "OverwriteError",
    "PackedModel",
    "Passphrase",
    "PrivateKey",
    "PublicKey",
    "Report",
    "ServedModel",
    "ServerError",
    "SignatureError",
    "SigningKey",
    "UnsupportedFileError",
    "VerifyKey",
    "WeightsMismatchError",
    "WrongKeyError",
    "__version__",
    "connect",
    "disable",
    "enable",
    "explain",
    "generate_key",
    "inspect_encrypted",
    "issue_license",
    "load",
    "load_encrypted",
    "load_folder",
    "pack",
    "register_backend",
    "register_device",
    "rekey",
    "report",
    "save_encrypted",
    "testing",
    "wait",
    "warmup",
    "wrap",
]
