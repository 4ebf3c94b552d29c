"""What the clients ask for, and how each workload is scored."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Literal

from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer

from benchmarks.serving.load import Client, Request
from benchmarks.serving.models import Model

# More than any workload reads, so that each has a stretch of the text to itself.
STRETCH_TOKENS = 10_000
TEXT_TOKENS = 85_000  # the last workload reads less than half of its stretch


class Prompter:
    """Turns a text into requests for one model, each about a passage that no earlier request has had."""

    def __init__(self, model: Model, text: str) -> None:
        self._tokenizer = Tokenizer.from_file(str(model.folder / "tokenizer.json"))
        self._text = self._encode(text)
        if len(self._text) < TEXT_TOKENS:
            raise SystemExit(f"The text has {len(self._text):,} tokens; give one with at least {TEXT_TOKENS:,}.")
        self._template = json.loads((model.folder / "tokenizer_config.json").read_bytes()).get("chat_template")
        self._context = model.shape.context
        self._unread: Iterator[int] = cycle(self._text)

    def can_run(self, workload: "Workload") -> bool:
        return workload.context <= self._context and (self._template is not None or not workload.needs_chat)

    def prepare(self, workload: "Workload", repeat: int) -> tuple[list[Client], list[Client]]:
        """The clients that warm an engine up, and those that are timed. They depend on nothing but the arguments."""
        # Repeats are a prime number of tokens apart, so that their passages start in different places.
        start = list(WORKLOADS).index(workload.name) * STRETCH_TOKENS + repeat * 10_007
        self._unread = islice(cycle(self._text), start % len(self._text), None)
        timed = workload.make_clients(self)
        # Engines that compile a kernel for each shape get to see the batch size and a prompt's size beforehand.
        longest = min(len(timed[0][0].token_ids), 512)
        warm_up = [[self.request(self.passage(8 if index else longest), 4)] for index in range(len(timed))]
        return warm_up, timed

    def passage(self, tokens: int) -> str:
        return self._tokenizer.decode(list(islice(self._unread, tokens)))

    def chat(self, *turns: str) -> str:
        """The prompt for a conversation in which the user speaks first and last."""
        messages = [{"role": role, "content": turn} for role, turn in zip(cycle(["user", "assistant"]), turns)]
        return SandboxedEnvironment().from_string(self._template).render(messages=messages, add_generation_prompt=True)

    def request(self, prompt: str, output_tokens: int, temperature: float = 0.7) -> Request:
        return Request(prompt, self._encode(prompt), output_tokens, temperature)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids


def passages(prompter: Prompter, *, clients: int, rounds: int, tokens_in: int, tokens_out: int) -> list[Client]:
    return [[prompter.request(prompter.passage(tokens_in), tokens_out) for _ in range(rounds)] for _ in range(clients)]


def quotes(prompter: Prompter) -> list[Client]:
    def quote() -> Request:
        passage = " ".join(prompter.passage(160).split())
        # The answer is begun for the model, since a small one would otherwise chat about the passage as often as not.
        opening = " ".join(passage.split()[:6])
        prompt = prompter.chat(f"Repeat this passage word for word.\n\n{passage}") + opening
        return prompter.request(prompt, 128, temperature=0)

    return [[quote() for _ in range(3)]]


def chats(prompter: Prompter) -> list[Client]:
    """Four conversations of six turns about one document. Earlier answers are scripted, alike for all engines."""
    document = prompter.passage(512)

    def conversation() -> Client:
        turns = [document, *(prompter.passage(32) for _ in range(12))]
        return [prompter.request(prompter.chat(*turns[: 2 * turn + 3]), 32) for turn in range(6)]

    return [conversation() for _ in range(4)]


def interruption(prompter: Prompter) -> list[Client]:
    """A prompt of 2,048 tokens arrives while four streams are under way."""
    latecomer = [prompter.request(prompter.passage(32), 16), prompter.request(prompter.passage(2048), 1)]
    return [*passages(prompter, clients=4, rounds=1, tokens_in=32, tokens_out=96), latecomer]


@dataclass(frozen=True)
class Score:
    """A row of the table: which of the load's figures it shows, and which limit of the machine bounds it."""

    name: str
    title: str
    figure: str
    limit: Literal["compute", "bandwidth"] | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    make_clients: Callable[[Prompter], list[Client]]
    scores: tuple[Score, ...]
    clients: int = 1
    context: int = 1024
    needs_chat: bool = False
    repeats_prompt: bool = False
    shares_prefix: bool = False


def _batch(name: str, clients: int) -> Workload:
    return Workload(
        name,
        f"{clients} clients, 128 tokens in and 128 out; output tokens over the whole time",
        partial(passages, clients=clients, rounds=1, tokens_in=128, tokens_out=128),
        (Score(name, f"{clients} clients", "output_tokens_per_s", "compute"),),
        clients=clients,
        context=512,
    )


_ALL = (
    _batch("batch", 16),
    Workload(
        "single",
        "one client, 128 tokens in and 128 out; output tokens over the whole time",
        partial(passages, clients=1, rounds=1, tokens_in=128, tokens_out=128),
        (Score("single", "One client", "output_tokens_per_s", "bandwidth"),),
    ),
    Workload(
        "prefill",
        "one client, 512 tokens in and one out; input tokens over the whole time",
        partial(passages, clients=1, rounds=2, tokens_in=512, tokens_out=1),
        (Score("prefill", "Reading 512 tokens", "input_tokens_per_s", "compute"),),
    ),
    Workload(
        "quote",
        "one client has the model repeat 128 tokens of a passage, greedily; output tokens over the whole time",
        quotes,
        (Score("quote", "Quoting the prompt", "output_tokens_per_s"),),
        needs_chat=True,
        repeats_prompt=True,
    ),
    _batch("batch4", 4),
    _batch("batch64", 64),
    Workload(
        "long",
        "one client, 4,096 tokens in and 64 out; input tokens until the first output, then output tokens",
        partial(passages, clients=1, rounds=1, tokens_in=4096, tokens_out=64),
        (
            Score("long prefill", "Reading 4,096 tokens", "prefill_tokens_per_s", "compute"),
            Score("long decode", "Writing after 4,096 tokens", "decode_tokens_per_s", "bandwidth"),
        ),
        context=4352,
    ),
    Workload(
        "chats",
        "four chats of six turns about the same 512 tokens, 32 tokens an answer; output tokens over the whole time",
        chats,
        (Score("chats", "Four chats of six turns", "output_tokens_per_s"),),
        clients=4,
        context=1536,
        needs_chat=True,
        shares_prefix=True,
    ),
    Workload(
        "interrupt",
        "a prompt of 2,048 tokens arrives during four streams; output tokens over the whole time",
        interruption,
        (Score("interrupt", "A long prompt among streams", "output_tokens_per_s"),),
        clients=5,
        context=2304,
    ),
)
WORKLOADS = {workload.name: workload for workload in _ALL}
DEFAULT_WORKLOADS = ["batch", "single", "prefill", "quote"]
