"""What to replicate, how many times, and what each replica reserves."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from typing import Any, Self

from pydantic import PositiveInt, ValidationError, create_model

from unmoor.api import load
from unmoor.choices import DialectName
from unmoor.errors import ServerError
from unmoor.serve.registry import model_name
from unmoor.suggestions import unknown_name

Resources = Mapping[str, float]  # one machine's, by Ray's names: CPU and GPU


@dataclass(frozen=True)
class Plan:
    source: str
    name: str
    backend: DialectName = "vllm"
    replicas: PositiveInt = 1
    max_replicas: PositiveInt | None = None
    target_requests: PositiveInt | None = None
    loading: Mapping[str, Any] = field(default_factory=dict)  # keywords of unmoor.load

    def __post_init__(self) -> None:
        if self.most < self.replicas:
            raise ServerError(f"The most replicas, {self.most}, cannot be below the least, {self.replicas}.")
        if self.target_requests and self.most == self.replicas:
            raise ServerError("A target of requests steers autoscaling, which needs max replicas above replicas.")
        if self.device.startswith("cuda:"):
            raise ServerError(f"Ray gives each replica its own GPUs, so the device cannot be {self.device}. Use cuda.")

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> Self:
        """From one flat mapping, in which `serve run` gives every value as text."""
        keywords = {name: each.annotation for name, each in inspect.signature(load).parameters.items()}
        own = {each.name: each.type for each in fields(cls) if each.name != "loading"}
        types = keywords | own
        if unknown := sorted(arguments.keys() - types.keys()):
            raise ServerError(unknown_name("argument", unknown[0], types))
        if "source" not in arguments:
            raise ServerError("The application needs the argument `source`: a path, hf:ID, ngc:ID or a catalog name.")
        given: dict[str, Any] = {name: (types[name], ...) for name in arguments}
        try:
            values = dict(create_model("Arguments", **given)(**arguments))
        except ValidationError as error:
            first = error.errors()[0]
            raise ServerError(f"The argument `{first['loc'][0]}` is not valid. {first['msg']}.") from None
        values["name"] = model_name(values["source"], values.get("name"))
        loading = {name: values.pop(name) for name in arguments.keys() - own.keys()}
        return cls(**values, loading=loading)

    @property
    def most(self) -> int:
        return self.max_replicas or self.replicas

    @property
    def device(self) -> str:
        return str(self.loading.get("device", "auto"))

    def cpus(self, machines: Sequence[Resources]) -> int:
        """A replica's threads, or else as many CPUs as still leave room for the most replicas."""
        counts = [int(machine.get("CPU", 0)) for machine in machines]
        fitting = (size for size in range(max(counts), 0, -1) if sum(count // size for count in counts) >= self.most)
        return self.loading.get("threads") or next(fitting, 1)

    def gpus(self, machines: Sequence[Resources]) -> int:
        usable = any(machine.get("GPU") for machine in machines) and find_spec("torch")
        if self.device == "cuda" or (self.device == "auto" and usable):
            return int(self.loading.get("tensor_parallel", 1) * self.loading.get("pipeline_parallel", 1))
        return 0
