"""Back ends that run in the compiler process, and cost nothing but what they are told to."""

import json
import os
import threading
import time
from pathlib import Path

from torch_modcache.backends import BaseBackend, Code, Interpreter
from torch_modcache.checking.float32_modes import current_modes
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


class TellsItsModes(Isolated):
    name = "tells-its-modes"

    def compile(self, graph, device, examples):
        return Code(json.dumps(current_modes()).encode())


class WrongInTheHundreds(Isolated):
    """No generated input lies there."""

    name = "wrong-in-the-hundreds"

    def load(self, data, graph, device):
        def run(arguments):
            return [result + bool(200 < arguments[0].std() < 500) for result in Interpreter(graph)(arguments)]

        return run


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


class CrashesAmongOthers(Isolated):
    """Several jobs are under way when one of them ends the process."""

    name = "crashes-among-others"
    concurrent = True

    def compile(self, graph, device, examples):
        if any("layer_norm" in node.operator for node in graph.nodes):
            time.sleep(0.2)
            os._exit(9)
        time.sleep(0.6)
        return Code(b"")


class Held(BaseBackend):
    """Compiles in the user's process, and stays inside `compile` until it is let go."""

    name = "held"

    def __init__(self):
        self.entered, self.let_go, self.process = threading.Event(), threading.Event(), os.getpid()

    def hold(self):
        if os.getpid() == self.process:  # a forked child is not held
            self.entered.set()
            assert self.let_go.wait(120)

    def compile(self, graph, device, examples):
        self.hold()
        return Code(b"")

    def load(self, data, graph, device):
        return Interpreter(graph)


class HeldEngine(Held):
    """Stays inside the build of an engine."""

    name = "held-engine"

    def needs_fixed_sizes(self, device):
        return False

    def compile(self, graph, device, examples):
        return Code(b"")

    def load(self, data, graph, device):
        return lambda weights, sizes, saved: self.hold() or Interpreter(graph)
