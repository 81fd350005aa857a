"""Runs a kernel on as many threads as torch has."""

import types
from collections.abc import Callable
from typing import Any

import numba
import torch

from ...compiling import kernel

_OPTIONS = {"nogil": True, "error_model": "numpy"}


def share_threads_with_torch() -> int:
    """Make numba use torch's OpenMP threads, since two pools would compete for the cores. Returns their number."""
    threads = torch.get_num_threads()
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # starting numba's pool resets it
    return numba.get_num_threads()


def threaded(**options: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile a kernel that allocates nothing, and whose `prange` loops are divided among the threads.

    A worker has one thread by default. It then gets a version without threads, which compiles much faster.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        twin = types.FunctionType(function.__code__, function.__globals__)
        twin.__qualname__ += "_parallel"  # numba's cache tells functions apart by name, and not by their options
        serial = kernel(function, _nrt=False, **_OPTIONS, **options)
        parallel = kernel(twin, parallel=True, **_OPTIONS, **options)
        return lambda *arguments: (parallel if torch.get_num_threads() > 1 else serial)(*arguments)

    return decorate
