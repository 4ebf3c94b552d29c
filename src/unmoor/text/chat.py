"""Chat templates, rendered as transformers renders them. A template is untrusted code, so it runs in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from unmoor.errors import RequestError
from unmoor.text.sandbox import Sandbox, render
from unmoor.text.tokenizer import Tokenizer

_END_OF_MESSAGE = "\ue000end of message\ue000"


def render_chat(tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
    """The ids of `chat_text`. The template writes the special tokens, so no second BOS is added."""
    return tokenizer.encode_markup(chat_text(tokenizer, messages, **options))


def chat_text(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    variables: Mapping[str, Any] | None = None,
) -> str:
    """`continue_final_message` leaves the last message open, in place of starting a reply."""
    source = template or (tokenizer.tool_template if tools else None) or tokenizer.chat_template
    if not source:
        raise RequestError(
            "This model has no chat template, as is usual for a base model. "
            "Send it a plain prompt, or supply a template with --chat-template.",
            "messages",
        )
    listed = isinstance(messages, Sequence) and messages
    if not listed or not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise RequestError("A chat is a list of at least one message, each with a role and content.", "messages")
    turns = [{key: value for key, value in message.items() if value is not None} for message in messages]
    if continue_final_message:
        if not isinstance(turns[-1].get("content"), str):
            raise RequestError("Only a message whose content is text can be continued.", "continue_final_message")
        turns[-1]["content"] += _END_OF_MESSAGE
    context = {
        "documents": None,
        **tokenizer.named_tokens(),
        **(variables or {}),
        "messages": turns,
        "tools": tools or None,
        "add_generation_prompt": add_generation_prompt and not continue_final_message,
    }
    try:
        text = render(_compile(source), context)
    except TemplateSyntaxError as error:
        raise RequestError(
            f"The chat template has an error on line {error.lineno} ({error}). Supply another with --chat-template."
        ) from error
    except Exception as error:  # a template's expressions can raise anything
        raise RequestError(f"The model's chat template refused these messages: {error}", "messages") from error
    if not continue_final_message:
        return text
    text, found, _ = text.rpartition(_END_OF_MESSAGE)
    if not found:
        raise RequestError("The chat template leaves the last message out.", "continue_final_message")
    return text


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    separators, sort_keys = options.get("separators"), options.get("sort_keys", False)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


@lru_cache(maxsize=32)
def _compile(source: str) -> Template:
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return sandbox.bounded(source)
