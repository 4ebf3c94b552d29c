"""Preparing a large request without holding up the others."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

from unmoor.errors import RequestError

if TYPE_CHECKING:
    from unmoor.api import Model
    from unmoor.engine.channel import Stream
    from unmoor.engine.request import Settings

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

INLINE_SIZE = 4096  # below this, handing over to a thread costs about as much as the work
MAX_CHARACTERS_PER_TOKEN = 64  # far above any real text's mean


async def off_loop(size: int, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Calls a function whose work grows with `size`, on another thread if that is large."""
    return function(*arguments) if size <= INLINE_SIZE else await asyncio.to_thread(function, *arguments)


async def parse_off_loop(body: bytes, parse: Callable[[], T]) -> T:
    """Parsing a byte takes a small part of the time that tokenizing a character does."""
    return await off_loop(len(body) // 64, parse)


def check_length(model: "Model", characters: int) -> None:
    """Refuses a text that cannot fit the context, before time and memory go into tokenizing it."""
    if characters > (context := model.context_length) * MAX_CHARACTERS_PER_TOKEN:
        raise RequestError(
            f"A prompt of {characters} characters is too long for a context of {context} tokens.", "prompt"
        )


async def encode_prompts(model: "Model", texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
    check_length(model, max(map(len, texts), default=0))
    encode = model.tokenizer.encode
    return await off_loop(sum(map(len, texts)), lambda: [encode(text, add_special_tokens) for text in texts])


async def embedding_prompts(model: "Model", inputs: Sequence[str | list[int]]) -> list[list[int]]:
    return await off_loop(sum(map(len, inputs)), model.embedding_prompts, inputs)


async def open_stream(
    model: "Model", prompts: Sequence[Sequence[int]], settings: "Settings", incremental: bool = True
) -> "Stream":
    """`Model.astream`, which compiles the grammar, tokenizes the bad words and sets up every sequence at the call."""
    slow = settings.grammar or settings.bad_words
    size = INLINE_SIZE + 1 if slow else sum(map(len, prompts)) * settings.n + len(settings.logit_bias)
    return await off_loop(size, model.astream, prompts, settings, incremental)
