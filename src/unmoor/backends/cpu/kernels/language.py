"""Teaches Numba two types: a pointer, and a block of vector registers."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, overload, register_jitable, register_model

from unmoor.backends.cpu.target import Element, Target

TARGET = Target.detect()
LANES, PANEL, TILE_ROWS = TARGET.lanes, TARGET.panel, TARGET.tile_rows


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"

    __eq__, __hash__ = object.__eq__, object.__hash__


BFLOAT = _BFloat()
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
OPTIONS: Any = {"error_model": "numpy", "forceinline": True, "_nrt": False}

Block: TypeAlias = Any  # exists only in compiled code
Function = TypeVar("Function", bound=Callable[..., Any])


class PointerType(types.Type):
    def __init__(self, element: Element) -> None:
        self.element = element
        super().__init__(f"pointer_{element}")


class BlockType(types.Type):
    """`rows` by `columns` vectors. Arithmetic on blocks is unrolled, and broadcasts as NumPy's does."""

    def __init__(self, floating: bool, rows: int = 1, columns: int = 1) -> None:
        self.floating, self.rows, self.columns = floating, rows, columns
        self.vector = FLOATS if floating else INTS
        super().__init__(f"{'floats' if floating else 'ints'}_{rows}x{columns}")


register_model(PointerType)(lambda manager, kind: models.PrimitiveModel(manager, kind, I8.as_pointer()))
register_model(BlockType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, ir.ArrayType(kind.vector, kind.rows * kind.columns))
)


class Operand(NamedTuple):
    type: Any
    value: Any


class Emitter(ir.IRBuilder):  # type: ignore[misc]
    """An IR builder with the few shorthands that the primitives share."""

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        super().__init__()
        self.position_at_end(builder.block)
        self.context = context

    def invoke_named(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Calls an LLVM intrinsic or a function of the C library."""
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, kind, name), arguments)

    def scalar(self, operand: Operand, kind: Any = types.int64) -> ir.Value:
        return self.context.cast(self, operand.value, operand.type, kind)

    def splat(self, value: ir.Value) -> ir.Value:
        empty = ir.VectorType(value.type, LANES)(None)
        return self.shuffle_vector(self.insert_element(empty, value, I32(0)), empty, INTS(None))

    def vector(self, operand: Operand, row: int = 0, column: int = 0, floating: bool = True) -> ir.Value:
        """One vector of a block, or a scalar in every lane."""
        if isinstance(block := operand.type, BlockType):
            return self.extract_value(operand.value, row % block.rows * block.columns + column % block.columns)
        return self.splat(self.scalar(operand, types.float32 if floating else types.int32))

    def join(self, vectors: list[ir.Value]) -> ir.Value:
        block = ir.ArrayType(vectors[0].type, len(vectors))(None)
        for index, vector in enumerate(vectors):
            block = self.insert_value(block, vector, index)
        return block


def define(name: Any, returns: Callable[..., Any], emit: Callable[..., Any], *forms: tuple[Any, ...]) -> None:
    """Compiles calls of `name`, with operands of one of these forms, as `emit(emitter, *operands)`."""

    def resolve(_template: Any, kinds: Any, _keywords: Any) -> Any:
        fits = not forms or any(len(form) == len(kinds) and all(map(isinstance, kinds, form)) for form in forms)
        return signature(returns(*kinds), *kinds) if fits else None

    def lower(context: Any, builder: ir.IRBuilder, call: Any, values: Any) -> Any:
        result = emit(Emitter(context, builder), *map(Operand, call.args, values))
        builder.position_at_end(builder.block)
        return context.get_dummy_value() if result is None else result

    template = type("Template", (AbstractTemplate,), {"key": name, "generic": resolve, "prefer_literal": True})
    infer_global(name, types.Function(template))
    for form in forms or [(types.VarArg(types.Any),)]:
        lower_builtin(name, *form)(lower)


def primitive(returns: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes an emitting function callable from kernels. `returns` is a type, or maps the operands' types to one."""

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        define(emit, (lambda *_: returns) if isinstance(returns, types.Type) else returns, emit)
        return emit

    return register


def inline(function: Function) -> Function:
    """A function of kernel code, compiled for its arguments' types and inlined where it is called."""
    return register_jitable(no_cfunc_wrapper=True, **OPTIONS)(function)


def by_element(default: Function, **special: Function) -> Function:
    """One of several functions, picked while compiling by what its first argument points to."""

    def picked(*arguments: Any) -> Any:
        raise TypeError("Only kernels can call this.")

    overload(picked, jit_options=OPTIONS, strict=False)(lambda *kinds: special.get(kinds[0].element, default))
    return cast(Function, picked)
