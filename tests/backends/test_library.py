"""The cache of compiled kernels."""

import logging
import subprocess
import sys

import pytest

from tests.backends.targets import HOST
from unmoor.backends.cpu import library
from unmoor.backends.cpu.target import Target


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """An empty cache, and a compiler that hands out the real kernels at once."""
    objects, targets = library.cached_objects(HOST), []
    monkeypatch.setenv("UNMOOR_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "_compile", lambda target: targets.append(target) or objects)
    return targets


def test_kernels_are_compiled_once_for_each_cpu(compilations):
    other = Target("another", HOST.features)
    for target in (HOST, HOST, other, other, HOST):
        library.cached_objects(target)
    assert compilations == [HOST, other]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-99], lambda data: data[:999] + b"??" + data[1001:], lambda _: b""]
)
def test_a_damaged_cache_is_rebuilt(compilations, tmp_path, damage):
    good = library.cached_objects(HOST)
    [archive] = tmp_path.glob("kernels/*.zip")
    archive.write_bytes(damage(archive.read_bytes()))
    assert library.cached_objects(HOST) == library.cached_objects(HOST) == good
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_does_not_stop_a_run(compilations, tmp_path):
    (tmp_path / "kernels").write_text("a file, where the folder should be")
    assert library.Library(HOST).address("sample")


def test_compiling_says_so_and_names_a_failure(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("UNMOOR_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "kernel_formats", lambda _: {"no_such_kernel": None})
    with caplog.at_level(logging.WARNING), pytest.raises(library.EngineError, match="did not compile"):
        library.cached_objects(HOST)
    assert "Compiling the kernels" in caplog.text


def test_a_warm_run_loads_neither_numba_nor_torch():
    library.cached_objects(HOST)
    script = """
import sys, unmoor
from tests.fixtures import checkpoint_path
unmoor.load(checkpoint_path("nemo2-llama3"), device="cpu").generate("Hello", max_tokens=2)
print(sorted({"numba", "torch"} & set(sys.modules)))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (run.stdout, run.stderr) == ("[]\n", "")
