"""Sampling settings under OpenAI's and vLLM's names, which the OpenAI routes and the vllm dialect both take."""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from unmoor.engine.request import Output, Settings, TokenScore
from unmoor.errors import RequestError
from unmoor.serve.json_input import Fields, Object, convert
from unmoor.text.grammar import Grammar
from unmoor.text.tokenizer import Tokenizer

T = TypeVar("T")

# Labels, and hints for another server. No value of these changes an answer.
_LABELS = frozenset(
    {"metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "request_id"}
    | {"safety_identifier", "service_tier", "user", "guided_decoding_backend", "spaces_between_special_tokens"}
)
# Features that we lack, with the value that leaves each switched off. Some clients always send it.
_SWITCHED_OFF: Object = {
    "detokenize": True,
    "early_stopping": False,
    "functions": [],
    "length_penalty": 1,
    "modalities": ["text"],
    "priority": 0,
    "store": False,
    "suffix": "",
    "use_beam_search": False,
    "verbosity": "medium",
}


class NamedSchema(Struct):
    schema: Object


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Fields):
    json: Object | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    disable_additional_properties: Literal[False] | None = None
    whitespace_pattern: None = None
    structural_tag: None = None
    # Without effect: there is one library, and it writes JSON with fixed spacing.
    backend: str | None = None
    disable_fallback: bool | None = None
    disable_any_whitespace: bool | None = None


class SamplingFields(Fields):
    truncate_prompt_tokens: Annotated[int, Meta(gt=0)] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    n: int = 1
    best_of: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    bad_words: list[str] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop: bool | None = msgspec.field(default=None, name="include_stop_str_in_output")
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    cache_salt: str | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_decoding: StructuredOutputs | None = None
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None


_SHARED_NAMES = [name for name in SamplingFields.__struct_fields__ if name in Settings.__dataclass_fields__]


def read_fields(sent: Mapping[str, Any], kind: type[T]) -> T:
    """A field is honoured, known to change nothing, or refused by name. A null is the default."""
    given = {
        name: value
        for name, value in sent.items()
        if value is not None and name not in _LABELS and value != _SWITCHED_OFF.get(name)
    }
    return convert(given, kind)


def read_settings(fields: SamplingFields, **decided: Any) -> Settings:
    """What a route has `decided` takes the place of the field of the same name."""
    if fields.best_of not in (None, fields.n):
        raise RequestError("`best_of` is not supported; ask for `n` choices with `logprobs`, and pick one.", "best_of")
    given = {name: value for name in _SHARED_NAMES if (value := getattr(fields, name)) is not None}
    for name in ("top_k", "seed"):
        if given.get(name) == -1:  # vLLM's word for "none"
            del given[name]
    if fields.stop is not None:  # a form's empty box stops nothing
        given["stop"] = list(filter(None, [fields.stop] if isinstance(fields.stop, str) else fields.stop))
    return Settings(**given | decided)


def read_grammar(fields: SamplingFields) -> Grammar | None:
    match [(field, build, source) for field, build, source in _constraints(fields) if source is not None]:
        case []:
            return None
        case [(field, build, source)]:
            try:
                return build(source)
            except RequestError as error:
                raise RequestError(str(error), field) from None
        case several:
            names = [field for field, _, _ in several]
            raise RequestError(f"A reply can follow one format, but {' and '.join(names)} each give one.", names[-1])


def _constraints(fields: SamplingFields) -> Iterator[tuple[str, Callable[[Any], Grammar], object]]:
    """Each spelling of a constraint: its field, its constructor, and the value sent."""
    any_object = {"type": "object"}
    if (wanted := fields.response_format) and wanted.type != "text":
        if wanted.type == "json_schema" and not wanted.json_schema:
            raise RequestError("`response_format.json_schema` is required.", "response_format.json_schema")
        yield "response_format", Grammar.json_schema, wanted.json_schema.schema if wanted.json_schema else any_object
    for name in ("structured_outputs", "guided_decoding"):
        if outputs := getattr(fields, name):
            yield f"{name}.json", Grammar.json_schema, outputs.json
            yield f"{name}.json_object", Grammar.json_schema, any_object if outputs.json_object else None
            yield f"{name}.regex", Grammar.regex, outputs.regex
            yield f"{name}.choice", Grammar.choice, outputs.choice
            yield f"{name}.grammar", Grammar.lark, outputs.grammar
    yield "guided_json", Grammar.json_schema, fields.guided_json
    yield "guided_regex", Grammar.regex, fields.guided_regex
    yield "guided_choice", Grammar.choice, fields.guided_choice
    yield "guided_grammar", Grammar.lark, fields.guided_grammar


def ranked_scores(score: TokenScore, tokenizer: Tokenizer, count: int | None = None) -> Object:
    """A token's score and those of the `count` likeliest, by token id, as vLLM writes them."""
    ranks = {token_id: rank for rank, (token_id, _) in enumerate(score.top, 1)}
    return {
        str(token): {"logprob": logprob, "rank": ranks.get(token), "decoded_token": tokenizer.token_text(token)}
        for token, logprob in [(score.token_id, score.logprob), *score.top[:count]]
    }


def score_count(output: Output) -> int:
    """About how many log-probabilities it holds."""
    return sum(
        len(scores) * (1 + len(scores[-1].top)) for scores in (output.logprobs, output.prompt_logprobs) if scores
    )
