"""How the host's loops are compiled. A first run waits for this, so nothing is compiled twice.

numba would make each function a whole program: optimised, translated to machine code and wrapped for Python, once for
each constant that it is called with. Here only a function that Python calls is one. This needs numba's private names,
which `tests/test_compiling.py` tries.
"""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys
from numba.core.types.functions import Dispatcher
from numba.core.types.misc import unliteral
from numba.cpython import hashing  # noqa: F401 (it defines symbols that cached code may need)

log = logging.getLogger(__name__)


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Like `numba.njit(cache=True)`, with the same options."""
    return _Kernel(function, options) if function else partial(kernel, **options)


def hot(function: Callable[..., Any]) -> Any:
    """Compile a function that allocates nothing, so it needs no reference counts, into each of its callers.

    Counting references to the arrays in a tuple of them takes longer than most of these loops.
    """
    return kernel(function, nogil=True, error_model="numpy", _nrt=False, forceinline=True)


def share_out(tasks: Mapping[str, Callable[[], None]]) -> None:
    """Run these tasks, which only compile, but for those that another process is running under the same name."""
    for name, task in tasks.items():
        with suppress(Timeout), _lock(name).acquire(blocking=False):
            task()


class _Kernel(CPUDispatcher):
    """A function as Python calls it. Of the processes that share numba's cache, one compiles it and the others wait."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        options = {"nopython": True, "no_cfunc_wrapper": True, **options}
        self._callee = _Callee(
            function, targetoptions=options | {"no_cpython_wrapper": True}, pipeline_class=_CalleeCompiler
        )
        # Inlined into its own wrapper, it would be optimised twice.
        super().__init__(function, targetoptions=options | {"forceinline": False})
        self._cache = _Cache(function)

    @property
    def _numba_type_(self) -> Any:
        """What other kernels see under this name."""
        return Dispatcher(self._callee)

    def compile(self, signature: Any) -> Any:
        with _lock(f"{self.__module__}.{self.__qualname__}"):
            if not self._cache.has(signature, self.targetctx):
                _announce_once()
                with _without_garbage_collection():
                    return super().compile(signature)
        return super().compile(signature)  # loads it, which many can do at once


class _Cache(FunctionCache):
    def has(self, signature: Any, context: Any) -> bool:
        return self._index_key(signature, context.codegen()) in self._cache_file._load_index()

    def load_overload(self, signature: Any, context: Any) -> Any:
        """numba's own version first sets up the whole compiler, which takes a second."""
        rtsys.initialize(context)
        return self._load_overload(signature, context)


class _Callee(CPUDispatcher):
    """A function as other kernels call it. It is optimised and cached as a part of them."""

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        return super().get_call_template([unliteral(own) for own in arguments], keywords)

    def add_overload(self, result: Any) -> None:
        # It has no entry point, which numba would look it up by, so its descriptor stands in.
        self.targetctx.insert_user_function(result.fndesc, result.fndesc, [result.library])
        self.overloads[tuple(result.signature.args)] = result._replace(entry_point=result.fndesc)


class _CalleeCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.flags.no_compile = True
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class _LinkOnlyLibrary(JITCodeLibrary):
    """LLVM code that is never run by itself."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _lock(name: str) -> FileLock:
    """It lies in numba's cache, so it can be written, and the same processes share both."""
    return FileLock(Path(FunctionCache(kernel).cache_path, f"{name}.lock"))


@cache
def _announce_once() -> None:
    log.info("Compiling kernels, which later runs find on disk")


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The compiler makes millions of objects, and each full collection would go through all of torch's too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
