"""Turns a request's settings into a Pick for each new token. The work per token is that of what changed."""

import math
import secrets
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.backends.protocol import Adjustment, Pick
from unmoor.engine.request import Settings
from unmoor.errors import RequestError
from unmoor.text.grammar import Matcher
from unmoor.text.tokenizer import Tokenizer

_GREEDY_BELOW = 1e-5  # dividing logits by less could overflow
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_WORD = 2**64 - 1


def _scramble(state: int) -> int:
    """SplitMix64's output function."""
    state &= _WORD
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _WORD
    return state ^ state >> 31


class Rules:
    """A request's settings in terms of one model's tokens, shared by all the request's sequences."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        for name in ("logit_bias", "stop_token_ids"):
            if (token := max(getattr(settings, name), default=0)) >= vocab_size:
                raise RequestError(f"{name} has token id {token}, but the model's ids end at {vocab_size - 1}.", name)
        self.settings, self.tokenizer, self.vocab_size, self.eos_ids = settings, tokenizer, vocab_size, eos_ids
        self.stop_ids = frozenset(settings.stop_token_ids) | (frozenset() if settings.ignore_eos else eos_ids)
        self.matcher = Matcher(settings.grammar, tokenizer, vocab_size, sorted(eos_ids)) if settings.grammar else None
        self.first_allowed = self.matcher.allowed() if self.matcher else None
        self.greedy = settings.temperature < _GREEDY_BELOW or settings.top_k == 1 or settings.top_p == 0
        self.filters = settings.top_k if settings.top_k < vocab_size else 0, settings.top_p, settings.min_p
        self.logprobs = settings.logprobs and min(settings.logprobs, vocab_size)
        # A mask is dear, and most tokens obey the grammar anyway. Drawing without one, and again with it after a
        # rejection, gives the same distribution, unless a filter has to see the masked logits.
        self.masks_late = bool(self.matcher) and (self.greedy or self.filters == (0, 1, 0))
        # A bad word's last token is banned right after the word's other tokens.
        self.banned_after: dict[tuple[int, ...], set[int]] = {}
        for word in settings.bad_words:
            for spelling in {word, " " + word.lstrip()}:
                if (ids := tokenizer.encode(spelling, add_special_tokens=False)) and ids[-1] < vocab_size:
                    self.banned_after.setdefault(tuple(ids[:-1]), set()).add(ids[-1])
        self.always_banned = self.banned_after.pop((), set())
        self.ban_lengths = {len(start) for start in self.banned_after}
        # Every sequence starts from these, so that a long list costs the engine's thread only a copy.
        offsets = {**settings.logit_bias, **dict.fromkeys(self.always_banned, -math.inf)}
        self.slots = {token: slot for slot, token in enumerate(offsets)}
        self.ids, self.offsets = np.array(list(offsets), np.int32), np.array(list(offsets.values()), np.float32)
        self.penalizes = bool(
            settings.repetition_penalty != 1 or settings.presence_penalty or settings.frequency_penalty
        )
        self.adjusts = bool(self.penalizes or settings.logit_bias or settings.bad_words or settings.min_tokens)
        # Whether a pick depends on the tokens before it. Drafted tokens could not then be checked in one step.
        self.follows_text = bool(self.penalizes or self.banned_after or self.matcher)


class Sampler:
    """Picks for one sequence. Chance depends on the seed, the sample's number and the position, and on nothing else."""

    def __init__(self, rules: Rules, tokens: list[int], sample: int) -> None:
        seed = rules.settings.seed
        self._rules = rules
        self._key = _scramble(_scramble(secrets.randbits(64) if seed is None else seed) + sample)
        self._adjuster = _Adjuster(rules, tokens) if rules.adjusts else None
        self._matcher = rules.matcher and rules.matcher.copy()
        self._allowed = None if rules.masks_late else rules.first_allowed

    def pick(self, position: int) -> Pick:
        return self._pick(self._key + position * _GOLDEN_GAMMA, self._allowed)

    def second_pick(self, position: int, token: int) -> Pick | None:
        """If the grammar rejects a token that was picked without its mask, a fresh draw under the mask."""
        if self._matcher is None or token < 0 or self._matcher.permits(token):
            return None
        return self._pick(~self._key + position * _GOLDEN_GAMMA, self._matcher.allowed())

    def advance(self, token: int) -> bool:
        """Takes note of the token that was just appended, and tells whether it completes the grammar."""
        if self._adjuster:
            self._adjuster.advance(token)
        if self._matcher:
            self._matcher.accept(token)
            if self._matcher.finished:
                return True
            if not self._rules.masks_late:
                self._allowed = self._matcher.allowed()
        return False

    def _pick(self, state: int, allowed: NDArray[np.int32] | None) -> Pick:
        rules, adjustment = self._rules, self._adjuster.adjustment if self._adjuster else None
        if rules.greedy:
            return Pick(adjustment, allowed, logprobs=rules.logprobs)
        random = (_scramble(state) >> 40) / 2**24  # stays below 1 as a float32
        return Pick(adjustment, allowed, rules.settings.temperature, *rules.filters, random, rules.logprobs)


