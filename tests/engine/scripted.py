"""A back end with no weights, which holds the engine to the protocol.

Its cache holds the tokens themselves. Logits depend on all that a sequence's blocks hold, so a block that is stale,
shared wrongly or never written changes the answer.
"""

import dataclasses
import threading
import zlib

import numpy as np

from tests.reference import ReferenceLogits
from tests.text.kinds import tokenizer_of
from tests.tiny import LLAMA
from unmoor import Model

TOKENIZER = tokenizer_of("gpt2")
VOCAB, EOS = TOKENIZER.vocab_size, TOKENIZER.eos_id
SPEC = dataclasses.replace(LLAMA, vocab_size=VOCAB)


def habitual(history):
    """Mostly goes round a cycle of seven tokens, so that drafts are often right and sometimes wrong."""
    logits = np.random.default_rng(zlib.crc32(bytes(str(history), "ascii"))).standard_normal(VOCAB, np.float32) * 2
    logits[65 + (history[-1] + 1) % 7] += 10
    return logits


def reciting(text, after):
    """Follows any prompt of `after` tokens with the text, and then ends."""
    answer = TOKENIZER.encode(text)

    def script(history):
        said = len(history) - after
        return np.eye(1, VOCAB, answer[said] if 0 <= said < len(answer) else EOS, np.float32)[0] * 50

    return script


class ScriptedBackend:
    def __init__(self, script=habitual, spec=SPEC, block_size=4, block_count=512, step_tokens=512, step_outputs=64):
        self.script, self.spec = script, spec
        self.block_size, self.block_count, self.idle_blocks = block_size, block_count, block_count
        self.max_step_tokens, self.max_step_outputs = step_tokens, step_outputs
        self.cache = {}
        self.steps = []  # the lengths of each step's spans
        self.closed = False
        self._permits = None

    def hold(self):
        """From now on, a step waits for `allow`."""
        self._permits, self._arrivals = threading.Semaphore(0), threading.Semaphore(0)

    def wait_for_step(self):
        assert self._arrivals.acquire(timeout=60)

    def allow(self, steps=None):
        """Lets that many steps run, or all."""
        permits = self._permits
        if steps is None:
            self._permits = None
        permits.release(steps or 1)

    def logits(self, spans):
        assert sum(span.outputs for span in spans) <= self.max_step_outputs
        return ReferenceLogits(self._run(spans))

    def hidden(self, spans):
        return self._run(spans)[:, : self.spec.hidden_size]

    def close(self):
        self.closed = True

    def _run(self, spans):
        if permits := self._permits:
            self._arrivals.release()
            assert permits.acquire(timeout=60)
        self.steps.append([len(span.token_ids) for span in spans])
        assert 0 < sum(self.steps[-1]) <= self.max_step_tokens
        written = [(self._slot(s, s.start + i), token) for s in spans for i, token in enumerate(s.token_ids)]
        assert len(dict(written)) == len(written)
        writers = {self._slot(s, s.start + i)[0]: s for s in spans for i in range(len(s.token_ids))}
        assert all(writers.get(block, span) is span for span in spans for block in span.blocks)
        self.cache.update(written)
        rows = []
        for span in spans:
            end = span.start + len(span.token_ids)
            assert 0 <= span.outputs <= len(span.token_ids) and end <= self.spec.context_length
            assert self.spec.causal or span.start == 0
            history = [self.cache[self._slot(span, position)] for position in range(end)]
            rows += [self.script(history[: last + 1]) for last in range(end - span.outputs, end)]
        return np.array(rows, np.float32).reshape(-1, VOCAB)

    def _slot(self, span, position):
        block = span.blocks[position // self.block_size]
        assert 0 <= block < self.block_count
        return block, position % self.block_size


class HastyBackend(ScriptedBackend):
    """Starts a step before the one before it is settled, as a GPU does."""

    def logits(self, spans):
        self._last = super().logits(spans)
        return self._last

    def choose_and_continue(self, picks, rows, spans):
        choices = self._last.choose(picks)
        fed = [
            dataclasses.replace(span, token_ids=[max(0, choices[row].token_id)])
            for row, span in zip(rows, spans, strict=True)
        ]
        return choices, self.logits(fed)


def scripted_model(backend=None, **options):
    return Model(backend or ScriptedBackend(), TOKENIZER, **options)


def answer_of(output):
    """All of an output that must not depend on what else the engine did."""
    return output.text, output.token_ids, output.finish_reason, output.logprobs, output.prompt_logprobs
