import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.quantize.models import (
    HELD_OUT,
    LLAMA,
    ODD_LLAMA,
    SAMPLES,
    SPECS,
    changed,
    job_of,
    logit_error,
    quantized,
    runner_of,
)
from tests.reference import ReferenceBackend, reference_logits
from tests.tiny import random_graph
from unmoor.backends.protocol import Span
from unmoor.backends.torch.functional import rounded
from unmoor.backends.torch.grids import Grid
from unmoor.errors import UnmoorError
from unmoor.model.compact_head import with_compact_head
from unmoor.model.graph import Linear
from unmoor.model.quantization import Rounding
from unmoor.model.spec import Experts
from unmoor.model.weights import QuantizedTensor, Tensor
from unmoor.quantize import calibration, smoothing
from unmoor.quantize.layout import blocks, shape_of
from unmoor.quantize.model import planned_changes
from unmoor.quantize.rounding import Rounded
from unmoor.quantize.runner import Runner
from unmoor.quantize.schemes import bits_of, choose_schemes
from unmoor.quantize.settings import ALGORITHMS, Recipe
from unmoor.quantize.workspace import Workspace


def matrices(graph):
    return {name: tensor for name, tensor in graph.weights.items() if isinstance(tensor, QuantizedTensor)}


def with_outliers(graph):
    """The same function, with a few of the norms' channels 40 times larger, as in trained models."""
    factors, tensors = np.where(np.arange(graph.spec.hidden_size) % 16, 1, 40).astype(np.float32), {}
    for name, tensor in graph.weights.items():
        role = name.split(".")[-2]
        if role in ("attention_norm", "mlp_norm", "q", "k", "v", "gate", "up"):
            tensors[name] = Tensor.of(tensor.read() * (factors if role.endswith("norm") else 1 / factors))
    return changed(graph, graph.spec, tensors)


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_the_runner_agrees_with_the_reference(spec):
    graph = random_graph(spec, biases=True)
    for sample, logits in zip(SAMPLES[:3], runner_of(graph).logits(SAMPLES[:3]), strict=True):
        np.testing.assert_allclose(logits, reference_logits(graph, sample), atol=1e-4)


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_every_fold_leaves_the_unquantized_logits_unchanged(spec, monkeypatch):
    def unrounded(weight, *_):
        return Rounded(weight, torch.ones(len(weight), 1), torch.zeros(len(weight), 1))

    monkeypatch.setattr(calibration, "round_matrix", unrounded)
    monkeypatch.setattr(calibration.smoothing, "awq", lambda weight, *rest: rest[-1](weight[0].mul(8).exp()))
    graph, tensors = random_graph(spec, biases=True), {}
    runner, job = runner_of(graph), job_of(graph, Recipe(algorithm="int4_awq"))
    pairs = [calibration.Pair(*both) for both in zip(runner.embed(SAMPLES), runner.embed(SAMPLES), strict=True)]
    for block in blocks(graph):
        result = calibration.BlockQuantizer(job, runner, {}).quantize(block, pairs)
        arrays = {f"{name}.weight": layer.expand() for name, layer in result.layers.items()} | result.vectors
        tensors |= {name: Tensor.of(array.numpy()) for name, array in arrays.items()}
    assert all(
        np.abs(tensors[name].read() - graph.weights[name].read()).max() > 0.1 for name in tensors if ".q.w" in name
    )
    assert logit_error(graph, changed(graph, spec, tensors)) < 1e-4


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_int4_beats_plain_rounding_on_every_shape_of_decoder(spec, tmp_path):
    graph = random_graph(spec, biases=True)
    result = quantized(graph, Recipe(), tmp_path)
    plain = Grid("int4", 32, torch.bfloat16)
    nearest = {n: Tensor.of(plain.nearest(torch.tensor(graph.weights[n].read())).numpy()) for n in matrices(result)}
    assert logit_error(graph, result) < 0.9 * logit_error(graph, changed(graph, spec, nearest))
    assert not any(name.endswith((".router.weight", "head.weight")) for name in nearest)
    assert not any(name.endswith(".smoothing") for name in result.weights)


