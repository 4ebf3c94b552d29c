"""NeMo's names, so that only imports change."""

from typing import Any

from unmoor.lazy import import_name

_HOMES = {
    "CommonInferenceParams": "inference",
    "DeployPyTriton": "deploy",
    "ExportConfig": "quantization",
    "ITritonDeployable": "deployable",
    "InferenceRequest": "inference",
    "MegatronLLMDeployable": "deployable",
    "NemoQueryLLM": "query",
    "NemoQueryLLMPyTorch": "query",
    "QuantizationConfig": "quantization",
    "SamplingParams": "inference",
    "Status": "inference",
    "Tensor": "deployable",
    "batch": "deployable",
    "first_value": "deployable",
    "lightning": "lightning",
    "llm": "llm",
    "megatron_utils": "megatron_utils",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    return import_name(__name__, name, _HOMES)
