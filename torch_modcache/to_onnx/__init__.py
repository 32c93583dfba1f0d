"""Translates a graph to ONNX's operators, as plain data, for the devices behind ONNX Runtime's plug-ins."""
