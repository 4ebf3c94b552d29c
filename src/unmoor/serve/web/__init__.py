"""The page at `/`, and the figures that it plots."""

from functools import partial
from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response

from unmoor.serve.http import Route, json_response
from unmoor.serve.openai.endpoints import language_models
from unmoor.serve.openai.errors import error_body
from unmoor.serve.registry import Registry

_MEDIA_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
}


def routes(registry: Registry) -> list[Route]:
    """The page's files need no API key: they say nothing about the server, and the page asks for the key."""
    found = [Route("GET", "/v1/stats", partial(_stats, registry), error_body=error_body)]
    for file in (files(__name__) / "static").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/static/{file.name}"
            found.append(Route("GET", path, partial(_file, file.read_bytes(), media_type), "nothing"))
    return found


async def _file(content: bytes, media_type: str, request: Request, body: bytes) -> Response:
    return Response(content, headers=_HEADERS, media_type=media_type)


async def _stats(registry: Registry, request: Request, body: bytes) -> Response:
    models = [
        {
            "name": name,
            "chat": bool(model.tokenizer.chat_template),
            "running": (stats := model.stats()).running,
            "waiting": stats.waiting,
            "generated_tokens": stats.generated_tokens,
            "cache_use": stats.cache_tokens_used / stats.cache_tokens_total,
        }
        for name, (_, model) in language_models(registry).items()
        if model.spec.causal
    ]
    return json_response({"models": models})
