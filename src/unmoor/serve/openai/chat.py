"""/v1/chat/completions"""

import secrets
from collections import defaultdict
from typing import TYPE_CHECKING

import orjson

from unmoor.engine.request import Output
from unmoor.errors import RequestError
from unmoor.serve.json_input import Object
from unmoor.serve.limits import check_characters
from unmoor.serve.openai.conversation import read_messages, read_tool_choice
from unmoor.serve.openai.fields import ChatFields
from unmoor.serve.openai.generation import LEAST_LOGPROB, Generation
from unmoor.serve.prompts import encode_chat
from unmoor.serve.sampling import read_grammar, read_settings
from unmoor.text.tools import HERMES, CallPiece, CallReader, call_format, call_grammar, spell_out_tools

if TYPE_CHECKING:
    from unmoor.api import Model


class ChatCompletion(Generation):
    id_prefix = "chatcmpl-"
    reply_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, model: "Model", fields: ChatFields) -> None:
        if fields.top_logprobs and not fields.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if fields.add_generation_prompt and fields.continue_final_message:
            raise RequestError("A reply cannot both open a new message and continue the last.", "add_generation_prompt")
        limit = fields.max_tokens if fields.max_completion_tokens is None else fields.max_completion_tokens
        decided: Object = {"max_tokens": limit, "logprobs": fields.top_logprobs if fields.logprobs else None}
        decided["prompt_logprobs"] = fields.prompt_logprobs
        self._streaming = fields.stream
        self._readers: defaultdict[int, CallReader] | None = None

        messages = read_messages(fields.messages)
        given = len(orjson.dumps([messages, fields.tools, fields.chat_template_kwargs]))
        check_characters([given], model.context_length)
        answer = decided["grammar"] = read_grammar(fields)
        choice, functions = read_tool_choice(fields)
        tokenizer = model.tokenizer
        native = call_format((fields.tools and tokenizer.tool_template) or tokenizer.chat_template or "")
        form = native or HERMES
        if fields.tools:
            parallel = fields.parallel_tool_calls and not _names_one_function(fields)
            decided["grammar"] = call_grammar(form, tokenizer, functions, choice, parallel, answer)
        if choice != "none":
            decided["skip_special_tokens"] = False  # a call's marker may be one; the grammar allows no other
            self._readers = defaultdict(lambda: CallReader(form, after_text=answer is None))

        opens_reply = fields.add_generation_prompt
        prompt = encode_chat(
            model,
            messages if native else spell_out_tools(messages, functions),
            tools=fields.tools if native and fields.tools else None,
            add_generation_prompt=not fields.continue_final_message if opens_reply is None else opens_reply,
            continue_final_message=fields.continue_final_message,
            variables=fields.chat_template_kwargs,
        )
        super().__init__(model, fields, [prompt], read_settings(fields, **decided))

    def text_choice(self, text: str) -> Object | None:
        return {"delta": {"content": text}} if self._readers is None else None

    def choice(self, output: Output, first: bool) -> Object:
        message: Object = {"role": "assistant", "content": output.text} if first else {"content": output.text}
        choice: Object = {"delta" if self._streaming else "message": message}
        if self._readers is not None:
            reader = self._readers[output.index]
            content, pieces = reader.push(output.text, last=output.finish_reason is not None)
            message["content"] = content or (None if reader.calls else "")
            if pieces:
                message["tool_calls"] = [self._tool_call(piece) for piece in pieces]
            if output.finish_reason == "stop" and reader.calls and not reader.in_call:
                choice["finish_reason"] = "tool_calls"
        if self.settings.logprobs is not None:
            scores = [
                self._scored(score.token_id, score.logprob or 0.0)
                | {"top_logprobs": [self._scored(*rival) for rival in score.top]}
                for score in output.logprobs or ()
            ]
            choice["logprobs"] = {"content": scores}
        return choice

    def reply(self, outputs: list[Output]) -> Object:
        return super().reply(outputs) | self.prompt_scores(outputs[0])

    def _tool_call(self, piece: CallPiece) -> Object:
        call: Object = {"index": piece.index} if self._streaming else {}
        if piece.name is None:
            return call | {"function": {"arguments": piece.arguments}}
        call_id = secrets.token_hex(5)[:9]  # Mistral's templates take back no other length
        return call | {
            "id": call_id,
            "type": "function",
            "function": {"name": piece.name, "arguments": piece.arguments},
        }

    def _scored(self, token_id: int, logprob: float) -> Object:
        spelling = list(self.model.tokenizer.token_bytes(token_id))
        return {"token": self.token_name(token_id), "logprob": max(logprob, LEAST_LOGPROB), "bytes": spelling}


def _names_one_function(fields: ChatFields) -> bool:
    return isinstance(fields.tool_choice, dict) and fields.tool_choice["type"] == "function"
