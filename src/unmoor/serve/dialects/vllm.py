"""The tensors of Triton's vLLM back end."""

from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from unmoor.engine.request import Output, TokenScore
from unmoor.errors import RequestError
from unmoor.serve.dialects.sampling_params import KEYS, read_sampling_params
from unmoor.serve.dialects.table import Dialect, Input, Values, logprobs_of, refuse_unless
from unmoor.serve.json_input import parse_object
from unmoor.serve.prompts import embedding_prompts, encode_prompts
from unmoor.serve.tensors import Replies, TensorRequest, Tensors, TensorSpec, strings

_ON_REQUEST = (
    TensorSpec("finish_reason", "BYTES", (-1,)),
    TensorSpec("cumulative_logprob", "FP32", (-1,)),
    TensorSpec("logprobs", "BYTES", (-1,)),
    TensorSpec("num_input_tokens", "UINT32", (1,)),
    TensorSpec("num_output_tokens", "UINT32", (-1,)),
)


class Vllm(Dialect):
    backend = "vllm"
    default_batch_size = 0
    default_decoupled = True
    inputs = (
        Input("text_input", "BYTES", optional=False),
        Input("image", "BYTES", (-1,), only=()),
        Input("stream", "BOOL"),
        Input("sampling_parameters", "BYTES"),
        Input("exclude_input_in_output", "BOOL"),
        *(Input(f"return_{output.name}", "BOOL") for output in _ON_REQUEST),
        Input("embedding_request", "BYTES"),
    )
    outputs = (TensorSpec("text_output", "BYTES", (-1,)), *_ON_REQUEST)

    async def infer(self, request: TensorRequest) -> Replies:
        values = self.read(request.inputs)
        wanted = [output.name for output in _ON_REQUEST if values.get(f"return_{output.name}")]
        if "embedding_request" in values:
            yield await self._embed(values["embedding_request"], wanted), True
            return
        self.check_streaming(stream := values.get("stream", False))
        if stream and values.get("exclude_input_in_output") is False:
            raise RequestError("A stream cannot repeat the prompt; set 'exclude_input_in_output' to true.", "stream")
        settings, kept_tokens = read_sampling_params(_sampling_params(values, request.parameters))
        if settings.logprobs is None and ("logprobs" in wanted or "cumulative_logprob" in wanted):
            settings = replace(settings, logprobs=0)
        [prompt] = await encode_prompts(self.model, [values["text_input"]])
        prompt = prompt[-kept_tokens:] if kept_tokens else prompt
        echo = "" if stream or values.get("exclude_input_in_output") else values["text_input"]

        # A reply has an element for every sample; one that has nothing new to say gets `silence`.
        silence = Output(0, "", [], None, None, prompt, 0)
        news, reasons, totals = [silence] * settings.n, ["None"] * settings.n, [0.0] * settings.n
        async with aclosing(self.pieces([prompt], [settings], stream)) as pieces:
            async for _, sample, piece, last in pieces:
                news[sample] = piece
                if wanted:
                    reasons[sample] = str(piece.finish_reason)
                    totals[sample] += sum(logprobs_of(piece))
                if stream or last:
                    reply = {"text_output": strings([echo + new.text for new in news])}
                    for name in wanted:
                        reply[name] = self._detail(name, news, reasons, totals)
                    yield reply, last
                    news[sample] = silence

    def _detail(self, name: str, news: list[Output], reasons: list[str], totals: list[float]) -> Any:
        match name:
            case "finish_reason":
                return strings(reasons)
            case "cumulative_logprob":
                return np.array(totals, np.float32)
            case "logprobs":
                return np.array([orjson.dumps([*map(self._scores, new.logprobs or ())]) for new in news], object)
            case "num_input_tokens":
                return np.array([len(news[0].prompt_token_ids)], np.uint32)
        return np.array([len(new.token_ids) for new in news], np.uint32)

    def _scores(self, score: TokenScore) -> dict[str, Any]:
        ranks = {token_id: rank for rank, (token_id, _) in enumerate(score.top, 1)}
        return {
            str(token): {"logprob": logprob, "rank": ranks.get(token), "decoded_token": self.token_text(token)}
            for token, logprob in [(score.token_id, score.logprob), *score.top]
        }

    async def _embed(self, text: str, wanted: list[str]) -> Tensors:
        request = parse_object(text.encode(), "Input 'embedding_request'")
        refuse_unless("pooling_params", request.get("pooling_params") or {}, [{}])
        content = request.get("input")
        if type(content) is str:
            [content] = await embedding_prompts(self.model, [content])
        if type(content) is not list or any(type(token) is not int for token in content):
            raise RequestError("The 'input' of 'embedding_request' must be a text or token ids.", "embedding_request")
        [embedding] = await self.model.aembed([content])
        counts = {"num_input_tokens": len(content), "num_output_tokens": 0}
        reply = {name: np.array([count], np.uint32) for name, count in counts.items() if name in wanted}
        return {"text_output": np.array([orjson.dumps(embedding.tolist())], object), **reply}


def _sampling_params(values: Values, parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    if not values.get("sampling_parameters"):
        return {key: value for key, value in parameters.items() if key != "id"}  # the generate routes add that one
    given = parse_object(values["sampling_parameters"].encode(), "Input 'sampling_parameters'")
    return {key: value for key, value in parameters.items() if key in KEYS} | given
