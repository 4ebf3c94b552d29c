from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from tests.tiny import LLAMA, random_graph
from unmoor import UnmoorError
from unmoor.backends.cpu import budget
from unmoor.backends.cpu.backend import CpuBackend
from unmoor.model.compact_head import rounded_head, with_compact_head
from unmoor.model.quantization import Quantized, Scheme
from unmoor.model.weights import QuantizedTensor, Tensor


def quantized_graph(head, dtype):
    graph = random_graph(replace(LLAMA, hidden_size=128), dtype=dtype)
    shape = graph.weights["layers.0.q.weight"].shape
    stored = Quantized(np.ones(shape, np.int8), np.ones((shape[0], 1), np.float32))
    changes = {
        "layers.0.q.weight": QuantizedTensor.lazy(shape, Scheme("int8"), lambda: stored),
        "head.weight": head(graph.weights["head.weight"]),
    }
    return replace(graph, weights={**graph.weights, **changes})


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_a_rounded_head_is_near_the_original_and_is_held_in_bytes_exactly(dtype):
    original = quantized_graph(lambda head: head, dtype).weights["head.weight"].read().astype(np.float32)
    graph = quantized_graph(rounded_head, dtype)
    rounded, compact = graph.weights["head.weight"].read(), with_compact_head(graph).weights["head.weight"]
    assert rounded.dtype == dtype
    assert np.abs(rounded.astype(np.float32) - original).max() <= np.abs(original).max() / 127
    assert compact.read_stored().codes.dtype == np.int8
    np.testing.assert_array_equal(compact.read(), rounded.astype(np.float32))


@pytest.mark.parametrize("stray", [1e-4, np.inf, np.nan])
def test_a_head_with_one_weight_that_bytes_cannot_hold_stays_as_it_is(stray):
    def spoiled(head):
        weights = rounded_head(head).read()
        weights[-1, -1] = stray
        return Tensor.of(weights)

    graph = quantized_graph(spoiled, np.float32)
    assert with_compact_head(graph) is graph


def test_the_head_of_a_model_that_cannot_fit_is_not_read(monkeypatch):
    monkeypatch.setattr(budget, "free_memory", lambda: 1000)
    with pytest.raises(UnmoorError, match="weights need"):
        CpuBackend(quantized_graph(lambda head: replace(head, read=pytest.fail), np.float32))
