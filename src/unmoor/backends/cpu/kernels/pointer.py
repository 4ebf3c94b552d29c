"""Memory, as kernels see it. Loads widen elements to 32-bit lanes and stores narrow them again."""

import operator
from typing import Any, get_type_hints

from llvmlite import ir
from numba import types

from unmoor.backends.cpu.kernels.language import (
    BFLOAT,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    TARGET,
    BlockType,
    Emitter,
    Operand,
    PointerType,
    define,
    primitive,
)
from unmoor.backends.cpu.target import SIZES, Format

_STORED = {element: ir.IntType(8 * size) for element, size in SIZES.items()} | {"f32": F32, "f16": ir.HalfType()}
_SCALARS = {"f32": types.float32, "i32": types.int32, "i64": types.int64}
_FLOATING = ("f32", "f16", "bf16", "f8")
# Zen streams fastest into its first-level cache. Others can wait for few lines there, and so fetch into the second.
_LOCALITY = 3 if TARGET.cpu.startswith("znver") else 2


def _at(b: Emitter, pointer: Operand, index: ir.Value, kind: ir.Type = I8) -> ir.Value:
    address = b.gep(pointer.value, [b.mul(index, I64(SIZES[pointer.type.element]))])
    return b.bitcast(address, kind.as_pointer())


def _element(b: Emitter, pointer: Operand, index: Operand) -> ir.Value:
    return _at(b, pointer, b.scalar(index), _STORED[pointer.type.element])


def _set_item(b: Emitter, pointer: Operand, index: Operand, value: Operand) -> None:
    b.store(b.scalar(value, _SCALARS[pointer.type.element]), _element(b, pointer, index))


def _define_operators() -> None:
    indexed = [(PointerType, types.Integer)]
    for add in (operator.add, operator.iadd):
        define(add, lambda pointer, _: pointer, lambda b, pointer, n: _at(b, pointer, b.scalar(n)), *indexed)
    define(operator.getitem, lambda p, _: _SCALARS[p.element], lambda b, p, n: b.load(_element(b, p, n)), *indexed)
    define(operator.setitem, lambda *_: types.none, _set_item, (PointerType, types.Integer, types.Number))


_define_operators()


@primitive(lambda _, like: like if isinstance(like, PointerType) else PointerType(like.literal_value))
def cast(b: Emitter, source: Operand, _like: Operand) -> ir.Value:
    """A pointer or an address, as a pointer to the named element or to what another pointer points to."""
    return source.value if isinstance(source.type, PointerType) else b.inttoptr(b.scalar(source), I8.as_pointer())


@primitive(types.int64)
def address(b: Emitter, pointer: Operand) -> ir.Value:
    return b.ptrtoint(pointer.value, I64)


@primitive(types.int64)
def size_of(_b: Emitter, pointer: Operand) -> ir.Value:
    return I64(SIZES[pointer.type.element])


@primitive(types.boolean)
def holds(_b: Emitter, pointer: Operand, element: Operand) -> ir.Value:
    return ir.IntType(1)(pointer.type.element == element.type.literal_value)


@primitive(types.none)
def copy_element(b: Emitter, target: Operand, source: Operand) -> None:
    kind = _STORED[target.type.element]
    b.store(b.load(_at(b, source, I64(0), kind)), _at(b, target, I64(0), kind))


def _vector_at(b: Emitter, pointer: Operand, index: ir.Value) -> ir.Value:
    return _at(b, pointer, index, ir.VectorType(_STORED[pointer.type.element], LANES))


def _widen(b: Emitter, element: str, stored: ir.Value) -> ir.Value:
    match element:
        case "f16":
            return b.fpext(stored, FLOATS) if _CONVERTS_HALVES else _widen_half(b, stored)
        case "bf16":
            return b.bitcast(b.shl(b.zext(stored, INTS), _ints(16)), FLOATS)
        case "f8":  # its bits, moved into a float16's
            shorts = ir.VectorType(I16, LANES)
            bits = b.and_(b.shl(b.sext(stored, shorts), shorts([7] * LANES)), shorts([~0x4000] * LANES))
            return _widen(b, "f16", b.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)))
        case "u16":
            return b.zext(stored, INTS)
    return stored


