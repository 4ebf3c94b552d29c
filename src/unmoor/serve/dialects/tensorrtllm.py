"""The tensors of TensorRT-LLM's `ensemble` and `tensorrt_llm_bls` models."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

import numpy as np

from unmoor.engine.request import Output, Settings
from unmoor.errors import RequestError
from unmoor.serve.dialects.table import Dialect, Input, Values, logprobs_of, padded, size_of
from unmoor.serve.prompts import encode_prompts
from unmoor.serve.tensors import Replies, TensorRequest, Tensors, TensorSpec, strings
from unmoor.serve.threads import off_loop
from unmoor.text.grammar import Grammar


class TensorRtLlm(Dialect):
    backend = "tensorrtllm"
    default_batch_size = 64
    default_decoupled = True
    inputs = (
        Input("text_input", "BYTES", optional=False),
        Input("max_tokens", "INT32", optional=False, setting="max_tokens"),
        Input("min_length", "INT32", setting="min_tokens"),
        Input("min_tokens", "INT32", setting="min_tokens"),
        Input("num_return_sequences", "INT32", setting="n"),
        Input("stop_words", "BYTES", (-1,), setting="stop", words=True),
        Input("bad_words", "BYTES", (-1,), setting="bad_words", words=True),
        Input("end_id", "INT32"),
        Input("pad_id", "INT32"),  # nothing is padded with it
        Input("top_k", "INT32", setting="top_k"),
        Input("top_p", "FP32"),
        Input("temperature", "FP32", setting="temperature"),
        Input("repetition_penalty", "FP32", setting="repetition_penalty"),
        Input("presence_penalty", "FP32", setting="presence_penalty"),
        Input("frequency_penalty", "FP32", setting="frequency_penalty"),
        Input("random_seed", "UINT64", setting="seed"),
        Input("seed", "UINT64", setting="seed"),
        Input("cache_salt", "BYTES", setting="cache_salt"),
        Input("beam_width", "INT32", only=(1,)),
        Input("length_penalty", "FP32"),  # it ranks beams, and there is one
        Input("guided_decoding_guide_type", "BYTES"),
        Input("guided_decoding_guide", "BYTES"),
        Input("stream", "BOOL"),
        Input("exclude_input_in_output", "BOOL"),
        Input("return_log_probs", "BOOL"),
        Input("return_num_input_tokens", "BOOL"),
        Input("return_num_output_tokens", "BOOL"),
        Input("return_context_logits", "BOOL", only=(False,)),
        Input("return_generation_logits", "BOOL", only=(False,)),
    )
    outputs = (
        TensorSpec("text_output", "BYTES", (-1,)),
        TensorSpec("cum_log_probs", "FP32", (-1,)),
        TensorSpec("output_log_probs", "FP32", (-1, -1)),
        TensorSpec("batch_index", "INT32", (1,)),
        TensorSpec("sequence_index", "INT32", (-1,)),
        TensorSpec("num_input_tokens", "INT32", (1,)),
        TensorSpec("num_output_tokens", "INT32", (-1,)),
    )

    async def infer(self, request: TensorRequest) -> Replies:
        rows, prompts, settings = await off_loop(size_of(request), self._prepare, request)
        stream = rows[0].get("stream", False)
        totals = np.zeros((len(rows), settings[0].n), np.float32)
        whole = {}
        async with aclosing(self.pieces(request, prompts, settings, stream)) as pieces:
            async for row, sample, piece, last in pieces:
                if piece.logprobs:
                    totals[row, sample] += sum(logprobs_of(piece))
                if stream:
                    yield _reply(rows[0], [row], [sample], [piece], [piece.text], totals), last
                else:
                    whole[row, sample] = piece
        if not stream:
            echoes = ["" if row.get("exclude_input_in_output") else row["text_input"] for row in rows]
            texts = [echoes[row] + whole[row, sample].text for row, sample in sorted(whole)]
            outputs = [whole[place] for place in sorted(whole)]
            yield _reply(rows[0], range(len(rows)), range(settings[0].n), outputs, texts, totals), True

    def _prepare(self, request: TensorRequest) -> tuple[list[Values], list[list[int]], list[Settings]]:
        self.refuse_parameters(request.parameters)
        rows = [self.read(request.inputs, row) for row in range(len(request.inputs["text_input"]))]
        for name in ("stream", "num_return_sequences", *(name for name in rows[0] if name.startswith("return_"))):
            if any(row.get(name) != rows[0].get(name) for row in rows):
                raise RequestError(f"Input {name!r} must be the same in every row of a batch.", name)
        self.check_streaming(rows[0].get("stream", False))
        settings = [self._settings(row) for row in rows]
        return rows, encode_prompts(self.model, [row["text_input"] for row in rows]), settings

    def _settings(self, values: Values) -> Settings:
        decided: dict[str, Any] = {"top_p": values.get("top_p") or 1.0, "grammar": _grammar(values)}
        if values.get("top_k") == 1 or not (values.get("top_k") or values.get("top_p")):
            decided["temperature"] = 0.0  # TensorRT-LLM samples only when one of the two says from what
        if "end_id" in values:
            decided |= {"ignore_eos": True, "stop_token_ids": [] if values["end_id"] == -1 else [values["end_id"]]}
        return self.settings(values, {}, logprobs=0 if values.get("return_log_probs") else None, **decided)


def _grammar(values: Values) -> Grammar | None:
    match values.get("guided_decoding_guide_type", ""), values.get("guided_decoding_guide", ""):
        case "", "":
            return None
        case "json", _:
            return Grammar.json_object()
        case "json_schema", guide:
            return Grammar.json_schema(guide)
        case "regex", guide:
            return Grammar.regex(guide)
    raise RequestError("guided_decoding_guide_type must be json, json_schema or regex.", "guided_decoding_guide_type")


def _reply(
    asked: Values, rows: Sequence[int], samples: Sequence[int], pieces: list[Output], texts: list[str], totals: Any
) -> Tensors:
    """`pieces` and `texts` hold every one of `samples` for each of `rows` in turn."""
    shape = len(rows), len(samples)
    reply = {
        "text_output": strings(texts).reshape(shape),
        "batch_index": np.array([[row] for row in rows], np.int32),
        "sequence_index": np.array([samples] * len(rows), np.int32),
    }
    if asked.get("return_log_probs"):
        reply["cum_log_probs"] = totals[np.ix_(rows, samples)]
        scores = padded([logprobs_of(piece) for piece in pieces])
        reply["output_log_probs"] = scores.reshape(*shape, scores.shape[1])
    if asked.get("return_num_input_tokens"):
        reply["num_input_tokens"] = np.array([[len(p.prompt_token_ids)] for p in pieces[:: len(samples)]], np.int32)
    if asked.get("return_num_output_tokens"):
        reply["num_output_tokens"] = np.array([len(piece.token_ids) for piece in pieces], np.int32).reshape(shape)
    return reply
