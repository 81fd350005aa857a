"""The innermost loops of the matrix products. Each computes one tile `c`, whose sums stay in the vector registers.

`c` has as many rows as `a`, and at most TILE_ROWS. Every sum runs in order, so no result depends on the other rows.
Meanwhile each loop prefetches what later tiles will read, from the offset and with the stride in `prefetch`.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import BaseTuple
from numba.extending import intrinsic

from ..step import PAGE
from .simd import FLOAT, HAS_AVX512, INDEX, WORD, Matrix, call, joined, multiply_add

# A tile's sums fill three quarters of the vector registers.
TILE_ROWS = 6
TILE_LANES = 64 if HAS_AVX512 else 16
TILE_PAGES = TILE_LANES // PAGE
PAGES_AHEAD = 4  # from the page that is read to the one that is prefetched
UNROLL = 4  # iterations of `panel_product`'s loop that are emitted together
RUN_WORDS = 16  # of four bytes each, whose products `byte_product` sums in 16 bits

_REGISTER_LANES = 16 if HAS_AVX512 else 8
_MULTIPLY_BYTES = "llvm.x86.avx512.pmaddubs.w.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
_MULTIPLY_HALVES = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"


@intrinsic
def panel_product(typing: Any, c: Any, a: Any, panel: Any, bias: Any, prefetch: Any) -> Any:
    """c[rows, TILE_LANES] = bias + a[rows, depth] @ panel[depth, TILE_LANES], where UNROLL divides the depth.

    A uint32 panel holds bfloat16 values: lane i in the low half of word i, lane i + TILE_LANES / 2 in the high half.
    """
    is_bfloat16 = panel.dtype == types.uint32

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        c, a, panel, bias, prefetch = _unpack(context, builder, signature, arguments)
        rows, depth = _shape(context, builder, signature, arguments, 1)
        panel = panel.part(0, TILE_LANES // 2 if is_bfloat16 else TILE_LANES)
        for sums in _tiles(builder, rows, lambda _: bias.load(0, TILE_LANES), c.store):
            with cgutils.for_range(builder, builder.sdiv(depth, INDEX(UNROLL))) as loop:
                panel.part(*prefetch).prefetch(loop.index, TILE_LANES // 2)
                for offset in range(UNROLL):
                    at = builder.add(builder.mul(loop.index, INDEX(UNROLL)), INDEX(offset))
                    weights = _load_bfloat16(builder, panel, at) if is_bfloat16 else panel.load(at, TILE_LANES)
                    _accumulate(builder, sums, a, at, weights)

    return types.void(c, a, panel, bias, prefetch), generate


@intrinsic
def keys_product(typing: Any, c: Any, a: Any, pages: Any, prefetch: Any) -> Any:
    """c[rows, TILE_LANES] = a[rows, depth] @ the first TILE_PAGES pages side by side, each [depth, PAGE].

    `pages` holds their addresses.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        c, a, pages, prefetch = _unpack(context, builder, signature, arguments)
        rows, depth = _shape(context, builder, signature, arguments, 1)
        keys = [_page(pages, page, 0, PAGE) for page in range(TILE_PAGES)]
        later = [_page(pages, page + PAGES_AHEAD, *prefetch) for page in range(TILE_PAGES)]
        for sums in _tiles(builder, rows, lambda _: ir.VectorType(FLOAT, TILE_LANES)(None), c.store):
            with cgutils.for_range(builder, depth) as loop:
                for page in later:
                    page.prefetch(loop.index, PAGE)
                _accumulate(builder, sums, a, loop.index, joined(builder, [key.load(loop.index, PAGE) for key in keys]))

    return types.void(c, a, pages, prefetch), generate


@intrinsic(prefer_literal=True)
def values_product(typing: Any, c: Any, a: Any, pages: Any, columns: Any, prefetch: Any, lanes: Any) -> Any:
    """c[rows, lanes] += a[rows, depth] @ the first `depth` rows of the pages, which stand one below the other.

    `columns` is the offset of those lanes in a page, and the distance between its rows. `lanes` must be a constant.
    """
    width = lanes.literal_value

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        c, a, pages, columns, prefetch, _ = _unpack(context, builder, signature, arguments)
        rows, depth = _shape(context, builder, signature, arguments, 1)
        for sums in _tiles(builder, rows, lambda row: c.load(row, width), c.store):
            with cgutils.for_range_slice(builder, INDEX(0), depth, INDEX(PAGE)) as (first, page):
                values = _page(pages, page, *columns)
                later = _page(pages, builder.add(page, INDEX(PAGES_AHEAD)), *prefetch)
                filled = call(builder, "llvm.smin.i64", INDEX, builder.sub(depth, first), INDEX(PAGE))
                with cgutils.for_range(builder, filled) as loop:
                    later.prefetch(loop.index, width)
                    _accumulate(builder, sums, a, builder.add(first, loop.index), values.load(loop.index, width))

    return types.void(c, a, pages, columns, prefetch, lanes), generate


