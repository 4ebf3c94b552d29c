"""The bodies that clients send."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from unmoor.backends.protocol import MOST_LOGPROBS
from unmoor.engine.request import MAX_SEQUENCES
from unmoor.errors import RequestError
from unmoor.serve.json_input import Fields, Object
from unmoor.serve.sampling import SamplingFields

MAX_MESSAGES = 1 << 14
Prompts = str | list[str | int | list[int]]


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class GenerationFields(SamplingFields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: Annotated[int, Meta(ge=0, le=MOST_LOGPROBS)] | None = None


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
    arguments: str | Object | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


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
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    # Templates print the tools, so they stay as sent.
    tools: Annotated[list[Object], Meta(max_length=128)] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Object = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Object = msgspec.field(default_factory=dict)


class EmbeddingFields(Fields):
    input: Prompts
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None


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
