"""Arithmetic on blocks. Only the dot products differ from one instruction set to the next."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from unmoor.backends.cpu.kernels.language import (
    BFLOAT,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    INTS,
    LANES,
    TARGET,
    BlockType,
    Emitter,
    Operand,
    define,
    primitive,
)

BYTES, SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
Emit = Callable[..., Any]

ROUNDER = 1.5 * 2**23  # so large that adding it rounds any fraction away
BYTE_OFFSET = TARGET.byte_offset


def _broadcast(emit: Emit, floating: bool | None = None) -> tuple[Callable[..., BlockType], Emit]:
    """Lifts a function of vectors to blocks and scalars. Unless told, the result holds floats if any operand does."""

    def has_floats(kinds: Any) -> bool:
        return any(isinstance(kind, types.Float) or getattr(kind, "floating", False) for kind in kinds)

    def returns(*kinds: Any) -> BlockType:
        rows, columns = (max(getattr(kind, axis, 1) for kind in kinds) for axis in ("rows", "columns"))
        return BlockType(has_floats(kinds) if floating is None else floating, rows, columns)

    def emit_block(b: Emitter, *operands: Operand) -> ir.Value:
        kinds = [operand.type for operand in operands]
        shape = returns(*kinds)
        places = [(row, column) for row in range(shape.rows) for column in range(shape.columns)]
        return b.join([emit(b, *(b.vector(x, *place, has_floats(kinds)) for x in operands)) for place in places])

    return returns, emit_block


def lanewise(floating: bool | None = None) -> Callable[[Emit], Emit]:
    def register(emit: Emit) -> Emit:
        define(emit, *_broadcast(emit, floating))
        return emit

    return register


def _compare(symbol: str) -> Emit:
    return lambda b, x, y: b.sext((b.fcmp_ordered if x.type == FLOATS else b.icmp_signed)(symbol, x, y), INTS)


def _arithmetic(on_floats: str, on_ints: str) -> Emit:
    return lambda b, x, y: getattr(b, on_floats if x.type == FLOATS else on_ints)(x, y)


def _define_operators() -> None:
    forms = (BlockType, BlockType), (BlockType, types.Number), (types.Number, BlockType)
    forms += (BlockType, types.IntegerLiteral), (types.IntegerLiteral, BlockType)  # type: ignore[assignment]
    arithmetic = {"add": "fadd add", "sub": "fsub sub", "mul": "fmul mul", "truediv": "fdiv sdiv"}
    bitwise = {"and": "and_ and_", "or": "or_ or_", "xor": "xor xor", "lshift": "shl shl", "rshift": "lshr lshr"}
    for name, instructions in (arithmetic | bitwise).items():
        for spelling in (f"__{name}__", f"__i{name}__"):
            define(getattr(operator, spelling), *_broadcast(_arithmetic(*instructions.split())), *forms)
    for name, symbol in {"lt": "<", "le": "<=", "eq": "==", "ge": ">=", "gt": ">"}.items():
        define(getattr(operator, name), *_broadcast(_compare(symbol), floating=False), *forms)


_define_operators()


@lanewise()
def splat(_b: Emitter, x: ir.Value) -> ir.Value:
    return x


@lanewise()
def fma(b: Emitter, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    """`x * y + z`, fused everywhere or nowhere, so that a sum does not depend on the tile that it is in."""
    if TARGET.has("fma") or TARGET.has("neon"):
        return b.invoke_named(f"llvm.fma.v{LANES}f32", FLOATS, x, y, z)
    return b.fadd(b.fmul(x, y), z)


@lanewise()
def maximum(b: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """Gives `y` if either is NaN."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@lanewise()
def minimum(b: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered("<", x, y), x, y)


@lanewise()
def magnitude(b: Emitter, x: ir.Value) -> ir.Value:
    return b.invoke_named(f"llvm.fabs.v{LANES}f32", FLOATS, x)


@lanewise()
def square_root(b: Emitter, x: ir.Value) -> ir.Value:
    return b.invoke_named(f"llvm.sqrt.v{LANES}f32", FLOATS, x)


@lanewise()
def nearest(b: Emitter, x: ir.Value) -> ir.Value:
    """Rounds to a whole number, halves to even. For |x| < 2^22."""
    large = FLOATS([ROUNDER] * LANES)
    return b.fsub(b.fadd(x, large), large)


@lanewise()
def where(b: Emitter, mask: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.icmp_signed("!=", mask, INTS(None)), x, y)


@lanewise(floating=True)
def to_float(b: Emitter, x: ir.Value) -> ir.Value:
    return b.sitofp(x, FLOATS) if x.type == INTS else x


@lanewise(floating=False)
def to_int(b: Emitter, x: ir.Value) -> ir.Value:
    return b.fptosi(x, INTS)


@lanewise(floating=True)
def from_bits(b: Emitter, x: ir.Value) -> ir.Value:
    return b.bitcast(x, FLOATS)


@lanewise(floating=False)
def to_bits(b: Emitter, x: ir.Value) -> ir.Value:
    return b.bitcast(x, INTS)


