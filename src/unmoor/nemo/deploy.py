"""NeMo's `DeployPyTriton`, on Unmoor's own server."""

import logging
import os
from pathlib import Path
from typing import Any

from unmoor.errors import ServerError
from unmoor.nemo.deployable import MegatronLLMDeployable
from unmoor.serve.hosting.batching import BatchedFunction
from unmoor.serve.hosting.deployable import specs_of
from unmoor.serve.listeners import bind
from unmoor.serve.registry import FixedRepository
from unmoor.serve.server import Ports, Server, ServerOptions
from unmoor.serve.tensors import Signature, TensorModel

logger = logging.getLogger(__name__)


class DeployPyTriton:
    """`port`, which later releases of NeMo call `http_port`, is the HTTP port. A port of 0 is any free one."""

    def __init__(
        self,
        triton_model_name: str,
        triton_model_version: int = 1,
        checkpoint_path: str | Path | None = None,
        model: Any = None,
        max_batch_size: int = 128,
        port: int | None = None,
        address: str = "127.0.0.1",
        allow_grpc: bool = True,
        allow_http: bool = True,
        streaming: bool = False,
        pytriton_log_verbose: int = 0,
        *,
        http_port: int | None = None,
        grpc_port: int | None = None,
        metrics_port: int | None = None,
        allow_metrics: bool = True,
        api_key: str | None = None,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
    ) -> None:
        if model is None and checkpoint_path is None:
            raise ServerError("DeployPyTriton needs a deployable as model=, or a checkpoint_path.")
        if port is not None and http_port not in (None, port):
            raise ServerError("port and http_port are two names for one port. Give only one.")
        if not (allow_http or allow_grpc):
            raise ServerError("With allow_http and allow_grpc both off, nothing could reach the model.")
        for name, number in {"triton_model_version": triton_model_version, "max_batch_size": max_batch_size}.items():
            if type(number) is not int or number < 1:
                raise ServerError(f"{name} must be a whole number of at least 1, not {number!r}.")
        if not triton_model_name or "/" in triton_model_name:
            raise ServerError(f"A model's name is part of its URL, so it cannot be {triton_model_name!r}.")
        if pytriton_log_verbose:
            logging.getLogger("unmoor").setLevel(logging.DEBUG)
        self.triton_model_name, self.triton_model_version = triton_model_name, triton_model_version
        self.model = MegatronLLMDeployable(checkpoint_path) if model is None else model
        self.max_batch_size, self.streaming, self.address = max_batch_size, streaming, address
        self.port = self.http_port = next(number for number in (port, http_port, 8000) if number is not None)
        self._allow_http = allow_http
        self._side_ports = {
            "grpc_port": (allow_grpc, grpc_port, 8001),
            "metrics_port": (allow_metrics, metrics_port, 8002),
        }
        self._guards: dict[str, Any] = {
            "api_key": (os.environ.get("UNMOOR_API_KEY") or None) if api_key is None else api_key,
            "tls_cert": tls_cert,
            "tls_key": tls_key,
        }
        self._signature: Signature | None = None
        self._server: Server | None = None

    @property
    def ports(self) -> Ports:
        """Where the server listens while it runs."""
        return self._server.ports if self._server else Ports()

    def deploy(self) -> None:
        """Checks the deployable. Unlike NeMo's, it raises if that cannot be served."""
        for name in ("get_triton_input", "get_triton_output", self._function_name):
            if not hasattr(self.model, name):
                raise ServerError(f"{type(self.model).__name__} cannot be deployed: it has no {name}.")
        inputs, outputs = (
            tensors() if callable(tensors) else tensors  # NeMo declares these as methods and reads them as properties
            for tensors in (self.model.get_triton_input, self.model.get_triton_output)
        )
        self._signature = Signature(
            "python", specs_of(inputs, "INPUT"), specs_of(outputs, "OUTPUT"), self.max_batch_size, self.streaming
        )

    def run(self) -> None:
        """Starts serving, and returns once the model is ready."""
        self._server = self._server or self._new_server().start()

    def serve(self) -> None:
        """Serves until `stop()`, SIGTERM or Ctrl-C."""
        try:
            if self._server:
                self._server.wait()
            else:
                self._server = self._new_server()
                self._server.run()
        finally:
            self._server = None

    def stop(self) -> None:
        """Lets the requests in flight finish and frees the ports. `run()` can start it again."""
        if server := self._server:
            server.stop()
            self._server = None

    @property
    def _function_name(self) -> str:
        return "triton_infer_fn_streaming" if self.streaming else "triton_infer_fn"

    def _new_server(self) -> Server:
        if (signature := self._signature) is None:
            raise ServerError("Call deploy() before run() or serve().")
        ports: dict[str, Any] = {
            name: None if not allowed else self._usual_if_free(name, usual) if given is None else given
            for name, (allowed, given, usual) in self._side_ports.items()
        }
        http_port = self.port if self._allow_http else None
        options = ServerOptions(host=self.address, http_port=http_port, **ports, **self._guards)
        versions = {self.triton_model_version: lambda: self._tensor_model(signature)}
        return Server(FixedRepository({self.triton_model_name: versions}), options)

    def _usual_if_free(self, name: str, usual: int) -> int:
        """NeMo's early API cannot move these ports, and a second deployment must still start."""
        if self.port in (0, usual):
            return 0
        try:
            bind(self.address, usual, name).close()
        except ServerError:
            logger.warning("Port %d is taken, so a free one stands in. Set %s to choose it.", usual, name)
            return 0
        return usual

    def _tensor_model(self, signature: Signature) -> TensorModel:
        function = getattr(self.model, self._function_name)
        if getattr(function, "__func__", None) is getattr(MegatronLLMDeployable, self._function_name):
            # The engine batches continuously by itself. A subclass with its own function takes the path below.
            return MegatronLLMDeployable.tensor_model(self.model, self.streaming, self.max_batch_size)
        return BatchedFunction(function, signature)
