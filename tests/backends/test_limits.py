"""The kernels check no bounds, so the back end must; and it must keep within the machine."""

import gc
import weakref

import numpy as np
import pytest

from tests.tiny import LLAMA, random_graph
from unmoor.backends.cpu import backend as backend_module
from unmoor.backends.cpu import machine, records
from unmoor.backends.cpu.backend import CpuBackend
from unmoor.backends.protocol import Adjustment, BackendOptions, Pick, Span
from unmoor.errors import UnmoorError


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


def test_a_model_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(backend_module, "free_memory", lambda: 1000)
    with pytest.raises(UnmoorError, match=r"weights need.*--quantize"):
        CpuBackend(random_graph())


def test_a_cache_that_cannot_fit_is_refused():
    with pytest.raises(UnmoorError, match="cache_tokens"):
        CpuBackend(random_graph(), BackendOptions(cache_tokens=10**15))


def test_closing_frees_the_weights_and_the_cache():
    backend = CpuBackend(random_graph())
    backend.logits([Span([1], 0, [0], 1)]).choose([Pick()])
    by_type = {type(call.record): call.record for call in backend.program.calls}
    regions = [weakref.ref(by_type[records.Multiply].matrix.data.base), weakref.ref(by_type[records.Attend].cache.base)]
    del by_type
    backend.close()
    gc.collect()
    assert [region() for region in regions] == [None, None]


@pytest.mark.parametrize(
    "files", [{"cpu.max": "150000 100000"}, {"cpu/cpu.cfs_quota_us": "5", "cpu/cpu.cfs_period_us": "10"}]
)
def test_threads_follow_a_containers_quota(monkeypatch, tmp_path, files):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu.max").write_text("max 100000")
    assert machine.usable_cores() == 3
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert machine.usable_cores() == 1


def test_memory_follows_a_containers_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("1000000000\n")
    assert machine.free_memory() < 10**9
