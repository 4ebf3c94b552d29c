"""Runs an installed Unmoor's main jobs, so that each dependency is used. Takes the test checkpoints' folder."""

import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from base64 import b64encode
from importlib.metadata import distribution, packages_distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import grpc
import httpx2
from grpc_health.v1 import health_pb2, health_pb2_grpc

import unmoor
from unmoor.text.loading import tiktoken_tokenizer

CHECKPOINTS = Path(sys.argv[1])
PACKAGE = Path(unmoor.__file__).parent
# Those that the extras bring, and those that a Triton provides when it is the host.
OPTIONAL = {"pyarrow", "pydantic", "ray", "torch", "triton", "pytriton", "triton_python_backend_utils"}
GREEDY = ("--temperature", "0", "--max-tokens", "16")


def command(*arguments: object) -> str:
    program = Path(sys.executable).with_name("unmoor")
    return subprocess.run([program, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def fixture(name: str) -> tuple[Path, dict[str, Any]]:
    expected = json.loads((CHECKPOINTS / name / "expected.json").read_text())
    return CHECKPOINTS / name / expected["checkpoint"], expected["cases"][0]


def check_contents() -> None:
    installed = distribution("unmoor")
    assert PACKAGE.is_relative_to(sys.prefix) and not find_spec("torch")
    assert "Apache License" in (installed.read_text("licenses/LICENSE") or "")
    assert command("--version") == f"unmoor {installed.version}\n"

    def normalized(requirement: str) -> str:
        return re.split(r"[^\w-]", requirement)[0].lower().replace("_", "-")

    nodes = [node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    outside = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - OPTIONAL - {"unmoor"}
    owners = packages_distributions()
    imported = {normalized(owners.get(module, [module])[0]) for module in outside}
    declared = {normalized(requirement) for requirement in installed.requires or () if "extra ==" not in requirement}
    assert imported == declared, f"Not declared: {imported - declared}. Not used: {declared - imported}."


def check_generating(folder: Path) -> None:
    path, case = fixture("nemo1-gpt2b-style")
    command("convert", path, folder / "converted")
    for source in (path, folder / "converted"):
        assert command("generate", source, "-p", case["text"], "--dtype=float32", *GREEDY) == case["greedy_text"] + "\n"
    from_hub = ("hf:HuggingFaceTB/SmolLM2-135M-Instruct", "--chat", "--quantize=int8", "--regex=Paris|Rome")
    assert command("generate", *from_hub, "-p", "What is the capital of France?", *GREEDY) == "Paris\n"
    ranks = json.dumps([{"rank": byte, "token_bytes": b64encode(bytes([byte])).decode()} for byte in range(256)])
    assert tiktoken_tokenizer(ranks.encode()).encode("Hi") == [1000 + byte for byte in b"Hi"]


def check_serving() -> None:
    path, case = fixture("nemo2-llama3")
    command("import", "-m", "m", "-s", path, "--dtype=float32")
    ports = json.loads(command("start", "--detach", "--http-port=0", "--grpc-port=0", "--metrics-port=0"))
    try:
        for protocol in ("http", "grpc"):
            remote = ("-m", "m", "-i", protocol, "-p", ports[protocol])
            assert command("infer", *remote, "--prompt", case["text"], *GREEDY).endswith(case["greedy_text"] + "\n")
            assert "Request" in command("profile", *remote, "--output-length=4", "--report=report.html")
        assert "nv_inference_request_success" in command("metrics", "-p", ports["metrics"])
        with grpc.insecure_channel(f"127.0.0.1:{ports['grpc']}") as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health.SERVING
        with httpx2.Client(base_url=f"http://127.0.0.1:{ports['http']}", trust_env=False) as client:
            body = {"model": "m", "prompt": case["text"], "temperature": 0, "max_tokens": 16}
            assert client.post("/v1/completions", json=body).json()["choices"][0]["text"] == case["greedy_text"]
            files = re.findall(r'(?:src|href)="([^"]+\.(?:js|css|svg))"', client.get("/").text)
            assert files and all(client.get(file).is_success for file in files)
    finally:
        command("stop")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"HOME": home, "XDG_STATE_HOME": home, "HF_HUB_CACHE": f"{home}/hub"}
        os.chdir(home)
        check_contents()
        check_generating(Path(home))
        check_serving()
