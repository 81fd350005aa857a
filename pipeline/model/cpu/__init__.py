"""Numba kernels for float32 on CPUs."""
