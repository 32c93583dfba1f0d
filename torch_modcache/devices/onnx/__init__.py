"""Qualcomm's NPU and any GPU, through ONNX Runtime's plug-ins. Each runs in a process of its own."""
