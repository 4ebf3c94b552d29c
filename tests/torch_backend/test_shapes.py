"""Real models' shapes with --gpu, and a tiny one without."""

from dataclasses import replace

import pytest

from benchmarks import gpu as benchmark
from benchmarks.gpu_models import FORMATS, SHAPES, random_llama
from tests.torch_backend.models import all_logits, row_errors
from unmoor.backends.protocol import BackendOptions
from unmoor.backends.torch.backend import TorchBackend
from unmoor.backends.torch.device import Device


@pytest.mark.parametrize("form", FORMATS)
def test_the_kernels_and_recordings_match_plain_torch(form, device, gpu, narrow):
    """Two layers have every shape, and leave rounding errors no room to grow."""
    scheme, options = FORMATS[form]
    options = BackendOptions(dtype=str(narrow).removeprefix("torch."), cache_tokens=256, **options)
    plain = Device()
    plain.place = device.place
    for spec in [replace(SHAPES[name], layers=2) for name in SHAPES if name != "tiny"] if gpu else [SHAPES["tiny"]]:
        got, wanted = (all_logits(TorchBackend(random_llama(spec, scheme), options, each)) for each in (device, plain))
        assert row_errors(got, wanted).max() < (0.15 if scheme else 0.04)


def test_the_benchmark_runs(device_name, capsys):
    benchmark.main(["--device", device_name, "--shapes", "tiny", "--clients", "2", "--prompt", "4", "--tokens", "4"])
    assert sum(line.startswith(("| Unmoor", "| transformers")) for line in capsys.readouterr().out.splitlines()) == 6
