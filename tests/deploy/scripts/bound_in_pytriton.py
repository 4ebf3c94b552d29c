"""Binds Unmoor's deployable in a real PyTriton, and prints what both kinds of client get from it."""

import json
import sys

import numpy as np
from pytriton.client import DecoupledModelClient
from pytriton.model_config import ModelConfig
from pytriton.triton import Triton, TritonConfig

from benchmarks.serving.processes import free_ports
from unmoor.nemo import MegatronLLMDeployable, NemoQueryLLM

prompts, (http_port, grpc_port) = json.loads(sys.argv[2]), free_ports(2)
deployable = MegatronLLMDeployable(sys.argv[1], dtype="float32")
tensors = {"inputs": deployable.get_triton_input, "outputs": deployable.get_triton_output}
config = TritonConfig(
    http_address="127.0.0.1", http_port=http_port, grpc_address="127.0.0.1", grpc_port=grpc_port, allow_metrics=False
)
with Triton(config=config) as triton:
    triton.bind("whole", deployable.triton_infer_fn, **tensors, strict=True)
    triton.bind("pieces", deployable.triton_infer_fn_streaming, **tensors, config=ModelConfig(decoupled=True))
    triton.run()
    whole = NemoQueryLLM(f"127.0.0.1:{http_port}", "whole").query_llm(prompts, max_output_len=8)
    with DecoupledModelClient(f"grpc://127.0.0.1:{grpc_port}", "pieces") as client:
        rows = np.char.encode(prompts)[:, None]
        *_, last = client.infer_batch(prompts=rows, max_output_len=np.full(rows.shape, 8))
    streamed = [[text.decode()] for text in last["outputs"].flat]
print(json.dumps([whole.tolist(), streamed]))
