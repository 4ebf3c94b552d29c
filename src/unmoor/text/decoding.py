"""Text from tokens as they arrive."""

from codecs import utf_8_decode
from collections.abc import Sequence

from unmoor.text.tokenizer import Tokenizer


class TextStream:
    """Gives out each character once it is whole and cannot be part of a stop string.

    The text ends at the stop string that is completed first, so it does not depend on where tokens begin and end.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int] = (),
        *,
        stop: Sequence[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        self.stopped = False
        self._token_bytes = tokenizer.token_bytes
        self._errors = tokenizer.decoding_errors
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._drop_space = tokenizer.drops_first_space and tokenizer.special_ids.issuperset(prompt_ids)
        self._stops = tuple(filter(None, stop))
        self._initials = {text[0] for text in self._stops}
        self._include_stop = include_stop
        self._partial = b""  # the start of a character
        self._held = ""  # the start of a stop string

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """The text that this token settles. Without `may_stop`, a stop string that it completes is plain text."""
        if token_id in self._skipped or self.stopped:
            return ""
        pending = self._partial + self._token_bytes(token_id)
        text, used = utf_8_decode(pending, self._errors, False)
        self._partial = pending[used:]
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        if self._stops and (self._held or not self._initials.isdisjoint(text)):
            return self._settle(text, may_stop)
        return text

    def finish(self) -> str:
        """What was held back, now that no more tokens come."""
        if self.stopped:
            return ""
        text = self._settle(self._partial.decode(errors=self._errors), may_stop=True) + self._held
        self._partial, self._held = b"", ""
        return text

    def _settle(self, new: str, may_stop: bool) -> str:
        seen, text = len(self._held), self._held + new
        if may_stop:
            matches = [
                (start + len(stop), start)
                for stop in self._stops
                if (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
            ]
            if matches:
                end, start = min(matches)
                self.stopped, self._held = True, ""
                return text[: end if self._include_stop else start]
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                    self._held = tail
                    return text[:start]
        self._held = ""
        return text
