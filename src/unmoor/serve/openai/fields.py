"""The bodies that clients send. A field is honoured, known to change nothing, or refused by name."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from unmoor.engine.request import MAX_SEQUENCES
from unmoor.errors import RequestError
from unmoor.serve.http import parse_object

T = TypeVar("T")
Object = dict[str, Any]
Prompts = str | list[str | int | list[int]]

# Labels and hints for a hosted service. No value of these changes an answer.
_LABELS = frozenset(
    {"metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "request_id"}
    | {"safety_identifier", "service_tier", "user"}
)
# Features that we lack, with the value that leaves each switched off. Some clients always send it.
_SWITCHED_OFF: Object = {
    "length_penalty": 1,
    "modalities": ["text"],
    "priority": 0,
    "store": False,
    "suffix": "",
    "use_beam_search": False,
    "verbosity": "medium",
}


class Fields(Struct, forbid_unknown_fields=True):
    pass


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class NamedSchema(Struct):
    schema: Object


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Fields):
    json: Object | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class GenerationFields(Fields):
    model: str | None = None
    truncate_prompt_tokens: Annotated[int, Meta(gt=0)] | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    max_tokens: int | None = None
    min_tokens: int | None = None
    n: int = 1
    best_of: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    bad_words: list[str] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop: bool | None = msgspec.field(default=None, name="include_stop_str_in_output")
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    cache_salt: str | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None


class CompletionFields(GenerationFields, kw_only=True):
    prompt: Prompts
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class ContentPart(Struct):
    type: str
    text: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | Object = ""


class ToolCall(Struct):
    function: CalledFunction
    id: str = ""


class Message(Struct):
    """Clients send replies back whole, so a message may hold more than this."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class ChatFields(GenerationFields, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Annotated[list[Object], Meta(max_length=128)] = []  # templates print these, so they stay as sent
    tool_choice: Literal["none", "auto", "required"] | Object = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Object = {}


class EmbeddingFields(Fields):
    input: Prompts
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None


def read_fields(body: bytes, kind: type[T]) -> T:
    given = {
        name: value
        for name, value in parse_object(body).items()
        if value is not None and name not in _LABELS and value != _SWITCHED_OFF.get(name)
    }
    return convert(given, kind)


def convert(value: object, kind: type[T], path: str = "") -> T:
    """Checks a value found at `path` against a type. A number or a boolean may be sent as a string."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        path += place.partition("$")[2].rstrip("`")
        if named := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem):
            field = f"{path}.{named[2]}".lstrip(".")
            verdict = "is required" if named[1] == "missing required" else "is not supported; leave it out"
            raise RequestError(f"`{field}` {verdict}.", field) from None
        field = path.lstrip(".")
        raise RequestError(f"`{field}` is not valid. {problem}.", field) from None


def as_prompts(value: Prompts, field: str) -> list[str | list[int]]:
    """OpenAI's four spellings (a text, texts, token ids, lists of token ids) as a list of prompts."""
    if isinstance(value, str):
        return [value]
    ids = [item for item in value if isinstance(item, int)]
    prompts = [item for item in value if not isinstance(item, int)]
    if bool(ids) == bool(prompts):
        raise RequestError(f"`{field}` must be a text, a list of token ids, or a list of one or more of those.", field)
    if len(prompts) > MAX_SEQUENCES:  # before any is tokenized
        raise RequestError(f"`{field}` has {len(prompts)} items; the limit is {MAX_SEQUENCES}.", field)
    return prompts or [ids]
