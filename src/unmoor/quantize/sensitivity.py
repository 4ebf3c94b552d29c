"""How much each layer's errors move the model's predictions, from one pass forward and one back.

The gradients are those of tokens drawn from the model's own predictions. Their covariance is then the Fisher
information, which is the curvature of the KL divergence from the original.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unmoor.backends.cpu.machine import trim_heap
from unmoor.model.graph import HIDDEN, Activate, Linear, Op
from unmoor.quantize.layout import blocks, ending, rounded_ops, shape_of
from unmoor.quantize.progress import tracked
from unmoor.quantize.rounding import column_order, upper_factor
from unmoor.quantize.runner import Batch, Runner
from unmoor.quantize.statistics import INPUT_DAMPING, OUTPUT_DAMPING, damped, weighted
from unmoor.quantize.workspace import Workspace

HEAD_ROWS = 256  # of logits held at once


def measure_sensitivity(runner: Runner, batches: list[Batch], workspace: Workspace, seed: int) -> None:
    """Saves `sensitivity.N` for each block. It has a `_Meter.result` under the first name of each op."""
    layers = blocks(runner.graph)
    if "gradients" not in workspace:
        for layer in tracked("Running the original", range(len(layers))):
            workspace.save(f"inputs.{layer}", [batch.values[HIDDEN].to(runner.dtype) for batch in batches])
            runner.fresh().finish_all(layers[layer], batches)
        workspace.save("gradients", (len(layers), _head_gradients(runner.fresh(), batches, seed)))
    left, gradients = workspace.load("gradients")
    for layer in tracked("Measuring sensitivity", range(left)[::-1]):
        inputs = workspace.load(f"inputs.{layer}")
        workspace.save(f"sensitivity.{layer}", _backward(runner.fresh(), layers[layer], batches, inputs, gradients))
        workspace.save("gradients", (layer, gradients))
        workspace.remove(f"inputs.{layer}")
        trim_heap()


def _head_gradients(runner: Runner, batches: list[Batch], seed: int) -> list[Tensor]:
    random = torch.Generator().manual_seed(seed)
    return [
        torch.cat([_gradient(runner, rows, random) for rows in torch.split(batch.values.pop(HIDDEN), HEAD_ROWS)])
        for batch in batches
    ]


def _gradient(runner: Runner, hidden: Tensor, random: torch.Generator) -> Tensor:
    start = hidden.detach().requires_grad_()
    with torch.enable_grad():
        logits = runner.finish(ending(runner.graph), Batch([], {HIDDEN: start}))
    chances = logits.float().softmax(1)
    draws = torch.searchsorted(chances.cumsum(1), torch.rand(len(start), 1, generator=random).to(start.device))
    chances[torch.arange(len(start)), draws[:, 0].clamp(max=chances.shape[1] - 1)] -= 1
    return torch.autograd.grad(logits, start, chances.to(logits.dtype))[0]


def _backward(
    runner: Runner, block: Sequence[Op], batches: list[Batch], inputs: list[Tensor], gradients: list[Tensor]
) -> dict[str, dict[str, Any]]:
    """Replaces the gradients at the block's outputs with those at its inputs."""
    # Gradients ahead of an activation are nearly uncorrelated, so their large covariance would buy little.
    correlated = [op for op, after in zip(block, [*block[1:], None], strict=True) if not isinstance(after, Activate)]
    meters = {op: _Meter(runner, op, op in correlated) for op, _ in rounded_ops(block)}

    def watch(op: Linear, x: Tensor, y: Tensor) -> None:
        if op in meters:
            y.register_hook(functools.partial(meters[op].add, x.detach()))

    runner.on_linear = watch
    for index, batch in enumerate(batches):
        start = inputs[index].to(runner.device).float().requires_grad_()
        with torch.enable_grad():
            result = runner.finish(block, Batch(batch.lengths, {HIDDEN: start}))
        [gradients[index]] = torch.autograd.grad(result, start, gradients[index].to(runner.device))
    runner.on_linear = None
    return {op.names[0]: meters.pop(op).result(runner.matrix(op).weight) for op in list(meters)}


class _Meter:
    """A token's share of the curvature grows with its gradient squared, and is split evenly between the two sides."""

    def __init__(self, runner: Runner, op: Linear, correlated: bool) -> None:
        rows, columns = shape_of(runner.graph, op)
        self.inputs = torch.zeros(columns, columns, device=runner.device)
        self.outputs = torch.zeros(rows, rows, device=runner.device) if correlated else None
        self.total, self.tokens = 0.0, 0

    def add(self, x: Tensor, gradient: Tensor) -> None:
        sizes = torch.linalg.vector_norm(gradient, dim=1).float().clamp(min=1e-20)
        self.total, self.tokens = self.total + float(sizes.sum()), self.tokens + len(sizes)
        x = weighted(x, sizes)
        self.inputs += x.T @ x
        if self.outputs is not None:
            gradient = weighted(gradient, 1 / sizes)
            self.outputs += gradient.T @ gradient

    def result(self, weight: Tensor) -> dict[str, Any]:
        """The outputs' covariance, and the cost of errors as large as the weights themselves."""
        energies = weight.float().square().mean(1)
        if self.outputs is None:
            rows = self.total * energies.mean()
        else:
            rows = _after_feedback(damped(self.outputs, OUTPUT_DAMPING)) @ energies / (1 + OUTPUT_DAMPING[1])
        columns = _after_feedback(damped(self.inputs, INPUT_DAMPING)).sum()
        outputs = None if self.outputs is None else self.outputs.bfloat16()
        return {"outputs": outputs, "cost": float(rows * columns) / self.tokens if self.tokens else 0.0}


def _after_feedback(covariance: Tensor) -> Tensor:
    """What an error in each place costs once later places have made up for it."""
    order = column_order(covariance.diagonal(), None)
    return upper_factor(covariance, order).diagonal().square()[order.argsort()]
