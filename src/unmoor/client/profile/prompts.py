"""Prompts of a chosen length. Each is drawn afresh, so that a prefix cache gains nothing, even from an earlier run."""

import random
from bisect import bisect_left
from collections.abc import Callable

# Each is one token in the vocabularies of GPT-2, Llama and their like.
_WORDS = """
    time year people way day man thing woman life child world school state family student group country problem hand
    part place case week company system program question work government number night point home water room mother area
    money story fact month lot right study book eye job word business issue side kind head house service friend father
    power hour game line end member law car city name team minute idea body back face level office door health person
    art war history party result change morning reason research girl moment air teacher force foot boy age music market
    good new first last long great little own other old big high small large next early young few public bad same able
""".split()  # noqa: SIM905
_ATTEMPTS = 20


def random_words(count: int) -> str:
    return " ".join(random.choices(_WORDS, k=max(count, 1)))


def exact_prompt(length: int, count_tokens: Callable[[str], int]) -> str:
    """A prompt of `length` tokens, or of as few more as the tokenizer allows."""
    for _ in range(_ATTEMPTS):
        text = random_words(length - count_tokens(""))
        if count_tokens(text) > length:
            cut = bisect_left(range(len(text)), length, lo=1, key=lambda end: count_tokens(text[:end]))
            text = text[:cut]
        if count_tokens(text) == length:
            break
    return text
