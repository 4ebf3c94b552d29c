"""The kernels check no bounds, so the back end must."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np
import pytest

from tests.backends.targets import every_target
from tests.backends.test_arithmetic import relative_error
from tests.reference import reference_logits
from tests.tiny import LLAMA, random_graph
from unmoor.backends.cpu.backend import CpuBackend
from unmoor.backends.cpu.machine import Arena
from unmoor.backends.cpu.target import padded
from unmoor.backends.protocol import Adjustment, BackendOptions, Pick, Span
from unmoor.errors import CheckpointError
from unmoor.model.graph import build_graph
from unmoor.model.spec import Rotary
from unmoor.model.weights import Tensor


@pytest.fixture(scope="module")
def backend():
    return CpuBackend(random_graph(), BackendOptions(cache_tokens=1024))


@pytest.mark.parametrize(
    "spans",
    [
        [],
        [Span([], 0, [0], 0)],
        [Span([-1], 0, [0], 1)],
        [Span([LLAMA.vocab_size], 0, [0], 1)],
        [Span([1], -1, [0], 1)],
        [Span([1], LLAMA.context_length, [0] * 99, 1)],
        [Span([1], 0, [0], 2)],
        [Span([1], 40, [0], 1)],
        [Span([1], 0, [-1], 1)],
        [Span([1], 0, [1024], 1)],
        [Span([1] * 200, 0, [0] * 99, 1)] * 3,
    ],
)
def test_a_span_out_of_range_is_refused(backend, spans):
    with pytest.raises((ValueError, IndexError)):
        backend.logits(spans)


@pytest.mark.parametrize(
    "picks",
    [
        [],
        [Pick(forced=LLAMA.vocab_size)],
        [Pick(logprobs=21)],
        [Pick(allowed=np.ones(2, np.int32))],
        [Pick(Adjustment(np.int32([-1]), np.float32([1]), np.float32([0])))],
        [Pick(Adjustment(np.int32([LLAMA.vocab_size]), np.float32([1]), np.float32([0])))],
        [Pick(Adjustment(np.int32([1, 2]), np.float32([1]), np.float32([0, 0])))],
    ],
)
def test_a_pick_out_of_range_is_refused(backend, picks):
    with pytest.raises(ValueError, match=r"pick|vocabulary"):
        backend.logits([Span([1], 0, [0], 1)]).choose(picks)


def with_tensor(name, tensor):
    return build_graph(LLAMA, {**random_graph(biases=True).weights, name: tensor})


@pytest.mark.parametrize("name", ["layers.0.up.weight", "final_norm.weight", "tokens.weight"])
def test_a_tensor_smaller_than_it_was_declared_reaches_no_kernel(name):
    whole = random_graph().weights[name]
    with pytest.raises(CheckpointError, match=f"{name} is declared with shape"):
        CpuBackend(with_tensor(name, replace(whole, read=lambda: whole.read()[..., :8])))


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str)
@pytest.mark.parametrize(
    ("name", "flaw"), [("head.weight", np.nan), ("layers.1.v.weight", np.inf), ("head.bias", np.nan)]
)
def test_weights_that_are_not_numbers_are_refused(name, flaw, options):
    array = random_graph(biases=True).weights[name].read()
    array.flat[-1] = flaw
    with pytest.raises(CheckpointError, match=f"{name.rpartition('.')[0]}.*damaged"):
        CpuBackend(with_tensor(name, Tensor.of(array)), BackendOptions(**options))


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size": 0},
        {"heads": 6.0},
        {"kv_heads": 4},
        {"vocab_size": LLAMA.vocab_size + 1},
        {"layers": 10**9},
        {"rotary": None},
        {"rotary": Rotary(14)},
        {"rotary": Rotary(12, base=0.0)},
        {"attention_scale": -1.0},
        {"norm_eps": float("nan")},
        {"windows": (2**70, None)},
        {"windows": (4,)},
    ],
    ids=str,
)
def test_a_config_that_cannot_be_or_does_not_fit_its_weights_is_refused(change):
    with pytest.raises(CheckpointError):
        build_graph(replace(LLAMA, **change), random_graph().weights)


@every_target
@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"vocab_size": 1, "hidden_size": 1, "heads": 1, "kv_heads": 1, "head_size": 2, "ffn_size": 1},
        {"vocab_size": 65, "hidden_size": 63, "heads": 9, "kv_heads": 3, "head_size": 7, "ffn_size": 129},
        {"vocab_size": 64, "hidden_size": 128, "heads": 2, "kv_heads": 1, "head_size": 65, "ffn_size": 64},
    ],
    ids=["least", "odd", "whole vectors"],
)
def test_kernels_stay_inside_their_arrays_when_these_are_full(fenced, sizes, quantize, target):
    """A step of the most tokens and outputs, which ends the context in the cache's last block."""
    graph = random_graph(replace(LLAMA, layers=1, rotary=Rotary(2), qk_norm=True, **sizes), biases=True)
    weights = {name: Tensor.of(fenced(tensor.read())) for name, tensor in graph.weights.items()}
    options = BackendOptions(quantize=quantize, cache_tokens=512)
    backend = CpuBackend(build_graph(graph.spec, weights), options, target)
    ids = [token % sizes["vocab_size"] for token in range(256)]
    logits = backend.logits([Span(ids, 0, range(backend.block_count)[first::2], 128) for first in (0, 1)])
    allowed = fenced(np.full(-(-sizes["vocab_size"] // 32), -1, np.int32))
    choices = logits.choose([Pick(allowed=allowed, temperature=1, top_p=0.9, random=0.999, logprobs=20)] * 256)
    assert all(0 <= choice.token_id < sizes["vocab_size"] for choice in choices)
    want = np.tile(reference_logits(graph, ids)[128:], (2, 1))
    assert relative_error(logits.numpy(), want) < (0.3 if quantize else 1e-4)


@pytest.fixture
def fenced(monkeypatch):
    """Ends each of the back end's arrays, and each array given to this, at a page that faults when it is touched."""

    def before_a_fence(size):
        region = np.frombuffer(mmap.mmap(-1, padded(size, mmap.PAGESIZE) + mmap.PAGESIZE), np.uint8)
        fence = ctypes.c_void_p(region[-mmap.PAGESIZE :].ctypes.data)
        assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        return region[-mmap.PAGESIZE - size : -mmap.PAGESIZE]

    def zeros(_, shape, dtype=np.float32):
        return before_a_fence(int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)

    def copy(array):
        result = zeros(None, array.shape, array.dtype)
        result[:] = array
        return result

    monkeypatch.setattr(Arena, "zeros", zeros)
    return copy
