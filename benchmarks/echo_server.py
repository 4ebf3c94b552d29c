"""The server side of `benchmarks.echo`. Only the import of `DeployPyTriton` differs between the two hosts."""

import importlib
import os
import sys

import numpy as np
from pytriton.decorators import batch
from pytriton.model_config import Tensor


class Echo:
    get_triton_input = (Tensor(name="x", shape=(-1,), dtype=np.float32),)
    get_triton_output = (Tensor(name="y", shape=(-1,), dtype=np.float32),)

    @batch
    def triton_infer_fn(self, **inputs):
        return {"y": inputs["x"]}


if __name__ == "__main__":
    host, http_port, grpc_port, metrics_port = sys.argv[1:]
    # NeMo has no argument for the metrics port, and leaves it open on every interface.
    os.environ.update(
        PYTRITON_TRITON_CONFIG_METRICS_ADDRESS="127.0.0.1", PYTRITON_TRITON_CONFIG_METRICS_PORT=metrics_port
    )
    module = importlib.import_module({"pytriton": "nemo_deploy", "unmoor": "unmoor.nemo"}[host])
    deployment = module.DeployPyTriton(
        "echo", model=Echo(), address="127.0.0.1", http_port=int(http_port), grpc_port=int(grpc_port)
    )
    deployment.deploy()
    deployment.serve()