class _Adjuster:
    """Keeps one sequence's penalties, biases and bans as an Adjustment, with a slot for each token concerned."""

    def __init__(self, rules: Rules, tokens: list[int]) -> None:
        self._rules, self._tokens = rules, tokens
        settings = rules.settings
        self._may_stop_at = len(tokens) + settings.min_tokens
        self._counts: Counter[int] = Counter()  # of generated tokens; the repetition penalty covers the prompt too
        self._banned: set[int] = set()
        seen = set(tokens if settings.repetition_penalty != 1 else ())
        own = [token for token in seen if token not in rules.slots]
        self._slots = {token: slot for slot, token in enumerate(own, len(rules.slots))}  # after those of the rules
        self._ids = np.concatenate([rules.ids, np.array(own, np.int32)])
        self._offsets = np.concatenate([rules.offsets, np.zeros(len(own), np.float32)])
        self._weaken = np.ones(len(self._ids), np.float32)
        self._weaken[list(map(self._slot, seen))] = settings.repetition_penalty
        self.adjustment = Adjustment(self._ids, self._weaken, self._offsets) if len(self._ids) else None
        self._update_bans()

    def advance(self, token: int) -> None:
        if self._rules.penalizes:
            self._counts[token] += 1
            self._refresh(token)
        if self._rules.ban_lengths or len(self._tokens) == self._may_stop_at:
            self._update_bans()

    def _update_bans(self) -> None:
        rules, tokens = self._rules, self._tokens
        banned = set(rules.stop_ids if len(tokens) < self._may_stop_at else ())
        for length in rules.ban_lengths:
            banned.update(rules.banned_after.get(tuple(tokens[-length:]), ()))
        changed, self._banned = banned ^ self._banned, banned
        for token in changed:
            self._refresh(token)

    def _refresh(self, token: int) -> None:
        settings, slot = self._rules.settings, self._slot(token)
        offset = settings.logit_bias.get(token, 0.0)
        if count := self._counts.get(token):
            offset -= settings.presence_penalty + count * settings.frequency_penalty
            self._weaken[slot] = settings.repetition_penalty
        self._offsets[slot] = -math.inf if token in self._banned or token in self._rules.always_banned else offset

    def _slot(self, token: int) -> int:
        slot = self._slots.get(token, self._rules.slots.get(token))
        return self._add_slot(token) if slot is None else slot

    def _add_slot(self, token: int) -> int:
        slot = self._slots[token] = len(self._rules.slots) + len(self._slots)
        if slot == len(self._ids):
            arrays: tuple[NDArray[Any], ...] = self._ids, self._weaken, self._offsets
            self._ids, self._weaken, self._offsets = (np.resize(array, 2 * slot + 16) for array in arrays)
        self._ids[slot], self._weaken[slot] = token, 1
        self.adjustment = Adjustment(self._ids[: slot + 1], self._weaken[: slot + 1], self._offsets[: slot + 1])
        return slot
