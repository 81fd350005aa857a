"""Vector building blocks for the numba kernels, written as LLVM IR so that they suit any processor."""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

LANES = 16
TILE_ROWS = 6  # with 16 lanes, 12 of AVX2's 16 registers hold sums

# Everything but the assumption that no NaN occurs: a NaN must reach the logits, where it is noticed.
FAST_MATH = {"contract", "reassoc", "nsz", "arcp"}

_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)
_INDEX = ir.IntType(64)


def share_threads_with_torch() -> int:
    """Put numba on torch's OpenMP threads, since two pools would spin against each other. Returns their number."""
    threads = torch.get_num_threads()
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # starting numba's pool resets it
    return numba.get_num_threads()


@intrinsic
def add_product(
    typing: Any, rows: Any, depth: Any, c: Any, c_at: Any, c_stride: Any, a: Any, a_at: Any, a_stride: Any,
    b: Any, b_at: Any, b_stride: Any,
) -> Any:  # fmt: skip
    """c[rows, LANES] += a[rows, depth] @ b[depth, LANES], for 1 to TILE_ROWS rows.

    Each matrix is a float32 array, the flat index of its first element, and the distance between its rows.
    """
    index = types.int64
    signature = types.void(index, index, c, index, index, a, index, index, b, index, index)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, depth = arguments[:2]
        c, a, b = (
            _Matrix(
                builder,
                context.make_array(signature.args[at])(context, builder, arguments[at]).data,
                *arguments[at + 1 : at + 3],
            )
            for at in (2, 5, 8)
        )
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        for count in range(1, TILE_ROWS + 1):
            block = builder.append_basic_block()
            switch.add_case(_INDEX(count), block)
            builder.position_at_end(block)
            sums = [cgutils.alloca_once_value(builder, c.load(_INDEX(row))) for row in range(count)]
            with cgutils.for_range(builder, depth) as loop:
                vector = b.load(loop.index)
                for row, total in enumerate(sums):
                    scalar = a.broadcast(_INDEX(row), loop.index)
                    builder.store(_multiply_add(builder, scalar, vector, builder.load(total)), total)
            for row, total in enumerate(sums):
                c.store(_INDEX(row), builder.load(total))
            builder.branch(done)
        builder.position_at_end(done)

    return signature, generate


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
        builder, lane = self._builder, ir.IntType(32)
        first = builder.insert_element(
            _VECTOR(ir.Undefined), builder.load(builder.gep(self._row(row), [column])), lane(0)
        )
        return builder.shuffle_vector(first, first, ir.VectorType(lane, LANES)([0] * LANES))


def _multiply_add(builder: Any, left: Any, right: Any, total: Any) -> Any:
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
    return builder.call(function, [left, right, total])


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
        bits = ir.IntType(32)
        whole = builder.fptosi(arguments[0], bits)
        return builder.bitcast(builder.shl(builder.add(whole, bits(127)), bits(23)), _FLOAT)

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
