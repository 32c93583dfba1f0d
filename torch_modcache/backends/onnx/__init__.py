"""ONNX Runtime's plug-ins, for Qualcomm's NPU and for any GPU.

What is cached is the graph in ONNX's operators, with the weights as inputs. Those become constants only in memory.
"""

from collections.abc import Mapping
from functools import partial
from typing import Self, cast

from torch_modcache.backends.base import BaseBackend
from torch_modcache.backends.onnx.engine import Engine
from torch_modcache.backends.protocol import Binder, Code
from torch_modcache.devices import find_device
from torch_modcache.devices.onnx.device import OnnxDevice
from torch_modcache.devices.onnx.stacks import STACKS
from torch_modcache.plan.graph import Graph
from torch_modcache.to_onnx.model import Model

# Raised with each change of the model's form, since a packed file holds such models.
_VERSION = 1


class OnnxRuntimeBackend(BaseBackend):
    name = "onnxruntime"

    def serves(self, device: str) -> bool:
        return device in STACKS

    def needs_fixed_sizes(self, device: str) -> bool:
        return STACKS[device].compiles

    def unavailable(self, device: str) -> str | None:
        return STACKS[device].not_installed() if self.serves(device) else "it runs only on the devices qnn and webgpu"

    def target(self, device: str) -> Mapping[str, str]:
        return {"version of the translation": str(_VERSION)}

    def without_files(self) -> Self:
        return self

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        from torch_modcache.to_onnx.translate import translate  # a warm start needs none of it

        model, conditions = translate(graph, examples, STACKS[device].dialect)
        return Code(model.encode(), conditions)

    def load(self, data: bytes, graph: Graph, device: str) -> Binder:
        return partial(Engine, Model.decode(data), graph, cast(OnnxDevice, find_device(device)))
