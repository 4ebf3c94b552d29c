"""Compiles a grammar first in a process of its own.

llguidance follows a chain of rules or `$ref`s until the stack overflows, and a long pattern can take it minutes and
gigabytes. Neither can be caught or stopped within the process. This file is also that child's program.
"""

import marshal
import resource
import subprocess
import sys
import threading
from functools import lru_cache
from typing import NamedTuple

MOST_SECONDS = 2  # of processor time
_FEW_CHARACTERS, _FEW_LEVELS = 4096, 200  # a level can take 7 kB of stack
_LEAST_STACK_BYTES = 2 << 20  # glibc's for a thread, when the limit is "unlimited"


class Outline(NamedTuple):
    """What compiling needs of a vocabulary: the special tokens, and those of one byte."""

    size: int
    eos_token_id: int
    special_token_ids: tuple[int, ...]
    spellings: tuple[tuple[int, bytes], ...]


def is_small(source: str) -> bool:
    """Whether it needs no trial. Each level of the compiler's descent takes a bracket or a definition."""
    return len(source) <= _FEW_CHARACTERS and sum(map(source.count, "([{:")) <= _FEW_LEVELS


@lru_cache(64)  # an agent sends the same tools with every request
def compiles_safely(source: str, outline: Outline) -> bool:
    """Whether compiling ends in good time, be it with an error."""
    child = subprocess.run(
        [sys.executable, "-P", __file__], input=marshal.dumps((source, *outline)), capture_output=True
    )
    if child.returncode == 1:  # Python's own status: the fault is not the grammar's
        raise RuntimeError(child.stderr.decode(errors="replace"))
    return not child.returncode


class _Sparse:
    """An outline in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, outline: Outline) -> None:
        self.eos_token_id, self.special_token_ids = outline.eos_token_id, outline.special_token_ids
        self.tokens = [b""] * outline.size
        for token, spelling in outline.spellings:
            self.tokens[token] = spelling

    def __call__(self, forced: bytes) -> list[int]:
        return []


def _try(source: str, outline: Outline) -> None:
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    stack = _LEAST_STACK_BYTES if limit == resource.RLIM_INFINITY else limit
    vocabulary = LLTokenizer(TokenizerWrapper(_Sparse(outline)))
    threading.stack_size(stack >> 21 << 20)  # whole megabytes, up to half of what the parent's threads have
    threading.Thread(target=lambda: LLMatcher(vocabulary, source, log_level=0).compute_bitmask()).start()


if __name__ == "__main__":
    text, *parts = marshal.load(sys.stdin.buffer)
    _try(text, Outline(*parts))
