"""Questions with the answers that they get alone, and each way of putting one to the server."""

import json
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

import unmoor
from benchmarks.soak.stage import DECODER, ENCODER, TEMPLATE, Client, Refused
from unmoor.client.over_grpc import infer_request, outputs_of

PRIVATE = "zanzibar"  # in every prompt, and so in no line of the log
_WORDS = ["the", "ship", "leaves", "its", "mooring", "at", "dawn", "naïve", "東京", "🚀", "42", "\n"]
_PATTERN = "[a-z]{2,9}( [0-9]{1,3}){1,4}"


@dataclass(frozen=True)
class Question:
    prompt: str
    max_tokens: int
    stop: list[str]
    salt: str
    alone: dict[str, Any]  # the answer of each kind

    def fields(self, **more: Any) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "temperature": 0, "stop": self.stop, "cache_salt": self.salt, **more}


def questions(count: int, chance: random.Random) -> list[Question]:
    """They share a few openings, so that the prefix cache is busy. Each is answered with no cache and no drafts."""

    def words(most: int) -> str:
        return " ".join(chance.choices(_WORDS, k=chance.randint(0, most)))

    openings, made = [words(30) for _ in range(5)], []
    with (
        unmoor.load(DECODER, device="cpu", threads=1, chat_template=TEMPLATE, speculate=False) as decoder,
        unmoor.load(ENCODER, device="cpu", threads=1) as encoder,
    ):
        for number in range(count):
            prompt = f"{chance.choice(openings)} {PRIVATE} {words(8)}"
            max_tokens, stop = chance.choice([1, 2, 5, 9, 17, 33, 90]), chance.choice([["\0"], ["e", "o "]])
            settings = {"max_tokens": max_tokens, "temperature": 0, "stop": stop}
            grammar = unmoor.Grammar.regex(_PATTERN)
            outputs = {
                "text": decoder.generate([prompt], **settings, cache_salt=f"text {number}"),
                "chat": decoder.chat(_chat(prompt), **settings, cache_salt=f"chat {number}"),
                "pattern": decoder.generate([prompt], **settings, cache_salt=f"pattern {number}", grammar=grammar),
            }
            alone = {kind: output.text for kind, [output] in outputs.items()}
            alone["vector"] = encoder.embed([prompt[-40:]])[0].astype(float).round(5).tolist()
            made.append(Question(prompt, max_tokens, stop, chance.choice("ab"), alone))
    return made


def _chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


async def _complete(client: Client, model: str, question: Question, **more: Any) -> list[str]:
    reply = await client.json("/v1/completions", question.fields(model=model, prompt=question.prompt) | more)
    return [choice["text"] for choice in reply["choices"]]


async def _complete_several(client: Client, model: str, question: Question) -> list[str]:
    return await _complete(client, model, question, prompt=[question.prompt] * 2, n=2, logprobs=2)


async def _complete_streamed(client: Client, model: str, question: Question) -> list[str]:
    events = await client.events("/v1/completions", question.fields(model=model, prompt=question.prompt, stream=True))
    return ["".join(event["choices"][0]["text"] for event in events)]


async def _converse(client: Client, model: str, question: Question) -> list[str]:
    reply = await client.json("/v1/chat/completions", question.fields(model=model, messages=_chat(question.prompt)))
    return [reply["choices"][0]["message"]["content"]]


async def _converse_streamed(client: Client, model: str, question: Question) -> list[str]:
    body = question.fields(model=model, messages=_chat(question.prompt), stream=True)
    events = await client.events("/v1/chat/completions", body)
    return ["".join(event["choices"][0]["delta"]["content"] for event in events)]


async def _embed(client: Client, model: str, question: Question) -> list[list[float]]:
    reply = await client.json("/v1/embeddings", {"model": model, "input": question.prompt[-40:]})
    return [np.float32(reply["data"][0]["embedding"]).astype(float).round(5).tolist()]


async def _generate(client: Client, model: str, question: Question) -> list[str]:
    body = question.fields(text_input=question.prompt, exclude_input_in_output=True)
    return [(await client.json(f"/v2/models/{model}/generate", body))["text_output"]]


async def _generate_streamed(client: Client, model: str, question: Question) -> list[str]:
    body = question.fields(text_input=question.prompt, stream=True)
    body["stop_words"] = body.pop("stop")
    return ["".join(each["text_output"] for each in await client.events(f"/v2/models/{model}/generate_stream", body))]


