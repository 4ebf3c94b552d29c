import pytest
import torch

from unmoor.backends.devices import place
from unmoor.backends.torch.device import Device, Gpu


@pytest.fixture
def gpu(request):
    return request.config.getoption("gpu")


@pytest.fixture
def device_name(gpu):
    return place("cuda").device if gpu else "torch:cpu"


@pytest.fixture
def device(gpu, device_name):
    """One with the Triton kernels. Without a GPU they are interpreted, which is too slow to check at every load."""
    pytest.importorskip("triton")
    from unmoor.backends.torch.kernels.launching import TritonKernels

    if gpu:
        return Gpu(device_name)
    interpreted = Device()
    interpreted.kernels = TritonKernels(native_fp8=False)
    return interpreted


@pytest.fixture
def narrow(gpu):
    """The interpreter has no arithmetic in bfloat16."""
    return torch.bfloat16 if gpu else torch.float16
