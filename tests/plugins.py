"""Back ends that run in the compiler process, and cost nothing but what they are told to."""

import os
import time
from pathlib import Path

from torch_modcache.backends import Code, Interpreter
from torch_modcache.devices import Device


class Isolated:
    name = "isolated"
    isolated = True
    stored = True

    def unavailable(self, device):
        return None

    def target(self, device):
        return {}

    def compile(self, graph, device, examples):
        return Code(f"{os.getpid()} {os.nice(0)}".encode())

    def load(self, data, graph, device):
        return Interpreter(graph)


class Gated(Isolated):
    """Logs each compile in the folder $GATE, and finishes it once that holds a file named `open`."""

    name = "gated"

    def compile(self, graph, device, examples):
        gate = Path(os.environ["GATE"])
        with open(gate / "log", "a") as log:
            print(os.getpid(), graph.digest, file=log)
        deadline = time.monotonic() + 120
        while not (gate / "open").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        return Code(b"gated")


class CrashesOnBlocks(Isolated):
    name = "crashes"

    def compile(self, graph, device, examples):
        if any("layer_norm" in node.operator for node in graph.nodes):
            os._exit(9)
        return Code(b"")


class Card(Device):
    name = "card"
    backends = ("eager",)
