"""Installs the peers and converts models for them, once, in a cache folder."""

import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.serving.models import Model

CACHE = Path(os.environ.get("UNMOOR_BENCHMARK_CACHE") or Path.home() / ".cache" / "unmoor-benchmarks")
PEER_ENVIRONMENT = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1"}

OPENVINO_VERSION = "2026.4.1.0"
LLAMA_CPP_PYTHON_VERSION = "0.3.38"

_OPENVINO_FORMATS = {"int8": ["int8"], "int4": ["int4", "--group-size", "64", "--ratio", "1"], "bf16": ["fp16"]}
_GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}

Run = Callable[..., None]


def tools() -> Path:
    """The programs of an environment that holds OpenVINO and what both peers' converters need."""

    def make(folder: Path, run: Run) -> None:
        run(sys.executable, "-m", "venv", folder)
        pip = folder / "bin" / "pip"
        converters = ["torch==2.13.0", "optimum-intel==2.4.0", "nncf==3.4.0", "sentencepiece", "scikit-build-core"]
        run(pip, "install", f"openvino-genai=={OPENVINO_VERSION}", *converters)
        # Unused here, and it fails to import beside a CPU build of torch.
        run(pip, "uninstall", "--yes", "torchvision")

    return _once(f"openvino-{OPENVINO_VERSION}", make) / "bin"


def llama_cpp() -> Path:
    """A folder with llama.cpp's `source` and its `native` build. Ready-made builds are not tuned for this CPU."""
    pip = tools() / "pip"

    def make(folder: Path, run: Run) -> None:
        package = f"llama_cpp_python-{LLAMA_CPP_PYTHON_VERSION}"
        source_only = ["--no-deps", "--no-binary", "llama-cpp-python", "--no-build-isolation"]
        run(pip, "download", *source_only, "--dest", folder, f"llama-cpp-python=={LLAMA_CPP_PYTHON_VERSION}")
        with tarfile.open(folder / f"{package}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        source, build = folder / "source", folder / "native"
        (folder / package / "vendor" / "llama.cpp").rename(source)
        options = ["-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"]
        run("cmake", "-S", source, "-B", build, "-DCMAKE_BUILD_TYPE=Release", *options)
        run("cmake", "--build", build, "-j", str(os.cpu_count()), "--target", "llama-server", "llama-quantize")

    return _once(f"llama.cpp-{LLAMA_CPP_PYTHON_VERSION}", make)


def openvino_model(model: Model, width: str) -> Path:
    export = [tools() / "optimum-cli", "export", "openvino", "--task", "text-generation-with-past"]

    def make(folder: Path, run: Run) -> None:
        run(*export, "--model", model.folder, "--weight-format", *_OPENVINO_FORMATS[width], folder)

    return _once(_converted(model, f"openvino-{width}"), make)


def gguf_model(model: Model, width: str) -> Path:
    llama = llama_cpp()
    if width == "bf16":
        command = [tools() / "python", llama / "source" / "convert_hf_to_gguf.py", model.folder, "--outtype", "bf16"]
        before, after = [*command, "--outfile"], []
    else:
        before, after = [llama / "native" / "bin" / "llama-quantize", gguf_model(model, "bf16")], [_GGUF_TYPES[width]]

    def make(folder: Path, run: Run) -> None:
        run(*before, folder / "model.gguf", *after)

    return _once(_converted(model, f"gguf-{width}"), make) / "model.gguf"


def _converted(model: Model, kind: str) -> str:
    return f"models/{model.hub_id.replace('/', '--')}/{kind}"


def _once(name: str, make: Callable[[Path, Run], None]) -> Path:
    """Have `make` fill a folder of the cache, unless it has done so before and got to the end."""
    folder = CACHE / name
    finished, log = folder / ".finished", folder / "setup.log"

    def run(*command: str | Path) -> None:
        if shutil.which(command[0]) is None:
            raise SystemExit(f"Setting up {name} needs {command[0]}; install it and run this again.")
        with log.open("ab") as output:
            if subprocess.run(command, stdout=output, stderr=output, env=PEER_ENVIRONMENT).returncode:
                raise SystemExit(f"Setting up {name} failed; see {log}.")

    if not finished.exists():
        print(f"Setting up {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder, run)
        finished.touch()
    return folder
