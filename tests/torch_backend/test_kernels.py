"""The Triton kernels against plain torch: interpreted, or with --gpu for real."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.backends.test_stored import random_quantized
from tests.tiny import LLAMA, random_graph
from tests.torch_backend.models import SCHEMES, SPECS, all_logits, quantized_graph, row_errors
from unmoor.backends.protocol import BackendOptions, Span
from unmoor.backends.torch import functional
from unmoor.backends.torch.backend import TorchBackend
from unmoor.backends.torch.device import Device
from unmoor.backends.torch.matrix import Compressed
from unmoor.backends.torch.plain import Kernels
from unmoor.errors import UnmoorError
from unmoor.model.quantization import Scheme

SMALL = replace(LLAMA, layers=1, heads=4, kv_heads=1)
OPTIONS = BackendOptions(cache_tokens=256)


def errors_against_plain(graph, device, options=OPTIONS):
    return row_errors(all_logits(TorchBackend(graph, options, device)), all_logits(TorchBackend(graph, options)))


@pytest.mark.parametrize("name", [name for name in SPECS if "experts" not in name])
def test_every_feature_in_float32(name, device):
    spec = SPECS[name]
    spec = replace(
        spec,
        layers=1,
        windows=spec.windows[1:],
        heads=spec.heads // spec.kv_heads * min(2, spec.kv_heads),
        kv_heads=min(2, spec.kv_heads),
    )
    assert errors_against_plain(random_graph(spec, biases=True), device).max() < 1e-5


def test_a_quantized_model_in_sixteen_bits(device, narrow):
    options = replace(OPTIONS, dtype=str(narrow).removeprefix("torch."))
    assert errors_against_plain(quantized_graph(SMALL), device, options).max() < 0.04


@pytest.mark.parametrize("native", [False, True])
def test_an_fp8_cache(native, device):
    device.kernels = kernels_for(device, native)
    errors = errors_against_plain(random_graph(replace(SMALL, cache_scales=((0.004, 17.0),))), device)
    assert np.quantile(errors, 0.1) < 1e-5 and errors.max() < 0.02


def kernels_for(device, native):
    if native and device.place.type == "cuda" and torch.cuda.get_device_capability(device.place) < (8, 9):
        pytest.skip("this GPU has no FP8")
    return type(device.kernels)(native)


@pytest.mark.parametrize(
    ("scheme", "native"), [(s, n) for s in SCHEMES for n in (False, True) if s.element == "fp8" or not n], ids=str
)
def test_compressed_products(scheme, native, device, gpu, narrow):
    rng, kernels = np.random.default_rng(0), kernels_for(device, native)
    cases = [(3, 650, torch.float32, 2e-5), (70, 200, narrow, 1e-2)]
    cases += [(tokens, 1100, narrow, 1e-2) for tokens in (1, 16, 40)] if gpu else []  # the other tiles
    for tokens, depth, dtype, tolerance in cases:
        tensor = random_quantized((70, depth), scheme, rng)
        weight = Compressed.of([tensor.read_stored()], scheme, device.place)
        assert weight.codes.nbytes <= 128 * (depth + 127) * (0.5 if scheme.element == "int4" else 1)
        x, bias = (torch.tensor(rng.standard_normal(shape, np.float32)) for shape in [(tokens, depth), 70])
        x, scales = x.to(dtype), None
        if rounding := scheme.inputs:
            scales = kernels.row_scales(x.to(device.place), rounding.element)
            scales = torch.full_like(scales, rounding.scale) if rounding.scale else scales
        got = kernels.multiply(weight, bias.to(device.place), x.to(device.place), scales, dtype)
        inputs = functional.rounded(x.float(), rounding) if rounding else x.float()
        wanted = inputs.numpy() @ tensor.read().T + bias.numpy()
        loose = native and rounding and device.place.type == "cuda"  # FP8 tensor cores keep about 14 bits of a sum
        assert row_errors(got.float().cpu().numpy(), wanted).max() < max(tolerance, 1e-3 if loose else 0)


def test_bytes_may_have_zero_points(device):
    rng, scheme = np.random.default_rng(0), Scheme("int8", 64)
    stored = random_quantized((40, 200), scheme, rng).read_stored()
    stored = replace(stored, zeros=rng.integers(-128, 128, stored.scales.shape, np.int8))
    weight, x = Compressed.of([stored], scheme, device.place), rng.standard_normal((2, 200), np.float32)
    for kernels in (device.kernels, Kernels()):
        got = kernels.multiply(weight, None, torch.tensor(x, device=device.place), None, torch.float32)
        assert row_errors(got.cpu().numpy(), x @ stored.expand(scheme).T).max() < 1e-5


@pytest.mark.parametrize("element", ["int8", "fp8"])
def test_every_level_and_every_tie_rounds_as_in_torch(element, device):
    from unmoor.backends.torch.kernels.rows import round_inputs

    codes = torch.arange(127, dtype=torch.uint8)
    levels = codes.view(torch.float8_e4m3fn).float() if element == "fp8" else torch.arange(131.0)
    ties = (levels[1:] + levels[:-1]) / 2
    x = torch.cat([levels, ties, ties * 1.000001, ties * 0.999999, torch.tensor([1e9, 1e-9])])
    x = torch.cat([x, -x]).to(device.place)
    out = torch.empty_like(x, dtype=torch.uint8 if element == "fp8" else torch.int8)
    round_inputs[1,](x, x.new_ones(1), out, 1, WIDTH=len(x), ELEMENT=element, PER_ROW=0, SIZE=2048)
    got = out.view(torch.float8_e4m3fn) if element == "fp8" else out
    assert torch.equal(got.float(), functional.snap(x, element))


def test_loading_accepts_right_kernels(device):
    device.is_checked = True
    graph = quantized_graph(replace(SMALL, cache_scales=((0.1, 0.1),)))
    assert TorchBackend(graph, BackendOptions(dtype="float16", cache_tokens=1), device).block_count == 1


@pytest.mark.parametrize("kernel", ["norm", "activate", "store", "attend", "row_scales", "multiply"])
def test_loading_refuses_a_kernel_that_gets_one_row_wrong(kernel):
    def faulty(*arguments):
        result = getattr(Kernels(), kernel)(*arguments)
        (result[1] if kernel == "norm" else result)[-1] *= 1.1
        return result

    device = Device()
    device.is_checked, device.kernels = True, Kernels()
    setattr(device.kernels, kernel, faulty)
    with pytest.raises(UnmoorError, match=r"kernel does not match plain PyTorch.*--device cpu"):
        TorchBackend(quantized_graph(), OPTIONS, device)


def test_loading_refuses_a_recording_that_does_not_replay():
    device = Device()
    device.is_checked, device.record = True, lambda work: lambda: None
    with pytest.raises(UnmoorError, match="recorded decode step"):
        TorchBackend(random_graph(), OPTIONS, device)


def test_a_decode_step_asks_nothing_of_the_host(device):
    """A CUDA graph cannot hold an op that returns a number, sizes its result from data, or copies from the host."""
    if device.place.type == "cuda":
        pytest.skip("loading captures the graphs, which proves it")
    ops = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            ops.add(op)
            return op(*arguments, **keywords or {})

    def spied(work):
        def replay():
            with Spy():
                work()

        return replay

    device.record = spied
    TorchBackend(quantized_graph(SMALL), OPTIONS, device).logits([Span([1], 0, [0], 1)])
    names = {op.__name__.partition(".")[0] for op in ops}
    assert "index_select" in names
    assert not names & {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "lift_fresh", "bincount"}


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
def test_the_kernels_compile_for_ampere_and_hopper(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    command, root = [sys.executable, "-m", "tests.torch_backend.compile_kernels"], Path(__file__).parents[2]
    compilers = [subprocess.Popen([*command, capability], cwd=root) for capability in ("80", "90")]
    assert [compiler.wait() for compiler in compilers] == [0, 0]
