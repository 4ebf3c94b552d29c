"""Serves a deployable written for PyTriton, and prints what PyTriton's client gets from it."""

import json

import numpy as np
from pytriton.client import DecoupledModelClient, ModelClient
from pytriton.decorators import batch, fill_optionals, first_value
from pytriton.model_config import Tensor

from unmoor.nemo import DeployPyTriton


class Scale:
    get_triton_input = (
        Tensor(name="x", shape=(-1,), dtype=np.float32),
        Tensor(name="factor", shape=(1,), dtype=np.int64, optional=True),
    )
    get_triton_output = (Tensor(name="y", shape=(-1,), dtype=np.float32),)

    @fill_optionals(factor=np.array([10]))
    @batch
    @first_value("factor")
    def triton_infer_fn(self, **inputs):
        return [inputs["x"] * int(inputs["factor"])]

    @batch
    def triton_infer_fn_streaming(self, x):
        yield from ({"y": x + step} for step in range(3))


x = np.array([[1, 2]], np.float32)
whole, pieces = (DeployPyTriton("scale", model=Scale(), port=0, streaming=streaming) for streaming in (False, True))
for deployment in (whole, pieces):
    deployment.deploy()
    deployment.run()
with ModelClient(f"127.0.0.1:{whole.ports.http}", "scale") as client:
    replies = [client.infer_batch(x=x), client.infer_batch(x=x, factor=np.array([[3]]))]
with DecoupledModelClient(f"grpc://127.0.0.1:{pieces.ports.grpc}", "scale") as client:
    replies += client.infer_batch(x=x)
print(json.dumps([reply["y"].tolist() for reply in replies]))
