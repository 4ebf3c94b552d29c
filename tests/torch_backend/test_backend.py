"""The back end against NumPy and against NVIDIA's saved logits."""

import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import unmoor
from tests.checkpoint.test_megatron_fixtures import NAMES, assert_matches, supplied
from tests.fixtures import checkpoint_path, expected
from tests.reference import ReferenceBackend
from tests.tiny import LLAMA, random_graph
from tests.torch_backend.models import SPECS, TOKENS, all_logits, quantized_graph, row_errors
from unmoor.backends.protocol import BackendOptions, Span
from unmoor.backends.torch.backend import TorchBackend
from unmoor.backends.torch.device import Device


def run(graph, device_name, **options):
    options = BackendOptions(cache_tokens=256, **options)
    return all_logits(TorchBackend(graph, options, device_name.removeprefix("torch:")))


@pytest.mark.parametrize("name", NAMES)
def test_every_fixture(name, device_name):
    options = {"dtype": "float32", "device": device_name, "threads": 1, "cache_tokens": 512}
    with unmoor.load(checkpoint_path(name), **options, **supplied(name)) as model:
        assert_matches(model, name, expected(name)["cases"])


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_float32_matches_numpy(spec, device_name):
    graph = random_graph(spec, biases=True)
    np.testing.assert_allclose(run(graph, device_name), all_logits(ReferenceBackend(graph)), atol=5e-5)


@pytest.mark.parametrize(
    "graph",
    [quantized_graph(), random_graph(replace(LLAMA, cache_scales=((0.004, 0.3), (1.0, 17.0))))],
    ids=["weights", "cache"],
)
def test_what_is_stored_quantized_matches_numpy(graph, device_name):
    """A value that tips over to the next level spoils a few rows, and only slightly."""
    errors = row_errors(run(graph, device_name), all_logits(ReferenceBackend(graph)))
    assert np.quantile(errors, 0.1) < 1e-5 and errors.max() < 0.03


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"dtype": "float16"}, 1e-4, 2e-3),
        ({"dtype": "bfloat16"}, 1e-3, 2e-2),
        ({"kv_cache": "fp8"}, 5e-3, 6e-2),
        ({"quantize": "int8"}, 3e-3, 4e-2),
        ({"quantize": "int4"}, 4e-2, 0.3),
    ],
    ids=str,
)
def test_each_format_is_as_precise_as_its_width(options, least, most, device_name):
    graph = random_graph(biases=True)
    assert least < row_errors(run(graph, device_name, **options), all_logits(ReferenceBackend(graph))).mean() < most


def test_hidden_states_match_numpy(device_name):
    graph, spans = random_graph(), [Span(TOKENS[:9], 0, [0, 1, 2], 4), Span(TOKENS[9:11], 0, [3], 2)]
    backend = TorchBackend(graph, BackendOptions(cache_tokens=256), device_name.removeprefix("torch:"))
    np.testing.assert_allclose(backend.hidden(spans), ReferenceBackend(graph).hidden(spans), atol=3e-5)


def test_concurrent_requests_get_the_answers_of_the_cpu_back_end(device_name):
    """The cache is small enough to preempt, and the steps that can run ahead do."""
    prompts = ["Deep learning is", "a b a b a b a b", "The"]
    settings = {"max_tokens": 50, "n": 2, "temperature": 0.8, "top_k": 5, "seed": 1, "presence_penalty": 0.5}
    answers = []
    for device in ("cpu", device_name):
        options = {"dtype": "float32", "device": device, "threads": 1, "cache_tokens": 256}
        with unmoor.load(checkpoint_path("nemo2-llama3"), **options) as model:
            answers.append([output.token_ids for output in model.generate(prompts, **settings)])
    assert answers[0] == answers[1]


def test_the_cache_is_sized_from_free_memory():
    def blocks(free, **options):
        device = Device()
        device.free_memory = lambda: free
        graph = random_graph(replace(LLAMA, context_length=10**5), dtype=ml_dtypes.bfloat16)
        return TorchBackend(graph, BackendOptions(**options), device).block_count

    block_bytes = 32 * LLAMA.layers * 2 * LLAMA.kv_heads * LLAMA.head_size * torch.bfloat16.itemsize
    assert blocks(10**8 + 200 * block_bytes) - blocks(10**8) == 100
    assert blocks(10**8, kv_cache="fp8") // 2 == blocks(10**8)
    assert blocks(10**8, memory_share=0.5) == blocks(10**8) // 2
    for free, options, message in [(10**4, {}, "weights need"), (10**6, {}, "no memory for the KV cache")]:
        with pytest.raises(unmoor.UnmoorError, match=message):
            blocks(free, **options)
    with pytest.raises(unmoor.UnmoorError, match="cache_tokens must be"):
        blocks(10**8, cache_tokens=10**9)


def test_a_machine_without_a_gpu_needs_no_torch():
    script = f"""
import sys
import unmoor
from unmoor.backends import devices
from unmoor.nemo import llm, lightning as nl, CommonInferenceParams

devices._DRIVER_FILES, path = (), {str(checkpoint_path("nemo2-llama3"))!r}
unmoor.load(path, threads=1).close()
assert "torch" not in sys.modules
sys.modules["torch"] = None
trainer = nl.Trainer(accelerator="gpu", devices=8, num_nodes=2, strategy=nl.MegatronStrategy(8, 2))
assert llm.generate(path, trainer, ["a"], inference_params=CommonInferenceParams(num_tokens_to_generate=2))
try:
    unmoor.load(path, tensor_parallel=2)
except unmoor.UnmoorError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "torch extra" in result.stdout, result.stderr
