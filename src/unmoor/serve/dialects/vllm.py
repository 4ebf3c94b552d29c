"""The tensors of Triton's vLLM back end."""

from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

import numpy as np
import orjson

from unmoor.engine.request import Output, Settings
from unmoor.errors import RequestError
from unmoor.serve.dialects.table import Dialect, Input, Values, logprobs_of, refuse_unless, size_of
from unmoor.serve.json_input import parse_json, parse_object
from unmoor.serve.prompts import embedding_prompts, encode_prompts
from unmoor.serve.sampling import SamplingFields, ranked_scores, read_fields, read_grammar, read_settings, score_count
from unmoor.serve.tensors import Replies, TensorRequest, Tensors, TensorSpec, strings
from unmoor.serve.threads import off_loop

DEFAULT_MAX_TOKENS = 16
# A gRPC parameter is a scalar, so these may arrive as JSON in a string.
_COMPOUND = ("bad_words", "stop_token_ids", "logit_bias", "guided_decoding", "structured_outputs")
_ON_REQUEST = (
    TensorSpec("finish_reason", "BYTES", (-1,)),
    TensorSpec("cumulative_logprob", "FP32", (-1,)),
    TensorSpec("logprobs", "BYTES", (-1,)),
    TensorSpec("num_input_tokens", "UINT32", (1,)),
    TensorSpec("num_output_tokens", "UINT32", (-1,)),
)


class _SamplingParams(SamplingFields):
    logprobs: int | None = None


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
        prompt, settings = await off_loop(size_of(request), self._prepare, values, request.parameters, wanted)
        echo = "" if stream or values.get("exclude_input_in_output") else values["text_input"]

        # A reply has an element for every sample; one that has nothing new to say gets `silence`.
        silence = Output(0, "", [], None, None, prompt, 0)
        news, reasons, totals = [silence] * settings.n, ["None"] * settings.n, [0.0] * settings.n
        async with aclosing(self.pieces(request, [prompt], [settings], stream)) as pieces:
            async for _, sample, piece, last in pieces:
                news[sample] = piece
                if wanted:
                    reasons[sample] = str(piece.finish_reason)
                    totals[sample] += sum(logprobs_of(piece))
                if stream or last:
                    reply = {"text_output": strings([echo + new.text for new in news])}
                    for name in wanted:
                        size = sum(map(score_count, news))
                        reply[name] = await off_loop(size, self._detail, name, news, reasons, totals)
                    yield reply, last
                    news[sample] = silence

    def _prepare(self, values: Values, parameters: Mapping[str, Any], wanted: list[str]) -> tuple[list[int], Settings]:
        fields = _sampling_params(values, parameters)
        if fields.logprobs is None and ("logprobs" in wanted or "cumulative_logprob" in wanted):
            fields.logprobs = 0
        settings = read_settings(fields, grammar=read_grammar(fields), logprobs=fields.logprobs)
        [prompt] = encode_prompts(self.model, [values["text_input"]])
        return prompt[-(fields.truncate_prompt_tokens or 0) :], settings

    def _detail(self, name: str, news: list[Output], reasons: list[str], totals: list[float]) -> Any:
        match name:
            case "finish_reason":
                return strings(reasons)
            case "cumulative_logprob":
                return np.array(totals, np.float32)
            case "logprobs":
                scores = [[ranked_scores(score, self.model.tokenizer) for score in new.logprobs or ()] for new in news]
                return np.array([*map(orjson.dumps, scores)], object)
            case "num_input_tokens":
                return np.array([len(news[0].prompt_token_ids)], np.uint32)
        return np.array([len(new.token_ids) for new in news], np.uint32)

    async def _embed(self, text: str, wanted: list[str]) -> Tensors:
        request = await off_loop(len(text), parse_object, text.encode(), "Input 'embedding_request'")
        refuse_unless("pooling_params", request.get("pooling_params") or {}, [{}])
        content: Any = request.get("input")
        if type(content) not in (str, list):
            raise RequestError("The 'input' of 'embedding_request' must be a text or token ids.", "embedding_request")
        [content] = await embedding_prompts(self.model, [content])
        [embedding] = await self.model.aembed([content])
        counts = {"num_input_tokens": len(content), "num_output_tokens": 0}
        reply = {name: np.array([count], np.uint32) for name, count in counts.items() if name in wanted}
        return {"text_output": np.array([orjson.dumps(embedding.tolist())], object), **reply}


def _sampling_params(values: Values, parameters: Mapping[str, Any]) -> _SamplingParams:
    sent: dict[str, Any] = {"max_tokens": DEFAULT_MAX_TOKENS, **parameters}  # a null then means no limit
    sent.pop("id", None)  # the generate routes add that one
    if text := values.get("sampling_parameters"):
        sent |= parse_object(text.encode(), "Input 'sampling_parameters'")
    for key in _COMPOUND:
        if type(sent.get(key)) is str:
            sent[key] = parse_json(sent[key].encode(), f"`{key}`")
    return read_fields(sent, _SamplingParams)
