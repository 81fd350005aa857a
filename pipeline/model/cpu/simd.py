"""Vector building blocks for the numba kernels, written as LLVM IR so that they suit any processor."""

import math
from functools import reduce
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, codegen, types
from numba.extending import intrinsic

from ...compiling import kernel

# The CPU features that numba compiles for. Its cache is keyed by them too.
_FEATURES = codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_VNNI = "+avx512vnni" in _FEATURES

# These flags don't assume that no NaN occurs, because a NaN must reach the logits, where it is noticed.
FAST_MATH = {"contract", "reassoc", "nsz", "arcp"}

FLOAT = ir.FloatType()
WORD = ir.IntType(32)
INDEX = ir.IntType(64)
LINE_LANES = 16  # 32-bit values in a cache line

# The closest polynomial of degree five to e**x between -ln(2) / 2 and ln(2) / 2, from the highest power down.
_EXP_SERIES = (0.00828929059, 0.0418978221, 0.166676521, 0.499991506, 0.999999702, 1.0)


def aligned_zeros(size: tuple[int, ...], dtype: type) -> np.ndarray:
    """An array that starts on a cache line, and takes no memory until it is written."""
    memory = np.zeros(math.prod(size) * np.dtype(dtype).itemsize + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start - 64].view(dtype).reshape(size)


class Matrix(NamedTuple):
    """Emits loads and stores for a matrix of 32-bit values. Rows and columns are integers, or LLVM values."""

    builder: Any
    data: Any  # a pointer to floats
    stride: Any  # values from one row to the next

    def address(self, row: Any, column: Any, kind: Any) -> Any:
        builder = self.builder
        row, column, stride = (INDEX(at) if isinstance(at, int) else at for at in (row, column, self.stride))
        first = builder.gep(self.data, [builder.mul(row, stride)])
        return builder.bitcast(builder.gep(first, [column]), kind.as_pointer())

    def part(self, column: Any, stride: Any) -> "Matrix":
        """The matrix that begins at that column of the first row, and has another stride."""
        return Matrix(self.builder, self.address(0, column, FLOAT), stride)

    def load(self, row: Any, lanes: int, kind: Any = FLOAT) -> Any:
        return self.builder.load(self.address(row, 0, ir.VectorType(kind, lanes)), align=4)

    def store(self, row: Any, vector: Any) -> None:
        self.builder.store(vector, self.address(row, 0, vector.type), align=4)

    def broadcast(self, row: Any, column: Any, lanes: int, kind: Any = FLOAT) -> Any:
        return _spread(self.builder, self.builder.load(self.address(row, column, kind)), lanes)

    def prefetch(self, row: Any, lanes: int) -> None:
        byte = ir.IntType(8)
        read, l2_cache, data = WORD(0), WORD(2), WORD(1)
        for lane in range(0, lanes, LINE_LANES):
            call(self.builder, "llvm.prefetch.p0", ir.VoidType(), self.address(row, lane, byte), read, l2_cache, data)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    lanes = f"v{left.type.count}" if isinstance(left.type, ir.VectorType) else ""
    return call(builder, f"llvm.fmuladd.{lanes}f32", left.type, left, right, addend)


def joined(builder: Any, vectors: list[Any]) -> Any:
    """One vector from a number of them that is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    left, right = joined(builder, vectors[:half]), joined(builder, vectors[half:])
    lanes = 2 * left.type.count
    return builder.shuffle_vector(left, right, ir.VectorType(WORD, lanes)(list(range(lanes))))


def _spread(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, WORD(0))
    return builder.shuffle_vector(first, first, ir.VectorType(WORD, lanes)(None))


def _lanes_of(builder: Any, vector: Any) -> list[Any]:
    return [builder.extract_element(vector, WORD(lane)) for lane in range(vector.type.count)]


def _exp(builder: Any, x: Any) -> Any:
    """e**x = 2**n * e**r, for one value or a vector, and 0 below -80. `x` must be at most 80."""
    floats = x.type
    words = ir.VectorType(WORD, floats.count) if isinstance(floats, ir.VectorType) else WORD
    rounder = floats(1.5 * 2**23 + 127)  # adding it rounds n, and leaves the exponent of 2**n in the lowest bits
    rounded = multiply_add(builder, x, floats(1 / math.log(2)), rounder)
    power = builder.bitcast(builder.shl(builder.bitcast(rounded, words), words(23)), floats)
    n = builder.fsub(rounded, rounder)
    # ln 2 is split into two parts, the first exact in a few bits, to keep the remainder precise.
    r = multiply_add(builder, n, floats(2.1219444005469057e-4), multiply_add(builder, n, floats(-0.693359375), x))
    series = reduce(lambda total, term: multiply_add(builder, total, r, term), map(floats, _EXP_SERIES))
    return builder.select(builder.fcmp_ordered("<", x, floats(-80.0)), floats(0.0), builder.fmul(series, power))


@intrinsic
def _bounded_exp(typing: Any, x: Any) -> Any:
    return types.float32(types.float32), lambda context, builder, signature, arguments: _exp(builder, arguments[0])


@kernel(fastmath={"contract"})  # a caller's other flags would undo the rounding
def exp(x: np.float32) -> np.float32:
    """e**x to float32's precision, and 0 below -80. Unlike libm's, it vectorises."""
    return _bounded_exp(np.float32(80) if x > np.float32(80) else x)


@intrinsic
def exponentiate(typing: Any, scores: Any) -> Any:
    """Turn whole cache lines of scores into softmax's numerators, and return their sum. Not for FAST_MATH kernels.

    It sums down each lane first, so that lines of masked scores change no rounding.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def greater(left: Any, right: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", left, right), left, right)

        array = context.make_array(scores)(context, builder, arguments[0])
        lines = Matrix(builder, array.data, LINE_LANES)
        count = builder.sdiv(array.nitems, INDEX(LINE_LANES))
        tops = cgutils.alloca_once_value(builder, lines.load(0, LINE_LANES))
        with cgutils.for_range(builder, count) as loop:
            builder.store(greater(builder.load(tops), lines.load(loop.index, LINE_LANES)), tops)
        top = _spread(builder, reduce(greater, _lanes_of(builder, builder.load(tops))), LINE_LANES)

        sums = cgutils.alloca_once_value(builder, top.type(None))
        with cgutils.for_range(builder, count) as loop:
            numerators = _exp(builder, builder.fsub(lines.load(loop.index, LINE_LANES), top))
            lines.store(loop.index, numerators)
            builder.store(builder.fadd(builder.load(sums), numerators), sums)
        return reduce(builder.fadd, _lanes_of(builder, builder.load(sums)))

    return types.float32(scores), generate


@intrinsic
def fused_multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    signature = types.float32(types.float32, types.float32, types.float32)
    return signature, lambda context, builder, signature, arguments: multiply_add(builder, *arguments)


@intrinsic
def larger(typing: Any, left: Any, right: Any) -> Any:
    """The larger of two float32 values, in a form that LLVM vectorises across a loop."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function = builder.module.declare_intrinsic("llvm.maxnum", [FLOAT], ir.FunctionType(FLOAT, [FLOAT] * 2))
        return builder.call(function, arguments, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), generate