@lanewise()
def multiply_halves(b: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """Multiplies the 16-bit halves of each lane."""
    return b.bitcast(b.mul(b.bitcast(x, SHORTS), b.bitcast(y, SHORTS)), INTS)


@lanewise()
def dot(b: Emitter, sums: ir.Value, w: ir.Value, x: ir.Value) -> ir.Value:
    """Adds to each lane the dot product of a word of `w` and one of `x`: a float, two bfloat16s or four bytes."""
    if w.type == FLOATS:
        return fma(b, w, x, sums)
    if sums.type == FLOATS:
        pairs = ir.VectorType(BFLOAT, 2 * LANES)
        return b.invoke_named(
            "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, b.bitcast(w, pairs), b.bitcast(x, pairs)
        )
    return _dot_bytes(b, sums, b.bitcast(w, BYTES), b.bitcast(x, BYTES))


def _dot_bytes(b: Emitter, sums: ir.Value, w: ir.Value, x: ir.Value) -> ir.Value:
    match TARGET.byte_dot:
        case "vnni":
            return b.invoke_named(f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums, w, x)
        case "arm":
            return b.invoke_named("llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, sums, w, x)
        case "avx2":
            # With the sign moved onto the input, products stay within 128 * 127, and a pair fits in 16 bits.
            def flip(value: ir.Value) -> ir.Value:
                if LANES == 8:
                    return b.invoke_named("llvm.x86.avx2.psign.b", BYTES, value, w)
                return b.select(b.icmp_signed("<", w, BYTES(None)), b.sub(BYTES(None), value), value)

            bytes_, shorts = ("avx2.pmadd.ub.sw", "avx2.pmadd.wd") if LANES == 8 else _AVX512_MULTIPLY_ADDS
            pairs = b.invoke_named(f"llvm.x86.{bytes_}", SHORTS, flip(w), flip(x))
            return b.add(sums, b.invoke_named(f"llvm.x86.{shorts}", INTS, pairs, SHORTS([1] * 2 * LANES)))

    def split(value: ir.Value, halves: ir.VectorType) -> tuple[ir.Value, ir.Value]:
        value, half = b.bitcast(value, halves), halves([halves.element.width // 2] * halves.count)
        return b.ashr(b.shl(value, half), half), b.ashr(value, half)

    pairs = b.add(*map(b.mul, split(w, SHORTS), split(x, SHORTS)))
    return b.add(sums, b.add(*split(pairs, INTS)))


_AVX512_MULTIPLY_ADDS = "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"


def _swap(b: Emitter, x: ir.Value, distance: int) -> ir.Value:
    return b.shuffle_vector(x, x, INTS([lane ^ distance for lane in range(LANES)]))


def _reduce(b: Emitter, x: Operand, combine: Emit) -> ir.Value:
    vector = functools.reduce(functools.partial(combine, b), (b.vector(x, 0, i) for i in range(x.type.columns)))
    for level in reversed(range(LANES.bit_length() - 1)):
        vector = combine(b, vector, _swap(b, vector, 1 << level))
    return b.extract_element(vector, I32(0))


@primitive(types.float32)
def total(b: Emitter, x: Operand) -> ir.Value:
    return _reduce(b, x, Emitter.fadd)


@primitive(types.float32)
def largest(b: Emitter, x: Operand) -> ir.Value:
    return _reduce(b, x, maximum)


@primitive(types.boolean)
def any_lane(b: Emitter, mask: Operand) -> ir.Value:
    lanes = b.bitcast(b.icmp_signed("!=", b.vector(mask), INTS(None)), ir.IntType(LANES))
    return b.icmp_unsigned("!=", lanes, lanes.type(0))


@primitive(lambda _, columns: BlockType(True, 1, columns.literal_value))
def filled(b: Emitter, value: Operand, columns: Operand) -> ir.Value:
    return b.join([b.vector(value)] * columns.type.literal_value)


@primitive(BlockType(floating=False))
def lane_numbers(b: Emitter) -> ir.Value:
    return b.join([INTS(list(range(LANES)))])


@primitive(lambda block, _: BlockType(block.floating))
def column(b: Emitter, block: Operand, index: Operand) -> ir.Value:
    return b.join([b.vector(block, 0, index.type.literal_value)])


@primitive(BlockType(floating=False, columns=2))
def spread_bytes(b: Emitter, x: Operand, byte: Operand, step: Operand) -> ir.Value:
    """Two vectors, one for each half of `x`'s lanes: that byte of the half, at every `step`th place among zeros."""
    source, zero = b.bitcast(b.vector(x), BYTES), BYTES.count
    first, stride = byte.type.literal_value, step.type.literal_value
    orders = [[zero if i % stride else i // 4 * 4 + half + first for i in range(zero)] for half in (0, 2)]
    spread = [b.shuffle_vector(source, BYTES(None), ir.VectorType(I32, zero)(order)) for order in orders]
    return b.join([b.bitcast(vector, INTS) for vector in spread])


@primitive(lambda block: block)
def hadamard(b: Emitter, block: Operand) -> ir.Value:
    """The Walsh-Hadamard transform of a row of vectors, not normalized."""
    vectors = [b.vector(block, 0, index) for index in range(block.type.columns)]
    for distance in (1 << level for level in range(LANES.bit_length() - 1)):
        signs = FLOATS([F32(-1 if lane & distance else 1) for lane in range(LANES)])
        vectors = [fma(b, x, signs, _swap(b, x, distance)) for x in vectors]
    for distance in (1 << level for level in range(len(vectors).bit_length() - 1)):
        vectors = [(b.fsub if i & distance else b.fadd)(vectors[i ^ distance], x) for i, x in enumerate(vectors)]
    return b.join(vectors)
