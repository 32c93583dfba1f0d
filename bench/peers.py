"""Other ways to run a model. Each takes the model and its keyword arguments, and returns a callable like it."""

import functools
import os

import torch
from figures import load

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when it is imported, which the exporter may do too


class FirstOutput(torch.nn.Module):
    """For exporters, which know none of transformers' classes."""

    def __init__(self, model, inputs):
        super().__init__()
        self.model, self.tensors = model, {name: one for name, one in inputs.items() if torch.is_tensor(one)}
        self.others = {name: value for name, value in inputs.items() if name not in self.tensors}

    def forward(self, *tensors):
        return self.model(**dict(zip(self.tensors, tensors, strict=True)), **self.others)[:1]


def export_package(model, inputs, path):
    module = FirstOutput(model, inputs).eval()
    program = torch.export.export(module, tuple(module.tensors.values()))
    torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs={"freezing": True})


def load_package(path):
    run = torch._inductor.aoti_load_package(str(path))
    return lambda **inputs: run(*filter(torch.is_tensor, inputs.values()))


def export_onnx(model, inputs, path, dynamo=True):
    module = FirstOutput(model, inputs).eval()
    torch.onnx.export(
        module, tuple(module.tensors.values()), path, input_names=list(module.tensors), verbose=False, dynamo=dynamo
    )


def load_onnx(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows whoever runs next
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [one.name for one in session.get_inputs()]
    return lambda **inputs: [torch.from_numpy(session.run(None, {name: inputs[name].numpy() for name in names})[0])]


@functools.cache
def exported(peer, name, folder):
    """The file that the peer starts from, or "" if it needs none."""
    ways = {
        "AOTInductor": (export_package, "pt2"),
        "ONNX Runtime": (export_onnx, "onnx"),
        "precompile": (export_precompiled, "py"),
    }
    if peer not in ways:
        return ""
    export, suffix = ways[peer]
    export(*load(name), path := folder / f"{name}.{suffix}")
    return path


def _call(model, inputs):
    return model(**inputs)[:1]


def export_precompiled(model, inputs, path):
    precompile = torch.compiler.precompile
    # With its guards it refuses transformers' models, or matches no call in another process.
    tracer = precompile.DynamoTracer(guard_filter_fn=lambda guards: [False] * len(guards), require_no_risky_drops=False)
    with precompile.capture(_call, artifact_path=path, cache_path=f"{path}.cache", tracer=tracer) as capture:
        capture(model, inputs)


def load_precompiled(model, path):
    run = torch.compiler.precompile.load(path, f"{path}.cache")
    return lambda **inputs: run(model, inputs)


def compile_frozen(model, backend="inductor"):
    compiled = torch.compile(model, backend=backend)

    def run(**inputs):
        with torch._inductor.config.patch(freezing=True):  # Dynamo reads it too, so it cannot be an option
            return compiled(**inputs)

    return run
