"""Vector building blocks for the numba kernels, written as LLVM IR so that they suit any processor."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, codegen, types
from numba.extending import intrinsic

# The CPU features that numba compiles for. Its cache is keyed by them too.
_FEATURES = codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
HAS_AVX512 = "+avx512f" in _FEATURES
HAS_VNNI = "+avx512vnni" in _FEATURES

UNROLL = 4  # iterations of `panel_product`'s inner loop that are emitted together

# These flags don't assume that no NaN occurs, because a NaN must reach the logits, where it is noticed.
FAST_MATH = {"contract", "reassoc", "nsz", "arcp"}

_FLOAT = ir.FloatType()
_WORD = ir.IntType(32)
_INDEX = ir.IntType(64)
_LINE_LANES = 16  # 32-bit values in a cache line


def share_threads_with_torch() -> int:
    """Make numba use torch's OpenMP threads, since two pools would compete for the cores. Returns their number."""
    threads = torch.get_num_threads()
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # starting numba's pool resets it
    return numba.get_num_threads()


def aligned_zeros(size: tuple[int, ...], dtype: type) -> np.ndarray:
    """An array that starts on a cache line, and takes no memory until it is written."""
    memory = np.zeros(math.prod(size) * np.dtype(dtype).itemsize + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start - 64].view(dtype).reshape(size)


@intrinsic(prefer_literal=True)
def tile_product(
    typing: Any,
    most_rows: Any,
    lanes: Any,
    adds: Any,
    rows: Any,
    depth: Any,
    c: Any,
    c_at: Any,
    c_stride: Any,
    a: Any,
    a_at: Any,
    a_stride: Any,
    b: Any,
    b_at: Any,
    b_stride: Any,
    prefetch_at: Any,
) -> Any:
    """c[rows, lanes] = a[rows, depth] @ b[depth, lanes], or += if `adds`. The first three must be constants.

    Each matrix is a float32 array, the flat index of its first element, and the distance between its rows.
    Meanwhile the matrix of the same shape at `prefetch_at` in `b` is prefetched.
    """
    index = types.int64
    signature = types.void(
        most_rows, lanes, adds, index, index, c, index, index, a, index, index, b, index, index, index
    )
    height = most_rows.literal_value
    width = lanes.literal_value
    accumulates = adds.literal_value

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, depth = arguments[3:5]
        c, a, b = (
            _Matrix(builder, width, _data(context, builder, signature, arguments, at), *arguments[at + 1 : at + 3])
            for at in (5, 8, 11)
        )
        ahead = b._replace(start=arguments[14])
        initial_sum = c.load if accumulates else lambda _: c.vector(None)
        for sums in _tiles(builder, height, rows, initial_sum, c):
            with cgutils.for_range(builder, depth) as loop:
                ahead.prefetch(loop.index, width)
                _accumulate(builder, sums, a, loop.index, b.load(loop.index))

    return signature, generate


