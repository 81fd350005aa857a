"""Vector building blocks for the numba kernels, written as LLVM IR so that they suit any processor."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

LANES = 16
TILE_ROWS = 6  # with 16 lanes, 12 of AVX2's 16 registers hold sums
UNROLL = 4

# Everything but the assumption that no NaN occurs: a NaN must reach the logits, where it is noticed.
FAST_MATH = {"contract", "reassoc", "nsz", "arcp"}

_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)
_WORD = ir.IntType(32)
_INDEX = ir.IntType(64)


def share_threads_with_torch() -> int:
    """Put numba on torch's OpenMP threads, since two pools would spin against each other. Returns their number."""
    threads = torch.get_num_threads()
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # starting numba's pool resets it
    return numba.get_num_threads()


def aligned_zeros(size: tuple[int, ...], dtype: type) -> np.ndarray:
    """Starts on a cache line, and takes no memory until it is written."""
    memory = np.zeros(math.prod(size) * np.dtype(dtype).itemsize + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start - 64].view(dtype).reshape(size)


@intrinsic
def add_product(
    typing: Any, rows: Any, depth: Any, c: Any, c_at: Any, c_stride: Any, a: Any, a_at: Any, a_stride: Any,
    b: Any, b_at: Any, b_stride: Any, ahead_at: Any,
) -> Any:  # fmt: skip
    """c[rows, LANES] += a[rows, depth] @ b[depth, LANES], for 1 to TILE_ROWS rows.

    Each matrix is a float32 array, the flat index of its first element, and the distance between its rows.
    Meanwhile the matrix of the same shape at `ahead_at` in `b` is prefetched.
    """
    index = types.int64
    signature = types.void(index, index, c, index, index, a, index, index, b, index, index, index)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, depth = arguments[:2]
        c, a, b = (
            _Matrix(builder, _data(context, builder, signature, arguments, at), *arguments[at + 1 : at + 3])
            for at in (2, 5, 8)
        )
        ahead = _Matrix(builder, _data(context, builder, signature, arguments, 8), arguments[11], arguments[10])
        for sums in _tiles(builder, rows, c.load, c):
            with cgutils.for_range(builder, depth) as loop:
                ahead.prefetch(loop.index)
                _accumulate(builder, sums, a, loop.index, b.load(loop.index))

    return signature, generate


