"""The back end keeps within the machine's memory and cores, and shares them."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.engine.scripted import SPEC, TOKENIZER
from tests.tiny import LLAMA, random_graph
from unmoor import EngineError, Model, UnmoorError
from unmoor.backends.cpu import budget, machine, records
from unmoor.backends.cpu.backend import CpuBackend
from unmoor.backends.cpu.program import Pool
from unmoor.backends.protocol import IDLE_TOKENS, BackendOptions, Span

GB = 10**9
LONG = replace(LLAMA, context_length=10**6)


@pytest.fixture
def memory(monkeypatch):
    """A machine with no other model, whose free memory is this list's one item."""
    free = [GB]
    monkeypatch.setattr(budget, "free_memory", lambda: free[0])
    budget.BUDGET.reset()
    return free


def cache_tokens(backend):
    return backend.block_count * backend.block_size


def test_a_model_that_cannot_fit_is_refused_before_a_tensor_is_read(memory):
    graph = random_graph(replace(LLAMA, vocab_size=10**4))
    unread = replace(graph, weights={name: replace(tensor, read=pytest.fail) for name, tensor in graph.weights.items()})
    memory[0] = 2 * 10**6  # enough for the matrices at 8 bits, but not for the table of embeddings too
    with pytest.raises(UnmoorError, match=r"weights need.*--quantize"):
        CpuBackend(unread, BackendOptions(quantize="int8"))


def test_a_cache_that_cannot_fit_is_refused():
    with pytest.raises(UnmoorError, match="cache_tokens"):
        CpuBackend(random_graph(), BackendOptions(cache_tokens=10**15))


def test_memory_that_the_system_denies_is_a_clear_error():
    with pytest.raises(UnmoorError, match="Cannot reserve"):
        machine.Arena().zeros(2**60, np.uint8)


def test_caches_leave_alone_what_others_have_yet_to_fill(memory):
    graph = random_graph(LONG)
    backends = [CpuBackend(graph) for _ in range(3)]
    first, second, third = map(cache_tokens, backends)
    assert (second, third) == pytest.approx((first / 2, first / 4), rel=0.01)
    backends[2].close()
    backends[1].logits([Span([1], 0, [backends[1].block_count - 1], 1)])  # the system now counts this one as used
    assert cache_tokens(CpuBackend(graph)) == second


def test_a_small_share_of_memory_still_holds_an_ordinary_sequence(memory):
    assert cache_tokens(CpuBackend(random_graph(LONG), BackendOptions(memory_share=0.0001))) == IDLE_TOKENS


def test_of_two_models_that_load_at_once_the_second_sees_the_first(memory):
    graph, reading = random_graph(), threading.Event()
    head = graph.weights["head.weight"]

    def fill_the_memory():
        reading.set()
        threading.Event().wait(0.1)
        memory[0] = 0
        return head.read()

    large = replace(graph, weights={**graph.weights, "head.weight": replace(head, read=fill_the_memory)})
    with ThreadPoolExecutor(1) as helper:
        first = helper.submit(CpuBackend, large)
        assert reading.wait(300)
        with pytest.raises(UnmoorError, match="weights need"):
            CpuBackend(graph)
        assert first.result().block_count


def test_closing_in_the_middle_of_a_request_frees_the_weights_and_the_cache_at_once():
    backend = CpuBackend(random_graph(replace(SPEC, context_length=10**5)), BackendOptions(threads=2))
    by_type = {type(call.record): call.record for call in backend.program.calls}
    regions = [weakref.ref(by_type[records.Multiply].matrix.data.base), weakref.ref(by_type[records.Attend].cache.base)]
    del by_type
    gc.disable()
    try:
        with Model(backend, TOKENIZER) as model:
            next(stream := model.stream([1], ignore_eos=True))
        assert [region() for region in regions] == [None, None]
    finally:
        gc.enable()
    with pytest.raises(EngineError, match="closed"):
        list(stream)


def test_models_that_share_threads_keep_their_answers():
    options, settings = BackendOptions(threads=3), {"temperature": 0, "max_tokens": 100, "ignore_eos": True}
    models = [Model(CpuBackend(random_graph(SPEC, seed=seed), options), TOKENIZER) for seed in range(3)]

    def answer(model):
        return model.generate([[1], [2, 3]], logprobs=0, **settings)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, models)) == list(map(answer, models))


def test_a_program_that_starts_as_a_helper_gives_up_still_wakes_it():
    entered, leave = threading.Semaphore(0), threading.Event()
    kernels = {"lead": lambda *_: None, "assist": lambda *_: (entered.release(), leave.wait())}
    pool, program = Pool(SimpleNamespace(function=kernels.get), threads=2), SimpleNamespace(address=0)
    pool.run(program)
    assert entered.acquire(timeout=60)
    pool.run(program)
    leave.set()
    assert entered.acquire(timeout=10)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_refuses_its_parents_model_and_can_load_its_own():
    script = """
import os, signal, pytest, unmoor
from tests.fixtures import checkpoint_path
from unmoor.backends.cpu.budget import BUDGET

def load():
    return unmoor.load(checkpoint_path("nemo2-llama3"), device="cpu", threads=2)

model = load()
[want] = model.generate([1], temperature=0, max_tokens=9)
with model._engine._backend.pool._turn, BUDGET.loading:  # as when other threads are in a step, and loading
    if not os.fork():
        signal.alarm(30)
        with pytest.raises(unmoor.EngineError, match="fork"):
            model.generate([1])
        print(model.healthy, load().generate([1], temperature=0, max_tokens=9) == [want], flush=True)
        os._exit(0)
os.wait()
next(stream := model.stream([[1]] * 64, n=32, ignore_eos=True))  # the interpreter exits while kernels run
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "False True\n"), done.stderr


@pytest.fixture
def container(monkeypatch, tmp_path):
    """Writes the control groups of a process that may run on three of eight cores."""
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(available=9 * GB))
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 3),
        ({"self": "0::/", "cpu.max": "max 100000"}, 3),
        ({"self": "0::/", "cpu.max": "150000 100000"}, 1),
        ({"self": "0::/jobs/mine", "jobs/cpu.max": "200000 100000", "jobs/mine/cpu.max": "max 100000"}, 2),
        ({"self": "3:cpu,cpuacct:/docker/a", "cpu/cpu.cfs_quota_us": 5, "cpu/cpu.cfs_period_us": 10}, 1),
        ({"self": "3:cpu,cpuacct:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 10}, 3),
    ],
)
def test_threads_follow_affinity_and_a_containers_quota(container, files, cores):
    container(files)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({"self": "0::/", "memory.max": "max", "memory.current": GB}, 9),
        ({"self": "0::/", "memory.max": 5 * GB, "memory.current": 4 * GB, "memory.stat": f"inactive_file {GB}"}, 2),
        ({"self": "0::/jobs/mine", "jobs/memory.max": 5 * GB, "jobs/memory.current": 2 * GB}, 3),
        (
            {
                "self": "4:memory:/mine\n0::/",
                "memory/mine/memory.limit_in_bytes": 5 * GB,
                "memory/mine/memory.usage_in_bytes": 3 * GB,
                "memory/mine/memory.stat": f"active_file 0\ntotal_active_file {2 * GB}",
            },
            4,
        ),
    ],
)
def test_memory_is_what_a_containers_processes_leave_of_its_limit(container, files, free):
    container(files)
    assert machine.free_memory() == free * GB