@intrinsic
def byte_product(typing: Any, c: Any, a: Any, starts: Any, panel: Any, scales: Any, prefetch: Any) -> Any:
    """The product of signed bytes a[rows, words] and unsigned ones panel[words, TILE_LANES], four to a word. x86 only.

    Each half of a word has a sum of its own. For each run of RUN_WORDS, that begins at the same half of
    starts[rows, runs], wraps around in 16 bits, and is then added to `c`. So it needs half the instructions of
    float32. At last, `c` is multiplied by both of `scales`: those of its rows, and those of its lanes.
    """
    words = ir.VectorType(WORD, _REGISTER_LANES)
    halves = ir.VectorType(ir.IntType(16), 2 * _REGISTER_LANES)
    bytes_ = ir.VectorType(ir.IntType(8), 4 * _REGISTER_LANES)
    columns = range(0, TILE_LANES, _REGISTER_LANES)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        c, a, starts, panel, (row_scales, lane_scales), prefetch = _unpack(context, builder, signature, arguments)
        rows, runs = _shape(context, builder, signature, arguments, 2)

        def spread(matrix: Matrix, row: int, column: Any, kind: Any) -> Any:
            return builder.bitcast(matrix.broadcast(row, column, _REGISTER_LANES, WORD), kind)

        def add_words(short_sums: list[list[Any]], at: Any) -> None:
            panel.part(*prefetch).prefetch(at, TILE_LANES // 2)
            weights = [builder.load(panel.part(0, TILE_LANES).address(at, lane, bytes_), align=4) for lane in columns]
            for row, own in enumerate(short_sums):
                inputs = spread(a, row, at, bytes_)
                for total, weight in zip(own, weights, strict=True):
                    _add(builder, total, call(builder, _MULTIPLY_BYTES, halves, weight, inputs))

        def store(row: int, total: Any) -> None:
            scale = builder.fmul(row_scales.broadcast(0, row, TILE_LANES), lane_scales.load(0, TILE_LANES))
            c.store(row, builder.fmul(builder.sitofp(total, scale.type), scale))

        for sums in _tiles(builder, rows, lambda _: ir.VectorType(WORD, TILE_LANES)(None), store):
            with cgutils.for_range(builder, runs) as run:
                short_sums = [
                    [cgutils.alloca_once_value(builder, spread(starts, row, run.index, halves)) for _ in columns]
                    for row in range(len(sums))
                ]
                with cgutils.for_range(builder, INDEX(RUN_WORDS)) as word:
                    add_words(short_sums, builder.add(builder.mul(run.index, INDEX(RUN_WORDS)), word.index))
                for total, own in zip(sums, short_sums, strict=True):
                    widened = [call(builder, _MULTIPLY_HALVES, words, builder.load(short), halves(1)) for short in own]
                    _add(builder, total, joined(builder, widened))

    return types.void(c, a, starts, panel, scales, prefetch), generate


def _unpack(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """An intrinsic's arguments, with each array as a `Matrix` and each tuple as a list."""

    def unpack(kind: Any, value: Any) -> Any:
        if isinstance(kind, BaseTuple):
            return list(map(unpack, kind.types, cgutils.unpack_tuple(builder, value)))
        if not isinstance(kind, types.Array):
            return value
        array = context.make_array(kind)(context, builder, value)
        stride = builder.ashr(builder.extract_value(array.strides, 0), INDEX(2))
        return Matrix(builder, builder.bitcast(array.data, FLOAT.as_pointer()), stride)

    return list(map(unpack, signature.args, arguments))


def _shape(context: Any, builder: Any, signature: Any, arguments: Any, at: int) -> list[Any]:
    return cgutils.unpack_tuple(builder, context.make_array(signature.args[at])(context, builder, arguments[at]).shape)


def _page(addresses: Matrix, index: Any, start: Any, stride: Any) -> Matrix:
    builder = addresses.builder
    return Matrix(builder, builder.load(addresses.address(index, 0, FLOAT.as_pointer())), 0).part(start, stride)


def _tiles(
    builder: Any, rows: Any, start: Callable[[int], Any], store: Callable[[int, Any], None]
) -> Iterator[list[Any]]:
    """Emit one branch for each height of tile. Its sums are yielded, so that the caller can emit the loop."""
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for height in range(1, TILE_ROWS + 1):
        block = builder.append_basic_block()
        switch.add_case(INDEX(height), block)
        builder.position_at_end(block)
        sums = [cgutils.alloca_once_value(builder, start(row)) for row in range(height)]
        yield sums
        for row, total in enumerate(sums):
            store(row, builder.load(total))
        builder.branch(done)
    builder.position_at_end(done)


def _accumulate(builder: Any, sums: list[Any], a: Matrix, column: Any, vector: Any) -> None:
    for row, total in enumerate(sums):
        factor = a.broadcast(row, column, vector.type.count)
        builder.store(multiply_add(builder, factor, vector, builder.load(total)), total)


def _add(builder: Any, total: Any, integers: Any) -> None:
    builder.store(builder.add(builder.load(total), integers), total)


def _load_bfloat16(builder: Any, panel: Matrix, row: Any) -> Any:
    packed = panel.load(row, TILE_LANES // 2, WORD)
    low = builder.shl(packed, packed.type(16))
    high = builder.and_(packed, packed.type(-1 << 16))
    return builder.bitcast(joined(builder, [low, high]), ir.VectorType(FLOAT, TILE_LANES))
