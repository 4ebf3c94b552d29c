"""The compiled kernels: built once for each CPU and version of their source, and then loaded from the cache."""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import io
import logging
import os
import sys
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from subprocess import PIPE, Popen
from typing import IO

import llvmlite
from filelock import FileLock
from llvmlite import binding as llvm

from unmoor.backends.cpu.machine import usable_cores
from unmoor.backends.cpu.records import ACTIVATIONS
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
from unmoor.errors import EngineError, UnmoorError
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
    """A cache that cannot be read or written costs time, and nothing else."""
    names = list(kernel_formats(target))
    try:
        path = cache_folder("kernels") / f"{_fingerprint(target)}.zip"
    except UnmoorError:
        return compile_objects(target, names)
    if objects := _read(path, names):
        return objects
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # the latter, where the file system has no locks
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if objects := _read(path, names):
            return objects
        objects = compile_objects(target, names)
        with contextlib.suppress(OSError):
            write_objects(path, objects)
        return objects


def _fingerprint(target: Target) -> str:
    here = Path(__file__).parent
    key = hashlib.sha256(repr((target, ACTIVATIONS, llvmlite.__version__, llvm.get_process_triple())).encode())
    for source in (*sorted(here.glob("kernels/*.py")), here / "records.py", here / "target.py", here / "library.py"):
        key.update(source.read_bytes())
    return key.hexdigest()[:24]


def write_objects(file: Path | IO[bytes], objects: Mapping[str, bytes]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, code in objects.items():
            archive.writestr(name, code)


def _read(file: Path | IO[bytes], names: Sequence[str]) -> dict[str, bytes]:
    """Nothing, if the file is absent, damaged or half written, which the archive's checksums show."""
    try:
        with zipfile.ZipFile(file) as archive:
            return {name: archive.read(name) for name in names}
    except Exception:
        return {}


def compile_objects(target: Target, names: Sequence[str]) -> dict[str, bytes]:
    """The results come through pipes, so a machine with no writable folder can compile too."""
    logger.warning("Compiling the kernels for this CPU. This is done once, and takes under half a minute.")
    count = min(usable_cores(), _MOST_COMPILERS, len(names))
    # Numba only translates; each finished kernel is optimized once, by the builder.
    settings = {"NUMBA_CPU_NAME": target.cpu, "NUMBA_CPU_FEATURES": target.features, "NUMBA_OPT": "0"}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")} | settings
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    objects: dict[str, bytes] = {}
    with contextlib.ExitStack() as stack:
        compilers = {}
        for share in (names[first::count] for first in range(count)):
            command = [sys.executable, "-P", "-m", "unmoor.backends.cpu.kernels.build", *share]
            compiler = stack.enter_context(Popen(command, env=environment, stdout=PIPE, stderr=PIPE))
            stack.callback(compiler.kill)
            atexit.register(compiler.kill)  # a server that stops does not wait for the thread that loads
            stack.callback(atexit.unregister, compiler.kill)
            compilers[compiler] = share
        for compiler, share in compilers.items():
            archive, complaint = compiler.communicate()
            if not (compiled := _read(io.BytesIO(archive), share)):
                reason = complaint.decode(errors="replace") or f"The compiler ended with status {compiler.returncode}."
                raise EngineError(f"The kernels did not compile for the CPU {target.cpu!r}:\n{reason}")
            objects |= compiled
    return objects
