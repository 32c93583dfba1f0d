"""Times one start in this new process, from `wrap` or a peer's first step to the first result. Prints JSON."""

import functools
import json
import sys
import time

import peers
import torch
from figures import finished, load
from workloads import generate, training_inputs, training_step

import torch_modcache as modcache

name, peer, work = sys.argv[1:4]
model, inputs = load(name.removesuffix(" as loaded"))
if name.endswith(" as loaded"):
    model = type(model).from_pretrained(model.name_or_path)
for weight in model.state_dict().values():
    weight.max()  # the file is mapped, and reading it in is no part of a start


def compile_forward(model):
    """In place, so that `generate` finds it."""
    model.forward = torch.compile(model.forward)
    return model


WAYS = {
    "eager": lambda model: model,
    "torch.compile": compile_forward,
    "AOTInductor": lambda model: peers.load_package(sys.argv[4]),
    "ONNX Runtime": lambda model: peers.load_onnx(sys.argv[4]),
    "precompile": lambda model: peers.load_precompiled(model, sys.argv[4]),
    "modcache": modcache.wrap,
    "modcache, frozen": functools.partial(modcache.wrap, freeze=True),
    "modcache, int8": functools.partial(modcache.wrap, precision="int8"),
    "modcache, int4": functools.partial(modcache.wrap, precision="int4"),
}
if work == "training step":
    torch.optim.SGD(model.train().parameters()).zero_grad()  # which imports Dynamo, for every peer

with torch.no_grad():
    start = time.perf_counter()
    fast = WAYS[peer](model)
    if work == "training step":
        run = training_step(fast, training_inputs(inputs))
    elif work == "token":
        run = functools.partial(generate, fast, {**inputs, "use_cache": True}, 1)
    else:
        run = functools.partial(fast, **inputs)
    finished(run)()
    result = {"first": time.perf_counter() - start}
    if peer.startswith("modcache"):
        finished(run)()
        result["second"] = time.perf_counter() - start
        result["second_compiled"] = modcache.report(fast).compiled_calls == 1
        modcache.wait(fast)
        report = modcache.report(fast)
        result.update(ready=time.perf_counter() - start, work=report.traces + report.compiles)
        run()  # in which new code is compared with torch, so that the next start need not do that
print(json.dumps(result))
