"""From a request's texts to the engine's stream, within the limits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from unmoor.engine.request import Settings
from unmoor.serve.limits import MAX_SCORES, check_characters
from unmoor.serve.threads import SLOW, off_loop
from unmoor.text.chat import chat_text

if TYPE_CHECKING:
    from unmoor.api import Model
    from unmoor.engine.channel import Stream


def encode_prompts(
    model: "Model", prompts: Sequence[str | list[int]], add_special_tokens: bool = True
) -> list[list[int]]:
    check_characters([len(prompt) for prompt in prompts if isinstance(prompt, str)], model.context_length)
    encode = model.tokenizer.encode
    return [encode(prompt, add_special_tokens) if isinstance(prompt, str) else prompt for prompt in prompts]


def encode_chat(model: "Model", messages: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
    """A template can write far more than it is given, as when it indents nested tools."""
    text = chat_text(model.tokenizer, messages, **options)
    check_characters([len(text)], model.context_length)
    return model.tokenizer.encode_markup(text)


async def embedding_prompts(model: "Model", inputs: Sequence[str | list[int]]) -> list[list[int]]:
    check_characters(lengths := list(map(len, inputs)), field="input")  # the model may cut a long one short
    return await off_loop(sum(lengths), model.embedding_prompts, inputs)


async def open_stream(
    model: "Model", prompts: Sequence[Sequence[int]], settings: Settings, incremental: bool, sequences: int
) -> "Stream":
    """Starts some or all of a request's `sequences`, which `check_answer` has passed."""
    if settings.logprobs is not None and settings.max_tokens is None:
        share = MAX_SCORES // (sequences * (1 + settings.logprobs))
        settings = replace(settings, max_tokens=max(share, settings.min_tokens))
    # The call compiles the grammar, tokenizes the bad words and sets up every sequence.
    slow = settings.grammar or settings.bad_words
    size = SLOW if slow else sum(map(len, prompts)) + 16 * sequences + len(settings.logit_bias)
    return await off_loop(size, model.astream, prompts, settings, incremental)
