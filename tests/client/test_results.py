import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unmoor.client.profile.results import Latency, Sample, summarize
from unmoor.client.profile.targets import Piece


def run_of(*pieces, tokens):
    sample = Sample(sent=1.0, ended=2.0, pieces=pieces, input_tokens=7, output_tokens=tokens)
    return summarize([sample], concurrency=1, failed=0, seconds=2.0, online=True)


def test_a_wait_is_divided_among_the_tokens_that_end_it():
    run = run_of(Piece(1.1, "a", 3), Piece(1.19, "b", 9), Piece(1.29, "c", 1), tokens=13)
    assert run.first_token_ms == Latency(100, 100, 100, 100)
    assert run.between_tokens_ms == Latency(mean=19, p50=10, p90=10, p99=100)
    assert run.request_ms.mean == 1000
    assert (run.output_tokens_per_s, run.requests_per_s) == (6.5, 0.5)


def test_uncounted_pieces_share_the_tokens_and_those_that_arrive_together_are_one():
    run = run_of(Piece(1.1, "a"), Piece(1.3, "b"), Piece(1.3, "c"), tokens=6)
    assert run.between_tokens_ms == Latency(50, 50, 50, 50)


def test_one_piece_has_no_time_between_tokens():
    assert run_of(Piece(1.5, "all of it", 8), tokens=8).between_tokens_ms is None


@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(1, 5)), min_size=1, max_size=50))
def test_percentiles_are_numpys_on_the_repeated_values(pairs):
    values, weights = zip(*pairs, strict=True)
    latency, repeated = Latency.of(values, weights), np.repeat(values, weights) * 1e3
    assert [latency.p50, latency.p90, latency.p99] == list(np.percentile(repeated, [50, 90, 99], method="inverted_cdf"))
    assert latency.mean == pytest.approx(repeated.mean(), abs=1e-3)
