"""Triton kernels and CUDA graphs. Only `device` and `layout` can be imported without Triton."""