@pytest.mark.parametrize(
    ("algorithm", "most_error"),
    [("fp8", 0.1), ("fp8_dynamic", 0.1), ("int8", 0.06), ("int8_sq", 0.06), ("int4_awq", 0.25), ("w4a8_awq", 0.25)],
)
@pytest.mark.parametrize("shape", ["gpt", "experts"])
def test_nemos_algorithms_give_the_schemes_that_were_planned(algorithm, most_error, shape, tmp_path):
    # Every expert is active, since a change of route would swamp the rounding.
    spec = replace(SPECS[shape], layers=1, experts=SPECS[shape].experts and Experts(2, 2, renormalize=True))
    graph, recipe = random_graph(spec, biases=True), Recipe(algorithm=algorithm, kv_cache=True)
    result, planned = quantized(graph, recipe, tmp_path), planned_changes(graph, job_of(graph, recipe))[1]
    assert logit_error(graph, result) < most_error * (2 if shape == "experts" else 1)
    assert result.weights.keys() == graph.weights.keys() | planned.keys()
    for name, tensor in matrices(result).items():
        stored, inputs = tensor.read_stored(), tensor.scheme.inputs
        assert replace(tensor.scheme, inputs=None) == replace(planned[name].scheme, inputs=None)
        assert stored.zeros is None
        assert (len(np.unique(stored.scales)) == 1) == (algorithm == "fp8")
        assert (inputs and inputs.element) == ALGORITHMS[algorithm].inputs
        assert inputs is None or (inputs.scale is None) == (algorithm == "fp8_dynamic")


@pytest.mark.parametrize("shape", ["llama", "gpt"], ids=["own head", "tied head"])
def test_int4_leaves_a_head_that_the_engine_holds_in_bytes(shape, tmp_path):
    graph = random_graph(replace(SPECS[shape], layers=1))
    result = quantized(graph, Recipe(fast=True), tmp_path)
    head = with_compact_head(result).weights["head.weight"]
    assert isinstance(head, QuantizedTensor)
    np.testing.assert_allclose(head.read(), graph.weights["head.weight"].read(), atol=np.abs(head.read()).max() / 100)
    kept = np.array_equal(result.weights["tokens.weight"].read(), graph.weights["tokens.weight"].read())
    assert kept != graph.spec.tied_embeddings


def test_static_scales_are_the_largest_magnitudes_seen_but_for_headroom(tmp_path, monkeypatch):
    monkeypatch.setattr(smoothing, "with_headroom", lambda halves, _: halves.amax(0))
    graph = random_graph(LLAMA)
    result = quantized(graph, Recipe(algorithm="int8_sq", kv_cache=True), tmp_path)
    unrounded = {name: Tensor.of(tensor.read()) for name, tensor in matrices(result).items()}
    folded = changed(result, LLAMA, unrounded)
    largest = {}

    class Watching(ReferenceBackend):
        def _linear(self, x, name):
            largest[name] = max(largest.get(name, 0), np.abs(x).max())
            return super()._linear(x, name)

    backend = Watching(folded, block_size=64, block_count=len(SAMPLES))
    backend.hidden([Span(sample, 0, [number], 1) for number, sample in enumerate(SAMPLES)])
    for name, tensor in matrices(result).items():
        assert 127 * tensor.scheme.inputs.scale == pytest.approx(largest[name.removesuffix(".weight")], rel=0.1)
    cached = np.nanmax(np.abs(backend.cache), axis=(1, 3, 4))
    np.testing.assert_allclose(448 * np.array(result.spec.cache_scales), cached, rtol=0.1)


def test_smoothing_tames_outlying_channels(tmp_path):
    graph = with_outliers(random_graph(LLAMA))
    plain, smoothed = (quantized(graph, Recipe(algorithm=name), tmp_path / name) for name in ("int8", "int8_sq"))
    assert logit_error(graph, smoothed) < 0.3 * logit_error(graph, plain)
    awq, tame = Recipe(algorithm="int4_awq"), random_graph(LLAMA)
    errors = [logit_error(tame, quantized(model, awq, tmp_path / str(n))) for n, model in enumerate((graph, tame))]
    assert errors[0] < 1.3 * errors[1]


def smoothquant_error(outlier, reach):
    """On unseen inputs whose channels are mostly quiet, as after a gated activation."""
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(64, 512, generator=random)
    seen, unseen = (torch.randn(tokens, 512, generator=random) ** 3 for tokens in (64, 1024))
    seen[0, 0], weight[:, 1] = outlier, 0
    largest = reach(seen.abs().unflatten(0, (2, -1)).amax(1), weight)
    factors = smoothing.smoothquant(weight, largest, unseen.square().mean(0), 0.5, lambda x: x)
    inputs = rounded(unseen / factors, Rounding("int8", float((largest / factors).max()) / 127))
    return (inputs @ Grid("int8", None, torch.float32).nearest(weight * factors).T - unseen @ weight.T).norm()


def test_headroom_serves_inputs_that_calibration_did_not_see():
    assert smoothquant_error(0, smoothing.with_headroom) < 0.7 * smoothquant_error(0, lambda halves, _: halves.amax(0))


def test_the_ceiling_keeps_one_enormous_input_from_swamping_the_rest(monkeypatch):
    error = smoothquant_error(3000, smoothing.with_headroom)
    monkeypatch.setattr(smoothing, "CEILINGS", [1])
    assert error < 0.7 * smoothquant_error(3000, smoothing.with_headroom)


