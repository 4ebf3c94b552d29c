"""Triton kernels. They compute in float32 whatever they load, but for the operands of their dot products."""
