"""Triton kernels and CUDA graphs. Only `layout` can be imported without Triton."""
