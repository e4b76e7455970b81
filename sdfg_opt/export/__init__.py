"""From a call of a module to an ONNX graph that trains as the module does."""
