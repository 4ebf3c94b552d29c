"""The paths of OpenAI's API, and the spellings that NeMo's and Triton's front ends add."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from unmoor.errors import RequestError
from unmoor.serve.failures import UnavailableError
from unmoor.serve.http import Route, json_response
from unmoor.serve.json_input import Object, parse_object
from unmoor.serve.openai.chat import ChatCompletion
from unmoor.serve.openai.completions import TextCompletion
from unmoor.serve.openai.embeddings import embed
from unmoor.serve.openai.errors import error_body
from unmoor.serve.openai.fields import ChatFields, CompletionFields, EmbeddingFields, GenerationFields
from unmoor.serve.openai.generation import Generation
from unmoor.serve.registry import Registry
from unmoor.serve.sampling import read_fields
from unmoor.serve.served import Served
from unmoor.serve.threads import SLOW, off_loop, parsing_size

if TYPE_CHECKING:
    from unmoor.api import Model

T = TypeVar("T")
F = TypeVar("F", bound=GenerationFields)

NEMO_MAX_TOKENS = 512


def routes(registry: Registry) -> list[Route]:
    route = partial(Route, error_body=error_body)
    complete = partial(_generate, registry, CompletionFields, TextCompletion)
    chat = partial(_generate, registry, ChatFields, ChatCompletion)
    health = partial(_health, registry)
    return [
        route("POST", "/v1/completions", complete),
        route("POST", "/v1/chat/completions", chat),
        route("POST", "/v1/embeddings", partial(_embed, registry)),
        route("POST", "/v1/completions/", complete),
        route("POST", "/v1/chat/completions/", chat),
        route("GET", "/v1/models", partial(_list_models, registry)),
        route("GET", "/v1/models/{name:path}", partial(_describe_model, registry)),
        route("POST", "/v1/models/{name:path}/load", partial(_load, registry), "control"),
        route("POST", "/v1/models/{name:path}/unload", partial(_unload, registry), "control"),
        route("GET", "/v1/triton_health", partial(health, "Triton server is reachable and ready"), "nothing"),
        *(route("GET", path, partial(health, "ok"), "nothing") for path in ("/health", "/health/ready", "/v1/health")),
    ]


def language_models(registry: Registry) -> dict[str, tuple[Served, "Model"]]:
    """The latest version of each served model that is more than a function of tensors."""
    return {served.name: (served, served.model) for served in registry.served() if served.model}


def _find(registry: Registry, name: str | None) -> tuple[Served, "Model"]:
    if name is None:
        if len(models := language_models(registry)) != 1:
            raise RequestError(f"`model` is required; this server has {', '.join(models) or 'none loaded'}.", "model")
        (name,) = models
    served = registry.get(name)
    if served.model is None:
        raise RequestError(f"Model {name!r} takes only tensors; call it at /v2/models/{name}/infer.", "model")
    return served, served.model


async def _read(body: bytes, kind: type[T]) -> T:
    return await off_loop(parsing_size(body), lambda: read_fields(parse_object(body), kind))


async def _generate(
    registry: Registry, kind: type[F], prepare: Callable[["Model", F], Generation], request: Request, body: bytes
) -> Response:
    fields = await _read(body, kind)
    if request.scope["path"].endswith("/"):  # NeMo's spelling brings NeMo's defaults, where a top_p of 0 is off
        fields.top_p = fields.top_p or None
        fields.max_tokens = NEMO_MAX_TOKENS if fields.max_tokens is None else fields.max_tokens
    served, model = _find(registry, fields.model)
    steers_template = isinstance(fields, ChatFields) and fields.chat_template_kwargs
    generation = await served.prepare(SLOW if steers_template else len(body), prepare, model, fields)
    return await generation.respond(served)


async def _embed(registry: Registry, request: Request, body: bytes) -> Response:
    fields = await _read(body, EmbeddingFields)
    return await embed(*_find(registry, fields.model), fields)


async def _list_models(registry: Registry, request: Request, body: bytes) -> Response:
    return json_response({"object": "list", "data": [_card(*found) for found in language_models(registry).values()]})


async def _describe_model(registry: Registry, request: Request, body: bytes) -> Response:
    return json_response(_card(*_find(registry, request.path_params["name"])))


async def _load(registry: Registry, request: Request, body: bytes) -> Response:
    await registry.load(name := request.path_params["name"])
    served = registry.get(name)
    return json_response(_card(served, served.model))


async def _unload(registry: Registry, request: Request, body: bytes) -> Response:
    await registry.unload(name := request.path_params["name"])
    return json_response({"status": "success", "model": name})


def _card(served: Served, model: "Model | None") -> Object:
    return {
        "id": served.name,
        "object": "model",
        "created": int(served.loaded_at),
        "owned_by": "unmoor",
        "max_model_len": model and model.context_length,
    }


async def _health(registry: Registry, status: str, request: Request, body: bytes) -> Response:
    if not registry.ready:
        raise UnavailableError("The server is starting or stopping, or a model's engine has failed.")
    return json_response({"status": status})
