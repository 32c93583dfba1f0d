"""The peak memory of this new process after each of its first training steps, in MB. Prints JSON."""

import json
import re
import sys
from pathlib import Path

from figures import load
from workloads import training_inputs, training_step

import torch_modcache as modcache

name, peer, batch = sys.argv[1:4]
model, inputs = load(name)
fast = modcache.wrap(model.train(), strict=True) if peer == "modcache" else model.train()
step, peaks = training_step(fast, training_inputs(inputs, int(batch))), []
for _ in range(4):
    step()
    # Getrusage's peak would start at that of the process which has started this one.
    peaks.append(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6)
assert peer == "eager" or modcache.report(fast).compiled_calls == 3
print(json.dumps(peaks))
