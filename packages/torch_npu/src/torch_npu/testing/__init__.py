"""Support for test suites written against Ascend's `torch_npu.testing`. Needs NumPy."""
