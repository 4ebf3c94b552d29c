"""Any mix of requests, steps and cancellations keeps the books right, and gives each request its solo answer."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.engine.scripted import EOS, TOKENIZER, VOCAB, HastyBackend, ScriptedBackend, habitual
from tests.reference import ReferenceLogits
from unmoor import Settings
from unmoor.checkpoint.record import Pooling
from unmoor.engine.cache import BlockPool, Lease
from unmoor.engine.channel import Channel, Stream
from unmoor.engine.jobs import Embedding, Scoring, generations
from unmoor.engine.sampling import Rules, Sampler
from unmoor.engine.scheduler import Scheduler

ROOM = 40
CYCLE = [65 + 3 * step % 7 for step in range(14)]
PROMPTS = st.builds(
    lambda shared, rest: CYCLE[:shared] + rest, st.integers(1, 14), st.lists(st.integers(65, 67), max_size=9)
)
SETTINGS = st.builds(
    Settings,
    max_tokens=st.sampled_from([3, 8, 20, None]),
    min_tokens=st.sampled_from([0, 3]),
    n=st.sampled_from([1, 1, 3]),
    temperature=st.sampled_from([0, 1]),
    seed=st.integers(0, 3),
    presence_penalty=st.sampled_from([0, 0, 1]),
    stop_token_ids=st.sampled_from([(), (), (66,)]),
    logprobs=st.just(0),
    prompt_logprobs=st.sampled_from([None, None, 0]),
    cache_salt=st.sampled_from([None, None, "mine"]),
)


def rules_for(settings):
    return Rules(settings, TOKENIZER, VOCAB, frozenset([EOS]))


def solo(prompt, settings, sample):
    """Token after token, with no scheduler, cache or draft."""
    tokens, rules, scores = list(prompt), rules_for(settings), []
    sampler = Sampler(rules, tokens, sample)
    while len(scores) != settings.max_tokens and len(tokens) < ROOM:
        [choice] = ReferenceLogits([habitual(tokens)]).choose([sampler.pick(len(tokens))])
        tokens.append(choice.token_id)
        scores.append((choice.token_id, choice.logprob))
        if choice.token_id in rules.stop_ids:
            break
        sampler.advance(choice.token_id)
    return scores


def all_rows(prompt):
    return np.array([habitual(prompt[: last + 1]) for last in range(len(prompt))])


def add(scheduler, prompts, settings, room=ROOM):
    channel = Channel()
    scheduler.add(channel, generations(prompts, rules_for(settings), room, incremental=True, speculate=True))
    return channel


class Traffic(RuleBasedStateMachine):
    backend_class = ScriptedBackend

    @initialize(
        size=st.sampled_from([2, 4, 8]),
        cache=st.sampled_from([ROOM, 64, 400]),
        tokens=st.sampled_from([3, 16, 64]),
        outputs=st.sampled_from([1, 4, 32]),
    )
    def start(self, size, cache, tokens, outputs):
        self.backend = self.backend_class(
            block_size=size, block_count=cache // size, step_tokens=tokens, step_outputs=outputs
        )
        self.scheduler = Scheduler(self.backend)
        self.checks = {}

    @rule(prompts=st.lists(PROMPTS, min_size=1, max_size=3), settings=SETTINGS)
    def generate(self, prompts, settings):
        def check(outputs):
            assert len(outputs) == len(prompts) * settings.n
            for output in outputs:
                prompt = prompts[output.index // settings.n]
                scores = [(score.token_id, score.logprob) for score in output.logprobs]
                assert scores == solo(prompt, settings, output.index % settings.n)
                assert output.text == TOKENIZER.decode(
                    [t for t in output.token_ids if t not in settings.stop_token_ids]
                )
                if settings.prompt_logprobs is not None:
                    assert [score.token_id for score in output.prompt_logprobs] == prompt

        self.checks[add(self.scheduler, prompts, settings)] = lambda channel: check(list(Stream(channel, None)))

    @rule(prompt=PROMPTS, mode=st.sampled_from(["logits", "mean", "last"]))
    def read(self, prompt, mode):
        rows = all_rows(prompt)
        hidden = rows[:, : self.backend.spec.hidden_size]
        expected = {"logits": rows, "mean": hidden.mean(0), "last": hidden[-1]}[mode]
        job = Scoring(prompt, None, VOCAB) if mode == "logits" else Embedding(0, prompt, Pooling(mode))
        self.scheduler.add(channel := Channel(), [job])
        self.checks[channel] = lambda channel: np.testing.assert_array_equal(channel.queue.get_nowait()[1], expected)

    @precondition(lambda self: self.scheduler.requests)
    @rule(count=st.integers(1, 12))
    def step(self, count):
        for _ in range(count):
            if self.scheduler.requests:
                before = self.scheduler.totals.steps
                self.scheduler.step()
                assert self.scheduler.totals.steps == before + 1
                self.scheduler.audit()

    @precondition(lambda self: len(self.scheduler.requests) > 1)
    @rule(data=st.data())
    def cancel(self, data):
        channel = list(self.scheduler.requests)[data.draw(st.integers(0, len(self.scheduler.requests) - 1))]
        self.scheduler.end(channel)
        del self.checks[channel]

    @invariant()
    def the_books_balance(self):
        self.scheduler.audit()

    def teardown(self):
        if hasattr(self, "scheduler"):
            self.step(5000)
            assert not self.scheduler.requests and self.scheduler.pool.held == 0
            for channel, check in self.checks.items():
                check(channel)


class HastyTraffic(Traffic):
    backend_class = HastyBackend


TestTraffic, TestHastyTraffic = Traffic.TestCase, HastyTraffic.TestCase
TestTraffic.settings = TestHastyTraffic.settings = hypothesis_settings(
    max_examples=hypothesis_settings().max_examples // 2, stateful_step_count=14
)


def test_a_step_starts_before_the_last_is_settled_and_none_is_wasted():
    scheduler = Scheduler(backend := HastyBackend())
    add(scheduler, [[65, 66], [67]], Settings(max_tokens=6, presence_penalty=1, ignore_eos=True))
    leads = []
    while scheduler.requests:
        scheduler.step()
        leads.append(len(backend.steps) - scheduler.totals.steps)
    assert leads == [0, 1, 1, 1, 1, 0]


def test_a_draft_that_would_be_trimmed_away_does_not_stop_steps_from_starting_early():
    scheduler = Scheduler(backend := HastyBackend(lambda history: np.eye(1, VOCAB, history[-1])[0]))
    settings = Settings(max_tokens=30, temperature=0)
    add(scheduler, [[65] * 10], settings)
    add(scheduler, [[66]] * 15, replace(settings, presence_penalty=0.1))  # these never draft
    leads = []
    while scheduler.requests:
        scheduler.step()
        leads.append(len(backend.steps) - scheduler.totals.steps)
    assert leads == [0, *[1] * 28, 0]


def test_prefixes_with_the_same_hash_share_no_block():
    one, other = [0, 1], [2**61 - 1, 1]
    assert hash(tuple(one)) == hash(tuple(other))
    pool, lease = BlockPool(4, 2, idle_limit=4), Lease()
    pool.grow(lease, 2)
    pool.publish(lease, one, 2)
    assert pool.find(one, 2, None).blocks == lease.blocks
    assert pool.find(other, 2, None).blocks == []


def test_the_blocks_touched_level_off_however_many_prompts_pass():
    pool, touched = BlockPool(1024, 64, idle_limit=128), set()
    for first in range(500):
        lease, tokens = Lease(), [first] * 256
        pool.grow(lease, 256)
        pool.publish(lease, tokens, 256)
        touched.update(lease.blocks)
        pool.release(lease)
    assert 128 <= len(touched) <= 128 + 4
    assert len(pool.find([480] * 256, 256, None).blocks) == 4
    pool.audit([])


def roomy_backend():
    silent = np.zeros(VOCAB, np.float32)
    backend = ScriptedBackend(lambda history: silent, block_count=2048, step_tokens=1024)
    backend.spec = replace(backend.spec, context_length=4096)
    return backend


def test_a_long_prompt_gets_whole_steps_alone_and_moderate_ones_beside_a_stream():
    backend = roomy_backend()
    scheduler = Scheduler(backend)
    add(scheduler, [[1] * 1100], Settings(), room=4096)
    scheduler.step()
    scheduler.step()
    add(scheduler, [[2] * 1100], Settings(), room=4096)
    scheduler.step()
    assert backend.steps == [[1024], [76], [1, 512]]


def test_a_short_prompt_passes_long_ones():
    scheduler = Scheduler(roomy_backend())
    add(scheduler, [[1] * 3000, [2] * 3000], Settings(max_tokens=1), room=4096)
    scheduler.step()
    short = add(scheduler, [[3] * 20], Settings(max_tokens=1), room=4096)
    scheduler.step()
    assert short.queue.get_nowait().finish_reason == "length"


def test_a_request_does_not_wait_for_all_of_a_large_one_before_it():
    scheduler = Scheduler(ScriptedBackend(step_outputs=2))
    large = add(scheduler, [[1]] * 100, Settings(max_tokens=1))
    small = add(scheduler, [[2]], Settings(max_tokens=1))
    scheduler.step()
    assert list(scheduler.requests) == [large] and not small.queue.empty()


@pytest.mark.parametrize("scarce", [{"step_outputs": 4, "block_count": 512}, {"block_count": 24}], ids=str)
def test_a_request_does_not_wait_for_the_long_answers_of_a_large_one(scarce):
    scheduler = Scheduler(ScriptedBackend(**scarce))
    add(scheduler, [[token] for token in range(100)], Settings(max_tokens=30, presence_penalty=1, ignore_eos=True))
    for _ in range(5):
        scheduler.step()
    small = add(scheduler, [[2] * 8], Settings(max_tokens=1))
    for _ in range(4):
        scheduler.step()
    assert small.queue.get_nowait().finish_reason == "length"
    scheduler.audit()
