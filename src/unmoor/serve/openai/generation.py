"""What text and chat completions share: running a request, and sending its reply whole or as events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, ClassVar

import orjson
from starlette.responses import Response

from unmoor.engine.request import Output, Settings
from unmoor.errors import RequestError
from unmoor.serve.http import event, event_stream, json_response
from unmoor.serve.json_input import Object
from unmoor.serve.limits import check_answer
from unmoor.serve.openai.errors import error_body
from unmoor.serve.openai.fields import GenerationFields
from unmoor.serve.prompts import open_stream
from unmoor.serve.sampling import ranked_scores, score_count
from unmoor.serve.served import Served
from unmoor.serve.threads import off_loop

if TYPE_CHECKING:
    from unmoor.api import Model

LEAST_LOGPROB = -9999.0  # JSON has no infinity
_BLANK = "\0"  # marks the place of the text in an event


class Generation(ABC):
    """One request. A subclass reads its route's fields, and writes its route's choices."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, model: "Model", fields: GenerationFields, prompts: list[list[int]], settings: Settings) -> None:
        if fields.stream and fields.prompt_logprobs is not None:
            raise RequestError("`prompt_logprobs` is not streamed; leave out `stream`.", "prompt_logprobs")
        self.model, self.settings = model, settings
        self._fields = fields
        self._prompts = [prompt[-(fields.truncate_prompt_tokens or 0) :] for prompt in prompts]
        check_answer(self._prompts, [settings] * len(prompts), model.context_length)
        self._sequences = len(prompts) * settings.n
        self._prompt_tokens = sum(map(len, self._prompts))
        self._completion_tokens = self._cached_tokens = 0

    @abstractmethod
    def choice(self, output: Output, first: bool) -> Object:
        """The route's own part of a choice, for a whole output or for one piece of a stream."""

    @abstractmethod
    def text_choice(self, text: str) -> Object | None:
        """The same for a piece that is neither first nor last, or None if more than its text would be sent."""

    def reply(self, outputs: list[Output]) -> Object:
        """All that an unstreamed reply holds besides its head."""
        choices = [self._count_and_write(output, first=True) for output in outputs]
        return {"choices": choices, "usage": self._usage()}

    def prompt_scores(self, output: Output) -> Object:
        """The field `prompt_logprobs`, if it was asked for."""
        if (count := self._fields.prompt_logprobs) is None:
            return {}
        scores = (output.prompt_logprobs or [])[1:]
        return {"prompt_logprobs": [None, *(ranked_scores(score, self.model.tokenizer, count) for score in scores)]}

    def token_name(self, token_id: int) -> str:
        if self._fields.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        piece = self.model.tokenizer.token_bytes(token_id)
        try:
            return piece.decode()
        except UnicodeDecodeError:  # part of a character, in OpenAI's spelling
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    async def respond(self, served: Served) -> Response:
        head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "object": self.event_object if self._fields.stream else self.reply_object,
            "created": int(time.time()),
            "model": served.name,
        }
        if self._fields.stream:
            return await event_stream(self._events(served, head), error_body)
        with served.track(len(self._prompts)) as trace:
            with await open_stream(self.model, self._prompts, self.settings, False, self._sequences) as stream:
                outputs = sorted([output async for output in stream], key=lambda output: output.index)
            trace.respond()
            trace.note_first_token(stream.first_token_ns)
            return await off_loop(sum(map(score_count, outputs)), lambda: json_response(head | self.reply(outputs)))

    async def _events(self, served: Served, head: Object) -> AsyncGenerator[bytes, None]:
        options = self._fields.stream_options
        if options.include_usage:
            head["usage"] = None
        # For each choice that has begun, the bytes before and after the text, if nothing else in its events varies.
        frames: dict[int, tuple[bytes, bytes] | None] = {}
        dumps, ending = orjson.dumps, b""
        unfinished = self._sequences
        with (
            served.track(len(self._prompts)) as trace,
            await open_stream(self.model, self._prompts, self.settings, True, self._sequences) as stream,
        ):
            async for piece in stream:
                if (frame := frames.get(piece.index)) and piece.finish_reason is None:
                    self._completion_tokens += len(piece.token_ids)
                    if piece.text:
                        yield frame[0] + dumps(piece.text) + frame[1]
                    continue
                if first := piece.index not in frames:
                    trace.respond()
                    trace.note_first_token(stream.first_token_ns)
                    frames[piece.index] = self._frame(head, piece.index)
                chunk = {**head, "choices": [await off_loop(score_count(piece), self._count_and_write, piece, first)]}
                if options.continuous_usage_stats:
                    chunk["usage"] = self._usage()
                if piece.finish_reason:
                    unfinished -= 1
                if unfinished:
                    yield event(chunk)
                else:
                    ending = event(chunk)  # sent with the rest, once the request has been counted as a success
        if options.include_usage:
            ending += event({**head, "choices": [], "usage": self._usage()})
        yield ending + b"data: [DONE]\n\n"

    def _frame(self, head: Object, index: int) -> tuple[bytes, bytes] | None:
        fields, choice = self._fields, self.text_choice(_BLANK)
        extras = fields.return_token_ids or fields.stream_options.continuous_usage_stats
        if choice is None or extras or self.settings.logprobs is not None:
            return None
        sample = event({**head, "choices": [{"index": index, "finish_reason": None, "logprobs": None, **choice}]})
        before, _, after = sample.rpartition(orjson.dumps(_BLANK))
        return before, after

    def _count_and_write(self, output: Output, first: bool) -> Object:
        self._completion_tokens += len(output.token_ids)
        if first and output.index % self.settings.n == 0:  # a prompt counts once, however many choices it has
            self._cached_tokens += output.cached_tokens
        choice: Object = {"index": output.index, "finish_reason": output.finish_reason, "logprobs": None}
        if self._fields.return_token_ids:
            choice |= {"token_ids": output.token_ids, "prompt_token_ids": output.prompt_token_ids if first else None}
        return choice | self.choice(output, first)

    def _usage(self) -> Object:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
