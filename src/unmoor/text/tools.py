"""Tool calls: how each family of chat templates writes them, a grammar that forces them, and a reader for them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from unmoor.errors import RequestError
from unmoor.text.grammar import JSON_LAYOUT, Grammar
from unmoor.text.tokenizer import Tokenizer

ToolChoice = Literal["none", "auto", "required"]
FUNCTION_NAME = r"[A-Za-z0-9_.-]{1,128}"
_LISTING_KEYWORDS = {"$defs", "$schema", "description", "properties", "required", "title", "type"}


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A reply's calls are `marker`, `opening`, the calls joined by `separator`, and `closing`.

    One call is `before_name`, the name, `before_arguments`, a JSON object and `after_arguments`.
    """

    signs: tuple[str, ...]  # a template that holds all of these writes this format
    marker: str
    opening: str = ""
    before_name: str = '{"name": "'
    before_arguments: str = '", "arguments": '
    after_arguments: str = "}"
    separator: str | None = ", "  # None allows one call per reply
    closing: str = ""
    after_text: bool = True  # False where the marker could be ordinary prose: then calls only begin a reply
    lead_token: str = ""  # a special token that may come before the marker

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        written = (
            f"{self.before_name}{name}{self.before_arguments}{arguments}{self.after_arguments}"
            for name, arguments in calls
        )
        return f"{self.marker}{self.opening}{(self.separator or '').join(written)}{self.closing}"


HERMES = CallFormat(
    signs=("<tool_call>", '"arguments":'),
    marker="<tool_call>",
    opening="\n",
    after_arguments="}\n</tool_call>",
    separator="\n<tool_call>\n",
)
FORMATS = (
    HERMES,
    # Mistral: since its version 13 tokenizer, before it with SentencePiece, and before it with Tekken.
    CallFormat(
        signs=("[TOOL_CALLS]", "[ARGS]"),
        marker="[TOOL_CALLS]",
        before_name="",
        before_arguments="[ARGS]",
        after_arguments="",
        separator="[TOOL_CALLS]",
    ),
    CallFormat(signs=("[TOOL_CALLS] [",), marker="[TOOL_CALLS]", opening=" [", closing="]"),
    CallFormat(signs=("[TOOL_CALLS]",), marker="[TOOL_CALLS]", opening="[", closing="]"),
    # Nemotron
    CallFormat(signs=("<TOOLCALL>",), marker="<TOOLCALL>", opening="[", closing="]</TOOLCALL>"),
    # Llama 3
    CallFormat(
        signs=("<|start_header_id|>", '"parameters"'),
        marker='{"name": "',
        before_name="",
        before_arguments='", "parameters": ',
        separator=None,
        after_text=False,
        lead_token="<|python_tag|>",
    ),
)


def call_format(template: str) -> CallFormat | None:
    """The format that a chat template teaches its model, if it is one that we can read."""
    return next((row for row in FORMATS if all(sign in template for sign in ("tools", *row.signs))), None)


def spell_out_tools(
    messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]
) -> list[Mapping[str, Any]]:
    """The conversation with tools, calls and results as plain text in the Hermes format, for any other template."""
    spelled: list[Mapping[str, Any]] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if not are_results:
            spelled += map(_spell_out_calls, run)
            continue
        parts = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in run]
        if spelled and spelled[-1]["role"] == "user":  # many templates insist that roles alternate
            parts.insert(0, spelled.pop()["content"])
        spelled.append({"role": "user", "content": "\n".join(parts)})
    if not tools:
        return spelled
    example = HERMES.write([("FUNCTION_NAME", '{"ARGUMENT": "VALUE"}')])
    listing = "\n".join(map(_dump, tools))
    lesson = f"You can call these functions:\n<tools>\n{listing}\n</tools>\nTo call one, reply with:\n{example}"
    # Some templates refuse a system message, so the lesson joins whichever message comes first.
    first, *rest = spelled
    return [{**first, "content": f"{lesson}\n\n{first['content']}"}, *rest]


