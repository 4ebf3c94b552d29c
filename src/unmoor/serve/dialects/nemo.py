"""The tensors of NeMo's deployables: every input that any of its query clients sends."""

from contextlib import aclosing
from functools import partial
from typing import Any

import numpy as np
import orjson

from unmoor.engine.request import Settings, TokenScore
from unmoor.errors import RequestError
from unmoor.serve.dialects.table import Dialect, Input, Values, decode_texts, padded, size_of
from unmoor.serve.json_input import parse_json
from unmoor.serve.limits import check_characters
from unmoor.serve.prompts import encode_chat
from unmoor.serve.sampling import score_count
from unmoor.serve.tensors import Replies, TensorRequest, Tensors, TensorSpec, strings
from unmoor.serve.threads import off_loop

DEFAULT_MAX_TOKENS = 256
_input = partial(Input, dims=(-1,))
# The clients send K words as K rows, whatever the number of prompts.
_words = partial(_input, datatype="BYTES", words=True, shared=True)


class Nemo(Dialect):
    backend = "nemo"
    default_batch_size = 128
    default_decoupled = False
    inputs = (
        _input("prompts", "BYTES", optional=False),
        *(_input(name, "INT64", setting="max_tokens") for name in ("max_length", "max_output_len", "max_tokens")),
        *(_input(name, "INT64", setting="min_tokens") for name in ("min_length", "min_output_len", "min_tokens")),
        *(_input(name, "INT64", setting="seed") for name in ("random_seed", "seed")),
        _input("use_greedy", "BOOL"),
        _input("temperature", "FP32", setting="temperature"),
        _input("top_k", "INT64", setting="top_k"),
        _input("top_p", "FP32"),
        _input("repetition_penalty", "FP32", setting="repetition_penalty"),
        _words("stop_words_list"),
        _words("end_strings"),
        _words("bad_words_list", setting="bad_words"),
        _input("cache_salt", "BYTES", setting="cache_salt"),
        _input("add_BOS", "BOOL"),
        _input("apply_chat_template", "BOOL"),
        _input("echo", "BOOL"),
        _input("compute_logprob", "BOOL"),
        _input("n_top_logprobs", "INT64", setting="logprobs"),
        _input("max_batch_size", "INT64"),  # the engine makes its own batches
        _input("no_repeat_ngram_size", "FP32", only=(0,)),
        _input("task_id", "BYTES", only=("",)),
        _input("lora_uids", "BYTES", only=("-1", "")),
        *(_input(name, "INT64", only=(0,)) for name in ("n_log_probs", "n_prompt_log_probs")),
        *(_input(name, "BOOL", only=(False,)) for name in ("all_probs", "output_logits", "output_scores")),
        *(_input(name, "BOOL", only=(False,)) for name in ("output_context_logits", "output_generation_logits")),
    )
    outputs = (
        TensorSpec("sentences", "BYTES", (-1,)),
        TensorSpec("outputs", "BYTES", (-1,)),  # the same, under the name that the TensorRT-LLM deployable uses
        TensorSpec("log_probs", "FP32", (-1,)),
        TensorSpec("top_logprobs", "BYTES", (-1,)),
    )

    async def infer(self, request: TensorRequest) -> Replies:
        rows, settings, prepared = await off_loop(size_of(request), self._prepare, request)
        prompts, sentences = [ids for ids, _ in prepared], [echo for _, echo in prepared]
        scores: list[list[TokenScore]] = [[] for _ in prompts]
        scored = 0
        async with aclosing(self.pieces(request, prompts, settings, self.signature.decoupled)) as pieces:
            async for row, _, piece, last in pieces:
                sentences[row] += piece.text  # a stream repeats all the text so far
                scores[row] += [*(piece.prompt_logprobs or ())[1:], *(piece.logprobs or ())]
                scored += score_count(piece)
                if last or (self.signature.decoupled and piece.text):
                    text = strings(sentences).reshape(request.inputs["prompts"].shape)
                    details = await off_loop(scored, self._scores, rows, scores) if last else {}
                    yield {"sentences": text, "outputs": text, **details}, last

    def _prepare(self, request: TensorRequest) -> tuple[list[Values], list[Settings], list[tuple[list[int], str]]]:
        self.refuse_parameters(request.parameters)
        shape = request.inputs["prompts"].shape  # the generate routes put a list of prompts in one row
        if not 0 < shape[0] * shape[1] <= self.signature.max_batch_size:
            raise RequestError(f"A request takes from 1 to {self.signature.max_batch_size} prompts.", "prompts")
        texts = decode_texts("prompts", request.inputs["prompts"].ravel().tolist())
        check_characters(list(map(len, texts)), self.model.context_length)
        words = self.read({name: array for name, array in request.inputs.items() if self._table[name].shared})
        others = {name: array for name, array in request.inputs.items() if name != "prompts" and name not in words}
        rows = [values for row in range(shape[0]) for values in [self.read(others, row) | words] * shape[1]]
        return rows, [self._settings(values) for values in rows], list(map(self._prompt, texts, rows))

    def _settings(self, values: Values) -> Settings:
        decided: dict[str, Any] = {"top_p": values.get("top_p") or 1.0}
        top_k = values.get("top_k", 0 if values.get("top_p") or values.get("use_greedy") is False else 1)
        if values.get("use_greedy") or top_k == 1:
            decided["temperature"] = 0.0
        scored = values.get("compute_logprob") or values.get("n_top_logprobs")
        logprobs = values.get("n_top_logprobs", 0) if scored else None
        decided |= {"logprobs": logprobs, "prompt_logprobs": logprobs if values.get("echo") else None}
        stop = values.get("stop_words_list", []) + values.get("end_strings", [])
        return self.settings(values, {"max_tokens": DEFAULT_MAX_TOKENS}, stop=stop, **decided)

    def _prompt(self, text: str, values: Values) -> tuple[list[int], str]:
        """The prompt's ids, and the text that the answer starts with."""
        tokenizer = self.model.tokenizer
        if values.get("apply_chat_template"):
            ids = encode_chat(self.model, parse_json(text.encode(), "With 'apply_chat_template', a prompt"))
            text = tokenizer.decode(ids, skip_special_tokens=False)
        else:
            ids = tokenizer.encode(text)
        if values.get("add_BOS"):
            ids = tokenizer.with_bos(ids, "add_BOS")
        return ids, text if values.get("echo") else ""

    def _scores(self, rows: list[Values], scores: list[list[TokenScore]]) -> Tensors:
        reply = {}
        if any(values.get("compute_logprob") for values in rows):
            reply["log_probs"] = padded([[score.logprob or 0.0 for score in row] for row in scores])
        if any(values.get("n_top_logprobs") for values in rows):
            text_of = self.model.tokenizer.token_text
            tops = [[{text_of(token): value for token, value in score.top} for score in row] for row in scores]
            reply["top_logprobs"] = np.array([[orjson.dumps(row)] for row in tops], object)
        return reply
