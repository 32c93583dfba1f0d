"""The peers at each precision. Each gives a callable like the model.

ONNX Runtime and OpenVINO start from one export.
"""

import os

import peers
import torch
from deployed import EXPERTS, TEXT, batch_of, model_of

os.environ["NNCF_CI"] = "1"  # which switches its telemetry off
CALIBRATION_BATCHES = range(1, 5)  # batch 0 is the one that is timed


def _made(path, make):
    if not path.exists():
        make(path)
    return path


def _onnx_file(name, folder):
    def export(path):
        model = model_of(name)
        if name == EXPERTS:  # only TorchScript's exporter can give each expert just its own tokens
            model.set_experts_implementation("eager")
        peers.export_onnx(model, batch_of(name, 0), path, dynamo=name != EXPERTS)

    return _made(folder / f"{name}.onnx", export)


def _arrays(inputs):
    return {key: tensor.numpy() for key, tensor in inputs.items()}


def onnx_runtime(name, precision, folder):
    def quantize(path):
        import onnx
        from onnxruntime import quantization

        model = onnx.load(_onnx_file(name, folder))
        del model.graph.value_info[:]  # the exporter's shapes trip the quantizer's own inference
        if name in TEXT:
            quantization.quantize_dynamic(model, path, per_channel=True)
            return

        class Batches(quantization.CalibrationDataReader):
            remaining = (_arrays(batch_of(name, number)) for number in CALIBRATION_BATCHES)

            def get_next(self):
                return next(self.remaining, None)

        # Its dynamic convolutions are slower than float32, and its docs advise static ranges for them.
        quantization.quantize_static(
            model, path, Batches(), per_channel=True, activation_type=quantization.QuantType.QUInt8
        )

    return peers.load_onnx(
        _made(folder / f"{name}, int8.onnx", quantize) if precision == "int8" else _onnx_file(name, folder)
    )


def openvino(name, precision, folder):
    from torch_modcache.devices.openvino import core, import_openvino  # which switch its telemetry off

    def quantize(path):
        import nncf

        batches = nncf.Dataset([_arrays(batch_of(name, number)) for number in CALIBRATION_BATCHES])
        options = {"model_type": nncf.ModelType.TRANSFORMER} if name in TEXT else {}
        quantized = nncf.quantize(core().read_model(_onnx_file(name, folder)), batches, subset_size=4, **options)
        import_openvino().save_model(quantized, path, compress_to_fp16=False)

    path = _made(folder / f"{name}, int8.xml", quantize) if precision == "int8" else _onnx_file(name, folder)
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    # With int8 it chooses by itself, and computes the other layers in bf16 where the processor has that.
    settings |= (
        {} if precision == "int8" else {"INFERENCE_PRECISION_HINT": {"float32": "f32", "bf16": "bf16"}[precision]}
    )
    request = core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda **inputs: [torch.from_numpy(request.infer(_arrays(inputs), share_inputs=True, share_outputs=True)[0])]


def zentorch(name, precision, _):
    import zentorch  # noqa: F401 - which registers its back end

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    torch.compiler.reset()
    run = peers.compile_frozen(model_of(name).to(dtype), "zentorch")
    return lambda **inputs: [
        run(**{key: one.to(dtype) if one.is_floating_point() else one for key, one in inputs.items()})[0].float()
    ]
