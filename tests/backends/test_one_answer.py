"""A sequence's logits are the same bits however the work was arranged."""

import functools
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.targets import with_targets
from tests.backends.test_arithmetic import NARROW_FORMATS, SPECS
from tests.tiny import random_graph
from unmoor.backends.cpu.backend import CpuBackend
from unmoor.backends.protocol import BackendOptions, Span


@functools.lru_cache(maxsize=4)
def backend_for(name, target, threads, **options):
    return CpuBackend(
        random_graph(SPECS[name], True), BackendOptions(threads=threads, cache_tokens=512, **options), target
    )


@with_targets([{}, *NARROW_FORMATS])
@pytest.mark.parametrize("name", ["gpt", "windows", "experts"])
@settings(max_examples=settings().max_examples // 20)
@given(lengths=st.lists(st.integers(1, 90), min_size=1, max_size=4), seed=st.integers(0, 2**32))
def test_batching_chunking_placement_and_threads_change_no_bit(name, options, target, lengths, seed):
    random = Random(seed)
    alone, together = (backend_for(name, target, threads, **options) for threads in (1, 3))
    sequences = [random.choices(range(alone.spec.vocab_size), k=length) for length in lengths]
    want = [alone.logits([Span(ids, 0, range(alone.block_count), len(ids))]).numpy() for ids in sequences]

    blocks = random.sample(range(together.block_count), together.block_count)
    done = [0] * len(sequences)
    while running := [i for i, length in enumerate(lengths) if done[i] < length]:
        spans, rows = [], []
        for i in random.sample(running, random.randint(1, len(running))):
            chunk = sequences[i][done[i] : done[i] + random.choice([1, 1, 2, 3, 5, 9, 40])]
            spans.append(Span(chunk, done[i], blocks[i :: len(sequences)], random.randint(0, len(chunk))))
            done[i] += len(chunk)
            rows.append(want[i][done[i] - spans[-1].outputs : done[i]])
        assert together.logits(spans).numpy().tobytes() == np.concatenate(rows).tobytes()


@with_targets([{}, {"quantize": "int4"}])
def test_uneven_bands_of_rows_and_long_lists_of_blocks_change_no_bit(options, target):
    """The longest span takes two bands, as do the experts that most of its rows go to."""
    spec = replace(SPECS["experts as routed"], context_length=512, windows=(None, 300))
    backend = CpuBackend(random_graph(spec, True), BackendOptions(threads=1, cache_tokens=512, **options), target)
    ids, blocks = Random(0).choices(range(spec.vocab_size), k=509), range(backend.block_count)
    spans = [Span(chunk := ids[start : start + 50], start, blocks, len(chunk)) for start in range(0, len(ids), 50)]
    want = np.concatenate([backend.logits([span]).numpy() for span in spans])
    for length in (509, 289):
        got = backend.logits([Span(ids[:length], 0, blocks[::-1], 256)]).numpy()
        assert got.tobytes() == want[length - 256 : length].tobytes()
