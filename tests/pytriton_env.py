"""An environment with a real Triton, which needs NumPy 1. It is built once, and borrows the rest from this one."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zlib
from functools import cache
from pathlib import Path

from filelock import FileLock

from unmoor.paths import cache_folder

AVAILABLE = sys.platform == "linux" and sys.version_info < (3, 13)  # where PyTriton and NumPy 1 have wheels
_INSTALLS = (
    ["nvidia-pytriton==0.7.0", "numpy==1.26.4"],
    ["--no-deps", "--ignore-requires-python", "nemo-export-deploy==0.7.1"],  # only its clients, so none of CUDA
)
_FOLDER = cache_folder("pytriton") / f"{zlib.crc32(repr((sys.prefix, sys.version, _INSTALLS)).encode()):08x}"
_PACKAGES = Path(sysconfig.get_path("purelib", "venv", {"base": str(_FOLDER)}))
_TRITON = _PACKAGES / "pytriton/tritonserver"


@cache
def python():
    interpreter = _FOLDER / "bin/python"
    _FOLDER.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{_FOLDER}.lock"):
        if not (_FOLDER / "complete").exists():
            venv.create(_FOLDER, clear=True, symlinks=True, with_pip=True)
            borrowed = "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
            (_PACKAGES / "borrowed.pth").write_text(borrowed)
            for arguments in _INSTALLS:
                subprocess.run([interpreter, "-m", "pip", "install", "-q", "--no-compile", *arguments], check=True)
            stub = _TRITON / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
            Path(shutil.copy(stub, _TRITON / "backends/python")).chmod(0o755)
            (_FOLDER / "complete").touch()
    return interpreter


def variables():
    """Triton's Python backend embeds whichever interpreter it finds first."""
    return os.environ | {
        "PATH": f"{python().parent}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{_PACKAGES / 'nvidia_pytriton.libs'}",
        "PYTHONPATH": str(Path(__file__).parent.parent),
    }


def tritonserver(repository, http_port, grpc_port):
    """The command for the stock server, on loopback."""
    python()
    return [
        _TRITON / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={_TRITON / 'backends'}",
        *("--http-address=127.0.0.1", f"--http-port={http_port}"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}"),
        *("--allow-metrics=false", "--exit-timeout-secs=5"),
    ]
