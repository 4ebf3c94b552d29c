"""The kinds of sequence that the engine computes: one that it continues, and one that it only reads."""

import time
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unmoor.backends.protocol import Choice, Pick, Span
from unmoor.checkpoint.record import Pooling
from unmoor.engine.cache import Lease
from unmoor.engine.channel import Channel
from unmoor.engine.drafting import Drafter
from unmoor.engine.request import FinishReason, Output, TokenScore
from unmoor.engine.sampling import Rules, Sampler
from unmoor.errors import RequestError
from unmoor.text.decoding import TextStream

Kind = Literal["choices", "logits", "hidden"]  # what a job needs for its rows of output; a step gives one kind
MOST_UNREAD = 1024  # pieces; past that, new tokens wait in their job, where they take far less memory


class Job:
    """A sequence that has some tokens, and has computed some of them."""

    kind: Kind
    channel: Channel
    type_ids: Sequence[int] | None = None

    def __init__(self, index: int, tokens: list[int], first_row: int, salt: str | None = None) -> None:
        self.index, self.tokens = index, tokens
        self.computed = 0
        self.first_row = first_row  # the tokens from here on need a row of output, so they cannot come from the cache
        self.lease = Lease(salt)
        self.done = False

    def take(self, span: Span, rows: Any) -> None:
        """Accepts a span's rows of output, and sends on any result."""
        raise NotImplementedError


class Scoring(Job):
    """Gives `(index, logits)`, with a row for every token."""

    kind = "logits"

    def __init__(self, tokens: list[int], type_ids: Sequence[int] | None, vocab_size: int) -> None:
        super().__init__(0, tokens, first_row=0)
        self.type_ids = type_ids
        self._logits = np.empty((len(tokens), vocab_size), np.float32)

    def take(self, span: Span, rows: NDArray[np.float32]) -> None:
        self.computed += len(rows)
        self._logits[span.start : self.computed] = rows
        if self.computed == len(self.tokens):
            self.done = True
            self.channel.queue.put((self.index, self._logits))


class Embedding(Job):
    """Gives `(index, pooled hidden states)`."""

    kind = "hidden"

    def __init__(self, index: int, tokens: list[int], pooling: Pooling) -> None:
        super().__init__(index, tokens, first_row=len(tokens) - 1 if pooling.mode == "last" else 0)
        self._mode = pooling.mode
        self._chunks: list[NDArray[np.float32]] = []  # pooled at the end, so that chunking cannot change a sum's order

    def take(self, span: Span, rows: NDArray[np.float32]) -> None:
        self.computed += len(span.token_ids)
        if self.computed < len(self.tokens):
            self._chunks.append(rows.copy())
            return
        if self._chunks:
            rows = np.concatenate([*self._chunks, rows])
        match self._mode:
            case "mean":
                pooled = rows.mean(0)
            case "max":
                pooled = rows.max(0)
            case _:  # for "last", only that token was given a row
                pooled = rows[0].copy()
        self.done = True
        self.channel.queue.put((self.index, pooled))


