"""Finding the architecture of transformers that computes what a model computes."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, fields, replace

from unmoor.checkpoint.huggingface.families import FAMILIES
from unmoor.checkpoint.huggingface.family import Family, Fields
from unmoor.checkpoint.huggingface.layout import role_of, slots
from unmoor.checkpoint.huggingface.rewrites import REWRITES, zeros
from unmoor.errors import CheckpointError
from unmoor.model.spec import Spec
from unmoor.model.weights import Weights


@dataclass(frozen=True)
class Match:
    """A model in the terms of one family. With no differences and no stray biases, the two are the same function."""

    family: Family
    config: Fields
    spec: Spec
    weights: Weights
    changes: list[str]  # to the weights
    differences: list[str]  # in the Spec
    stray_biases: list[str]  # kinds of layer whose biases the family has no place for


def find_match(
    spec: Spec,
    weights: Weights,
    token_ids: Fields,
    tokenizer_json: bytes,
    families: Collection[Family] = FAMILIES.values(),
    library: str = "transformers",
) -> Match:
    """Of the equal architectures, the one that needs the fewest changes."""
    matches = []
    for family in families:
        with suppress(CheckpointError):  # the family has no valid config for these sizes
            matches.append(_match(family, _plain(spec), weights, token_ids))

    def distance(match: Match) -> tuple[int, ...]:
        renamed = match.family.model_type != spec.family.lower()
        retokenized = not match.family.keeps_tokenizer(tokenizer_json)
        return len(match.differences), len(match.stray_biases), retokenized, len(match.changes), renamed

    if not matches:
        raise CheckpointError(
            f"Unmoor knows no equal architecture in {library}. It can still run and serve this model."
        )
    best = min(matches, key=distance)
    if best.differences or best.stray_biases:
        biases = f"it has no place for the biases of this model's {', '.join(best.stray_biases)} layers"
        raise CheckpointError(
            f"Unmoor knows no equal architecture in {library}. The nearest is {best.family.architecture}, "
            f"but {'; '.join(best.differences) or biases}. Unmoor can still run and serve it."
        )
    return best


def _match(family: Family, spec: Spec, weights: Weights, token_ids: Fields) -> Match:
    def written(spec: Spec) -> tuple[Fields, Spec]:
        config = family.write(spec, token_ids)
        read_back = replace(family.read(config), family=spec.family, cache_scales=spec.cache_scales)
        return config, _plain(replace(read_back, head="none") if spec.head == "none" else read_back)

    changes, (_, target) = [], written(spec)
    for change, rewrite in REWRITES.items():
        if rewritten := rewrite(spec, weights, target):
            spec, weights = rewritten
            changes.append(change)
    config, target = written(spec)
    differences = [
        f"this model's {field.name} is {ours}, and that one's would be {theirs}"
        for field in fields(Spec)
        if (ours := getattr(spec, field.name)) != (theirs := getattr(target, field.name))
    ]
    if differences:
        return Match(family, config, spec, weights, changes, differences, [])

    biased = {role_of(name) for name in weights if name.endswith(".bias")}
    config |= {flag: not biased.isdisjoint(roles) for flag, roles in family.biases.items() if flag}
    needed = {name: shape for slot in slots(family, spec, config).values() for name, shape in slot.parts.items()}
    stray = sorted({role_of(name) for name in weights if name not in needed and not name.endswith(".smoothing")})
    dtype = weights["tokens.weight"].dtype
    if added := {name: zeros(shape, dtype) for name, shape in needed.items() if name not in weights}:
        changes.append("zero biases added")
    return Match(family, config, spec, {**weights, **added}, changes, [], stray)


def _plain(spec: Spec) -> Spec:
    """One spelling for settings that make no difference."""
    windows = tuple(window if window and window < spec.context_length else None for window in spec.windows)
    usual_scale = math.isclose(spec.attention_scale or 0, spec.head_size**-0.5)
    return replace(
        spec,
        windows=windows if any(windows) else (),
        attention_scale=None if usual_scale else spec.attention_scale,
        shared_norm=spec.shared_norm and spec.block == "parallel",
        head_activation=spec.head_activation if spec.head == "masked_lm" else "gelu",
    )