def _nemo_inputs(question: Question) -> dict[str, Any]:
    texts = {"prompts": [[question.prompt]], "end_strings": [question.stop], "cache_salt": [[question.salt]]}
    return {name: np.array(rows, object) for name, rows in texts.items()} | {
        "max_length": np.int64([[question.max_tokens]])
    }


async def _infer(client: Client, model: str, question: Question) -> list[str]:
    inputs = [
        {"name": name, "datatype": "BYTES" if a.dtype == object else "INT64", "shape": a.shape, "data": a.tolist()}
        for name, a in _nemo_inputs(question).items()
    ]
    return (await client.json(f"/v2/models/{model}/infer", {"inputs": inputs}))["outputs"][0]["data"]


async def _infer_over_grpc(client: Client, model: str, question: Question) -> list[str]:
    wire = await client.call("ModelInfer", infer_request(model, _nemo_inputs(question)).SerializeToString())
    reply = service_pb2.ModelStreamInferResponse(infer_response=service_pb2.ModelInferResponse.FromString(wire))
    return outputs_of(reply)["sentences"].ravel().tolist()


async def _stream_over_grpc(client: Client, model: str, question: Question) -> list[str]:
    values = {"text_input": question.prompt, "sampling_parameters": json.dumps(question.fields())}
    inputs = {name: np.array([text], object) for name, text in values.items()} | {"stream": np.array([True])}
    replies = await client.stream(infer_request(model, inputs).SerializeToString())
    parse = service_pb2.ModelStreamInferResponse.FromString
    return ["".join(outputs_of(parse(reply))["text_output"][0] for reply in replies)]


@dataclass(frozen=True)
class Way:
    ask: Callable[[Client, str, Question], Awaitable[list[Any]]]
    models: tuple[str, ...]
    kind: str = "text"


# "renewed" is loaded afresh while it serves, and "guest" is unloaded and loaded. The others stay, to show any leak.
_VLLM = ("vllm", "vllm", "renewed", "guest")
_ANY = (*_VLLM, "tensorrtllm", "nemo")
WAYS = {
    "OpenAI completion": Way(_complete, _ANY),
    "OpenAI completion, streamed": Way(_complete_streamed, _ANY),
    "OpenAI completions, several": Way(_complete_several, _ANY),
    "OpenAI completion with a grammar": Way(partial(_complete, guided_regex=_PATTERN), _ANY, "pattern"),
    "OpenAI chat": Way(_converse, _ANY, "chat"),
    "OpenAI chat, streamed": Way(_converse_streamed, _ANY, "chat"),
    "OpenAI embedding": Way(_embed, ("encoder",), "vector"),
    "HTTP generate": Way(_generate, _VLLM),
    "HTTP generate_stream": Way(_generate_streamed, ("tensorrtllm",)),
    "HTTP infer": Way(_infer, ("nemo",)),
    "gRPC infer": Way(_infer_over_grpc, ("nemo",)),
    "gRPC stream": Way(_stream_over_grpc, _VLLM),
}


async def send_bad_request(client: Client, question: Question, chance: random.Random) -> None:
    """Raises unless it is refused as the client's mistake."""
    complete, generate = partial(_complete, client, "vllm", question), "/v2/models/vllm/generate"
    message = infer_request("nemo", _nemo_inputs(question)).SerializeToString()
    body = json.dumps({"text_input": question.prompt}).encode()
    send, status = chance.choice(
        [
            (partial(complete, temperature=-1), 400),
            (partial(complete, prompt=question.prompt * 99, stream=True), 400),
            (partial(complete, prompt=[10**6]), 400),
            (partial(complete, guided_regex=f"({PRIVATE}"), 400),
            (partial(_complete, client, "absent", question), 404),
            (partial(client.post, generate, body[: chance.randrange(len(body))]), 400),
            (partial(client.post, generate, body, content_encoding="gzip"), 400),
            (partial(client.post, generate, body, authorization="Bearer guess"), 401),
            (partial(client.post, generate, body, origin="http://site.test"), 403),
            (partial(client.call, "ModelInfer", message[:-3]), "INVALID_ARGUMENT"),
            (partial(client.stream, message[:-3]), "INVALID_ARGUMENT"),
            (partial(client.stream, message.replace(b"INT64", b"INT32")), "INVALID_ARGUMENT"),
        ]
    )
    try:
        await send()
    except Refused as refusal:
        if refusal.status != status:
            raise
    else:
        raise Refused(200, f"A bad request was answered, where {status} was due.")