def test_fast_is_refused_where_it_would_change_nothing():
    with pytest.raises(UnmoorError, match="either fast or samples"):
        Recipe(algorithm="fp8", fast=True, samples=8)


def test_bits_go_to_the_sensitive_matrices_within_the_budget():
    graph = random_graph(replace(LLAMA, hidden_size=128, ffn_size=256, layers=8))
    costs = {op.names[0]: np.prod(shape_of(graph, op)) for op in graph.body if isinstance(op, Linear)}
    costs |= {"layers.5.down": 1e7, "layers.2.q": 0}
    schemes = {op.names: scheme for op, scheme in choose_schemes(graph, Recipe(bits=4.5), 16, costs).items()}
    sized = [(s, graph.weights[f"{name}.weight"].shape) for names, s in schemes.items() for name in names]
    bits = sum(bits_of(s, shape, 16, s.element == "int4") for s, shape in sized)
    assert 4.45 < bits / sum(np.prod(shape) for _, shape in sized) <= 4.5
    assert [names for names, scheme in schemes.items() if scheme.element == "int8"] == [("layers.5.down",)]
    assert schemes["layers.2.q", "layers.2.k", "layers.2.v"].group == 128


def test_widths_that_the_group_does_not_divide(tmp_path):
    awq = choose_schemes(random_graph(replace(LLAMA, hidden_size=576, ffn_size=256)), Recipe(algorithm="int4_awq"), 16)
    assert {op.names[0]: scheme.group for op, scheme in awq.items()}.items() >= {
        ("layers.0.q", 64),
        ("layers.0.down", 128),
    }
    odd = random_graph(ODD_LLAMA)
    by_row = matrices(quantized(odd, Recipe(algorithm="int4_awq"), tmp_path))
    assert {tensor.read_stored().scales.shape[1] for tensor in by_row.values()} == {1}
    with pytest.raises(UnmoorError, match=r"needs 8\.\d+ bits"):
        choose_schemes(odd, Recipe(), 16)


@pytest.mark.parametrize("algorithm", ["int4", "w4a8_awq"])
def test_experts_that_no_token_picked_are_still_rounded(algorithm, tmp_path):
    graph = random_graph(replace(LLAMA, layers=1, experts=Experts(6, 1, renormalize=True)))
    result = quantized(graph, Recipe(algorithm=algorithm), tmp_path, [[1, 2]])
    assert np.isfinite(reference_logits(result, HELD_OUT)).all()
    assert len(matrices(result)) == 4 + 6 * 3
    for name in (name for name in matrices(result) if ".gate." in name):
        assert np.std(result.weights[name].read() - graph.weights[name].read()) < 0.25 * np.std(
            graph.weights[name].read()
        )


@pytest.mark.parametrize("stop", ["sensitivity.0", "block.1"])
def test_a_resumed_run_gives_the_same_weights(stop, tmp_path, monkeypatch):
    graph, save, saved = random_graph(LLAMA), Workspace.save, []

    def interrupted(self, name, record):
        save(self, name, record)
        saved.append(name)
        if name == stop and saved.count(name) == 1:
            raise KeyboardInterrupt

    whole = quantized(graph, Recipe(), tmp_path / "whole")
    monkeypatch.setattr(Workspace, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantized(graph, Recipe(), tmp_path / "broken")
    resumed = quantized(graph, Recipe(), tmp_path / "broken")
    assert saved.count("sensitivity.1") == 1
    assert saved.count("block.0") == 1
    for name, tensor in whole.weights.items():
        np.testing.assert_array_equal(resumed.weights[name].read(), tensor.read())


def test_only_one_blocks_weights_are_held(tmp_path, monkeypatch):
    graph, made, most = random_graph(replace(LLAMA, layers=3)), [], []
    weight = Runner.weight

    def counted(self, op):
        made.append((op.names[0].split(".")[:2], weakref.ref(result := weight(self, op))))
        most.append(len({tuple(layer) for layer, tensor in made if tensor() is not None}))
        return result

    monkeypatch.setattr(Runner, "weight", counted)
    quantized(graph, Recipe(), tmp_path)
    assert max(most) == 1


def test_weights_that_are_not_numbers_are_refused(tmp_path):
    graph = random_graph(LLAMA)
    broken = changed(graph, LLAMA, {"layers.1.up.weight": Tensor.of(np.full((96, 64), np.nan, np.float32))})
    for recipe in (Recipe(), Recipe(algorithm="fp8")):
        with pytest.raises(UnmoorError, match=r"layers\.1\.up"):
            quantized(broken, recipe, tmp_path / recipe.algorithm)
