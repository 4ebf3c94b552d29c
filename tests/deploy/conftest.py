import subprocess
from pathlib import Path

import pytest

import unmoor
from tests import pytriton_env
from tests.fixtures import checkpoint_path
from unmoor.nemo import DeployPyTriton


@pytest.fixture(scope="package")
def model():
    with unmoor.load(checkpoint_path("nemo1-gpt2b-style"), dtype="float32") as loaded:
        yield loaded


@pytest.fixture
def deployed():
    """Runs a deployable under the name `model`, on free loopback ports."""
    running = []

    def start(deployable, **options):
        running.append(DeployPyTriton("model", model=deployable, **{"port": 0, **options}))
        running[-1].deploy()
        running[-1].run()
        return running[-1]

    yield start
    for deployment in running:
        deployment.stop()


@pytest.fixture
def with_pytriton():
    """Runs one of `scripts/` where PyTriton and NeMo's clients are installed."""
    if not pytriton_env.AVAILABLE:
        pytest.skip("PyTriton does not run on this platform")

    def run(script, *arguments):
        command = [pytriton_env.python(), Path(__file__).parent / "scripts" / script, *map(str, arguments)]
        done = subprocess.run(command, env=pytriton_env.variables(), capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout.splitlines()[-1]

    return run
