"""Arrays for a model's inputs, as its config declares them, and from its outputs."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unmoor.client.connection import Tensors
from unmoor.errors import RequestError
from unmoor.serve.tensors import DTYPES, Array, from_raw

# What the dialects, and their versions, call the same tensor.
PROMPT_INPUTS = ("text_input", "prompts", "prompt", "text")
MAX_TOKENS_INPUTS = ("max_tokens", "max_length", "max_output_len")
MIN_TOKENS_INPUTS = ("min_tokens", "min_length", "min_output_len")
TEXT_OUTPUTS = ("text_output", "outputs", "sentences")
DEFAULT_MAX_TOKENS = 128


def output_array(name: str, datatype: str, shape: Sequence[int], raw: bytes) -> Array:
    array = from_raw(name, datatype, shape, raw)
    if datatype == "BYTES":
        array.flat[:] = [text.decode(errors="replace") for text in array.flat]
    return array


def declared_datatype(tensor: Mapping[str, Any]) -> str:
    """A config spells datatypes in a way of its own."""
    return str(tensor["data_type"]).removeprefix("TYPE_").replace("STRING", "BYTES")


def input_names(config: Mapping[str, Any]) -> list[str]:
    return [tensor["name"] for tensor in config.get("input", ())]


def fill_inputs(config: Mapping[str, Any], values: Mapping[str, object]) -> Tensors:
    """One row of inputs. A required input with no value is zero or empty; a value with no input is left out."""
    batch = [1] if config.get("max_batch_size") else []
    inputs = {}
    for tensor in config.get("input", ()):
        if tensor["name"] in values or not tensor.get("optional"):
            datatype = declared_datatype(tensor)
            shape = batch + [max(int(dim), 1) for dim in tensor["dims"]]
            value = values.get(tensor["name"], "" if datatype == "BYTES" else 0)
            inputs[tensor["name"]] = np.full(shape, value, DTYPES[datatype])
    return inputs


def first_known(config: Mapping[str, Any], synonyms: Sequence[str]) -> str | None:
    names = {name.lower(): name for name in input_names(config)}
    return next((names[synonym] for synonym in synonyms if synonym in names), None)


def prompt_inputs(
    config: Mapping[str, Any], prompt: str | None, max_tokens: int | None, temperature: float | None
) -> Tensors:
    """A request in whichever dialect the model has. Settings that are None are left to the model."""
    values: dict[str, object] = {}

    def put(flag: str, synonyms: Sequence[str], value: object) -> None:
        if not (name := first_known(config, synonyms)):
            raise RequestError(f"The model has no input for {flag}; it takes {', '.join(input_names(config))}.")
        values[name] = value

    if prompt is not None:
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise RequestError("--prompt is not UTF-8 text.") from None
        put("--prompt", PROMPT_INPUTS, prompt)
    elif name := first_known(config, PROMPT_INPUTS):
        raise RequestError(f"The model needs a text for its input '{name}'. Pass --prompt.")
    if "sampling_parameters" in input_names(config):
        settings = {"max_tokens": max_tokens, "temperature": temperature}
        values["sampling_parameters"] = json.dumps({key: value for key, value in settings.items() if value is not None})
        return fill_inputs(config, values)
    if max_tokens is not None:
        put("--max-tokens", MAX_TOKENS_INPUTS, max_tokens)
    elif any(tensor["name"] == "max_tokens" and not tensor.get("optional") for tensor in config.get("input", ())):
        values["max_tokens"] = DEFAULT_MAX_TOKENS
    if temperature is not None:
        # These dialects are greedy, whatever the temperature, until top_k and top_p let other tokens in.
        put("--temperature", ("temperature",), temperature or 1.0)
        values |= {"top_k": 0, "top_p": 1.0} if temperature else {"top_k": 1}
    return fill_inputs(config, values)


def whole_text(responses: Sequence[Tensors]) -> str | None:
    """What a language model answered, if that is what the responses are."""
    for name in TEXT_OUTPUTS:
        if arrays := [outputs[name] for outputs in responses if name in outputs and outputs[name].dtype == object]:
            texts = ["\n".join(array.flat) for array in arrays]
            return "".join(texts) if name == "text_output" else texts[-1]  # NeMo's responses repeat the text so far
    return None
