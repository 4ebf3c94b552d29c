"""Guesses a sequence's next tokens from what followed its last few tokens before (prompt lookup)."""

from itertools import count

MAX_DRAFT = 15

# The chance that a guess is right, by how many tokens have matched. Each sequence learns its own from these.
_FIRST_CHANCES = (0.25, 0.4, 0.55, 0.7, 0.85)
_LEVELS = (0, 0, 0, 1, 2, 2, 3, 3, 3, 3, 4)
_LONG_MATCH = len(_LEVELS) - 1
_LEARNING_RATE = 0.12


def chance_needed(rows: int) -> float:
    """How likely a guess must be to pay for its row, in a step of that many rows.

    A few rows ride along on one pass over the weights. Further on, each row costs nearly as much as it can gain.
    """
    return 0.2 if rows <= 8 else 0.55 if rows <= 16 else 0.93


class Drafter:
    """Follows a growing list of tokens. It scores its guess at every token, whether or not that guess was run."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._chances = list(_FIRST_CHANCES)
        self._source = 0  # where the guess for the next token is, or 0 if there is none
        self._matched = 0
        # For each run of two or three tokens, the position after its latest occurrence.
        self._after: dict[tuple[int, ...], int] = {}
        for length in (2, 3):
            runs = zip(*(tokens[start:] for start in range(length)), strict=False)
            self._after.update(zip(runs, count(length)))

    def advance(self) -> None:
        """Takes note of the token that was just appended."""
        tokens, after, source = self._tokens, self._after, self._source
        pair, triple = tuple(tokens[-2:]), tuple(tokens[-3:])
        right = source > 0 and tokens[source] == tokens[-1]
        if source:
            level = _LEVELS[self._matched]
            self._chances[level] += (right - self._chances[level]) * _LEARNING_RATE
        if right:
            self._source += 1
            self._matched = min(self._matched + 1, _LONG_MATCH)
        else:
            self._source = source = after.get(triple) or after.get(pair, 0)
            matched, longest = 0, min(source, _LONG_MATCH)
            while matched < longest and tokens[source - 1 - matched] == tokens[-1 - matched]:
                matched += 1
            self._matched = matched
        after[pair] = after[triple] = len(tokens)

    def draft(self, most: int, crowd: int) -> list[int]:
        """As many guesses as pay, supposing that each of `crowd` sequences in the step drafts as many."""
        draft: list[int] = []
        if self._source:
            period, chance = len(self._tokens) - self._source, 1.0
            for number in range(min(most, MAX_DRAFT)):
                chance *= self._chances[_LEVELS[min(self._matched + number, _LONG_MATCH)]]
                if chance < chance_needed(crowd * (number + 2)):
                    break
                draft.append(self._tokens[self._source + number % period])
        return draft
