"""Limits that every protocol shares. docs/serving.md has the table of all."""

from collections.abc import Collection, Sequence

from unmoor.engine.request import MAX_SEQUENCES, Settings
from unmoor.errors import RequestError

MAX_BODY_BYTES = 64 << 20
PATIENCE_SECONDS = 75  # for a silent client; above clients' and proxies' keep-alive, so that they are the ones to close

MAX_CHARACTERS_PER_TOKEN = 32  # far above any real text's mean
MAX_CHARACTERS = 1 << 23  # in all of a request's prompts
MAX_PROMPT_TOKENS = 1 << 22  # once for each sample, since each may be echoed
MAX_SCORES = 1 << 21  # log-probabilities; each takes some hundreds of bytes until it has been sent


def check_characters(lengths: Collection[int], context_length: int | None = None, field: str = "prompt") -> None:
    """Refuses texts that cannot fit, before time and memory go into tokenizing them."""
    if context_length and (longest := max(lengths, default=0)) > context_length * MAX_CHARACTERS_PER_TOKEN:
        message = f"A prompt of {longest} characters is too long for a context of {context_length} tokens."
        raise RequestError(message, field)
    _check(sum(lengths), MAX_CHARACTERS, "characters of text", "Split it into several", field)


def check_answer(prompts: Sequence[Sequence[int]], settings: Sequence[Settings], context_length: int) -> None:
    """Refuses a request whose answer could outgrow the memory. Each prompt has its own settings."""
    sequences = tokens = scores = 0
    for prompt, each in zip(prompts, settings, strict=True):
        sequences += each.n
        tokens += each.n * len(prompt)
        if each.prompt_logprobs is not None:
            scores += each.n * len(prompt) * (1 + each.prompt_logprobs)
        if each.logprobs is not None:
            scores += each.n * min(each.max_tokens or each.min_tokens, context_length) * (1 + each.logprobs)
    _check(sequences, MAX_SEQUENCES, "sequences", "Send fewer prompts, or lower n", "prompt")
    _check(tokens, MAX_PROMPT_TOKENS, "prompt tokens over all its samples", "Send fewer, or lower n", "prompt")
    _check(scores, MAX_SCORES, "log-probabilities to give", "Lower logprobs, max_tokens or n", "logprobs")


def _check(count: int, most: int, what: str, remedy: str, field: str) -> None:
    if count > most:
        raise RequestError(f"The request has {count} {what}; the limit is {most}. {remedy}.", field)
