"""4-bit inference beside ONNX Runtime, PyTorch and llama.cpp."""
