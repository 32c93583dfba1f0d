"""Times one start in this new process, from `wrap` or `torch.compile` to the first result. Prints JSON."""

import json
import sys
import time

import torch
from figures import MODELS

import torch_modcache as modcache
from torch_modcache.demo.examples import load_example

name, peer = sys.argv[1:]
model, inputs = load_example(*MODELS[name])
for weight in model.state_dict().values():
    weight.numpy().max()  # the file is mapped, and reading it in is no part of a start

with torch.no_grad():
    start = time.perf_counter()
    fast = {"eager": lambda model: model, "torch.compile": torch.compile, "modcache": modcache.wrap}[peer](model)
    fast(**inputs)
    result = {"first": time.perf_counter() - start}
    if peer == "modcache":
        fast(**inputs)
        result["second_compiled"] = modcache.report(fast).compiled_calls == 1
        modcache.wait(fast)
        report = modcache.report(fast)
        result.update(ready=time.perf_counter() - start, work=report.traces + report.compiles)
print(json.dumps(result))
