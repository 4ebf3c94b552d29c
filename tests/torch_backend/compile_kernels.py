"""Compiles a model's launches, with no GPU: `python -m tests.torch_backend.compile_kernels 90 [all]`."""

import itertools
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.backends.test_stored import random_quantized
from tests.tiny import LLAMA, random_graph
from tests.torch_backend.models import SCHEMES, SPECS, TOKENS
from unmoor.backends.protocol import BackendOptions, Span
from unmoor.backends.torch.backend import TorchBackend
from unmoor.backends.torch.device import Device
from unmoor.backends.torch.kernels.launching import TritonKernels
from unmoor.backends.torch.matrix import Compressed
from unmoor.model.quantization import Rounding, Scheme
from unmoor.model.spec import Rotary

SHARED_KB = {80: 163, 90: 227, 100: 227}  # for one program; the other GPUs have 99
SPEC = replace(LLAMA, layers=1, hidden_size=256, ffn_size=640, heads=4, kv_heads=1, head_size=128, rotary=Rotary(128))
EVERY_KERNEL = {"norm", "activate", "store", "attend", "merge", "row_scales", "round_inputs", "multiply", "add_parts"}
RNG = np.random.default_rng(0)


def compile_instead_of_launching(capability):
    """Gives the set to which the kernels will be added."""
    compiled, target = set(), GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, grid):
        return lambda *arguments, **keywords: compiled.add(kernel.run(*arguments, grid=grid, warmup=True, **keywords))

    JITFunction.__getitem__ = compile_only
    return compiled


def step(device, spec, tokens, down=None, **options):
    graph = random_graph(spec, dtype=ml_dtypes.bfloat16)
    if down:
        graph.weights["layers.0.down.weight"] = random_quantized((spec.hidden_size, spec.ffn_size), down, RNG)
    backend = TorchBackend(graph, BackendOptions(cache_tokens=256, **options), device)
    backend.logits([Span(TOKENS[:tokens], 0, range(tokens), 1)])


def launch_the_rest(device):
    """Every tile of every scheme, the widest heads, and every family. It takes minutes."""
    tiles = [*itertools.product((1, 16, 40, 70), [torch.bfloat16]), (1, torch.float16), (70, torch.float32)]
    for scheme, (tokens, dtype) in itertools.product(SCHEMES, tiles):
        weight = Compressed.of([random_quantized((128, 1024), scheme, RNG).read_stored()], scheme, device.place)
        scales = torch.ones(tokens, 1) if scheme.inputs else None
        device.kernels.multiply(weight, None, torch.ones(tokens, 1024, dtype=dtype), scales, dtype)
    for tokens in (1, 70):
        for options in ({}, {"kv_cache": "fp8"}, {"dtype": "float32"}):
            step(device, replace(SPEC, head_size=256), tokens, **options)
        for spec in SPECS.values():
            if not spec.experts:  # their routing reads a kernel's result
                step(device, spec, tokens)


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main(capability, everything):
    compiled, device = compile_instead_of_launching(capability), Device()
    device.kernels = TritonKernels(native_fp8=capability >= 89)
    step(device, SPEC, 70, Scheme("fp8", inputs=Rounding("fp8")))
    step(device, SPEC, 1, Scheme("int4", 32), kv_cache="fp8")

    assert {kernel.name for kernel in compiled} == EVERY_KERNEL
    assert not [kernel.name for kernel in compiled if spilled_bytes(kernel) > 64]  # a few registers cost little
    products = [kernel.asm["ptx"] for kernel in compiled if kernel.name == "multiply"]
    assert all("mma" in ptx and "cp.async" in ptx for ptx in products), "no tensor cores, or no loading ahead"
    assert any("e4m3.e4m3" in ptx or "f8f6f4" in ptx for ptx in products) == (capability >= 89)
    if everything:
        launch_the_rest(device)
    for kernel in compiled:
        assert kernel.metadata.shared <= 1024 * SHARED_KB.get(capability, 99), (kernel.name, kernel.src.constants)
    print(f"{len(compiled)} kernels compiled for sm_{capability}")


if __name__ == "__main__":
    main(int(sys.argv[1]), everything="all" in sys.argv)
