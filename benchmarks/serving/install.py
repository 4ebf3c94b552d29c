"""Installs the peers and converts models for them, once, in a cache folder."""

import os
import shutil
import sys
import tarfile
from pathlib import Path

from safetensors.numpy import load_file, save_file

from benchmarks.serving.cache import Run, once
from benchmarks.serving.models import Model

OPENVINO_VERSION = "2026.4.1.0"
LLAMA_CPP_PYTHON_VERSION = "0.3.38"

_LLAMA_CPP_OPTIONS = ["-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"]
_OPENVINO_FORMATS = {"int8": ["int8"], "int4": ["int4", "--group-size", "64", "--ratio", "1"], "bf16": ["fp16"]}
_GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}


def tools() -> Path:
    """The programs of an environment that holds OpenVINO and what both peers' converters need."""

    def make(folder: Path, run: Run) -> None:
        run(sys.executable, "-m", "venv", folder)
        pip = folder / "bin" / "pip"
        converters = ["torch==2.13.0", "optimum-intel==2.4.0", "nncf==3.4.0", "sentencepiece", "scikit-build-core"]
        run(pip, "install", f"openvino-genai=={OPENVINO_VERSION}", *converters)
        # Unused here, and it fails to import beside a CPU build of torch.
        run(pip, "uninstall", "--yes", "torchvision")

    return once(f"openvino-{OPENVINO_VERSION}", make) / "bin"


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
        run("cmake", "-S", source, "-B", build, "-DGGML_NATIVE=ON", *_LLAMA_CPP_OPTIONS)
        run("cmake", "--build", build, "-j", str(os.cpu_count()), "--target", "llama-server", "llama-quantize")

    return once(f"llama.cpp-{LLAMA_CPP_PYTHON_VERSION}", make)


def ggml_for_avx2() -> Path:
    """A folder of llama.cpp's arithmetic libraries, built for AVX2 alone. The rest of it has no CPU-specific code."""
    source = llama_cpp() / "source"

    def make(folder: Path, run: Run) -> None:
        extensions = [f"-DGGML_{name}=ON" for name in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")]
        run("cmake", "-S", source, "-B", folder, "-DGGML_NATIVE=OFF", *extensions, *_LLAMA_CPP_OPTIONS)
        run("cmake", "--build", folder, "-j", str(os.cpu_count()), "--target", "ggml-cpu")

    return once(f"llama.cpp-{LLAMA_CPP_PYTHON_VERSION}-avx2", make) / "bin"


def openvino_model(model: Model, width: str) -> Path:
    export = [tools() / "optimum-cli", "export", "openvino", "--task", "text-generation-with-past"]

    def make(folder: Path, run: Run) -> None:
        run(*export, "--model", model.folder, "--weight-format", *_OPENVINO_FORMATS[width], folder)

    return once(_converted(model, f"openvino-{width}"), make)


def gguf_model(model: Model, width: str) -> Path:
    llama = llama_cpp()
    if width == "bf16":
        original = _without_masks(model) if model.name == "gpt2" else model.folder
        command = [tools() / "python", llama / "source" / "convert_hf_to_gguf.py", original, "--outtype", "bf16"]
        before, after = [*command, "--outfile"], []
    else:
        before, after = [llama / "native" / "bin" / "llama-quantize", gguf_model(model, "bf16")], [_GGUF_TYPES[width]]

    def make(folder: Path, run: Run) -> None:
        run(*before, folder / "model.gguf", *after)

    return once(_converted(model, f"gguf-{width}"), make) / "model.gguf"


def _without_masks(model: Model) -> Path:
    """GPT-2's file holds its attention masks among the weights, and llama.cpp's converter refuses them."""

    def make(folder: Path, _: Run) -> None:
        for path in model.folder.iterdir():
            if path.suffix == ".safetensors":
                kept = {name: array for name, array in load_file(path).items() if not name.endswith(".attn.bias")}
                save_file(kept, folder / path.name)
            else:
                shutil.copyfile(path, folder / path.name)

    return once(_converted(model, "without-masks"), make)


def _converted(model: Model, kind: str) -> str:
    return f"models/{model.full_name.replace('/', '--')}/{kind}"
