"""Sampling on the device against a sort in NumPy."""

import numpy as np
import pytest
import torch

from tests.reference import ReferenceLogits, probabilities
from unmoor.backends.protocol import Adjustment, Pick
from unmoor.backends.torch import sampler


def choose(device, rows, picks):
    logits = torch.tensor(np.array(rows, np.float32), device=device.place)
    choices = sampler.choose(device, logits, picks).wait()
    np.testing.assert_array_equal(logits.cpu(), np.array(rows, np.float32))
    return choices


def random_pick(rng, size):
    pick = Pick(
        temperature=rng.choice([0, 0.05, 0.7, 2]),
        top_k=int(rng.choice([0, 0, 1, 2, 40, 10**12])),
        top_p=rng.choice([1, 1, 0.01, 0.5, 0.95]),
        min_p=rng.choice([0, 0, 0.05, 1]),
        random=rng.choice([0, 1 - 2**-53, *rng.random(4)]),
    )
    if rng.random() < 0.5:
        ids = rng.permutation(np.arange(1, size, dtype=np.int32))[:20]
        offsets = rng.choice(np.float32([-np.inf, -1, 5]), len(ids))
        pick.adjustment = Adjustment(ids, rng.uniform(1, 2, len(ids)).astype(np.float32), offsets)
    if rng.random() < 0.5:
        pick.allowed = rng.integers(-(2**31), 2**31, -(-size // 32), np.int32) | 1
    return pick


@pytest.mark.parametrize("size", [2, 33, 5000])
@pytest.mark.parametrize("batch", [1, 100])
def test_each_row_draws_from_its_own_filtered_distribution(size, batch, device):
    rng = np.random.default_rng(size)
    for _ in range(100 // batch):
        rows = (rng.choice([0.3, 3, 20], (batch, 1)) * rng.standard_normal((batch, size))).astype(np.float32)
        picks = [random_pick(rng, size) for _ in rows]
        for row, pick, choice in zip(rows, picks, choose(device, rows, picks), strict=True):
            chances = probabilities(row, pick)
            before, own = chances[: choice.token_id].sum(), chances[choice.token_id]
            assert own > 0 and before - 1e-4 <= pick.random <= before + own + 1e-4


def test_logprobs_are_the_models_own(device):
    picks = [Pick(logprobs=0), Pick(), Pick(logprobs=20, temperature=0.1, top_k=1), Pick(logprobs=3, forced=7)]
    rows = 4 * np.random.default_rng(0).standard_normal((4, 1001), np.float32)
    for got, want in zip(choose(device, rows, picks), ReferenceLogits(rows).choose(picks), strict=True):
        assert (got.token_id, got.logprob) == (want.token_id, pytest.approx(want.logprob, abs=1e-5))
        assert list(got.top) == [(token, pytest.approx(logprob, abs=1e-5)) for token, logprob in want.top]


@pytest.mark.parametrize("temperature", [0, 1])
def test_ties_go_to_the_lowest_id_and_nothing_is_chosen_from_nothing(temperature, device):
    rows = [np.arange(200) % 70, np.ones(200), np.full(200, np.nan)]
    picks = [Pick(top_k=1), Pick(allowed=np.zeros(7, np.int32)), Pick(logprobs=2)]
    for pick in picks:
        pick.temperature = temperature
    assert [choice.token_id for choice in choose(device, rows, picks)] == [69, -1, -1]
