"""Compiles, with no GPU, each launch that a model makes: `python -m tests.torch_backend.compile_kernels 90 [all]`."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.backends.test_stored import COMPRESSED, random_quantized
from tests.tiny import LLAMA, random_graph
from tests.torch_backend.models import SPECS, TOKENS, all_logits
from unmoor.backends.protocol import BackendOptions, Span
from unmoor.backends.torch.backend import TorchBackend
from unmoor.backends.torch.device import Device
from unmoor.backends.torch.kernels.launching import TritonKernels
from unmoor.model.quantization import Rounding, Scheme
from unmoor.model.spec import Rotary

SHARED_BYTES = 99 * 1024  # for one program, on the smallest of the supported GPUs
SPEC = replace(LLAMA, layers=1, hidden_size=256, ffn_size=256, heads=4, kv_heads=1, head_size=128, rotary=Rotary(128))
EVERY_KERNEL = {"norm", "activate", "store", "attend", "merge", "round_inputs", "multiply", "add_parts"}


def graph_of(spec, **schemes):
    graph = random_graph(spec, dtype=ml_dtypes.bfloat16)
    for role, scheme in schemes.items():
        name = f"layers.0.{role}.weight"
        graph.weights[name] = random_quantized(graph.weights[name].shape, scheme, np.random.default_rng(0))
    return graph


def main(capability, everything):
    compiled = set()
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, grid):
        return lambda *arguments, **keywords: compiled.add(kernel.run(*arguments, grid=grid, warmup=True, **keywords))

    JITFunction.__getitem__ = compile_only
    device = Device()
    device.kernels = TritonKernels(native_fp8=capability >= 89)

    def backend(graph, **options):
        return TorchBackend(graph, BackendOptions(cache_tokens=256, **options), device)

    fp8 = Scheme("fp8", inputs=Rounding("fp8"))
    backend(graph_of(SPEC, down=fp8)).logits([Span(TOKENS[:70], 0, range(3), 1)])
    backend(graph_of(SPEC, down=Scheme("int4", 32)), kv_cache="fp8").logits([Span([1], 0, [0], 1)])
    for dtype in ("bfloat16", "float16", "float32") if everything else ():
        graphs = [graph_of(SPEC, down=scheme) for scheme in COMPRESSED]
        graphs += [graph_of(replace(SPEC, head_size=256, cache_scales=scales)) for scales in ((), ((1.0, 1.0),))]
        graphs += [random_graph(spec, biases=True) for spec in SPECS.values()] if dtype == "bfloat16" else []
        for graph in graphs:
            all_logits(each := backend(graph, dtype=dtype))
            each.logits([Span(TOKENS[:70], 0, range(70), 1)])

    assert {kernel.name for kernel in compiled} == EVERY_KERNEL
    for kernel in compiled:
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES, (kernel.name, kernel.src.constants)
    products = [kernel.asm["ptx"] for kernel in compiled if kernel.name == "multiply"]
    assert any(".bf16.bf16" in ptx for ptx in products), "no product uses the tensor cores"
    assert any(".e4m3.e4m3" in ptx for ptx in products) == (capability >= 89)
    print(f"{len(compiled)} kernels compiled for sm_{capability}")


if __name__ == "__main__":
    main(int(sys.argv[1]), everything="all" in sys.argv)
