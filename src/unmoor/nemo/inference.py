"""Megatron Core's records of a generation, filled in by a Model."""

import enum
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unmoor.errors import RequestError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from unmoor.api import Model
    from unmoor.engine.request import Output


@dataclass
class SamplingParams:
    """`top_k=1` is greedy, and 0 switches a filter off."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 0.0
    return_log_probs: bool = False
    return_segments: bool = False
    num_tokens_to_generate: int = 30
    top_n_logprobs: int = 0

    def settings(self) -> dict[str, Any]:
        """The same as keywords for `Model.generate`."""
        if self.top_k and self.top_p:
            raise RequestError("top_k and top_p cannot both be set. Set one of them to 0.", "top_p")
        return {
            "max_tokens": self.num_tokens_to_generate,
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p or 1.0,
            "logprobs": self.top_n_logprobs or (0 if self.return_log_probs else None),
        }


CommonInferenceParams = SamplingParams


class Status(enum.Enum):
    WAITING_IN_QUEUE = 1
    ACTIVE_AND_GENERATING_TOKENS = 2
    ACTIVE_BUT_NOT_GENERATING_TOKENS = 3
    COMPLETED = 4


@dataclass(kw_only=True)
class InferenceRequest:
    """Where Megatron has a torch tensor, this has a NumPy array."""

    request_id: str
    prompt: str
    sampling_params: SamplingParams | None = None
    prompt_tokens: list[int] | None = None
    arrival_time: float | None = None
    status: Status | None = None
    encoder_prompt: str | None = None
    generated_text: str | None = None
    segments: list[str] | None = None
    generated_segments: list[str] | None = None
    generated_sequence_lengths: list[int] | None = None
    generated_tokens: "NDArray[np.int64] | None" = None
    generated_log_probs: list[float | None] | None = None
    generated_top_n_logprobs: list[dict[str, float]] | None = None
    generated_length: int | None = None

    @property
    def inference_parameters(self) -> SamplingParams | None:
        """The name that `sampling_params` has in older releases."""
        return self.sampling_params


def complete(
    model: "Model", prompts: Sequence[str], params: SamplingParams, add_bos: bool = False, seed: int | None = None
) -> list[InferenceRequest]:
    arrival_time, tokenizer = time.time(), model.tokenizer
    prompt_ids = [tokenizer.encode(prompt) for prompt in prompts]
    if add_bos:
        prompt_ids = [tokenizer.with_bos(ids, "add_BOS") for ids in prompt_ids]
    outputs = model.generate(prompt_ids, seed=seed, **params.settings())
    return [_request(model, prompts[output.index], params, output, arrival_time) for output in outputs]


def _request(model: "Model", prompt: str, params: SamplingParams, output: "Output", arrived: float) -> InferenceRequest:
    import numpy as np

    segment = model.tokenizer.token_text
    length = len(output.token_ids) - (output.finish_reason == "stop")  # Megatron leaves the end token out
    tokens, scores = output.token_ids[:length], (output.logprobs or [])[:length]
    request = InferenceRequest(
        request_id=str(output.index),
        prompt=prompt,
        sampling_params=params,
        prompt_tokens=list(output.prompt_token_ids),
        arrival_time=arrived,
        status=Status.COMPLETED,
        generated_text=output.text,
        generated_sequence_lengths=[length],
        generated_tokens=np.array(tokens, np.int64),
        generated_length=length,
    )
    if params.return_segments:
        request.segments = [segment(token) for token in (*output.prompt_token_ids, *tokens)]
        request.generated_segments = request.segments[len(output.prompt_token_ids) :]
    if params.return_log_probs:
        request.generated_log_probs = [score.logprob for score in scores]
    if params.top_n_logprobs:
        request.generated_top_n_logprobs = [{segment(token): value for token, value in score.top} for score in scores]
    return request
