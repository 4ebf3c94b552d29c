"""Keeps a fixed number of requests in flight: each client sends its next one as soon as its last is answered."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from unmoor.client.profile.prompts import exact_prompt, random_words
from unmoor.client.profile.recording import Recording, record
from unmoor.client.profile.results import Profile, Run, Sample, summarize
from unmoor.client.profile.targets import OpenAiTarget, Reply, Target
from unmoor.errors import RequestError, ServerError
from unmoor.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

DEFAULT_LENGTH = 128
MAX_CONCURRENCY = 1024
MAX_TOKENS_PER_RUN = 50_000_000  # a run's prompts and answers are all held in memory


@dataclass(frozen=True, kw_only=True)
class Workload:
    concurrencies: Sequence[int] = (1,)
    input_length: int
    output_length: int
    requests: int | None = None  # at each concurrency
    online: bool = True

    def __post_init__(self) -> None:
        if not self.concurrencies or not all(1 <= level <= MAX_CONCURRENCY for level in self.concurrencies):
            raise RequestError(f"A concurrency must be from 1 to {MAX_CONCURRENCY}.")
        highest = max(self.concurrencies)
        if self.request_count(highest) < highest:
            raise RequestError(f"{self.requests} requests cannot keep {highest} in flight. Raise --requests.")
        if self.request_count(highest) * (self.input_length + self.output_length) > MAX_TOKENS_PER_RUN:
            raise RequestError(f"A run holds at most {MAX_TOKENS_PER_RUN:,} tokens. Lower --requests or the lengths.")

    def request_count(self, concurrency: int) -> int:
        """By default, whole rounds: a last round that is half empty would understate throughput."""
        return self.requests or concurrency * max(3, -(-8 // concurrency))


def fitted_lengths(input_length: int | None, output_length: int | None, context: int | None) -> tuple[int, int]:
    """The lengths that were asked for, and for the others, a default that leaves the context some room."""
    asked = [length for length in (input_length, output_length) if length]
    default = DEFAULT_LENGTH
    if context and (unset := 2 - len(asked)) and (room := context - sum(asked)) < unset * default:
        default = max(room * 3 // 4 // unset, 1)  # with no tokenizer, a prompt's length is an estimate
    lengths = input_length or default, output_length or default
    if context and sum(lengths) > context:
        raise RequestError(
            f"{lengths[0]} tokens in and {lengths[1]} out do not fit the model's context of {context}. "
            "Lower --input-length or --output-length."
        )
    if default != DEFAULT_LENGTH:
        log.warning("The model's context holds %d tokens, so requests have %d in and %d out.", context, *lengths)
    return lengths


class Profiler:
    def __init__(self, target: Target, workload: Workload, tokenizer: Tokenizer | None = None) -> None:
        self._target, self._workload, self._tokenizer = target, workload, tokenizer
        self._online = workload.online and target.streams
        self._first_error: str | None = None

    def run(self) -> Profile:
        return asyncio.run(self._run())

    async def _run(self) -> Profile:
        target, workload = self._target, self._workload
        if workload.online and not target.streams:
            log.warning("'%s' is not decoupled and cannot stream, so only whole requests are timed.", target.model)
        log.info("Warming up '%s' at %s", target.model, target.address.url)
        new_prompt = await self._prompt_maker()
        _, counted_by = self._output_tokens(await self._ask(new_prompt(), workload.output_length))
        runs = [await self._measure(concurrency, new_prompt) for concurrency in workload.concurrencies]
        return Profile(
            model=target.model,
            url=target.address.url,
            backend=target.dialect,
            mode="online" if self._online else "offline",
            input_length=workload.input_length,
            output_length=workload.output_length,
            output_counted_by=counted_by,
            runs=runs,
            first_error=self._first_error,
        )

    async def _prompt_maker(self) -> Callable[[], str]:
        """The server's own count shows what it adds to a prompt, such as a chat template, and what a word costs."""
        length, word = self._workload.input_length, random_words(1)
        shortest = (await self._first_contact(word)).input_tokens
        if tokenizer := self._tokenizer:
            added = 0 if shortest is None else shortest - len(tokenizer.encode(word))
            return partial(exact_prompt, length - added, lambda text: len(tokenizer.encode(text)))
        if shortest is None:
            log.warning("The server counts no tokens, so prompts have %d words. --tokenizer makes them exact.", length)
            return partial(random_words, length)
        extra = max(length // 8, 1)
        longer = (await self._ask(f"{word} {random_words(extra)}", 1)).input_tokens or 0
        tokens_per_word = max((longer - shortest) / extra, 1)
        return partial(random_words, 1 + round((length - shortest) / tokens_per_word))

    async def _first_contact(self, prompt: str) -> Reply:
        try:
            return await self._ask(prompt, 1)
        except ServerError as error:
            if not isinstance(self._target, OpenAiTarget) or "ignore_eos" not in str(error):
                raise
            log.warning("The server refuses ignore_eos, so answers may be shorter than --output-length.")
            self._target.ignore_eos = False
            return await self._ask(prompt, 1)

    async def _ask(self, prompt: str, tokens: int) -> Reply:
        [recording] = await self._send([self._target.request(prompt, tokens)], 1)
        return self._target.read(recording, prompt)

    async def _send(self, requests: Sequence[bytes], concurrency: int) -> list[Recording]:
        unsent, recordings = enumerate(requests), {}

        async def client() -> None:
            lane = self._target.lane()
            try:
                for number, request in unsent:
                    recordings[number] = await record(lane, request)
            finally:
                await lane.close()

        await asyncio.gather(*(client() for _ in range(concurrency)))
        return [recordings[number] for number in range(len(requests))]

    async def _measure(self, concurrency: int, new_prompt: Callable[[], str]) -> Run:
        prompts = [new_prompt() for _ in range(self._workload.request_count(concurrency))]
        requests = [self._target.request(prompt, self._workload.output_length) for prompt in prompts]
        log.info("Sending %d requests, %d at a time", len(requests), concurrency)
        recordings = await self._send(requests, concurrency)
        samples = []
        for prompt, recording in zip(prompts, recordings, strict=True):
            try:
                samples.append(self._sample(recording, prompt))
            except ServerError as error:
                self._first_error = self._first_error or str(error)
        seconds = max(recording.ended for recording in recordings) - recordings[0].sent
        return summarize(samples, concurrency, len(recordings) - len(samples), seconds, self._online)

    def _sample(self, recording: Recording, prompt: str) -> Sample:
        reply = self._target.read(recording, prompt)
        inputs = reply.input_tokens
        if inputs is None and self._tokenizer:
            inputs = len(self._tokenizer.encode(prompt))
        return Sample(recording.sent, recording.ended, reply.pieces, inputs, self._output_tokens(reply)[0])

    def _output_tokens(self, reply: Reply) -> tuple[int, str]:
        """The count, and who made it. Never the number of pieces, since a piece may carry several tokens."""
        if reply.output_tokens is not None:
            return reply.output_tokens, "server"
        if self._target.fixes_length:
            return self._workload.output_length, "request"
        if self._tokenizer:
            text = "".join(piece.text for piece in reply.pieces)
            return len(self._tokenizer.encode(text, add_special_tokens=False)), "tokenizer"
        raise ServerError("The server does not say how many tokens it generated. Pass --tokenizer to count them.")