def _narrow(b: Emitter, element: str, vector: ir.Value) -> ir.Value:
    stored = ir.VectorType(_STORED[element], LANES)
    match element:
        case "f16":
            return b.fptrunc(vector, stored) if _CONVERTS_HALVES else b.bitcast(_narrow_half(b, vector), stored)
        case "bf16" if TARGET.has("avx512bf16"):
            rounded = b.invoke_named("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFLOAT, LANES), vector)
            return b.bitcast(rounded, stored)
        case "bf16":
            return b.trunc(_round_off(b, b.bitcast(vector, INTS), 16), stored)
        case "f8":  # only for values that it holds exactly
            bits = b.zext(b.bitcast(_narrow(b, "f16", vector), ir.VectorType(I16, LANES)), INTS)
            return b.trunc(b.or_(b.lshr(bits, _ints(7)), b.and_(b.lshr(bits, _ints(8)), _ints(0x80))), stored)
        case "i8" | "u16":
            return b.trunc(b.fptosi(vector, INTS) if vector.type == FLOATS else vector, stored)
    return b.bitcast(vector, stored)


def _ints(value: int) -> ir.Value:
    return INTS([value] * LANES)


def _round_off(b: Emitter, bits: ir.Value, count: int) -> ir.Value:
    """Drops the low bits, rounding halves to even."""
    odd = b.and_(b.lshr(bits, _ints(count)), _ints(1))
    return b.lshr(b.add(b.add(bits, odd), _ints((1 << count - 1) - 1)), _ints(count))


# Without an instruction for it, LLVM would call a runtime library that may not be there. These cover finite values.
_CONVERTS_HALVES = TARGET.has("f16c") or TARGET.has("neon")


def _widen_half(b: Emitter, stored: ir.Value) -> ir.Value:
    bits = b.shl(b.sext(b.bitcast(stored, ir.VectorType(I16, LANES)), INTS), _ints(13))
    return b.fmul(b.bitcast(b.and_(bits, _ints(~0x70000000)), FLOATS), FLOATS([2.0**112] * LANES))


def _narrow_half(b: Emitter, vector: ir.Value) -> ir.Value:
    bits = b.bitcast(b.fmul(vector, FLOATS([2.0**-112] * LANES)), INTS)
    sign = b.and_(b.lshr(bits, _ints(16)), _ints(0x8000))
    return b.trunc(b.or_(sign, b.and_(_round_off(b, bits, 13), _ints(0x7FFF))), ir.VectorType(I16, LANES))


@primitive(
    lambda pointer, columns=None: BlockType(pointer.element in _FLOATING, 1, getattr(columns, "literal_value", 1))
)
def load(b: Emitter, pointer: Operand, columns: Operand | None = None) -> ir.Value:
    """One vector, or a constant number of consecutive ones."""
    places = [_vector_at(b, pointer, I64(LANES * i)) for i in range(columns.type.literal_value if columns else 1)]
    return b.join([_widen(b, pointer.type.element, b.load(place, align=1)) for place in places])


@primitive(types.none)
def store(b: Emitter, pointer: Operand, block: Operand, row_stride: Operand | None = None) -> None:
    stride = b.scalar(row_stride) if row_stride else I64(0)
    for row in range(block.type.rows):
        for column in range(block.type.columns):
            place = _vector_at(b, pointer, b.add(b.mul(stride, I64(row)), I64(LANES * column)))
            b.store(_narrow(b, pointer.type.element, b.vector(block, row, column)), place, align=1)


@primitive(types.int64)
def store_where(b: Emitter, pointer: Operand, floats: Operand, mask: Operand) -> ir.Value:
    """Stores the lanes that the mask picks, one after another, and returns how many there were."""
    lanes = b.icmp_signed("!=", b.vector(mask), INTS(None))
    b.invoke_named(f"llvm.masked.compressstore.v{LANES}f32", ir.VoidType(), b.vector(floats), pointer.value, lanes)
    return b.zext(b.ctpop(b.bitcast(lanes, ir.IntType(LANES))), I64)


def _tile(x: PointerType, w: PointerType, rows: types.IntegerLiteral) -> BlockType:
    return BlockType(x.element != "i8" or w.element.startswith("scaled"), rows.literal_value, 2)


@primitive(_tile)
def zero_sums(b: Emitter, x: Operand, w: Operand, rows: Operand) -> ir.Value:
    """A register tile of the kind of number that products of these inputs and weights add up in."""
    tile = _tile(x.type, w.type, rows.type)
    return b.join([tile.vector(None)] * tile.rows * tile.columns)


@primitive(lambda x, sums: BlockType(x.element == "f32", sums.rows, 1))
def splat_words(b: Emitter, x: Operand, sums: Operand) -> ir.Value:
    """For each row of the tile, its word of the chunk in every lane."""
    words = _at(b, x, I64(0), F32 if x.type.element == "f32" else I32)
    return b.join([b.splat(b.load(b.gep(words, [I64(LANES * row)]))) for row in range(sums.type.rows)])


@primitive(types.none)
def prefetch(b: Emitter, at: Operand) -> None:
    """Starts to bring the line at an address into the core's caches. Any address is safe."""
    pointer = b.inttoptr(b.scalar(at), I8.as_pointer())
    b.invoke_named("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(_LOCALITY), I32(1))


@primitive(types.none)
def claim(b: Emitter, pointer: Operand) -> None:
    """Starts to take a line that will be written from the cores that have read it. Any address is safe."""
    b.invoke_named("llvm.prefetch.p0", ir.VoidType(), pointer.value, I32(1), I32(3), I32(1))


def reader(record: type, form: Format | None = None) -> Any:
    """A primitive that reads a record from the slots that a pointer points to."""

    def kind_of(hint: Any) -> Any:
        if hint in (int, float):
            return types.int64 if hint is int else types.float64
        if element := getattr(hint, "__metadata__", [None])[0]:
            return PointerType(getattr(form, element, element))
        fields = get_type_hints(hint, include_extras=True).values()
        return types.BaseTuple.from_types([kind_of(field) for field in fields], hint)

    @primitive(kind_of(record))
    def read(b: Emitter, slots: Operand) -> ir.Value:
        return b.load(b.bitcast(slots.value, b.context.get_value_type(kind_of(record)).as_pointer()))

    return read
