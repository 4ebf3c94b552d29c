"""Where a layer's inputs can be scaled at no cost, because the op that makes them can absorb the factors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from unmoor.model.graph import HIDDEN, Activate, Attention, Linear, Norm, Op
from unmoor.model.spec import Spec
from unmoor.quantize.layout import inputs_of
from unmoor.quantize.rounding import Rounded
from unmoor.quantize.runner import Runner


@dataclass(frozen=True)
class Fold:
    """The norm or linear layer whose outputs become an op's inputs."""

    name: str
    is_norm: bool = False
    is_values: bool = False  # each output then feeds every head that shares it

    def pool(self, per_input: Tensor, spec: Spec) -> Tensor:
        """The largest of a statistic over the inputs that must share a factor, for each of them."""
        if not self.is_values:
            return per_input
        heads = per_input.view(spec.kv_heads, -1, spec.head_size)
        return heads.amax(1, keepdim=True).expand_as(heads).flatten()

    def per_output(self, factors: Tensor, spec: Spec) -> Tensor:
        return factors.view(spec.kv_heads, -1, spec.head_size)[:, 0].flatten() if self.is_values else factors


def find_fold(block: Sequence[Op], index: int) -> Fold | None:
    op, before = block[index], block[:index]
    assert isinstance(op, Linear)
    made = [place for place, other in enumerate(before) if other.out == op.x]
    if not made or op.x == HIDDEN:
        return None
    match maker := block[made[-1]]:
        case Norm():
            overwritten = [place for place in range(index, len(block)) if block[place].out == op.x]
            readers = [o for o in block[made[-1] + 1 : min(overwritten, default=None)] if op.x in inputs_of(o)]
            uses = [other for other in block if isinstance(other, Norm) and other.name == maker.name]
            return Fold(maker.name, is_norm=True) if len(readers) == len(uses) == 1 else None
        case Attention() | Activate(gated=True):
            source = block[made[-1] - 1]
            assert isinstance(source, Linear)
            return Fold(source.names[-1], is_values=isinstance(maker, Attention))
    return None


def apply_fold(
    fold: Fold, factors: Tensor, runner: Runner, layers: dict[str, Rounded], vectors: dict[str, Tensor]
) -> None:
    """Divides the maker's outputs by the factors. A linear maker is among `layers` already."""
    factors = fold.per_output(factors, runner.graph.spec)
    if (bias := f"{fold.name}.bias") in runner.graph.weights:
        vectors[bias] = runner.read(bias) / factors
    if fold.is_norm:
        offset = float(runner.graph.spec.norm_plus_one)
        vectors[f"{fold.name}.weight"] = (runner.read(f"{fold.name}.weight").float() + offset) / factors - offset
    else:
        layers[fold.name] = replace(layers[fold.name], scales=layers[fold.name].scales / factors[:, None])


def storable_factors(fold: Fold, factors: Tensor, runner: Runner, dtype: torch.dtype) -> Tensor:
    """The nearest factors that leave a norm's weights exact in `dtype`. Under `1 + weight`, rounding can be coarse."""
    if not fold.is_norm:
        return factors
    offset = float(runner.graph.spec.norm_plus_one)
    gains = runner.read(f"{fold.name}.weight").float() + offset
    stored = (gains / factors - offset).to(dtype).float() + offset
    return torch.where(stored * gains > 0, gains / stored, 1)
