"""The sampling kernel against a sort in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.targets import every_target
from tests.reference import ReferenceLogits, probabilities
from unmoor.backends.cpu.library import load_library
from unmoor.backends.cpu.program import Program, shared_pool
from unmoor.backends.cpu.records import Value
from unmoor.backends.cpu.sampler import Sampler
from unmoor.backends.protocol import Adjustment, Pick


def choose(target, row, picks):
    data = np.zeros((len(picks), len(row) + 64), np.float32)
    data[:, : len(row)] = row
    logits = Value(data, data.shape[1], len(row))
    pool = shared_pool(load_library(target), 2)
    return Sampler(pool, logits, np.array([len(picks)]), Program(pool.library, [])).choose(picks)


@every_target
@settings(max_examples=settings().max_examples // 2)
@given(
    size=st.sampled_from([2, 33, 301, 5000]),
    spread=st.sampled_from([0.3, 3, 20]),
    temperature=st.sampled_from([0, 0.05, 0.7, 2]),
    top_k=st.sampled_from([0, 0, 1, 2, 40, 10**12]),
    top_p=st.sampled_from([1, 1, 0.01, 0.5, 0.95]),
    min_p=st.sampled_from([0, 0, 0.05, 1]),
    constrained=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_draws_follow_the_filtered_distribution(target, size, spread, constrained, seed, **filters):
    rng = np.random.default_rng(seed)
    row = (spread * rng.standard_normal(size)).astype(np.float32)
    if constrained:
        ids = rng.permutation(np.arange(1, size, dtype=np.int32))[:20]
        offsets = rng.choice(np.float32([-np.inf, -1, 5]), len(ids))
        filters["adjustment"] = Adjustment(ids, rng.uniform(1, 2, len(ids)).astype(np.float32), offsets)
        filters["allowed"] = rng.integers(-(2**31), 2**31, -(-size // 32), np.int32) | 1
    chances, draws = probabilities(row, Pick(**filters)), [0.0, 1 - 2**-53, *rng.random(30)]
    for random, choice in zip(draws, choose(target, row, [Pick(random=r, **filters) for r in draws]), strict=True):
        before, own = chances[: choice.token_id].sum(), chances[choice.token_id]
        assert own > 0
        assert before - 1e-4 <= random <= before + own + 1e-4


@every_target
@pytest.mark.parametrize(
    "pick", [Pick(logprobs=0), Pick(logprobs=20, temperature=0.1, top_k=1), Pick(logprobs=3, forced=7)]
)
def test_logprobs_are_the_models_own(target, pick):
    row = 4 * np.random.default_rng(0).standard_normal(1001, np.float32)
    [got], [want] = choose(target, row, [pick]), ReferenceLogits([row]).choose([pick])
    assert (got.token_id, got.logprob) == (want.token_id, pytest.approx(want.logprob, abs=1e-5))
    assert got.top == [(token, pytest.approx(logprob, abs=1e-5)) for token, logprob in want.top]


@every_target
def test_greedy_takes_the_lowest_of_equal_ids(target):
    assert choose(target, np.arange(200) % 70, [Pick()])[0].token_id == 69


@every_target
@pytest.mark.parametrize("temperature", [0, 1])
def test_no_token_is_chosen_from_nothing(target, temperature):
    banned = Pick(allowed=np.zeros(2, np.int32), temperature=temperature)
    assert choose(target, np.ones(50), [banned])[0].token_id == -1
    assert choose(target, np.full(50, np.nan), [Pick(temperature=temperature, logprobs=2)])[0].token_id == -1
