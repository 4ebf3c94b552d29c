"""The engines that are compared: how each is set up for a workload, started and put under load."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import psutil

from benchmarks.serving import install
from benchmarks.serving.cache import PEER_ENVIRONMENT
from benchmarks.serving.load import MODEL_NAME, Client, Completion, run_over_http
from benchmarks.serving.models import Model
from benchmarks.serving.processes import UNMOOR, free_ports, server
from benchmarks.serving.workloads import Workload

Settings = dict[str, Any]
RunLoad = Callable[[list[Client]], list[Completion]]

_KERNELS_FOR_AVX2 = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+sse2,+avx,+avx2,+fma,+f16c"}


class Engine(Protocol):
    name: str

    def version(self) -> str: ...

    def install(self) -> None: ...

    def prepare(self, model: Model, width: str) -> str | Path:
        """Convert the model if that has not been done, and give the weights as `start` takes them."""

    def settings(self, workload: Workload, width: str) -> list[Settings]:
        """The settings that may be best for a workload. All are run, and the fastest counts."""

    def start(self, weights: str | Path, width: str, settings: Settings) -> AbstractContextManager[RunLoad]: ...


def serve_command(source: str | Path, width: str) -> tuple[list[object], int]:
    """The `unmoor serve` command for a model on free ports, and its HTTP port."""
    http, grpc, metrics = free_ports(3)
    ports = ["--http-port", http, "--grpc-port", grpc, "--metrics-port", metrics]
    return [UNMOOR, "serve", source, "--name", MODEL_NAME, *width_flags(width), *ports], http


def width_flags(width: str) -> list[str]:
    return ["--dtype", "bfloat16"] if width == "bf16" else ["--quantize", width]


@dataclass(frozen=True)
class Unmoor:
    """Ours, on its defaults whatever the workload."""

    name = "unmoor"
    avx2_only: bool = False

    def version(self) -> str:
        return version("unmoor")

    def install(self) -> None:
        pass

    def prepare(self, model: Model, width: str) -> str:
        return model.source

    def settings(self, workload: Workload, width: str) -> list[Settings]:
        return [{}]

    @contextmanager
    def start(self, weights: str | Path, width: str, settings: Settings) -> Iterator[RunLoad]:
        command, port = serve_command(weights, width)
        environment = os.environ | (_KERNELS_FOR_AVX2 if self.avx2_only else {})
        with server(command, port, "/v2/health/ready", environment):
            yield partial(run_over_http, port)


class OpenVino:
    name = "openvino"

    def version(self) -> str:
        return f"GenAI {install.OPENVINO_VERSION}"

    def install(self) -> None:
        install.tools()

    def prepare(self, model: Model, width: str) -> Path:
        return install.openvino_model(model, width)

    def settings(self, workload: Workload, width: str) -> list[Settings]:
        scheduler = {"max_num_batched_tokens": 512, "cache_size": 4, "enable_prefix_caching": workload.shares_prefix}
        # Larger groups of activations than its default of 32 speed up its products; int4's cannot exceed the weights'.
        group = {"int8": 128, "int4": 64}.get(width)
        properties = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": group} if group else {}
        if not workload.repeats_prompt:
            return [{"scheduler": scheduler, "properties": properties, "generation": {}}]
        # Long drafts win where the model copies faithfully, and short ones where it strays.
        lookups = [{"num_assistant_tokens": draft, "max_ngram_size": 3} for draft in (5, 15)]
        properties = properties | {"prompt_lookup": True}
        return [{"scheduler": scheduler, "properties": properties, "generation": lookup} for lookup in lookups]

    @contextmanager
    def start(self, weights: str | Path, width: str, settings: Settings) -> Iterator[RunLoad]:
        script = Path(__file__).with_name("openvino_worker.py")
        command = [str(install.tools() / "python"), "-P", str(script), str(weights), json.dumps(settings)]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=PEER_ENVIRONMENT) as worker:
            yield partial(self._run, worker)

    @staticmethod
    def _run(worker: "subprocess.Popen[str]", clients: list[Client]) -> list[Completion]:
        assert worker.stdin and worker.stdout
        print(json.dumps(clients, default=asdict), file=worker.stdin, flush=True)
        if not (answer := worker.stdout.readline()):
            raise SystemExit("OpenVINO stopped; its message is above.")
        return [Completion(**completion) for completion in json.loads(answer)]


@dataclass(frozen=True)
class LlamaCpp:
    name = "llama.cpp"
    avx2_only: bool = False

    def version(self) -> str:
        built_for = "AVX2 alone" if self.avx2_only else "this CPU"
        return f"from llama-cpp-python {install.LLAMA_CPP_PYTHON_VERSION}, built for {built_for}"

    def install(self) -> None:
        self._libraries()

    def _libraries(self) -> Path:
        return install.ggml_for_avx2() if self.avx2_only else install.llama_cpp() / "native" / "bin"

    def prepare(self, model: Model, width: str) -> Path:
        return install.gguf_model(model, width)

    def settings(self, workload: Workload, width: str) -> list[Settings]:
        plain = {"--parallel": workload.clients, "--ctx-size": workload.clients * workload.context}
        if workload.repeats_prompt:
            lookup = {"--spec-type": "ngram-simple", "--spec-ngram-simple-size-n": 3, "--spec-ngram-simple-size-m": 15}
            return [plain | lookup]
        return [plain]

    @contextmanager
    def start(self, weights: str | Path, width: str, settings: Settings) -> Iterator[RunLoad]:
        (port,) = free_ports(1)
        threads = min(len(psutil.Process().cpu_affinity()), psutil.cpu_count(logical=False) or 1)
        command = [install.llama_cpp() / "native" / "bin" / "llama-server", "--model", weights, "--threads", threads]
        command += ["--host", "127.0.0.1", "--port", port, *(part for flag in settings.items() for part in flag)]
        libraries = self._libraries().resolve()
        with server(command, port, "/health", os.environ | {"LD_LIBRARY_PATH": str(libraries)}) as process_id:
            loaded = [Path(region.path) for region in psutil.Process(process_id).memory_maps()]
            if {path.parent for path in loaded if path.name.startswith("libggml-cpu")} != {libraries}:
                raise RuntimeError(f"llama.cpp did not take its kernels from {libraries}.")
            yield partial(run_over_http, port)


ENGINES_BY_ISA: dict[str, list[Engine]] = {
    "native": [Unmoor(), OpenVino(), LlamaCpp()],
    "avx2": [Unmoor(avx2_only=True), LlamaCpp(avx2_only=True)],
}
ENGINES = [engine.name for engine in ENGINES_BY_ISA["native"]]