class Generation(Job):
    """Gives Outputs. Of a prompt's `n` samples the first computes the prompt, and the others then follow it."""

    kind = "choices"

    def __init__(
        self, index: int, prompt: list[int], rules: Rules, room: int, incremental: bool, speculate: bool
    ) -> None:
        settings = rules.settings
        scores_prompt = settings.prompt_logprobs is not None and index % settings.n == 0
        super().__init__(index, prompt, 0 if scores_prompt else len(prompt) - 1, settings.cache_salt)
        self.prompt = prompt
        self.followers: list[Generation] = []
        self.cached_tokens: int | None = None  # known once the job is admitted
        self.prompt_scores = [TokenScore(prompt[0], None)] if scores_prompt else None
        self.masks_late = rules.masks_late
        self._rules, self._incremental = rules, incremental
        self._speculates = speculate and not rules.follows_text
        self._end = room if settings.max_tokens is None else min(room, len(prompt) + settings.max_tokens)
        self._may_stop_at = len(prompt) + settings.min_tokens
        self._sent = len(prompt)
        self._texts: list[str] = []
        self._scores: list[TokenScore] | None = None if settings.logprobs is None else []
        self._drafter: Drafter | None = None

    def start(self, cached_tokens: int) -> None:
        """Builds what only a running job needs, so that a long queue takes little memory."""
        rules, settings = self._rules, self._rules.settings
        self.cached_tokens = cached_tokens
        self.tokens = list(self.prompt)
        self._sampler = Sampler(rules, self.tokens, self.index % settings.n)
        self._text = TextStream(
            rules.tokenizer,
            self.prompt,
            stop=settings.stop,
            include_stop=settings.include_stop,
            skip_special_tokens=settings.skip_special_tokens,
        )
        if self._speculates and self._end - len(self.prompt) > 2:
            self._drafter = Drafter(self.tokens)

    def draft(self, most: int, crowd: int) -> list[int]:
        if self._drafter is None:
            return []
        # The rows of a step share one Adjustment, so a draft may not run past the point where stopping is unbanned.
        length = len(self.tokens)
        end = self._may_stop_at if length < self._may_stop_at else self._end
        return self._drafter.draft(min(most, end - length - 1), crowd)

    @property
    def goes_on(self) -> bool:
        """Whether there is room for a token after the next one."""
        return not self.done and len(self.tokens) + 1 < self._end

    def add_picks(self, span: Span, picks: list[Pick]) -> None:
        end = span.start + len(span.token_ids) + 1
        for position in range(end - span.outputs, end):  # of the token that each row predicts
            if position >= len(self.tokens):
                picks.append(self._sampler.pick(position))
            else:
                listed = min(self._rules.settings.prompt_logprobs or 0, self._rules.vocab_size)
                picks.append(Pick(forced=self.tokens[position], logprobs=listed))

    def second_pick(self, choice: Choice) -> Pick | None:
        return self._sampler.second_pick(len(self.tokens), choice.token_id)

    def take(self, span: Span, rows: list[Choice]) -> None:
        tokens, end = self.tokens, span.start + len(span.token_ids)
        if self.prompt_scores is not None and (unscored := len(self.prompt) - len(self.prompt_scores)):
            self.prompt_scores += [TokenScore(row.token_id, row.logprob, row.top) for row in rows[:unscored]]
            rows = rows[unscored:]
        if end < len(tokens):
            self.computed = end
            return
        self.computed = len(tokens)
        if not self.channel.first_token_ns:
            self.channel.first_token_ns = time.monotonic_ns()
        reason: FinishReason | None = "length" if len(tokens) == self._end else None
        for row in () if reason else rows:
            reason = self._append(row)
            # The next row is valid only if the drafted token that it was computed from is the one just picked.
            if reason or self.computed == end or span.token_ids[self.computed - span.start] != row.token_id:
                break
            self.computed += 1
        self.first_row = self.computed
        if reason or (self._incremental and self.channel.queue.qsize() < MOST_UNREAD):
            self._send(reason)

    def _append(self, choice: Choice) -> FinishReason | None:
        token, tokens, rules = choice.token_id, self.tokens, self._rules
        if token < 0:
            raise RequestError(
                "No token could be chosen: either the grammar, bad_words and min_tokens together ban them all, "
                "or the model's logits are not numbers."
            )
        tokens.append(token)
        if self._scores is not None:
            self._scores.append(TokenScore(token, choice.logprob, choice.top))
        if token in rules.stop_ids:
            if rules.settings.include_stop and token not in rules.eos_ids:
                self._texts.append(self._text.push(token, False))
            return "stop"
        self._texts.append(self._text.push(token, len(tokens) >= self._may_stop_at))
        if self._text.stopped or self._sampler.advance(token):
            return "stop"
        if self._drafter:
            self._drafter.advance()
        return "length" if len(tokens) == self._end else None

    def _send(self, reason: FinishReason | None) -> None:
        if reason:
            self.done = True
            self._texts.append(self._text.finish())
        text, new_tokens = "".join(self._texts), self.tokens[self._sent :]
        piece = Output(self.index, text, new_tokens, reason, self._scores, self.prompt, self.cached_tokens or 0)
        if self._sent == len(self.prompt):
            piece.prompt_logprobs = self.prompt_scores
        self._sent, self._texts = len(self.tokens), []
        if self._scores is not None:
            self._scores = []
        self.channel.queue.put(piece)


def generations(
    prompts: Sequence[list[int]], rules: Rules, room: int, incremental: bool, speculate: bool
) -> list[Generation]:
    """A request's jobs: `n` for each prompt, none of which grows past `room` tokens."""
    n = rules.settings.n
    jobs = [Generation(i, prompts[i // n], rules, room, incremental, speculate) for i in range(len(prompts) * n)]
    for first in range(0, len(jobs), n):
        jobs[first].followers = jobs[first + 1 : first + n]
    return jobs
