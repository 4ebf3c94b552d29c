"""The engines that are compared: how each is set up for a workload, started and put under load."""

import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import psutil

from benchmarks.serving import install
from benchmarks.serving.load import MODEL_NAME, Client, Completion, run_over_http
from benchmarks.serving.models import Model
from benchmarks.serving.processes import UNMOOR, free_ports, server
from benchmarks.serving.workloads import Workload

Settings = dict[str, Any]
RunLoad = Callable[[list[Client]], list[Completion]]


class Engine(Protocol):
    name: str

    def version(self) -> str: ...

    def prepare(self, model: Model, width: str) -> str | Path:
        """Install and convert whatever is missing, and give the weights as `start` takes them."""

    def settings(self, workload: Workload, width: str) -> list[Settings]:
        """The settings that may be best for a workload. All are run, and the fastest counts."""

    def start(self, weights: str | Path, width: str, settings: Settings) -> AbstractContextManager[RunLoad]: ...


def serve_command(source: str | Path, width: str) -> tuple[list[object], int]:
    """The `unmoor serve` command for a model on free ports, and its HTTP port."""
    http, grpc, metrics = free_ports(3)
    ports = ["--http-port", http, "--grpc-port", grpc, "--metrics-port", metrics]
    return [UNMOOR, "serve", source, "--name", MODEL_NAME, *quantize_flags(width), *ports], http


def quantize_flags(width: str) -> list[str]:
    return [] if width == "bf16" else ["--quantize", width]


class Unmoor:
    """Ours, on its defaults whatever the workload."""

    name = "unmoor"

    def version(self) -> str:
        return version("unmoor")

    def prepare(self, model: Model, width: str) -> str:
        return f"hf:{model.hub_id}"

    def settings(self, workload: Workload, width: str) -> list[Settings]:
        return [{}]

    @contextmanager
    def start(self, weights: str | Path, width: str, settings: Settings) -> Iterator[RunLoad]:
        command, port = serve_command(weights, width)
        with server(command, port, "/v2/health/ready"):
            yield partial(run_over_http, port)


class OpenVino:
    name = "openvino"

    def version(self) -> str:
        return f"GenAI {install.OPENVINO_VERSION}"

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
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=install.PEER_ENVIRONMENT) as worker:
            yield partial(self._run, worker)

    @staticmethod
    def _run(worker: "subprocess.Popen[str]", clients: list[Client]) -> list[Completion]:
        assert worker.stdin and worker.stdout
        print(json.dumps(clients, default=asdict), file=worker.stdin, flush=True)
        if not (answer := worker.stdout.readline()):
            raise SystemExit("OpenVINO stopped; its message is above.")
        return [Completion(**completion) for completion in json.loads(answer)]


class LlamaCpp:
    name = "llama.cpp"

    def version(self) -> str:
        return f"from llama-cpp-python {install.LLAMA_CPP_PYTHON_VERSION}, built for this CPU"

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
        flags = [part for flag in settings.items() for part in flag]
        with server([*command, "--host", "127.0.0.1", "--port", port, *flags], port, "/health"):
            yield partial(run_over_http, port)


ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Unmoor(), OpenVino(), LlamaCpp())}
