"""Times the way from a plain model to its first fast result, in this new process once it has made its imports."""

import gc
import importlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import peers
import torch
from figures import MODELS

import torch_modcache as modcache
from torch_modcache.demo.examples import load_example
from torch_modcache.devices.openvino import import_openvino

name, peer, rows, tokens = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
model, inputs = load_example(MODELS[name][0], tokens)
inputs = {key: tensor.repeat_interleave(rows, 0) for key, tensor in inputs.items()}
for weight in model.state_dict().values():
    weight.max()  # the file is mapped, and reading it in is no part of a start


def with_modcache():
    fast = modcache.wrap(model, freeze=True, strict=True)
    modcache.warmup(fast, **inputs)
    return fast


def with_openvino():
    openvino, module = import_openvino(), peers.FirstOutput(model, inputs).eval()
    converted = openvino.convert_model(torch.export.export(module, tuple(module.tensors.values())))
    run = openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda **inputs: [torch.from_numpy(run([tensor.numpy() for tensor in inputs.values()])[0])]


def with_onnx_runtime():
    with tempfile.TemporaryDirectory() as folder:
        peers.export_onnx(model, inputs, path := Path(folder, "model.onnx"))
        return peers.load_onnx(path)


def timed(function):
    start = time.perf_counter()
    function(**inputs)
    return time.perf_counter() - start


WAYS = {"modcache": with_modcache, "OpenVINO": with_openvino, "ONNX Runtime": with_onnx_runtime}
ONNX_LIBRARIES = ["onnxruntime", "onnxscript", "torch.onnx"] if peer == "ONNX Runtime" else []
if peer == "OpenVINO":
    sys.modules["openvino_telemetry"] = None  # so that the converter cannot send any
    import_openvino()
for library in ("torch._dynamo", "torch.export", *ONNX_LIBRARIES):  # every way's trace needs the first
    importlib.import_module(library)
gc.collect()  # or the garbage of the imports would be charged to whoever sets off a collection

with torch.no_grad():
    start = time.perf_counter()
    fast = WAYS[peer]()
    first = fast(**inputs)[0]
    result = {"seconds": time.perf_counter() - start, "call": statistics.median(timed(fast) for _ in range(9))}
    torch.testing.assert_close(first, model(**inputs)[0], rtol=1e-3, atol=1e-3)
if peer == "modcache":
    report = modcache.report(fast)
    assert report.eager_calls == 0 and {part.backend for part in report.subgraphs} == {"native"}
print(json.dumps(result))
