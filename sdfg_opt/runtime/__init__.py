"""Runs launch plans. Imports neither DaCe nor ONNX."""
