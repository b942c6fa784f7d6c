"""Writing a jaxpr as an ONNX model."""
