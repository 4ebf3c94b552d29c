"""vLLM's SamplingParams, as Triton's clients send them."""

import contextlib
from collections.abc import Mapping
from typing import Any

from unmoor.engine.request import Settings
from unmoor.errors import RequestError
from unmoor.serve.dialects.table import refuse_unless
from unmoor.serve.json_input import parse_json
from unmoor.text.grammar import Grammar

DEFAULT_MAX_TOKENS = 16
_SETTINGS = {
    **{key: key for key in ("n", "max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "seed")},
    **{key: key for key in ("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "bad_words")},
    **{key: key for key in ("stop", "stop_token_ids", "ignore_eos", "skip_special_tokens", "logprobs", "cache_salt")},
    "include_stop_str_in_output": "include_stop",
    "guided_decoding": "grammar",
    "structured_outputs": "grammar",
}
# Not implemented, but for the values that ask for nothing.
_ONLY: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "detokenize": (True,),
    "early_stopping": (False,),
    "length_penalty": (1,),
    "lora_name": (),
    "prompt_logprobs": (),
    "spaces_between_special_tokens": (True, False),  # only vLLM's slow tokenizers add any
    "use_beam_search": (False,),
}
KEYS = frozenset({*_SETTINGS, *_ONLY, "best_of", "truncate_prompt_tokens"})
_TEXTS = ("stop", "cache_salt", "lora_name")
_GRAMMARS: dict[str, tuple[tuple[type, ...], Any]] = {
    "json": ((dict, str), Grammar.json_schema),
    "json_object": ((bool,), lambda _: Grammar.json_object()),
    "regex": ((str,), Grammar.regex),
    "choice": ((list,), Grammar.choice),
    "grammar": ((str,), Grammar.lark),
}


def read_sampling_params(params: Mapping[str, Any]) -> tuple[Settings, int | None]:
    """The settings, and how many of the prompt's last tokens to keep."""
    if unknown := params.keys() - KEYS:
        raise RequestError(f"Unknown sampling parameter {min(unknown)!r}.", min(unknown))
    given = {key: _typed(key, value) for key, value in params.items() if value is not None}
    for key, harmless in {**_ONLY, "best_of": (given.get("n", 1),)}.items():
        if key in given:
            refuse_unless(key, given[key], harmless)
    fields = {_SETTINGS[key]: value for key, value in given.items() if key in _SETTINGS}
    if "max_tokens" not in params:
        fields["max_tokens"] = DEFAULT_MAX_TOKENS
    for key in ("top_k", "seed"):
        if fields.get(key) == -1:  # vLLM's word for "none"
            del fields[key]
    if "logit_bias" in fields:
        fields["logit_bias"] = _logit_bias(fields["logit_bias"])
    if "grammar" in fields:
        fields["grammar"] = _grammar(fields["grammar"])
    kept_tokens = given.get("truncate_prompt_tokens")
    if kept_tokens is not None and (type(kept_tokens) is not int or kept_tokens < 1):
        raise RequestError("truncate_prompt_tokens must be a positive whole number.", "truncate_prompt_tokens")
    return Settings(**fields), kept_tokens


def _typed(key: str, value: Any) -> Any:
    """Numbers, flags, lists and objects may arrive as strings, since a gRPC parameter is a scalar."""
    if type(value) is str and key not in _TEXTS:
        with contextlib.suppress(RequestError):  # left as it is, it is refused by name later
            return parse_json((value.lower() if value in ("True", "False") else value).encode(), key)
    return value


def _logit_bias(biases: Any) -> dict[int, Any]:
    try:
        return {int(token): bias for token, bias in biases.items()}
    except (AttributeError, ValueError):
        raise RequestError("logit_bias must map token ids to numbers.", "logit_bias") from None


def _grammar(guide: Any) -> Grammar:
    chosen = {key: value for key, value in guide.items() if value not in (None, False)} if type(guide) is dict else {}
    chosen.pop("backend", None)  # which library applies it
    if len(chosen) == 1:
        [(kind, source)] = chosen.items()
        if kind in _GRAMMARS and type(source) in _GRAMMARS[kind][0]:
            grammar: Grammar = _GRAMMARS[kind][1](source)
            return grammar
    raise RequestError(f"guided_decoding takes exactly one of: {', '.join(_GRAMMARS)}.", "guided_decoding")
