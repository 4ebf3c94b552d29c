"""How each kind of server is asked for a fixed number of tokens, and how its answer is read."""

import json
import ssl
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from unmoor.client.address import Address
from unmoor.client.connection import connect, is_decoupled
from unmoor.client.over_http import HttpConnection, model_route, parse_answer, refusal, split_events
from unmoor.client.profile.recording import GrpcLane, HttpLane, Lane, Recording, http_request
from unmoor.client.tensors import (
    MAX_TOKENS_INPUTS,
    MIN_TOKENS_INPUTS,
    PROMPT_INPUTS,
    TEXT_OUTPUTS,
    fill_inputs,
    first_known,
    input_names,
)
from unmoor.errors import RequestError

# An input that tells each dialect from those after it.
_MARKS = {"vllm": "sampling_parameters", "nemo": "prompts", "tensorrtllm": "text_input"}


@dataclass(slots=True)
class Piece:
    arrived: float
    text: str
    tokens: int | None = None  # as the server counts them


@dataclass
class Reply:
    pieces: list[Piece] = field(default_factory=list)
    input_tokens: int | None = None
    output_tokens: int | None = None


class Target(ABC):
    dialect: str
    streams: bool
    context_length: int | None = None  # if the server tells
    fixes_length = False  # the request has a minimum length, so the answer is as long as was asked

    def __init__(self, address: Address, model: str) -> None:
        self.address, self.model = address, model

    @abstractmethod
    def request(self, prompt: str, tokens: int) -> bytes: ...

    @abstractmethod
    def read(self, recording: Recording, prompt: str) -> Reply:
        """Raises ServerError if the request failed."""

    def lane(self) -> Lane:
        return GrpcLane(self.address) if self.address.protocol == "grpc" else HttpLane(self.address, self._tls)

    @cached_property
    def _tls(self) -> ssl.SSLContext | None:
        return ssl.create_default_context() if self.address.tls else None

    def _messages(self, recording: Recording) -> Iterator[tuple[float, Any]]:
        """Each message of the answer as plain values, with the time at which its last byte came."""
        if recording.error:
            raise recording.error
        if recording.status != 200:
            raise refusal(recording.status, b"".join(chunk for _, chunk in recording.chunks))
        if self.address.protocol == "grpc":
            from tritonclient.grpc import service_pb2

            from unmoor.client.over_grpc import outputs_of

            for arrived, message in recording.chunks:
                outputs = outputs_of(service_pb2.ModelStreamInferResponse.FromString(message))
                yield arrived, {name: array.flat[0] for name, array in outputs.items() if array.size}
        elif self.streams:
            pending = b""
            for arrived, chunk in recording.chunks:
                events, pending = split_events(pending + chunk)
                yield from ((arrived, event) for event in events)
        else:
            yield recording.ended, parse_answer(b"".join(chunk for _, chunk in recording.chunks))


class TritonTarget(Target):
    def __init__(self, address: Address, model: str, online: bool, dialect: str | None = None) -> None:
        super().__init__(address, model)
        with connect(address) as connection:
            self._config = connection.config(model)
        inputs = input_names(self._config)
        found = next((name for name, mark in _MARKS.items() if mark in inputs), None)
        if found is None or (found == "tensorrtllm" and "max_tokens" not in inputs):
            raise RequestError(f"'{model}' does not have the inputs of a vllm, tensorrtllm or nemo text generator.")
        if dialect not in (None, found):
            raise RequestError(f"'{model}' has the inputs of the {found} backend, not {dialect}. Leave out --backend.")
        self.dialect = found
        # A decoupled NeMo model has no switch for streaming.
        self.streams = is_decoupled(self._config) and (online or found == "nemo")
        self.fixes_length = first_known(self._config, MIN_TOKENS_INPUTS) is not None
        stated = self._config.get("parameters", {}).get("max_model_len", {}).get("string_value", "")
        self.context_length = int(stated) if stated.isdecimal() else None

    def request(self, prompt: str, tokens: int) -> bytes:
        inputs = fill_inputs(self._config, self._values(prompt, tokens))
        if self.address.protocol == "grpc":
            from unmoor.client.over_grpc import infer_request

            return bytes(infer_request(self.model, inputs).SerializeToString())
        body = json.dumps({name: array.item() for name, array in inputs.items()})
        route = f"{model_route(self.model)}/{'generate_stream' if self.streams else 'generate'}"
        return http_request(self.address, route, body.encode())

    def read(self, recording: Recording, prompt: str) -> Reply:
        reply, so_far = Reply(), ""
        for arrived, outputs in self._messages(recording):
            text = next((outputs[name] for name in TEXT_OUTPUTS if name in outputs), None)
            if text is None:
                continue
            if self.dialect == "nemo":  # each response holds the whole text so far, in some versions after the prompt
                whole = text.removeprefix(prompt)
                text, so_far = whole.removeprefix(so_far), whole
            piece = Piece(arrived, text)
            if "num_input_tokens" in outputs:
                reply.input_tokens = int(outputs["num_input_tokens"])
            if "num_output_tokens" in outputs:
                piece.tokens = int(outputs["num_output_tokens"])
                reply.output_tokens = (reply.output_tokens or 0) + piece.tokens
            if piece.text or piece.tokens:
                reply.pieces.append(piece)
        return reply

    def _values(self, prompt: str, tokens: int) -> Mapping[str, object]:
        """For any dialect. The model's config picks the ones that it has."""
        lengths = [first_known(self._config, synonyms) for synonyms in (MAX_TOKENS_INPUTS, MIN_TOKENS_INPUTS)]
        return {
            **dict.fromkeys(PROMPT_INPUTS, prompt),
            **dict.fromkeys(filter(None, lengths), tokens),
            **dict.fromkeys(("exclude_input_in_output", "return_num_input_tokens", "return_num_output_tokens"), True),
            "stream": self.streams,
            "sampling_parameters": json.dumps({"max_tokens": tokens, "ignore_eos": True}),
        }


class OpenAiTarget(Target):
    def __init__(self, address: Address, model: str, online: bool, chat: bool = False) -> None:
        super().__init__(address, model)
        self.streams, self.dialect = online, "chat" if chat else "completions"
        self.ignore_eos = True  # an extension, which a strict server refuses
        with HttpConnection(address) as connection:
            self.context_length = connection.context_length(model)

    def request(self, prompt: str, tokens: int) -> bytes:
        body: dict[str, object] = {"model": self.model, "max_tokens": tokens}
        if self.ignore_eos:
            body["ignore_eos"] = True
        if self.streams:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if self.dialect == "chat":
            route, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": prompt}]
        else:
            route, body["prompt"] = "/v1/completions", prompt
        return http_request(self.address, route, json.dumps(body).encode())

    def read(self, recording: Recording, prompt: str) -> Reply:
        reply = Reply()
        for arrived, message in self._messages(recording):
            if usage := message.get("usage"):
                reply.input_tokens, reply.output_tokens = usage.get("prompt_tokens"), usage.get("completion_tokens")
            for choice in message.get("choices") or ():
                said = choice.get("delta") or choice.get("message") or {}
                text = choice.get("text") or said.get("content") or said.get("reasoning_content") or ""
                if text or (choice.get("finish_reason") and not reply.pieces):
                    reply.pieces.append(Piece(arrived, text))
        return reply
