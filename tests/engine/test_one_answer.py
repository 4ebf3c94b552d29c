"""On the CPU back end, nothing but the request decides a single bit of its answer."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.scripted import SPEC, TOKENIZER, answer_of
from tests.tiny import random_graph
from unmoor import Grammar, Model, Settings
from unmoor.backends.cpu.backend import CpuBackend
from unmoor.backends.protocol import BackendOptions
from unmoor.model.spec import Experts

MODELS = {
    "float32": (SPEC, {"dtype": "float32"}),
    "bfloat16, windowed": (replace(SPEC, windows=(19, None)), {"dtype": "bfloat16"}),
    "int8, experts": (replace(SPEC, experts=Experts(4, 2, renormalize=True)), {"quantize": "int8"}),
    "int4, gpt": (replace(SPEC, rotary=None, norm="layer", activation="gelu", gated=False), {"quantize": "int4"}),
}
SHARED = np.random.default_rng(0).integers(0, 6, 90).tolist()  # so few tokens that drafts are found
PROMPTS = [SHARED[:length] + [9] * tail for length, tail in [(1, 0), (20, 1), (64, 0), (65, 3), (90, 0), (33, 30)]]
REQUESTS = [
    Settings(max_tokens=48, ignore_eos=True, logprobs=2, **more)
    for more in (
        {"temperature": 0},
        {"temperature": 0, "logit_bias": dict.fromkeys(range(3), 20)},
        {"seed": 1, "top_p": 0.9, "n": 2, "logit_bias": dict.fromkeys(range(2), 20)},
        {"seed": 2, "top_k": 9, "repetition_penalty": 1.3, "prompt_logprobs": 1},
        {"seed": 3, "grammar": Grammar.regex("[a-z ]{99}")},
    )
]


def cpu_model(spec, options, step_tokens=None, speculate=True):
    backend = CpuBackend(random_graph(spec), BackendOptions(**options))
    backend.max_step_tokens = step_tokens or backend.max_step_tokens
    return Model(backend, TOKENIZER, speculate=speculate)


@cache
def alone(name):
    """One request at a time on one thread, with no drafts, and salted so that nothing comes from the cache."""
    spec, options = MODELS[name]
    with cpu_model(spec, options | {"threads": 1, "cache_tokens": 512}, speculate=False) as model:
        answers = {
            (p, r): answers_of(model.astream(prompt, replace(request, cache_salt=f"{p} {r}"), incremental=False))
            for p, prompt in enumerate(PROMPTS)
            for r, request in enumerate(REQUESTS)
        }
        return answers, [model.logits(prompt) for prompt in PROMPTS], [model.embed(prompt)[0] for prompt in PROMPTS]


def answers_of(stream):
    return {output.index: answer_of(output) for output in stream}


@pytest.mark.parametrize("name", MODELS)
def test_batching_chunking_reuse_preemption_drafts_and_threads_change_no_bit(name):
    spec, options = MODELS[name]
    answers, logits, embeddings = alone(name)
    seen = []

    @settings(max_examples=settings().max_examples // 8)
    @given(
        requests=st.lists(st.sampled_from(sorted(answers)), min_size=1, max_size=8),
        step_tokens=st.sampled_from([7, 33, 512]),
        cache_tokens=st.sampled_from([192, 2048]),
        threads=st.integers(1, 3),
    )
    def check(requests, step_tokens, cache_tokens, threads):
        with cpu_model(spec, options | {"threads": threads, "cache_tokens": cache_tokens}, step_tokens) as model:
            streams = [model.astream(PROMPTS[p], REQUESTS[r], incremental=False) for p, r in requests]
            np.testing.assert_array_equal(model.logits(PROMPTS[requests[0][0]]), logits[requests[0][0]])
            np.testing.assert_array_equal(model.embed(PROMPTS), embeddings)
            assert [answers_of(stream) for stream in streams] == [answers[request] for request in requests]
            seen.append(model.stats())

    check()
    for count in ("cached_tokens", "preemptions", "accepted_tokens"):
        assert any(getattr(stats, count) for stats in seen), f"No example had {count}."


def test_an_encoders_embedding_does_not_depend_on_its_batch():
    spec = replace(SPEC, causal=False, rotary=None, norm="layer", block="post_norm", head="none")
    with cpu_model(spec, {"threads": 1}) as one, cpu_model(spec, {"threads": 2}) as many:
        expected = [one.embed(prompt)[0] for prompt in PROMPTS]
        np.testing.assert_array_equal(many.embed(PROMPTS * 4), expected * 4)
        assert many.stats().steps <= 4
