"""The quantisation ops. Each is written for host tensors; `registry.npu_op` puts it on the device."""
