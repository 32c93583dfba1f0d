"""The models, and the tables that the run ends with. A column named "vs ..." is a ratio: above 1 we are faster."""

import gc
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import torch

from torch_modcache.demo.examples import load_example
from torch_modcache.demo.timing import take_turns
from torch_modcache.process.garbage import return_free_memory

# Name, and tokens for a text model. Batch 1, fp32.
MODELS = {
    "MiniLM-L6": ("sentence-transformers/all-MiniLM-L6-v2", 32),
    "ResNet-50": ("microsoft/resnet-50", 0),
    "BERT-base": ("google-bert/bert-base-uncased", 64),
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", 32),
}

FIGURES = defaultdict(lambda: defaultdict(dict))


class Clock:
    """Moves only when it is told of a sample."""

    now = 0.0

    def read(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


CLOCK = Clock()


def device():
    return os.environ.get("BENCH_DEVICE", "cpu")  # set by --device, and so passed on to the scripts


def load(name):
    model, inputs = load_example(*MODELS[name])
    return model.to(device()), {key: one.to(device()) if torch.is_tensor(one) else one for key, one in inputs.items()}


def finished(function):
    """The function, followed by a wait for the work that it has queued."""
    return function if device() == "cpu" else lambda: (function(), torch.accelerator.synchronize())


def steady(title, name, functions, seconds, ours="modcache"):
    """Times the functions in turns. A turn starts with a call that is not timed, while other thread pools go idle."""
    pairs = {(label, timed): finished(one) for label, one in functions.items() for timed in (False, True)}
    times = {label: samples for (label, timed), samples in take_turns(pairs, seconds).items() if timed}
    FIGURES[title][name] = {f"{label} (ms)": statistics.median(samples) * 1e3 for label, samples in times.items()} | {
        f"vs {label}": statistics.median(a / b for a, b in zip(samples, times[ours], strict=True))
        for label, samples in times.items()
        if label != ours
    }
    return times


def run_script(name, *arguments, **environment):
    """Runs one of this folder's scripts in a new process, and returns the JSON that it ends with."""
    command = [sys.executable, str(Path(__file__).with_name(name)), *map(str, arguments)]
    done = subprocess.run(command, env={**os.environ, **environment}, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def private_megabytes(trims=True):
    if trims:
        gc.collect()
        return_free_memory()
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE") / 1e6