@intrinsic
def panel_product(
    typing: Any, rows: Any, depth: Any, c: Any, c_at: Any, c_stride: Any, a: Any, a_at: Any, bias: Any, bias_at: Any,
    panels: Any, panel_at: Any, ahead_at: Any, ahead_stride: Any,
) -> Any:  # fmt: skip
    """c[rows, LANES] = bias[LANES] + a[rows, depth] @ panel[depth, LANES], where UNROLL divides `depth`.

    A uint32 panel holds bfloat16 values: lane i in the low half of word i, lane i + LANES / 2 in the high half.
    Meanwhile `panels` is prefetched from `ahead_at`, so that reading the next weights overlaps this arithmetic.
    """
    index = types.int64
    signature = types.void(index, index, c, index, index, a, index, bias, index, panels, index, index, index)
    halved = panels.dtype == types.uint32

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, depth, _, c_at, c_stride, _, a_at, _, bias_at, _, panel_at, ahead_at, ahead_stride = arguments
        c, a, bias, panels = (_data(context, builder, signature, arguments, at) for at in (2, 5, 7, 9))
        c, a, bias = (
            _Matrix(builder, c, c_at, c_stride),
            _Matrix(builder, a, a_at, depth),
            _Matrix(builder, bias, bias_at, _INDEX(0)),
        )
        panel = _Matrix(builder, panels, panel_at, _INDEX(LANES // 2 if halved else LANES))
        ahead = _Matrix(builder, panels, ahead_at, ahead_stride)
        for sums in _tiles(builder, rows, bias.load, c):
            with cgutils.for_range(builder, builder.sdiv(depth, _INDEX(UNROLL))) as loop:
                ahead.prefetch(loop.index)
                for turn in range(UNROLL):
                    at = builder.add(builder.mul(loop.index, _INDEX(UNROLL)), _INDEX(turn))
                    _accumulate(builder, sums, a, at, panel.load_halves(at) if halved else panel.load(at))

    return signature, generate


def _data(context: Any, builder: Any, signature: Any, arguments: Any, at: int) -> Any:
    return context.make_array(signature.args[at])(context, builder, arguments[at]).data


def _tiles(builder: Any, rows: Any, start: Callable[[Any], Any], target: "_Matrix") -> Iterator[list[Any]]:
    """Emits one branch for each height of tile, and yields its sums while the caller emits what adds to them."""
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for height in range(1, TILE_ROWS + 1):
        block = builder.append_basic_block()
        switch.add_case(_INDEX(height), block)
        builder.position_at_end(block)
        sums = [cgutils.alloca_once_value(builder, start(_INDEX(row))) for row in range(height)]
        yield sums
        for row, total in enumerate(sums):
            target.store(_INDEX(row), builder.load(total))
        builder.branch(done)
    builder.position_at_end(done)


def _accumulate(builder: Any, sums: list[Any], a: "_Matrix", column: Any, vector: Any) -> None:
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    multiply_add = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
    for row, total in enumerate(sums):
        builder.store(
            builder.call(multiply_add, [a.broadcast(_INDEX(row), column), vector, builder.load(total)]), total
        )


class _Matrix:
    """Emits loads and stores for the rows of a strided matrix."""

    def __init__(self, builder: Any, data: Any, start: Any, stride: Any) -> None:
        self._builder, self._first, self._stride = builder, builder.gep(data, [start]), stride

    def _row(self, row: Any) -> Any:
        return self._builder.gep(self._first, [self._builder.mul(row, self._stride)])

    def load(self, row: Any) -> Any:
        return self._builder.load(self._builder.bitcast(self._row(row), _VECTOR.as_pointer()), align=4)

    def store(self, row: Any, vector: Any) -> None:
        self._builder.store(vector, self._builder.bitcast(self._row(row), _VECTOR.as_pointer()), align=4)

    def broadcast(self, row: Any, column: Any) -> Any:
        builder = self._builder
        first = builder.insert_element(
            _VECTOR(ir.Undefined), builder.load(builder.gep(self._row(row), [column])), _WORD(0)
        )
        return builder.shuffle_vector(first, first, ir.VectorType(_WORD, LANES)([0] * LANES))

    def load_halves(self, row: Any) -> Any:
        builder, words = self._builder, ir.VectorType(_WORD, LANES // 2)
        packed = builder.load(builder.bitcast(self._row(row), words.as_pointer()), align=4)
        low, high = (
            builder.shl(packed, words([16] * words.count)),
            builder.and_(packed, words([-1 << 16] * words.count)),
        )
        return builder.bitcast(
            builder.shuffle_vector(low, high, ir.VectorType(_WORD, LANES)(list(range(LANES)))), _VECTOR
        )

    def prefetch(self, row: Any) -> None:
        builder, address = self._builder, ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [address, _WORD, _WORD, _WORD])
        read, second_level, data = _WORD(0), _WORD(2), _WORD(1)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(self._row(row), address), read, second_level, data])


@intrinsic
def larger(typing: Any, left: Any, right: Any) -> Any:
    """The larger of two float32 values, in a form that LLVM vectorises across a loop."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function = builder.module.declare_intrinsic("llvm.maxnum", [_FLOAT], ir.FunctionType(_FLOAT, [_FLOAT] * 2))
        return builder.call(function, arguments, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), generate


@intrinsic
def _power_of_two(typing: Any, exponent: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        whole = builder.fptosi(arguments[0], _WORD)
        return builder.bitcast(builder.shl(builder.add(whole, _WORD(127)), _WORD(23)), _FLOAT)

    return types.float32(types.float32), generate


@numba.njit(fastmath={"contract"}, error_model="numpy")
def exp(x: np.float32) -> np.float32:
    """e**x to float32's precision, and 0 below -80. Unlike libm's, it vectorises."""
    f = np.float32
    bounded = f(-80) if x < f(-80) else (f(80) if x > f(80) else x)
    halvings = np.rint(bounded * f(1.4426950408889634))
    # ln 2 in two parts, the first exact in few bits, keeps the remainder precise.
    r = bounded - halvings * f(0.693359375) + halvings * f(2.1219444005469057e-4)
    series = f(1 / 720) + r * f(1 / 5040)
    series = f(1 / 24) + r * (f(1 / 120) + r * series)
    series = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * series)))
    return f(0) if x < f(-80) else series * _power_of_two(halvings)
