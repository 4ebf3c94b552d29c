import gc
import os
import signal

from hypothesis import HealthCheck, settings

UNTIMED = settings(deadline=None, suppress_health_check=[HealthCheck.too_slow], database=None)
settings.register_profile("seeded", UNTIMED, derandomize=True)
settings.register_profile("fuzz", UNTIMED, derandomize=False, max_examples=3000, print_blob=True)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/torch_backend on a GPU, and not interpreted")


def pytest_configure(config):
    # A run that was started in the background ignores Ctrl-C, and would pass that on to the commands under test.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["TRITON_INTERPRET"] = "0" if config.getoption("gpu") else "1"  # Triton reads it as it is imported


def pytest_collection_finish():
    """A full garbage collection over all that the tests import would stall every server in this process."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its objects as leaked
