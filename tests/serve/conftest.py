import pytest

from unmoor.serve.registry import FixedRepository
from unmoor.serve.server import Server, ServerOptions
from unmoor.serve.tensors import TensorModel


@pytest.fixture
def serve():
    """Starts a server on free loopback ports: `serve({name: tensor model, or a loader, or {version: loader}})`."""
    servers = []

    def versions(model):
        return model if isinstance(model, dict) else {1: (lambda: model) if isinstance(model, TensorModel) else model}

    def start(models, load=None, **options):
        repository = FixedRepository({name: versions(model) for name, model in models.items()})
        options = ServerOptions(**{"http_port": 0, "grpc_port": 0, "metrics_port": 0, **options})
        servers.append(Server(repository, options, load))
        return servers[-1].start()

    yield start
    for server in servers:
        server.stop(drain=False)
