"""Guesses a sequence's next tokens from what followed its last few tokens before (prompt lookup).

A model that rewrites a passage copies it with small edits. The drafter keeps its place across an edit, and expects a
replacement that it has seen to be made again.
"""

from itertools import count

MAX_DRAFT = 15
_TILE_ROWS = 8  # the kernels multiply this many rows at once
_CHEAP_ROWS = 16  # a step of up to this many mostly waits for the weights

# The chance that a guess is right, by how many tokens have matched. Each sequence learns its own from these.
_FIRST_CHANCES = (0.25, 0.4, 0.55, 0.7, 0.9, 0.5)
_LEVELS = (0, 0, 0, 1, 2, 2, 3, 3, 3, 3, 4)
_LONG_MATCH = len(_LEVELS) - 1
_AFTER_EDIT = len(_FIRST_CHANCES) - 1  # the level of a guess that takes a copy up again
_LEARNING_RATE = 0.12
_COPYING = 4  # matched tokens that show a passage being copied
_LONGEST_EDIT = 4  # in tokens written, and in tokens left out


def chance_needed(rows: int) -> float:
    """How likely a guess must be to pay for its row, in a step of that many rows.

    A few rows ride along on one pass over the weights. Further on, each row costs nearly as much as it can gain.
    """
    return 0.2 if rows <= _TILE_ROWS else 0.55 if rows <= _CHEAP_ROWS else 0.93


def trim_to_spare_rows(drafts: list[list[int]]) -> None:
    """If only a few sequences have a draft, rows past those that the step has to spare would slow all the others."""
    if 2 * sum(map(bool, drafts)) < len(drafts):
        spare = max(_CHEAP_ROWS - len(drafts), -len(drafts) % _TILE_ROWS)
        for draft in filter(None, drafts):
            del draft[spare:]
            spare -= len(draft)


class Drafter:
    """Follows a growing list of tokens. It scores its guess at every token, whether or not that guess was run."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._chances = list(_FIRST_CHANCES)
        self._source = 0  # where the guess for the next token is, or 0 if there is none
        self._matched = 0
        self._edit_at = self._edited = 0  # where in its source a copy broke off, and the tokens written since
        self._replacements: dict[int, int] = {}
        # For each run of two or three tokens, the position after its latest occurrence.
        self._after: dict[tuple[int, ...], int] = {}
        for length in (2, 3):
            runs = zip(*(tokens[start:] for start in range(length)), strict=False)
            self._after.update(zip(runs, count(length)))

    def advance(self) -> None:
        """Takes note of the token that was just appended."""
        tokens, source = self._tokens, self._source
        if source:
            level = self._level(0)
            self._chances[level] += ((self._guess(source) == tokens[-1]) - self._chances[level]) * _LEARNING_RATE
        if source and tokens[-1] in (tokens[source], self._guess(source)):
            self._go_on()
        elif self._matched >= _COPYING and self._edited < _LONGEST_EDIT:
            self._pass_edit()
        else:
            self._look_up()
        self._after[tuple(tokens[-2:])] = self._after[tuple(tokens[-3:])] = len(tokens)

    def draft(self, most: int, crowd: int) -> list[int]:
        """As many guesses as pay, supposing that each of `crowd` sequences in the step drafts as many."""
        draft: list[int] = []
        if self._source:
            period, chance = len(self._tokens) - self._source, 1.0
            for number in range(min(most, MAX_DRAFT)):
                chance *= self._chances[self._level(number)]
                if chance < chance_needed(crowd * (number + 2)):
                    break
                draft.append(self._guess(self._source + number % period))
        return draft

    def _guess(self, source: int) -> int:
        return self._replacements.get(self._tokens[source], self._tokens[source])

    def _level(self, ahead: int) -> int:
        return _AFTER_EDIT if self._edited and not ahead else _LEVELS[min(self._matched + ahead, _LONG_MATCH)]

    def _go_on(self) -> None:
        tokens, source = self._tokens, self._source
        if self._edited == 1 and source == self._edit_at + 1:
            self._replacements[tokens[source - 1]] = tokens[-2]
        if tokens[source] == tokens[-1]:
            self._replacements.pop(tokens[-1], None)
        self._source, self._matched, self._edited = source + 1, min(self._matched + 1, _LONG_MATCH), 0

    def _pass_edit(self) -> None:
        """Goes on after the new token if it is just ahead in the source, and otherwise takes it for a replacement."""
        tokens = self._tokens
        if not self._edited:
            self._edit_at = self._source
        ahead = tokens[self._edit_at : min(self._edit_at + _LONGEST_EDIT + 1, len(tokens) - 1)]
        self._source = self._edit_at + 1 + (ahead.index(tokens[-1]) if tokens[-1] in ahead else 0)
        self._edited += 1

    def _look_up(self) -> None:
        tokens = self._tokens
        self._source = source = self._after.get(tuple(tokens[-3:])) or self._after.get(tuple(tokens[-2:]), 0)
        matched, longest = 0, min(source, _LONG_MATCH)
        while matched < longest and tokens[source - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        self._matched, self._edited = matched, 0
