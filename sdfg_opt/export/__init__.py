"""Translates a trace into an ONNX model that trains as the module does."""
