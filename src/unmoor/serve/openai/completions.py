"""/v1/completions"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from unmoor.engine.request import Output, TokenScore
from unmoor.serve.json_input import Object
from unmoor.serve.openai.fields import CompletionFields, as_prompts
from unmoor.serve.openai.generation import LEAST_LOGPROB, Generation
from unmoor.serve.prompts import encode_prompts
from unmoor.serve.sampling import read_grammar, read_settings
from unmoor.text.decoding import TextStream

if TYPE_CHECKING:
    from unmoor.api import Model

DEFAULT_MAX_TOKENS = 16


class TextCompletion(Generation):
    id_prefix = "cmpl-"
    reply_object = event_object = "text_completion"

    def __init__(self, model: "Model", fields: CompletionFields) -> None:
        listed = [fields.prompt_logprobs, fields.logprobs if fields.echo else None]
        settings = read_settings(
            fields,
            max_tokens=DEFAULT_MAX_TOKENS if fields.max_tokens is None else fields.max_tokens,
            grammar=read_grammar(fields),
            logprobs=fields.logprobs,
            prompt_logprobs=max((count for count in listed if count is not None), default=None),
        )
        given = as_prompts(fields.prompt, "prompt")
        super().__init__(model, fields, encode_prompts(model, given, fields.add_special_tokens), settings)
        self._echo = fields.echo
        self._given = None if fields.truncate_prompt_tokens else given
        self._offsets: dict[int, _Offsets] = {}

    def text_choice(self, text: str) -> Object:
        return {"text": text}

    def choice(self, output: Output, first: bool) -> Object:
        echoed = self._echoed(output) if first and self._echo else ""
        choice = self.text_choice(echoed + output.text) | self.prompt_scores(output)
        if self.settings.logprobs is not None:
            earlier, new = (self._echo and output.prompt_logprobs) or [], output.logprobs or []
            offsets = []
            if first:
                skip = self.settings.skip_special_tokens
                offsets = _Offsets(TextStream(self.model.tokenizer, skip_special_tokens=skip), 0).of(earlier)
                stream = TextStream(self.model.tokenizer, output.prompt_token_ids, skip_special_tokens=skip)
                self._offsets[output.index] = _Offsets(stream, len(echoed))
            choice["logprobs"] = self._logprobs(earlier + new, offsets + self._offsets[output.index].of(new))
        return choice

    def _echoed(self, output: Output) -> str:
        if self._given and isinstance(text := self._given[output.index // self.settings.n], str):
            return text
        return self.model.tokenizer.decode(output.prompt_token_ids, self.settings.skip_special_tokens)

    def _logprobs(self, scores: Sequence[TokenScore], offsets: list[int]) -> Object:
        return {
            "tokens": [self.token_name(score.token_id) for score in scores],
            "token_logprobs": [score.logprob and max(score.logprob, LEAST_LOGPROB) for score in scores],
            "top_logprobs": [self._top(score) for score in scores],
            "text_offset": offsets,
        }

    def _top(self, score: TokenScore) -> dict[str, float] | None:
        if score.logprob is None:
            return None
        top: dict[str, float] = {}
        for token_id, logprob in (*score.top[: self.settings.logprobs], (score.token_id, score.logprob)):
            top.setdefault(self.token_name(token_id), max(logprob, LEAST_LOGPROB))  # two tokens can share a spelling
        return top


class _Offsets:
    """Where each token starts in a choice's text."""

    def __init__(self, stream: TextStream, start: int) -> None:
        self._stream, self._length = stream, start

    def of(self, scores: Sequence[TokenScore]) -> list[int]:
        offsets = []
        for score in scores:
            offsets.append(self._length)
            self._length += len(self._stream.push(score.token_id))
        return offsets
