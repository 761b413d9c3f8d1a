"""Gives torch the "npu" device, on host memory."""
