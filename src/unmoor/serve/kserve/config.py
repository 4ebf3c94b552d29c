"""How the server and its models describe themselves to Triton's clients."""

from importlib.metadata import version
from typing import Any

from google.protobuf.json_format import MessageToDict
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelParameter

from unmoor.errors import NotFoundError
from unmoor.serve.registry import Registry
from unmoor.serve.tensors import Signature, TensorSpec

EXTENSIONS = ("model_repository", "model_configuration", "binary_tensor_data", "parameters", "statistics", "generate")


def server_metadata() -> dict[str, Any]:
    return {"name": "unmoor", "version": version("unmoor"), "extensions": EXTENSIONS}


def model_metadata(registry: Registry, name: str, version: str) -> dict[str, Any]:
    signature = registry.get(name, version).tensor_model.signature

    def tensor(spec: TensorSpec) -> dict[str, Any]:
        return {"name": spec.name, "datatype": spec.datatype, "shape": signature.shape(spec)}

    return {
        "name": name,
        "versions": [version] if version else registry.versions(name),
        "platform": signature.backend,
        "inputs": [tensor(spec) for spec in signature.inputs],
        "outputs": [tensor(spec) for spec in signature.outputs],
    }


def model_statistics(registry: Registry, name: str, version: str) -> dict[str, Any]:
    """Of one version, of every version of a model, or with no name, of every model."""
    models = [served for served in registry.served() if name in ("", served.name) and version in ("", served.version)]
    if name and not models:
        raise NotFoundError(f"Model {name!r} is not available{f' at version {version}' if version else ''}.")
    return {"model_stats": [{"name": s.name, "version": s.version, **s.statistics.report()} for s in models]}


def model_config(name: str, signature: Signature) -> ModelConfig:
    def tensor(spec: TensorSpec) -> dict[str, Any]:
        data_type = "TYPE_STRING" if spec.datatype == "BYTES" else f"TYPE_{spec.datatype}"
        return {"name": spec.name, "data_type": data_type, "dims": spec.dims}

    length = signature.context_length
    return ModelConfig(
        name=name,
        backend=signature.backend,
        version_policy={"latest": {"num_versions": 1}},
        max_batch_size=signature.max_batch_size,
        input=[{**tensor(spec), "optional": spec.optional} for spec in signature.inputs],
        output=[tensor(spec) for spec in signature.outputs],
        optimization={"input_pinned_memory": {"enable": False}, "output_pinned_memory": {"enable": False}},
        instance_group=[{"name": f"{name}_0", "kind": "KIND_CPU", "count": 1}],
        model_transaction_policy={"decoupled": True} if signature.decoupled else None,
        parameters={"max_model_len": ModelParameter(string_value=str(length))} if length else None,
    )


def model_config_json(name: str, signature: Signature) -> dict[str, Any]:
    """As Triton writes it: with the defaults, and with dims as numbers where protobuf would write strings."""
    config = MessageToDict(
        model_config(name, signature), always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    for tensor in config["input"] + config["output"]:
        tensor["dims"] = [int(size) for size in tensor["dims"]]
    return config
