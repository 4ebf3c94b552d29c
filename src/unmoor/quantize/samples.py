"""Calibration samples, as token ids: cut from the user's documents, or written by the model itself."""

import itertools
import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from unmoor.api import Model
from unmoor.errors import UnmoorError
from unmoor.quantize import openings
from unmoor.quantize.documents import Document
from unmoor.quantize.progress import tracked
from unmoor.quantize.settings import Recipe
from unmoor.text.chat import render_chat
from unmoor.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Samples = Sequence[Sequence[int]]

TOKENS, FAST_TOKENS = 32_768, 8_192  # unless the recipe gives a number of samples
HELD_OUT_TOKENS = 2048
PASSAGE_CHARACTERS = 16  # for each token of a sample; a long document is drawn from in passages
WRITTEN_AT_ONCE = 36


def cut_samples(documents: list[Document], tokenizer: Tokenizer, recipe: Recipe) -> tuple[Samples, Samples]:
    """Samples to calibrate on, and others to judge the result by."""
    size = PASSAGE_CHARACTERS * recipe.sequence_length
    passages = [
        passage
        for whole in documents
        for passage in (
            [whole[at : at + size] for at in range(0, len(whole), size)] if isinstance(whole, str) else [whole]
        )
    ]
    random.Random(recipe.seed).shuffle(passages)
    samples = (s for passage in passages for s in _samples_of(passage, tokenizer, recipe.sequence_length) if len(s) > 1)
    used = list(itertools.islice(samples, recipe.samples)) if recipe.samples else _take(samples, _tokens(recipe))
    held_out = _take(samples, HELD_OUT_TOKENS)
    if not held_out:
        if len(used) < 2:
            raise UnmoorError("The calibration text is too short: it needs two samples, so that one can be held out.")
        held_out = _take(reversed(used[-max(1, len(used) // 8) :]), HELD_OUT_TOKENS)
        used = used[: -len(held_out)]
    if (count := sum(map(len, used))) < FAST_TOKENS // 2:
        logger.warning("Calibrating on only %d tokens. The result improves up to about %d.", count, TOKENS)
    return used, held_out


def windows(tokenizer: Tokenizer, text: str, length: int) -> list[list[int]]:
    """Consecutive pieces of a text. Each starts as the model expects a text to start."""
    start = [token for token in tokenizer.encode(" ")[:1] if token == tokenizer.bos_id]
    ids, step = tokenizer.encode(text, add_special_tokens=False), length - len(start)
    return [start + ids[at : at + step] for at in range(0, len(ids), step)]


def write_samples(model: Model, recipe: Recipe) -> tuple[Samples, Samples]:
    """As `cut_samples`. Drawn at temperature 1, the text is what the model itself takes text to be like."""
    length, chance = recipe.sequence_length, random.Random(recipe.seed)
    used, held_out = recipe.samples or -(-_tokens(recipe) // length), -(-HELD_OUT_TOKENS // length)
    prompts = [prompt[: length // 2] for prompt in itertools.islice(_prompts(model, chance), used + held_out)]
    rounds = -(-len(prompts) // WRITTEN_AT_ONCE)
    samples = []
    for some in tracked("Writing calibration text", [prompts[start::rounds] for start in range(rounds)]):
        with ExitStack() as streams:
            settings = [{"max_tokens": length - len(prompt), "seed": chance.getrandbits(63)} for prompt in some]
            started = [
                streams.enter_context(model.stream([prompt], ignore_eos=True, **own))
                for prompt, own in zip(some, settings, strict=True)
            ]
            for prompt, stream in zip(some, started, strict=True):
                samples.append(prompt + [token for piece in stream for token in piece.token_ids])
    chance.shuffle(samples)
    return samples[:used], samples[used:]


def _prompts(model: Model, chance: random.Random) -> Iterator[list[int]]:
    """Half are documents of set kinds, and most others start from a random token."""
    tokenizer = model.tokenizer
    documents, requests, foreign = map(itertools.cycle, (openings.DOCUMENTS, openings.REQUESTS, openings.FOREIGN))
    ordinary = [token for token in range(tokenizer.vocab_size) if token not in tokenizer.special_ids]
    for number in itertools.count():
        topic = chance.choice(openings.TOPICS)
        if number % 8 == 1 and tokenizer.chat_template:
            yield model.chat_prompt([{"role": "user", "content": next(requests).format(topic=topic)}])
        elif number % 32 == 3:
            yield tokenizer.encode(next(foreign))
        elif number % 2:
            yield tokenizer.encode(tokenizer.decode([chance.choice(ordinary)]).strip() or topic)
        else:
            yield tokenizer.encode(next(documents).format(topic=topic))


def _samples_of(passage: Document, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    if isinstance(passage, str):
        return windows(tokenizer, passage, length)
    if not tokenizer.chat_template:
        raise UnmoorError("The calibration holds chats, but this model has no chat template. Give it plain text.")
    return [render_chat(tokenizer, passage, add_generation_prompt=False)[:length]]


def _tokens(recipe: Recipe) -> int:
    return FAST_TOKENS if recipe.fast else TOKENS


def _take(samples: Iterator[list[int]], tokens: int) -> list[list[int]]:
    taken = []
    while tokens > 0 and (sample := next(samples, None)):
        taken.append(sample)
        tokens -= len(sample)
    return taken
