"""The "npu" device: ordinary torch tensors whose memory is borrowed from the host."""
