"""How the host's innermost loops are compiled."""

from collections.abc import Callable
from typing import Any

import numba


def hot(function: Callable[..., Any]) -> Any:
    """Compile a function that allocates nothing, so it needs no reference counts, into each of its callers.

    Counting references to the arrays in a tuple of them takes longer than most of these loops.
    """
    return numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=False, forceinline=True)(function)
