"""The cache of compiled kernels."""

import logging
import pwd
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from tests.backends.targets import HOST
from unmoor.backends.cpu import library
from unmoor.backends.cpu.target import Target


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """An empty cache, and a compiler that hands out the real kernels at once."""
    objects, targets = library.cached_objects(HOST), []
    monkeypatch.setenv("UNMOOR_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "compile_objects", lambda target, _: targets.append(target) or objects)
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


def test_a_user_with_no_home_and_no_writable_folder_can_compile(monkeypatch):
    for name in ("UNMOOR_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    monkeypatch.setattr(library, "kernel_formats", lambda _: {"select": None})
    assert library.Library(HOST).address("select")


@pytest.mark.parametrize(("found", "dot"), [(["ASIMDHP", "ASIMDDP"], "arm"), ([], "portable")])
def test_arms_dot_product_is_found_though_llvm_does_not_report_it(monkeypatch, found, dot):
    for name in ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": {"baseline": ["NEON"], "found": found}})
    assert Target.detect().has("neon") and Target.detect().byte_dot == dot


def test_compiling_says_so_and_names_a_failure(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("UNMOOR_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "kernel_formats", lambda _: {"no_such_kernel": None})
    with caplog.at_level(logging.WARNING), pytest.raises(library.EngineError, match="did not compile"):
        library.cached_objects(HOST)
    assert "Compiling the kernels" in caplog.text


def test_a_warm_run_imports_no_compiler_and_no_framework():
    library.cached_objects(HOST)
    script = """
import sys, unmoor
from tests.fixtures import checkpoint_path
unmoor.load(checkpoint_path("nemo1-gpt2b-style"), device="cpu").generate("Hello", max_tokens=2)
print(sorted({"numba", "torch", "transformers", "nemo"} & set(sys.modules)))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (run.stdout, run.stderr) == ("[]\n", "")