@intrinsic(prefer_literal=True)
def panel_product(
    typing: Any,
    most_rows: Any,
    lanes: Any,
    rows: Any,
    depth: Any,
    c: Any,
    c_at: Any,
    c_stride: Any,
    a: Any,
    a_at: Any,
    bias: Any,
    bias_at: Any,
    panels: Any,
    panel_at: Any,
    prefetch_at: Any,
    prefetch_stride: Any,
) -> Any:
    """c[rows, lanes] = bias[lanes] + a[rows, depth] @ panel[depth, lanes], where UNROLL divides `depth`.

    A uint32 panel holds bfloat16 values: lane i in the low half of word i, lane i + lanes / 2 in the high half.
    Meanwhile `panels` is prefetched from `prefetch_at`, so that reading the next weights overlaps this arithmetic.
    """
    index = types.int64
    signature = types.void(
        most_rows, lanes, index, index, c, index, index, a, index, bias, index, panels, index, index, index
    )
    height = most_rows.literal_value
    width = lanes.literal_value
    is_bfloat16 = panels.dtype == types.uint32
    words = width // 2 if is_bfloat16 else width

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def matrix(argument: int, start: Any, stride: Any) -> _Matrix:
            return _Matrix(builder, width, _data(context, builder, signature, arguments, argument), start, stride)

        rows, depth, _, c_at, c_stride, _, a_at, _, bias_at, _, panel_at, prefetch_at, prefetch_stride = arguments[2:]
        c = matrix(4, c_at, c_stride)
        a = matrix(7, a_at, depth)
        bias = matrix(9, bias_at, _INDEX(0))
        panel = matrix(11, panel_at, _INDEX(words))
        ahead = panel._replace(start=prefetch_at, stride=prefetch_stride)
        for sums in _tiles(builder, height, rows, bias.load, c):
            with cgutils.for_range(builder, builder.sdiv(depth, _INDEX(UNROLL))) as loop:
                ahead.prefetch(loop.index, width // 2)
                for offset in range(UNROLL):
                    at = builder.add(builder.mul(loop.index, _INDEX(UNROLL)), _INDEX(offset))
                    weights = panel.load_bfloat16(at) if is_bfloat16 else panel.load(at)
                    _accumulate(builder, sums, a, at, weights)

    return signature, generate


def _data(context: Any, builder: Any, signature: Any, arguments: Any, at: int) -> Any:
    return context.make_array(signature.args[at])(context, builder, arguments[at]).data


def _tiles(
    builder: Any, most_rows: int, rows: Any, start: Callable[[Any], Any], target: "_Matrix"
) -> Iterator[list[Any]]:
    """Emit one branch for each height of tile. Its sums are yielded, so that the caller can emit the loop."""
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for height in range(1, most_rows + 1):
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
    kind = ir.FunctionType(a.vector, [a.vector] * 3)
    multiply_add = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{a.lanes}f32")
    for row, total in enumerate(sums):
        factor = a.broadcast(_INDEX(row), column)
        builder.store(builder.call(multiply_add, [factor, vector, builder.load(total)]), total)


class _Matrix(NamedTuple):
    """Emits loads and stores for the rows of a strided matrix."""

    builder: Any
    lanes: int
    data: Any
    start: Any
    stride: Any

    @property
    def vector(self) -> Any:
        return ir.VectorType(_FLOAT, self.lanes)

    def address(self, row: Any, column: Any, kind: Any) -> Any:
        builder = self.builder
        first = builder.gep(self.data, [builder.add(self.start, builder.mul(row, self.stride))])
        return builder.bitcast(builder.gep(first, [column]), kind.as_pointer())

    def load(self, row: Any) -> Any:
        return self.builder.load(self.address(row, _INDEX(0), self.vector), align=4)

    def store(self, row: Any, vector: Any) -> None:
        self.builder.store(vector, self.address(row, _INDEX(0), self.vector), align=4)

    def broadcast(self, row: Any, column: Any) -> Any:
        value = self.builder.load(self.address(row, column, _FLOAT))
        first = self.builder.insert_element(self.vector(ir.Undefined), value, _WORD(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(_WORD, self.lanes)([0] * self.lanes))

    def load_bfloat16(self, row: Any) -> Any:
        builder = self.builder
        words = ir.VectorType(_WORD, self.lanes // 2)
        packed = builder.load(self.address(row, _INDEX(0), words), align=4)
        low = builder.shl(packed, words([16] * words.count))
        high = builder.and_(packed, words([-1 << 16] * words.count))
        order = ir.VectorType(_WORD, self.lanes)(list(range(self.lanes)))
        return builder.bitcast(builder.shuffle_vector(low, high, order), self.vector)

    def prefetch(self, row: Any, lanes: int) -> None:
        byte = ir.IntType(8)
        kind = ir.FunctionType(ir.VoidType(), [byte.as_pointer(), _WORD, _WORD, _WORD])
        read = _WORD(0)
        l2_cache = _WORD(2)
        data = _WORD(1)
        function = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        for lane in range(0, lanes, _LINE_LANES):
            self.builder.call(function, [self.address(row, _INDEX(lane), byte), read, l2_cache, data])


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
    if x < f(-80):
        bounded = f(-80)
    elif x > f(80):
        bounded = f(80)
    else:
        bounded = x
    exponent = np.rint(bounded * f(1.4426950408889634))
    # ln 2 is split into two parts, the first exact in a few bits, to keep the remainder precise.
    r = bounded - exponent * f(0.693359375) + exponent * f(2.1219444005469057e-4)
    series = f(1 / 720) + r * f(1 / 5040)
    series = f(1 / 24) + r * (f(1 / 120) + r * series)
    series = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * series)))
    return f(0) if x < f(-80) else series * _power_of_two(exponent)
