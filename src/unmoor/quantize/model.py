"""Quantizes a whole graph into a workspace, and presents the result as lazily read weights."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import ml_dtypes
import numpy as np
import torch

from unmoor.backends.torch.grids import SMALLEST_SCALE
from unmoor.model.compact_head import rounded_head
from unmoor.model.graph import HIDDEN, Graph
from unmoor.model.quantization import Quantized, Scheme
from unmoor.model.spec import Spec
from unmoor.model.weights import QuantizedTensor, Tensor
from unmoor.quantize.calibration import BlockQuantizer, Job, Pair, Result
from unmoor.quantize.folds import find_fold
from unmoor.quantize.layout import blocks, rounded_ops
from unmoor.quantize.progress import tracked
from unmoor.quantize.runner import Batch, Runner
from unmoor.quantize.samples import Samples
from unmoor.quantize.schemes import choose_schemes, has_zero_points
from unmoor.quantize.sensitivity import measure_sensitivity
from unmoor.quantize.settings import Recipe
from unmoor.quantize.workspace import Workspace

SENSITIVITY_THINNING = 3  # the pass back is the dearest, and needs the least text


class Changes(NamedTuple):
    spec: Spec
    tensors: dict[str, Tensor]  # those that are new, or that replace the original's


def planned_changes(graph: Graph, job: Job) -> Changes:
    """The shapes and schemes that a run will give, for checks before it starts. None of it can be read."""

    def unready() -> NoReturn:
        raise AssertionError("A plan has no weights.")

    tensors: dict[str, Tensor] = {}
    for op, ops in (place for block in blocks(graph) for place in rounded_ops(block)):
        fold = find_fold(ops, ops.index(op))
        for name in op.names:
            shape = graph.weights[f"{name}.weight"].shape
            tensors[f"{name}.weight"] = QuantizedTensor.lazy(shape, job.schemes[op], unready)
            if fold is None and job.smooths(op, fold):
                tensors[f"{name}.smoothing"] = Tensor(shape[1:], _numpy_type(job), unready)
    cache_scales = ((1.0, 1.0),) * graph.spec.layers if job.recipe.kv_cache else ()
    return Changes(replace(graph.spec, cache_scales=cache_scales), tensors)


@torch.no_grad()
def quantize_graph(runner: Runner, job: Job, samples: Samples, workspace: Workspace) -> Changes:
    """Continues from whatever the workspace holds. The weights that it returns are read from there."""
    graph, recipe, layers = runner.graph, job.recipe, blocks(runner.graph)
    measured = recipe.algorithm == "int4" and not recipe.fast
    if measured:
        some = samples[: -(-len(samples) // SENSITIVITY_THINNING)]
        measure_sensitivity(runner, runner.embed(some, recipe.batch_size), workspace, recipe.seed)
        records = (workspace.load(f"sensitivity.{layer}") for layer in range(len(layers)))
        costs = {name: entry["cost"] for record in records for name, entry in record.items()}
        job = replace(job, schemes=choose_schemes(graph, recipe, torch.finfo(job.dtype).bits, costs))

    done, pairs = _starting_point(runner, job, samples, workspace)
    for layer in tracked("Rounding the blocks", range(done, len(layers))):
        sensitivity = workspace.load(f"sensitivity.{layer}") if measured else {}
        _save_block(BlockQuantizer(job, runner, sensitivity).quantize(layers[layer], pairs), job, workspace, layer)
        workspace.save("hidden", (layer + 1, [(p.original.values[HIDDEN], p.quantized.values[HIDDEN]) for p in pairs]))
    return _stored_changes(graph, job, workspace)


def _head_changes(graph: Graph, recipe: Recipe) -> dict[str, Tensor]:
    """Beside 4-bit blocks, reading a 16-bit head would take much of each step."""
    name = "tokens.weight" if graph.spec.tied_embeddings else "head.weight"
    return {name: rounded_head(graph.weights[name])} if recipe.algorithm == "int4" else {}


def _starting_point(runner: Runner, job: Job, samples: Samples, workspace: Workspace) -> tuple[int, list[Pair]]:
    batches = runner.embed(samples, job.recipe.batch_size)
    if "hidden" not in workspace:
        graph = replace(runner.graph, weights={**runner.graph.weights, **_head_changes(runner.graph, job.recipe)})
        quantized_batches = replace(runner, graph=graph).embed(samples, job.recipe.batch_size)
        return 0, [Pair(*both) for both in zip(batches, quantized_batches, strict=True)]
    done, hidden = workspace.load("hidden")
    pairs = []
    for batch, states in zip(batches, hidden, strict=True):
        original, quantized = (Batch(batch.lengths, {HIDDEN: state.to(runner.device)}) for state in states)
        pairs.append(Pair(original, quantized))
    return done, pairs


def _save_block(result: Result, job: Job, workspace: Workspace, layer: int) -> None:
    elements = {name: scheme.element for op, scheme in job.schemes.items() for name in op.names}
    layers = {
        name: (
            rounded.codes.to(torch.float8_e4m3fn if elements[name] == "fp8" else torch.int8).view(torch.int8),
            rounded.scales.clamp(min=SMALLEST_SCALE).to(job.dtype).float(),
            rounded.zeros.to(torch.int8),
        )
        for name, rounded in result.layers.items()
    }
    workspace.save(f"block.{layer}", vars(result) | {"layers": layers})


def _stored_changes(graph: Graph, job: Job, workspace: Workspace) -> Changes:
    tensors = _head_changes(graph, job.recipe)
    cache_scales = []
    for layer, block in enumerate(blocks(graph)):
        load = functools.partial(workspace.load, f"block.{layer}")
        record = load()
        if job.recipe.kv_cache:
            cache_scales.append(record["cache_scales"])
        for name, vector in record["vectors"].items():
            tensors[name] = Tensor.of(vector.numpy().astype(_numpy_type(job)))
        for op, _ in rounded_ops(block):
            scheme = job.schemes[op]
            if scheme.inputs:
                scheme = replace(scheme, inputs=replace(scheme.inputs, scale=record["input_scales"].get(op.names[0])))
            asymmetric = has_zero_points(job.recipe, op, scheme)
            for name in op.names:
                read = functools.partial(_read_layer, load, name, scheme, asymmetric)
                tensors[f"{name}.weight"] = QuantizedTensor.lazy(graph.weights[f"{name}.weight"].shape, scheme, read)
    return Changes(replace(graph.spec, cache_scales=tuple(cache_scales)), tensors)


def _read_layer(load: Callable[[], Any], name: str, scheme: Scheme, asymmetric: bool) -> Quantized:
    codes, scales, zeros = (part.numpy() for part in load()["layers"][name])
    codes = codes.view(ml_dtypes.float8_e4m3fn) if scheme.element == "fp8" else codes
    return Quantized(codes, scales, zeros if asymmetric else None)


def _numpy_type(job: Job) -> np.dtype[Any]:
    return np.dtype(str(job.dtype).removeprefix("torch."))
