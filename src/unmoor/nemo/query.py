"""NeMo's query classes. They need no PyTriton, and work with NeMo's own servers too."""

import json
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmoor.client.address import Address
from unmoor.client.connection import Connection, Tensors, connect, is_decoupled
from unmoor.client.tensors import declared_datatype
from unmoor.errors import RequestError, ServerError
from unmoor.serve.tensors import DTYPES

Words = Sequence[str] | None
_RETRY_SECONDS = 0.2


class _Query:
    def __init__(self, url: str, model_name: str, *, api_key: str | None = None) -> None:
        """The protocol is HTTP unless `url` starts with `grpc://`."""
        self.url, self.model_name = url, model_name
        protocol = "grpc" if url.startswith(("grpc://", "grpcs://")) else "http"
        self._address = Address.parse(protocol, url, api_key=api_key or os.environ.get("UNMOOR_API_KEY"))

    def _replies(self, arguments: Mapping[str, Any]) -> Iterator[Tensors]:
        """`arguments` are a query method's own. Each one that is set becomes the input of its name."""
        values = {name: value for name, value in arguments.items() if name not in ("self", "openai_format_response")}
        prompts, patience = values.pop("prompts"), values.pop("init_timeout")
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        with connect(self._address) as connection:
            config = self._config(connection, patience)
            if is_decoupled(config) and self._address.protocol == "http" and len(prompts) > 1:
                raise RequestError("HTTP streams one prompt at a time. For several, use grpc://HOST:PORT.", "prompts")
            inputs = {"prompts": np.array(prompts, object).reshape(-1, 1), **_rows(config, values, len(prompts))}
            yield from connection.infer(self.model_name, inputs, is_decoupled(config))

    def _last_reply(self, arguments: Mapping[str, Any]) -> Tensors:
        """Streamed text is cumulative, so a streaming model's last reply is its whole answer."""
        if replies := deque(self._replies(arguments), maxlen=1):
            return replies[0]
        raise ServerError(f"Model {self.model_name!r} gave no reply.")

    def _config(self, connection: Connection, patience: float) -> dict[str, Any]:
        """Waits for a server that is still starting. Once it is ready, a failure is final."""
        deadline, ready = time.monotonic() + patience, False
        while True:
            try:
                ready = connection.health()["ready"]
                return connection.config(self.model_name)
            except ServerError:
                if ready or time.monotonic() >= deadline:
                    raise
            time.sleep(_RETRY_SECONDS)

    def _completion(self, text: object) -> dict[str, Any]:
        now = int(time.time())
        head = {"id": f"cmpl-{now}", "object": "text_completion", "created": now, "model": self.model_name}
        return {**head, "choices": [{"text": text}]}


class NemoQueryLLM(_Query):
    def query_llm(
        self,
        prompts: Sequence[str],
        stop_words_list: Words = None,
        bad_words_list: Words = None,
        no_repeat_ngram_size: int | None = None,
        min_output_len: int | None = None,
        max_output_len: int | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        temperature: float | None = None,
        random_seed: int | None = None,
        task_id: str | None = None,
        lora_uids: Words = None,
        use_greedy: bool | None = None,
        repetition_penalty: float | None = None,
        add_BOS: bool | None = None,
        all_probs: bool | None = None,
        compute_logprob: bool | None = None,
        end_strings: Words = None,
        init_timeout: float = 60.0,
        openai_format_response: bool = False,
        output_context_logits: bool = False,
        output_generation_logits: bool = False,
    ) -> NDArray[np.str_] | dict[str, Any]:
        """The text for each prompt, as `[prompts, 1]`; with `openai_format_response`, inside a completion."""
        outputs = self._last_reply(locals())
        if not openai_format_response:
            return _text(outputs)
        completion = self._completion(_text(outputs))
        completion["choices"][0] |= {name: array for name, array in outputs.items() if name.endswith("_logits")}
        return completion

    def query_llm_streaming(
        self,
        prompts: Sequence[str],
        stop_words_list: Words = None,
        bad_words_list: Words = None,
        no_repeat_ngram_size: int | None = None,
        max_output_len: int | None = 512,
        top_k: int | None = 1,
        top_p: float | None = 0.0,
        temperature: float | None = 1.0,
        random_seed: int | None = None,
        task_id: str | None = None,
        lora_uids: Words = None,
        init_timeout: float = 60.0,
    ) -> Iterator[NDArray[np.str_]]:
        """The whole text so far for each prompt, again and again as it grows."""
        return (_text(outputs) for outputs in self._replies(locals()))


class NemoQueryLLMPyTorch(_Query):
    def query_llm(
        self,
        prompts: Sequence[str],
        use_greedy: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        add_BOS: bool | None = None,
        all_probs: bool | None = None,
        compute_logprob: bool | None = None,
        end_strings: Words = None,
        min_length: int | None = None,
        max_length: int | None = None,
        apply_chat_template: bool = False,
        n_top_logprobs: int | None = None,
        init_timeout: float = 60.0,
        echo: bool | None = None,
    ) -> dict[str, Any]:
        """One dict with the keys of both generations of NeMo: the raw outputs, and a completion."""
        outputs = self._last_reply(locals())
        completion = self._completion(_text(outputs))
        if "log_probs" in outputs:
            scores: dict[str, Any] = {"token_logprobs": outputs["log_probs"]}
            if "top_logprobs" in outputs:
                scores["top_logprobs"] = [json.loads(text) for text in outputs["top_logprobs"].flat]
            completion["choices"][0]["logprobs"] = scores
        return {
            name: _encode(array) if array.dtype == object else array for name, array in outputs.items()
        } | completion


_encode: Any = np.frompyfunc(str.encode, 1, 1)


def _rows(config: Mapping[str, Any], values: Mapping[str, Any], count: int) -> Tensors:
    declared = {tensor["name"]: tensor for tensor in config.get("input", ())}
    inputs = {}
    for name, value in values.items():
        if name not in declared and value is not None and value is not False:
            raise RequestError(f"The model has no input {name!r}; it takes {', '.join(declared)}.", name)
        if name in declared and value is not None:
            row = np.asarray(value, DTYPES[declared_datatype(declared[name])])
            if row.size:
                inputs[name] = np.tile(row.ravel(), (count, 1))
    return inputs


def _text(outputs: Tensors) -> NDArray[np.str_]:
    if (text := outputs.get("outputs", outputs.get("sentences"))) is None:
        raise ServerError(f"The model gave {', '.join(outputs)}, but neither outputs nor sentences.")
    return text.astype(str).reshape(len(text), -1)