def _spell_out_calls(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not (calls := [call["function"] for call in message.get("tool_calls", ())]):
        return message
    written = HERMES.write([(call["name"], _dump(call["arguments"])) for call in calls])
    return {"role": message["role"], "content": message["content"] + written}


def call_grammar(
    form: CallFormat,
    tokenizer: Tokenizer,
    functions: Sequence[Mapping[str, Any]],
    choice: ToolChoice,
    parallel: bool = True,
    answer: Grammar | None = None,
) -> Grammar:
    """Allows only well-formed calls to `functions`, as `choice` says. `answer` constrains a reply that calls none."""
    if choice == "none":
        start = "/(?s:.*)/ " if form.after_text else ""
        return answer or Grammar.lark(f"start: TEXT?\nTEXT: /(?s:.+)/ & ~({start}{_dump(form.marker)} /(?s:.*)/)")

    def literal(text: str) -> str:
        """Lark for fixed text, in which a tag that the tokenizer holds as a special token is that token."""
        parts = filter(None, re.split(r"(<[^<>]+>|\[[A-Z_]+\])", text))
        return " ".join(special(part) or _dump(part) for part in parts)

    def special(tag: str) -> str | None:
        return f"<[{token}]>" if (token := tokenizer.token_id(tag)) in tokenizer.special_ids else None

    lead = f"{token}? " if (token := special(form.lead_token)) else ""
    start = f"{lead}{literal(form.marker)} calls"
    if choice == "auto" and answer:
        start += f" | %json {_dump(_answer_schema(form, answer))}"
    elif choice == "auto":
        # A marker that the model spells in ordinary tokens also opens a call, as it does for the reader.
        start = f"TEXT? | {lead}spelled calls" + (f" | TEXT? {token} calls" if (token := special(form.marker)) else "")
    more = f"({literal(form.separator)} call)*" if parallel and form.separator else ""
    rules = [
        f"start: {start}",
        "TEXT: /(?s:.+)/",
        f"spelled[lazy]: {'TEXT? ' if form.after_text else ''}{_dump(form.marker)}",
        f"calls: {literal(form.opening)} call {more} {literal(form.closing)}",
        f"call: ({' | '.join(f'function{i}' for i in range(len(functions)))}) {literal(form.after_arguments)}",
    ]
    for i, function in enumerate(functions):
        header = literal(form.before_name + function["name"] + form.before_arguments)
        rules.append(f"function{i}: {header} %json {_dump(_arguments_schema(function))}")
    return Grammar.lark("\n".join(rules))


def _answer_schema(form: CallFormat, answer: Grammar) -> dict[str, Any]:
    if answer.kind != "json_schema" or not form.after_text:  # its start could not be told from a call's
        message = "This model cannot choose between a tool and that format. Set `tool_choice` to required or none."
        raise RequestError(message, "tool_choice")
    try:
        return {"x-guidance": JSON_LAYOUT, **json.loads(answer.source)}
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"The schema is not a JSON object: {error}.", "grammar") from None


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    # Only a strict function is refused for a keyword that cannot be enforced.
    options = {**JSON_LAYOUT, "lenient": not function.get("strict")}
    schema = function.get("parameters") or {"properties": {}}
    # A schema that only lists its arguments allows others too, but the function behind it would not take them.
    closed = {"additionalProperties": False} if "properties" in schema and schema.keys() <= _LISTING_KEYWORDS else {}
    return {**schema, **closed, "type": "object", "x-guidance": options}


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(slots=True)
class CallPiece:
    index: int
    name: str | None  # on a call's first piece
    arguments: str


class CallReader:
    """Splits a reply that follows `call_grammar` into content and calls, piece by piece as it is written."""

    _STRUCTURE = re.compile(r'\\.|["{}]|\\$', re.DOTALL)

    def __init__(self, form: CallFormat, after_text: bool = True) -> None:
        self.calls = 0
        self._form = form
        self._after_text = after_text and form.after_text
        self._header = re.compile(f"{re.escape(form.before_name)}({FUNCTION_NAME}){re.escape(form.before_arguments)}")
        self._state: Literal["watching", "content", "header", "arguments"] = "watching"
        self._held = ""
        self._depth = 0
        self._in_string = False

    @property
    def in_call(self) -> bool:
        return self._state == "arguments"

    def push(self, text: str, last: bool = False) -> tuple[str, list[CallPiece]]:
        """The content and the parts of calls that `text` makes certain. A call cut off before its name is dropped."""
        self._held += text
        content = self._read_content(last) if self._state in ("watching", "content") else ""
        return content, list(self._read_calls())

    def _read_content(self, last: bool) -> str:
        held, marker, lead = self._held, self._form.marker, self._form.lead_token
        end = len(held)
        if self._state == "watching":
            text = held.removeprefix(lead)
            content, found, rest = text.partition(marker)
            if found and (self._after_text or not content):
                self._state, self._held = "header", rest
                return content
            if self._after_text and not last:
                end = next((i for i in range(max(end - len(marker), 0), end) if marker.startswith(held[i:])), end)
            elif not last and (marker.startswith(text) or lead.startswith(held)):
                end = 0
            else:
                self._state = "content"
        self._held = held[end:]
        return held[:end]

    def _read_calls(self) -> Iterator[CallPiece]:
        while self._held:
            if self._state == "arguments":
                if arguments := self._read_arguments():
                    yield CallPiece(self.calls - 1, None, arguments)
                if self._state == "arguments":
                    return
            elif self._state == "header" and (header := self._header.search(self._held)):
                self._state, self._held = "arguments", self._held[header.end() :]
                self.calls += 1
                yield CallPiece(self.calls - 1, header[1], self._read_arguments())
            else:
                return

    def _read_arguments(self) -> str:
        held = self._held
        end = len(held)
        for match in self._STRUCTURE.finditer(held):
            if match[0] == "\\":  # what it escapes is still to come
                end = match.start()
            elif match[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if match[0] == "{" else -1
                if self._depth == 0:
                    self._state, end = "header", match.end()
                    break
        self._held = held[end:]
        return held[:end]
