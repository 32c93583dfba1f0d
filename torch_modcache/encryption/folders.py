"""Opens an encrypted folder, and lets Hugging Face's libraries load from it."""

import contextlib
import json
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch

from torch_modcache import huggingface
from torch_modcache.encryption import container, fields
from torch_modcache.encryption.checkpoints import INDEX
from torch_modcache.encryption.files import Readable
from torch_modcache.encryption.header import WEIGHTS
from torch_modcache.encryption.keys import Keys
from torch_modcache.encryption.names import without_prefixes
from torch_modcache.encryption.pickling import refuse_pickling
from torch_modcache.encryption.tensors import FILE, HEAD, Tensors, views_of
from torch_modcache.errors import (
    DamagedFileError,
    ModcacheError,
    ModcacheWarning,
    UnsupportedFileError,
    WeightsMismatchError,
)
from torch_modcache.process.interrupts import imports_uninterrupted
from torch_modcache.tensor_bytes import bytes_of

_TORCH_WEIGHTS = (".safetensors", ".bin")
_OTHER_WEIGHTS = (".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".tflite", ".pt", ".pth", ".ckpt")


def load_folder(
    path_or_bytes_or_file: Readable,
    key: Keys | None = None,
    *,
    trusted: Keys | None = None,
    license: Readable | None = None,
) -> "Folder":
    """Decrypts into memory what `torch-modcache encrypt FOLDER` wrote. The arguments are as for `load_encrypted`."""
    with container.opening(path_or_bytes_or_file, key, trusted, WEIGHTS, license) as opened:
        return Folder(views_of(*opened.decrypt()))


class Folder:
    def __init__(self, loaded: Tensors) -> None:
        self._state = loaded.state
        self._files, self._heads = (
            {name.removeprefix(kind): one for name, one in loaded.extras.items() if name.startswith(kind)}
            for kind in (FILE, HEAD)
        )
        if not (self._files or self._heads):
            raise UnsupportedFileError(
                "the file holds only weights; open it with load_encrypted, or encrypt the folder again"
            )
        if any(PurePosixPath(name).is_absolute() or ".." in name.split("/") for name in self.names()):
            raise DamagedFileError("the file has a name that leads out of its folder")

    def __repr__(self) -> str:
        return f"<encrypted folder of {len(self.names())} files>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        refuse_pickling("an encrypted folder")
        return super().__reduce_ex__(protocol)

    def names(self) -> list[str]:
        return sorted([*self._files, *self._heads])

    def read(self, name: str | os.PathLike[str]) -> bytes:
        """The bytes of one file, such as "config.json" or "2_Dense/model.safetensors"."""
        return b"".join(self._pieces_of(PurePosixPath(name).as_posix()))

    @imports_uninterrupted()
    def model(self, kind: Any = None, **options: Any) -> Any:
        """As `from_pretrained` gives it, except that a weight which the folder lacks is an error.

        Args:
            kind: The class, such as `AutoModel` or `SentenceTransformer`. None: the one that config.json names.
            options: For `from_pretrained`, such as `dtype` or `subfolder`.
        """
        import transformers

        if kind is None:
            config = json.loads(self.read(PurePosixPath(options.get("subfolder", ""), "config.json")))
            named = (config.get("architectures") or ["AutoModel"])[0]
            if (kind := getattr(transformers, named, None)) is None:
                raise ModcacheError(f"transformers has no class {named}; pass the model's own class, or AutoModel")
            if "modules.json" in self._files and any(
                "/" in name and name.endswith(".safetensors") for name in self._files
            ):
                advice = "model() gives only the transformer; model(SentenceTransformer) adds the layers after it"
                warnings.warn(advice, ModcacheWarning, stacklevel=3)
        with self._as_files(with_weights=True) as path:
            if not hasattr(kind, "from_pretrained"):
                return kind(path, **{"local_files_only": True, **options})
            if not huggingface.is_class_of_transformers(kind):
                return kind.from_pretrained(path, **options)
            model, found = kind.from_pretrained(path, **{"local_files_only": True, **options}, output_loading_info=True)
        if missing := sorted(found["missing_keys"]):
            listed = ", ".join(missing[:5]) + ", ..." * (len(missing) > 5)
            raise WeightsMismatchError(f"{type(model).__name__} needs weights that the folder lacks: {listed}")
        return model

    @imports_uninterrupted()
    def with_adapter(self, model: torch.nn.Module, subfolder: str = "", **options: Any) -> Any:
        """The model with one of the folder's PEFT adapters, as `PeftModel.from_pretrained` gives it."""
        import peft

        self.read(PurePosixPath(subfolder, "adapter_config.json"))  # or PEFT would take the path for a name on the hub
        with self._as_files(with_weights=True) as path:
            return peft.PeftModel.from_pretrained(model, str(Path(path, subfolder)), **options)

    @imports_uninterrupted()
    def tokenizer(self, kind: Any = None, **options: Any) -> Any:
        """`kind` may be another class that needs no weights, such as `AutoProcessor`. None: `AutoTokenizer`."""
        import transformers

        with self._as_files(with_weights=False) as path:
            return (kind or transformers.AutoTokenizer).from_pretrained(path, **{"local_files_only": True, **options})

    def _pieces_of(self, name: str) -> Iterator[Any]:
        if name in self._files:
            yield self._files[name].numpy()
            return
        if name not in self._heads:
            raise FileNotFoundError(f"the folder has no {name}; it has {', '.join(self.names())}")
        if not len(head := self._heads[name].numpy()):
            raise ModcacheError(f"{name} is kept as its state_dict, which load_encrypted gives")
        index = fields.parse_object(head[8:].tobytes(), "index of weights")
        index.pop("__metadata__", None)
        in_order = dict(sorted(index.items(), key=lambda item: item[1]["data_offsets"]))
        yield head
        for stored in in_order if in_order.keys() <= self._state.keys() else without_prefixes(in_order):
            yield bytes_of(self._state[stored])

    def _contents(self, with_weights: bool) -> Iterator[tuple[str, Iterable[Any]]]:
        was_pickled = any(not len(head) for head in self._heads.values())
        for name in self.names():
            is_unneeded = name.endswith(_OTHER_WEIGHTS) or (name.endswith(_TORCH_WEIGHTS) and not with_weights)
            is_replaced = was_pickled and (name in self._heads or name == f"pytorch_model.bin{INDEX}")
            if not (is_unneeded or is_replaced):
                yield name, self._pieces_of(name)
        if was_pickled and with_weights:
            name = "adapter_model" if "adapter_model.bin" in self._heads else "model"
            untied = {name: tensor.clone() for name, tensor in self._state.items()}
            yield f"{name}.safetensors", [safetensors.torch.save(untied, {"format": "pt"})]

    @contextlib.contextmanager
    def _as_files(self, with_weights: bool) -> Iterator[str]:
        """The libraries want paths. These are links to files in memory, so only their names reach the disk."""
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="modcache-folder-"))
            for name, pieces in self._contents(with_weights):
                file = stack.enter_context(open(os.memfd_create("modcache"), "wb"))
                file.writelines(pieces)
                file.flush()
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).symlink_to(f"/proc/self/fd/{file.fileno()}")
            yield folder
