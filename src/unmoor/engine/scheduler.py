"""The one scheduling rule: each step spends a budget of tokens on what jobs have, but have not yet computed."""

import logging
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from unmoor.backends.protocol import Backend, Choice, Logits, Pick, RunsAhead, Span
from unmoor.engine.cache import BlockPool
from unmoor.engine.channel import Channel, News
from unmoor.engine.drafting import trim_to_spare_rows
from unmoor.engine.jobs import Generation, Job, Kind
from unmoor.errors import EngineError, UnmoorError, for_the_log

logger = logging.getLogger(__name__)

LOOKAHEAD = 8  # waiting requests to search for a short prompt that can pass a long one
_UNWANTED = Pick(forced=0)  # costs the back end nothing


@dataclass(slots=True)
class Stats:
    """Sequences and cache now, and counts since the model was loaded."""

    waiting: int = 0
    running: int = 0
    cache_tokens_used: int = 0
    cache_tokens_total: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    steps: int = 0


@dataclass(slots=True)
class Step:
    """A step being planned, and what is left of its budget."""

    kind: Kind | None  # None until the first job decides it
    tokens: int
    rows: int
    jobs: list[Any]
    spans: list[Span]
    logits: Logits | None = None  # if the back end has started on the step already


class Scheduler:
    """A job waits, is admitted with blocks for all its tokens, reads them, and if it generates, then streams.

    Only a stream can need more blocks, so only streams are preempted. One thread calls all the methods.
    """

    def __init__(self, backend: Backend) -> None:
        self.pool = BlockPool(backend.block_count, backend.block_size, backend.idle_blocks)
        self.totals = Stats(cache_tokens_total=backend.block_count * backend.block_size)
        self.retired = 0  # jobs that finished, failed or were cancelled
        self.requests: dict[Channel, set[Job]] = {}  # the unfinished jobs of each
        self.news = News()
        self._backend = backend
        self._runs_ahead = backend if isinstance(backend, RunsAhead) else None
        self._ahead: Step | None = None
        self._most_running = min(backend.max_step_tokens, backend.max_step_outputs)
        self._shared_step_tokens = -(-backend.max_step_tokens // 2)  # of prompts, while streams wait for the step
        self._waiting: OrderedDict[Channel, deque[Job]] = OrderedDict()  # requests take turns
        self._reading: list[Job] = []
        self._streams: list[Generation] = []
        self._last_kind: Kind | None = None

    @property
    def running(self) -> int:
        return len(self._reading) + len(self._streams)

    def add(self, channel: Channel, jobs: Sequence[Job]) -> None:
        followers = {follower for job in jobs if isinstance(job, Generation) for follower in job.followers}
        for job in jobs:
            job.channel = channel
        self.requests[channel] = set(jobs)
        self._waiting[channel] = deque(job for job in jobs if job not in followers)

    def end(self, channel: Channel, error: Exception | None = None) -> None:
        """Drops whatever is left of a request, and tells its reader."""
        if (jobs := self.requests.pop(channel, None)) is None:
            return
        if jobs:
            self._waiting.pop(channel, None)
            self._reading = [job for job in self._reading if job not in jobs]
            self._streams = [job for job in self._streams if job not in jobs]
        for job in jobs:
            job.done = True
            self.pool.release(job.lease)
        self.retired += len(jobs)
        channel.queue.put(error)
        self.news.channels.add(channel)
        self.news.is_urgent = True

    def abandon(self, reason: str) -> None:
        """Fails every request, for good. It does not consult the books, which a failed step may have left wrong."""
        requests, self.requests = self.requests, {}
        self._waiting, self._reading, self._streams, self._ahead = OrderedDict(), [], [], None
        self.pool = BlockPool(0, self.pool.size, 0)
        for channel, jobs in requests.items():
            self.retired += len(jobs)
            channel.queue.put(EngineError(reason))
        self.news.channels.update(requests)
        self.news.deliver()

    def step(self) -> None:
        ahead, self._ahead = self._ahead, None
        step = ahead if ahead and not all(job.done for job in ahead.jobs) else self._plan()
        picks: list[Pick] = []
        unmasked: dict[int, Generation] = {}  # by row
        if step.kind == "choices":
            for job, span in zip(step.jobs, step.spans, strict=True):
                job.add_picks(span, picks)
                if job.masks_late and span.start + len(span.token_ids) == len(job.tokens):
                    unmasked[len(picks) - 1] = job
        if self._reading or not picks:  # the step may be a long one
            self.news.deliver()
        if not step.spans:
            return
        rows: Any
        if step.kind == "hidden":
            rows = self._backend.hidden(step.spans)
        else:
            logits = step.logits or self._backend.logits(step.spans)
            self.news.deliver_if_due()  # last of all, so that readers work while the back end runs without the GIL
            if self._runs_ahead and not unmasked and (going_on := self._plan_ahead(step)):
                rows = self._run_ahead(self._runs_ahead, picks, going_on)
            elif step.kind == "logits":
                rows = logits.numpy()
            else:
                rows = logits.choose(picks) if picks else []
            if unmasked:
                self._choose_again(logits, rows, unmasked)
        self._last_kind = step.kind
        self.totals.steps += 1
        self._settle(step, rows)

    def audit(self) -> None:
        """Asserts that every unfinished job is in one place, and that the running ones hold all the held blocks."""
        placed = [*self._reading, *self._streams, *(job for queue in self._waiting.values() for job in queue)]
        placed += [follower for job in placed if isinstance(job, Generation) for follower in job.followers]
        assert sorted(map(id, placed)) == sorted(id(job) for jobs in self.requests.values() for job in jobs)
        assert not any(job.done for job in placed) and all(self._waiting.values())
        assert self.running <= self._most_running
        self.pool.audit(job.lease for job in placed[: self.running])

    def _plan(self) -> Step:
        if self._waiting and len(self._streams) > 1:
            self._make_way()
        step = Step(self._next_kind(), self._backend.max_step_tokens, self._backend.max_step_outputs, [], [])
        if self._streams and step.kind == "choices":
            self._plan_streams(step)
            if not self._streams:  # all were preempted
                step.kind = self._next_kind()
        if self._reading or self._waiting:
            if self._streams:
                step.tokens = min(step.tokens, self._shared_step_tokens)
            if self._reading and self._backend.spec.causal:
                self._admit_short(step)
            for job in self._reading:
                if job not in step.jobs:
                    self._plan_reading(step, job)
            while self._waiting and step.tokens and step.rows and self._admit(step, next(iter(self._waiting))):
                pass
        return step

    def _next_kind(self) -> Kind | None:
        """The oldest job's, but streams and other kinds of work take turns."""
        if not self._streams:
            return self._reading[0].kind if self._reading else None
        if self._reading and self._last_kind == "choices":
            return next((job.kind for job in self._reading if job.kind != "choices"), "choices")
        return "choices"

    def _plan_streams(self, step: Step) -> None:
        streams, pool = self._streams, self.pool
        # Prompts fill the step, and leave no cheap rows for drafts.
        crowd = len(streams) + (self._shared_step_tokens if self._reading or self._waiting else 0)
        most_drafted = self._most_running // (self.running + bool(self._waiting)) - 1
        drafts = _drafts(streams, most_drafted, crowd)
        for job, draft in zip(streams, drafts, strict=False):  # preemption shortens the list from its end
            length, lease = len(job.tokens), job.lease
            if length > len(lease.blocks) * pool.size and not self._make_room(job):
                break
            token_ids = job.tokens[-1:]
            if draft and pool.grow(lease, length + len(draft)):
                token_ids += draft
                self.totals.drafted_tokens += len(draft)
            step.jobs.append(job)
            step.spans.append(Span(token_ids, length - 1, lease.blocks, len(token_ids)))
            step.tokens -= len(token_ids)
        step.rows -= self._backend.max_step_tokens - step.tokens

    def _plan_ahead(self, step: Step) -> dict[int, Generation]:
        """The streams of the next step by their rows in this one, if that step needs nothing but their new tokens.

        One of them may yet stop. Its row is then wasted, and writes only where no other sequence will read.
        """
        if self._reading or self._waiting or any(len(span.token_ids) > 1 for span in step.spans):
            return {}
        jobs = {row: job for row, job in enumerate(step.jobs) if job.goes_on}
        if any(_drafts(jobs.values(), 1, len(jobs))):
            return {}
        return jobs if all(self.pool.grow(job.lease, len(job.tokens) + 1) for job in jobs.values()) else {}

    def _run_ahead(self, backend: RunsAhead, picks: list[Pick], jobs: dict[int, Generation]) -> list[Choice]:
        spans = [Span([0], len(job.tokens), job.lease.blocks, 1) for job in jobs.values()]
        choices, logits = backend.choose_and_continue(picks, list(jobs), spans)
        self._ahead = Step("choices", 0, 0, list(jobs.values()), spans, logits)
        return choices

    def _make_room(self, job: Generation) -> bool:
        """Preempts the youngest streams until the job has a block for its newest token, or is preempted itself."""
        while not self.pool.grow(job.lease, len(job.tokens)):
            self._preempt(youngest := self._streams[-1])
            if youngest is job:
                return False
        return True

    def _make_way(self) -> None:
        """A request with many streams gives some up, rather than keep out a request that has nothing running."""
        running = {job.channel for job in (*self._reading, *self._streams)}
        starved = next((channel for channel in self._waiting if channel not in running), None)
        if starved is None:
            return
        pool, streams = self.pool, Counter(job.channel for job in self._streams)
        needed = -(-len(self._waiting[starved][0].tokens) // pool.size)
        while self.running >= self._most_running or pool.held + needed + len(self._streams) > pool.count:
            [(largest, count)] = streams.most_common(1)
            if count == 1:
                break
            streams[largest] -= 1
            self._preempt(next(job for job in reversed(self._streams) if job.channel is largest))
        self._waiting.move_to_end(starved, last=False)

    def _preempt(self, job: Generation) -> None:
        self._streams.remove(job)
        self.pool.release(job.lease)
        self._put_first([job])
        self.totals.preemptions += 1

    def _put_first(self, jobs: Sequence[Job]) -> None:
        channel = jobs[0].channel
        self._waiting.setdefault(channel, deque()).extendleft(reversed(jobs))
        self._waiting.move_to_end(channel, last=False)

    def _admit_short(self, step: Step) -> None:
        """Gives half of the step to prompts that fit in it whole, so that they need not wait out a long one."""
        kept = step.tokens // 2
        for channel in list(islice(self._waiting, LOOKAHEAD)):
            self._admit(step, channel, longest=step.tokens - kept)

    def _admit(self, step: Step, channel: Channel, longest: int | None = None) -> bool:
        """Admits a request's next job if there is room, and tells whether the step may take more."""
        queue = self._waiting[channel]
        job = queue[0]
        if self.running >= self._most_running:
            return False
        lease = self.pool.find(job.tokens, job.first_row if job.kind == "choices" else 0, job.lease.salt)
        cached = lease.published * self.pool.size
        if longest is not None and len(job.tokens) - cached > longest:
            return False
        # With a block to spare for each stream, a newcomer is not preempted as soon as it has read its prompt.
        if not self.pool.acquire(lease, len(job.tokens), spare=len(self._streams)):
            return False
        job.lease, job.computed = lease, cached
        self._reading.append(queue.popleft())
        self._waiting.move_to_end(channel)
        if not queue:
            del self._waiting[channel]
        if isinstance(job, Generation) and job.tokens is job.prompt:
            self._start(job, cached)
        return self._plan_reading(step, job)

    def _start(self, job: Generation, cached: int) -> None:
        if job.cached_tokens is None:  # a follower's prompt was counted with the first sample's
            self.totals.prompt_tokens += len(job.prompt)
            self.totals.cached_tokens += cached
        job.start(cached if job.cached_tokens is None else job.cached_tokens)

    def _plan_reading(self, step: Step, job: Job) -> bool:
        if step.kind not in (None, job.kind):
            return False
        start, length = job.computed, len(job.tokens)
        first_row = max(start, job.first_row)
        end = min(length, start + step.tokens, length if job.kind == "hidden" else first_row + step.rows)
        if end == start or (end < length and not self._backend.spec.causal):  # an encoder reads a sequence at once
            return False
        outputs = max(0, end - first_row)
        step.kind = job.kind
        step.tokens -= end - start
        step.rows -= 0 if job.kind == "hidden" else outputs
        step.jobs.append(job)
        step.spans.append(Span(job.tokens[start:end], start, job.lease.blocks, outputs, job.type_ids))
        return True

    def _choose_again(self, logits: Logits, choices: list[Choice], unmasked: dict[int, Generation]) -> None:
        """Replaces the choices that grammars reject."""
        again: dict[int, Pick] = {}
        for row, job in unmasked.items():
            try:
                if pick := job.second_pick(choices[row]):
                    again[row] = pick
            except Exception as error:
                self._fail(job, error)
        if again:
            second = logits.choose([again.get(row, _UNWANTED) for row in range(len(choices))])
            for row in again:
                choices[row] = second[row]

    def _settle(self, step: Step, rows: Any) -> None:
        row, size, generated = 0, self.pool.size, 0
        for job, span in zip(step.jobs, step.spans, strict=True):
            row += span.outputs
            if job.done:  # another job of its request has failed
                continue
            length = len(job.tokens)
            try:
                job.take(span, rows[row - span.outputs : row])
            except Exception as error:
                self._fail(job, error)
                continue
            self.news.channels.add(job.channel)
            if step.kind == "choices":
                if (new := len(job.tokens) - length) > 1:
                    self.totals.accepted_tokens += new - 1
                generated += new
                if job.computed // size > job.lease.published:
                    self.pool.publish(job.lease, job.tokens, job.computed)
                if job.followers and job.computed >= length:
                    self._release_followers(job)
            if job.done:
                self._retire(job)
        self.totals.generated_tokens += generated
        if self._reading:
            self.news.is_urgent = True  # it may hold a first token
            self._promote()

    def _release_followers(self, job: Generation) -> None:
        for follower in job.followers:
            follower.cached_tokens, follower.prompt_scores = job.cached_tokens, job.prompt_scores
        self._put_first(job.followers)
        job.followers = []

    def _retire(self, job: Any) -> None:
        (self._streams if job in self._streams else self._reading).remove(job)
        self.pool.release(job.lease)
        self.retired += 1
        self.requests[job.channel].remove(job)
        if not self.requests[job.channel]:
            self.end(job.channel)

    def _promote(self) -> None:
        """Jobs that have generated a token, and have only that one to compute, are streams."""
        reading, self._reading = self._reading, []
        for job in reading:
            if isinstance(job, Generation) and len(job.prompt) <= job.computed == len(job.tokens) - 1:
                self._streams.append(job)
            else:
                self._reading.append(job)

    def _fail(self, job: Job, error: Exception) -> None:
        if not isinstance(error, UnmoorError):
            logger.error("A request failed with %s", for_the_log(error))
            error = EngineError(f"The request failed with an internal {type(error).__name__}; the log has the details.")
        self.end(job.channel, error)


def _drafts(streams: Iterable[Generation], most: int, crowd: int) -> list[list[int]]:
    drafts = [job.draft(most, crowd) for job in streams]
    trim_to_spare_rows(drafts)
    return drafts
