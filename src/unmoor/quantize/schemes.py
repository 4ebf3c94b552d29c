"""Chooses each op's scheme. For `int4`, that is to spend a budget of bits where they remove the most error."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from unmoor.errors import UnmoorError
from unmoor.model.graph import Graph, Linear
from unmoor.model.quantization import Rounding, Scheme
from unmoor.quantize.layout import blocks, is_expert, rounded_ops, shape_of
from unmoor.quantize.settings import ALGORITHMS, Recipe

AWQ_GROUP = 128
# The squared error of each of int4's choices, measured against that of groups of 64.
GROUP_ERRORS = {128: 1.25, 64: 1.0, 32: 0.76}
INT8_ERROR = 0.01


class _Choice(NamedTuple):
    scheme: Scheme
    bits: float
    cost: float


def bits_of(scheme: Scheme, shape: tuple[int, ...], scale_bits: int, zero_points: bool) -> float:
    rows, columns = shape
    element = 4 if scheme.element == "int4" else 8
    return rows * (columns * element + math.ceil(columns / (scheme.group or columns)) * (scale_bits + 4 * zero_points))


def has_zero_points(recipe: Recipe, op: Linear, scheme: Scheme) -> bool:
    """Loaders take none for experts."""
    return recipe.algorithm == scheme.element == "int4" and not is_expert(op)


def choose_schemes(
    graph: Graph, recipe: Recipe, scale_bits: int, costs: Mapping[str, float] | None = None
) -> dict[Linear, Scheme]:
    """Static input scales are placeholders. Without `costs`, every weight is taken to be as sensitive as any other."""
    ops = [op for block in blocks(graph) for op, _ in rounded_ops(block)]
    experts = tuple(filter(is_expert, ops))  # transformers takes one scheme for all of a model's experts
    groups = [*((op,) for op in ops if not is_expert(op)), *([experts] if experts else [])]
    algorithm = ALGORITHMS[recipe.algorithm or ""]
    if algorithm.scales == "searched":
        return _allocate(graph, groups, recipe, scale_bits, costs)
    inputs = algorithm.inputs and Rounding(algorithm.inputs, None if algorithm.dynamic else 1.0)
    wanted = recipe.group or AWQ_GROUP
    sizes = range(wanted, 0, -32) if algorithm.scales == "group" else ()
    fitting = [size for size in sizes if wanted % size == 0]
    return {
        op: Scheme(algorithm.element, next(iter(_dividing(graph, group, fitting)), None), inputs=inputs)
        for group in groups
        for op in group
    }


def _dividing(graph: Graph, group: tuple[Linear, ...], sizes: list[int]) -> list[int]:
    return [size for size in sizes if all(shape_of(graph, op)[1] % size == 0 for op in group)]


def _ladder(graph: Graph, group: tuple[Linear, ...], recipe: Recipe, scale_bits: int, cost: float) -> list[_Choice]:
    """The choices for ops that share a scheme, from the smallest up."""

    def choice(scheme: Scheme, error: float) -> _Choice:
        bits = sum(
            bits_of(scheme, shape_of(graph, op), scale_bits, has_zero_points(recipe, op, scheme)) for op in group
        )
        return _Choice(scheme, bits, cost * error)

    errors = {recipe.group: 1.0} if recipe.group else GROUP_ERRORS
    fitting = [choice(Scheme("int4", size), errors[size]) for size in _dividing(graph, group, list(errors))]
    return [*fitting, choice(Scheme("int8"), INT8_ERROR)]


def _allocate(
    graph: Graph, groups: list[tuple[Linear, ...]], recipe: Recipe, scale_bits: int, costs: Mapping[str, float] | None
) -> dict[Linear, Scheme]:
    """Every op starts at its smallest choice. The steps up that buy the most for a bit are taken while they fit."""
    sizes = {op.names[0]: math.prod(shape_of(graph, op)) for group in groups for op in group}
    totals = [sum((costs or sizes)[op.names[0]] for op in group) for group in groups]
    ladders = [_ladder(graph, group, recipe, scale_bits, cost) for group, cost in zip(groups, totals, strict=True)]
    chosen, count = [ladder[0] for ladder in ladders], sum(sizes.values())
    least = sum(choice.bits for choice in chosen)
    if (spare := recipe.bits * count - least) < 0:
        raise UnmoorError(
            f"This model needs {math.ceil(100 * least / count) / 100} bits for each weight, with its scales and with 8 "
            f"bits in any matrix whose width no group divides. Raise --bits from {recipe.bits}."
        )
    steps = [
        ((high.cost - low.cost) / (high.bits - low.bits), index, low, high)
        for index, ladder in enumerate(ladders)
        for low, high in itertools.pairwise(ladder)
    ]
    for _, index, low, high in sorted(steps, key=lambda step: step[0]):
        if chosen[index] == low and high.bits - low.bits <= spare:
            chosen[index], spare = high, spare - (high.bits - low.bits)
    return {op: choice.scheme for group, choice in zip(groups, chosen, strict=True) for op in group}
