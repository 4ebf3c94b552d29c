"""The compiled kernels: built once for each CPU and version of their source, and then loaded from the cache."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import llvmlite
from filelock import FileLock
from llvmlite import binding as llvm

from unmoor.backends.cpu.machine import usable_cores
from unmoor.backends.cpu.target import (
    BFLOAT16,
    BYTE_CACHE,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    INT4,
    INT8,
    SCALED_INT4,
    SCALED_INT8,
    Format,
    Target,
)
from unmoor.errors import EngineError
from unmoor.paths import cache_folder

logger = logging.getLogger(__name__)

_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_MOST_COMPILERS = 8


def kernel_formats(target: Target) -> dict[str, Format | None]:
    """Every kernel's name, and the format that it is compiled for."""
    caches = FLOAT32, FLOAT16, target.bfloat16, FLOAT8, BYTE_CACHE
    packed = FLOAT32, FLOAT16, BFLOAT16, target.bfloat16, INT8, INT4
    every = (*packed, FLOAT8, SCALED_INT8, SCALED_INT4)
    by_format = {"attend": caches, "remember": caches, "multiply": every, "pack": packed, "prepare": every}
    plain = dict.fromkeys(("sample", "normalize", "select", "turn", "route", "lead", "assist"))
    return {f"{kernel}.{form.name}": form for kernel, forms in by_format.items() for form in forms} | plain


def target_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = llvm.Target.from_triple(llvm.get_process_triple())
    return triple.create_target_machine(target.cpu, target.features, opt=3, codemodel="jitdefault", jit=True)


class Library:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target))
        objects = cached_objects(target)
        for code in objects.values():
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._addresses = {name: int(self._engine.get_function_address(name)) for name in objects}

    def address(self, kernel: str, form: Format | None = None) -> int:
        return self._addresses[f"{kernel}.{form.name}" if form else kernel]

    def function(self, kernel: str) -> Callable[[int, int, int], None]:
        """A kernel to call from Python. It runs without the GIL."""
        return _KERNEL(self.address(kernel))


load_library = functools.cache(Library)


def cached_objects(target: Target) -> dict[str, bytes]:
    here = Path(__file__).parent
    key = hashlib.sha256(repr((target, llvmlite.__version__, llvm.get_process_triple())).encode())
    for source in (*sorted(here.glob("kernels/*.py")), here / "records.py", here / "target.py", here / "library.py"):
        key.update(source.read_bytes())
    path = cache_folder("kernels") / f"{key.hexdigest()[:24]}.zip"
    if objects := _read(path, target):
        return objects
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a cache that cannot be written costs time, and nothing else
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if objects := _read(path, target):
            return objects
        objects = _compile(target)
        with contextlib.suppress(OSError), zipfile.ZipFile(path, "w") as archive:
            for name, code in objects.items():
                archive.writestr(name, code)
        return objects


def _read(path: Path, target: Target) -> dict[str, bytes] | None:
    """The archive's checksums catch a damaged or half-written file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in kernel_formats(target)}
    except Exception:
        return None


def _compile(target: Target) -> dict[str, bytes]:
    logger.warning("Compiling the kernels for this CPU. This is done once, and takes under half a minute.")
    names, count = list(kernel_formats(target)), min(usable_cores(), _MOST_COMPILERS)
    # Numba only translates; each finished kernel is optimized once, by the builder.
    settings = {"NUMBA_CPU_NAME": target.cpu, "NUMBA_CPU_FEATURES": target.features, "NUMBA_OPT": "0"}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")} | settings
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        compilers = []
        for share in range(count):
            command = [sys.executable, "-P", "-m", "unmoor.backends.cpu.kernels.build", folder, *names[share::count]]
            compilers.append(stack.enter_context(subprocess.Popen(command, env=environment, stderr=subprocess.PIPE)))
            stack.callback(compilers[-1].kill)
        for compiler in compilers:
            complaint = compiler.communicate()[1].decode(errors="replace")
            if compiler.returncode:
                raise EngineError(f"The kernels did not compile for the CPU {target.cpu!r}:\n{complaint}")
        return {name: Path(folder, f"{name}.o").read_bytes() for name in names}
