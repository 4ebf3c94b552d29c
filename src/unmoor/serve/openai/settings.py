"""From a request's fields to the engine's settings."""

from collections.abc import Callable, Iterator
from typing import Any

from unmoor.engine.request import Settings
from unmoor.errors import RequestError
from unmoor.serve.openai.fields import GenerationFields
from unmoor.text.grammar import Grammar

_SHARED_NAMES = [name for name in GenerationFields.__struct_fields__ if name in Settings.__dataclass_fields__]


def read_settings(fields: GenerationFields, **decided: Any) -> Settings:
    """What a route has `decided` takes the place of the field of the same name."""
    if fields.best_of not in (None, fields.n):
        raise RequestError("`best_of` is not supported; ask for `n` choices with `logprobs`, and pick one.", "best_of")
    given = {name: value for name in _SHARED_NAMES if (value := getattr(fields, name)) is not None}
    if fields.top_k == -1:
        given["top_k"] = 0
    return Settings(**given | decided)


def read_grammar(fields: GenerationFields) -> Grammar | None:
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


def _constraints(fields: GenerationFields) -> Iterator[tuple[str, Callable[[Any], Grammar], object]]:
    """Each spelling of a constraint: its field, its constructor, and the value sent."""
    any_object = {"type": "object"}
    if (wanted := fields.response_format) and wanted.type != "text":
        if wanted.type == "json_schema" and not wanted.json_schema:
            raise RequestError("`response_format.json_schema` is required.", "response_format.json_schema")
        yield "response_format", Grammar.json_schema, wanted.json_schema.schema if wanted.json_schema else any_object
    if outputs := fields.structured_outputs:
        yield "structured_outputs.json", Grammar.json_schema, outputs.json
        yield "structured_outputs.json_object", Grammar.json_schema, any_object if outputs.json_object else None
        yield "structured_outputs.regex", Grammar.regex, outputs.regex
        yield "structured_outputs.choice", Grammar.choice, outputs.choice
        yield "structured_outputs.grammar", Grammar.lark, outputs.grammar
    yield "guided_json", Grammar.json_schema, fields.guided_json
    yield "guided_regex", Grammar.regex, fields.guided_regex
    yield "guided_choice", Grammar.choice, fields.guided_choice
    yield "guided_grammar", Grammar.lark, fields.guided_grammar
