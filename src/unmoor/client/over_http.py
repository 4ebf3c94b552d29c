"""A Triton-style server's HTTP routes, and its Prometheus page."""

import io
import json
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

import httpx2

from unmoor.client.address import Address
from unmoor.client.connection import CONTROL_TIMEOUT, Connection, Tensors
from unmoor.errors import ServerError

_ENVELOPE = ("model_name", "model_version", "id")
_HEAD_LENGTH = "Inference-Header-Content-Length"
_SIZE = "binary_data_size"


class HttpConnection(Connection):
    def __init__(self, address: Address) -> None:
        self.address = address
        # Reading the trusted certificates is slow, and a proxy from the environment would not reach a local server.
        self._client = httpx2.Client(
            base_url=address.url,
            headers=address.headers,
            verify=ssl.create_default_context() if address.tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=False,
        )

    def health(self) -> dict[str, bool]:
        with self._reaching():
            answers = {state: self._client.get(f"/v2/health/{state}") for state in ("live", "ready")}
        for answer in answers.values():
            if answer.status_code in (401, 403, 404):
                raise refusal(answer.status_code, answer.content)
        return {state: answer.is_success for state, answer in answers.items()}

    def config(self, model: str) -> dict[str, Any]:
        return dict(parse_answer(self._call("GET", f"{model_route(model)}/config").content))

    def load(self, model: str) -> None:
        self._call("POST", f"/v2/repository/models/{quote(model, safe='')}/load", timeout=None)

    def unload(self, model: str) -> None:
        self._call("POST", f"/v2/repository/models/{quote(model, safe='')}/unload", timeout=None)

    def infer(self, model: str, inputs: Tensors, decoupled: bool = False) -> Iterator[Tensors]:
        return self._generate(model, inputs) if decoupled else iter([self._infer(model, inputs)])

    def context_length(self, model: str) -> int | None:
        """From OpenAI's list of models, to which vLLM and Unmoor add it. A server need not have either."""
        with suppress(ServerError, LookupError, TypeError, ValueError):
            cards = parse_answer(self._call("GET", "/v1/models").content)["data"]
            return next((int(card["max_model_len"]) for card in cards if card["id"] == model), None)
        return None

    def metrics(self) -> dict[str, Any]:
        """The Prometheus page, keyed by family."""
        from prometheus_client.parser import text_string_to_metric_families

        page = self._call("GET", "/metrics").text
        try:
            families = list(text_string_to_metric_families(page))
        except ValueError as error:
            raise ServerError(f"{self.address.url}/metrics is not a Prometheus page. Check -u and -p.") from error
        return {
            family.name: {
                "name": family.name,
                "description": family.documentation,
                "type": family.type,
                "unit": family.unit,
                "metrics": [{"name": s.name, "labels": s.labels, "value": s.value} for s in family.samples],
            }
            for family in families
            if family.samples
        }

    def close(self) -> None:
        self._client.close()

    def _infer(self, model: str, inputs: Tensors) -> Tensors:
        from unmoor.client.tensors import output_array
        from unmoor.serve.tensors import datatype_of, to_raw

        raws = [to_raw(array) for array in inputs.values()]
        described = [
            {"name": name, "datatype": datatype_of(a.dtype), "shape": a.shape, "parameters": {_SIZE: len(raw)}}
            for (name, a), raw in zip(inputs.items(), raws, strict=True)
        ]
        head = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}}).encode()
        route, content = f"{model_route(model)}/infer", b"".join([head, *raws])
        response = self._call("POST", route, timeout=None, content=content, headers={_HEAD_LENGTH: str(len(head))})
        body = io.BytesIO(response.content)
        answer = parse_answer(body.read(int(response.headers.get(_HEAD_LENGTH, -1))))
        return {
            out["name"]: output_array(out["name"], out["datatype"], out["shape"], body.read(out["parameters"][_SIZE]))
            for out in answer.get("outputs", ())
        }

    def _generate(self, model: str, inputs: Tensors) -> Iterator[Tensors]:
        """The infer route refuses a decoupled model. This one takes and gives values with no shapes or types."""
        import numpy as np

        body = {name: array.item() if array.size == 1 else array.ravel().tolist() for name, array in inputs.items()}
        route = f"{model_route(model)}/generate_stream"
        with self._reaching(), self._client.stream("POST", route, json=body, timeout=None) as response:
            if not response.is_success:
                raise refusal(response.status_code, response.read())
            pending = b""
            for chunk in response.iter_bytes():
                events, pending = split_events(pending + chunk)
                for event in events:
                    values = {name: np.atleast_1d(value) for name, value in event.items() if name not in _ENVELOPE}
                    yield {name: v.astype(object) if v.dtype.kind == "U" else v for name, v in values.items()}

    def _call(self, method: str, route: str, timeout: float | None = CONTROL_TIMEOUT, **parts: Any) -> httpx2.Response:
        with self._reaching():
            response = self._client.request(method, route, timeout=timeout, **parts)
        if not response.is_success:
            raise refusal(response.status_code, response.content)
        return response

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx2.HTTPError as error:
            raise self.address.unreachable(error) from error


def model_route(model: str) -> str:
    return f"/v2/models/{quote(model, safe='')}"


def split_events(stream: bytes) -> tuple[list[Any], bytes]:
    """The JSON of the whole `data:` lines of an event stream, and the unfinished line after them."""
    *lines, pending = stream.split(b"\n")
    data = [line[5:].strip() for line in lines if line.startswith(b"data:")]
    return [parse_answer(text) for text in data if text != b"[DONE]"], pending


def parse_answer(body: bytes) -> Any:
    try:
        answer = json.loads(body)
    except ValueError as error:
        raise ServerError(f"The server's answer is not JSON: {body[:80]!r}. Check -i, -u and -p.") from error
    if isinstance(answer, dict) and answer.get("error"):
        raise ServerError(f"The server reports: {_message(answer['error'])}")
    return answer


def refusal(status: int, body: bytes) -> ServerError:
    try:
        message = _message(json.loads(body.removeprefix(b"data:"))["error"])
    except (ValueError, KeyError, TypeError):
        message = body[:200].decode(errors="replace")
    remedy = " Pass --api-key, or set UNMOOR_API_KEY." if status == 401 else ""
    remedy = ". Check -i, -u and -p." if message == "Not Found" else remedy  # an unknown route, not an unknown model
    return ServerError(f"The server answered {status}: {message}{remedy}")


def _message(error: object) -> object:
    """Triton's error is text, and OpenAI's an object."""
    return error.get("message", error) if isinstance(error, dict) else error
