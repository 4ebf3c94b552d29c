import json
import random
from functools import cache
from itertools import pairwise

import jsonschema
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.text.kinds import tokenizer_of
from unmoor.errors import RequestError
from unmoor.text.grammar import Grammar, Matcher
from unmoor.text.loading import huggingface_tokenizer
from unmoor.text.tools import FORMATS, HERMES, CallReader, call_format, call_grammar, spell_out_tools

WEATHER = {
    "name": "get_weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"enum": [1, 2]}},
        "required": ["city"],
        "$defs": {"city": {"type": "string", "maxLength": 8}},
    },
}
FUNCTIONS = [WEATHER, {"name": "get_time"}]
OSLO, TIME = ("get_weather", '{"city": "Oslo"}'), ("get_time", "{}")
# Each family's reply as its own template writes it, and the part of that template that gives it away.
FAMILIES = {
    "qwen": (
        """{% if tools %}<tool_call>\\n{"name": "{{ call.name }}", "arguments": """,
        '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>',
    ),
    "mistral": (
        """{% if tools %}{{ "[TOOL_CALLS] [" }}""",
        '[TOOL_CALLS] [{"name": "get_weather", "arguments": {"city": "Oslo"}}, {"name": "get_time", "arguments": {}}]',
    ),
    "mistral tekken": (
        """{% if tools %}{{ "[TOOL_CALLS][" }}""",
        '[TOOL_CALLS][{"name": "get_weather", "arguments": {"city": "Oslo"}}, {"name": "get_time", "arguments": {}}]',
    ),
    "mistral 13": (
        """{% if tools %}{{ "[TOOL_CALLS]" + name + "[ARGS]" }}""",
        '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]get_time[ARGS]{}',
    ),
    "nemotron": (
        "{% if tools %}<TOOLCALL>[",
        '<TOOLCALL>[{"name": "get_weather", "arguments": {"city": "Oslo"}}, '
        '{"name": "get_time", "arguments": {}}]</TOOLCALL>',
    ),
    "llama": (
        """<|start_header_id|>{% if tools %}{{ '"parameters": ' }}""",
        '{"name": "get_weather", "parameters": {"city": "Oslo"}}',
    ),
}
LLAMA = call_format(FAMILIES["llama"][0])
TAGS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<TOOLCALL>", "</TOOLCALL>", "<|python_tag|>"]
every_family = pytest.mark.parametrize("family", FAMILIES)
either_tags = pytest.mark.parametrize("special", [False, True], ids=["spelled tags", "special tags"])


@cache
def tokenizer_with(special):
    backend = tokenizer_of("gpt2").to_tokenizers()
    backend.add_special_tokens([tokenizers.AddedToken(tag, special=True) for tag in ["<end>", *TAGS * special]])
    return huggingface_tokenizer({"tokenizer.json": backend.to_str().encode()})


def matcher_for(tokenizer, form, choice, functions=FUNCTIONS, **options):
    grammar = call_grammar(form, tokenizer, functions, choice, **options)
    return Matcher(grammar, tokenizer, tokenizer.vocab_size, [tokenizer.token_id("<end>")])


def allows(form, choice, text, special=False, **options):
    tokenizer = tokenizer_with(special)
    matcher = matcher_for(tokenizer, form, choice, **options)
    try:
        for token in tokenizer.encode(text + "<end>"):
            matcher.accept(token)
    except RequestError:
        return False
    return True


def read(form, *chunks):
    reader, content, calls = CallReader(form), "", []
    for i, chunk in enumerate(chunks):
        text, pieces = reader.push(chunk, last=i == len(chunks) - 1)
        content += text
        for piece in pieces:
            if piece.name:
                calls.append((piece.name, ""))
            calls[piece.index] = (calls[piece.index][0], calls[piece.index][1] + piece.arguments)
    return content, calls


@every_family
@either_tags
def test_each_family_s_calls_are_allowed_as_tool_choice_says_and_read(family, special):
    template, reply = FAMILIES[family]
    form = call_format(template)
    assert read(form, reply) == ("", [OSLO] if family == "llama" else [OSLO, TIME])
    verdicts = {
        choice: [allows(form, choice, text, special) for text in (reply, "It is {sunny} <b>", "")]
        for choice in ("none", "auto", "required")
    }
    assert verdicts == {"none": [False, True, True], "auto": [True, True, True], "required": [True, False, False]}
    assert allows(form, "auto", reply, special, parallel=False) == (family == "llama")
    for wrong in (reply.replace("get_weather", "get_rich"), reply.replace('"Oslo"', "7"), reply[:-1]):
        assert not allows(form, "auto", wrong, special)


@every_family
@either_tags
def test_any_path_through_the_grammar_reads_as_valid_calls(family, special):
    form, tokenizer, rng = call_format(FAMILIES[family][0]), tokenizer_with(special), random.Random(0)
    for _ in range(10):
        matcher, tokens = matcher_for(tokenizer, form, "required"), []
        while not matcher.finished:
            allowed = np.flatnonzero(np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little"))
            tokens.append(int(rng.choice(allowed)))
            matcher.accept(tokens[-1])
        content, calls = read(form, tokenizer.decode(tokens, skip_special_tokens=False).removesuffix("<end>"))
        assert calls and not content
        for name, arguments in calls:
            schema = {"get_weather": WEATHER["parameters"], "get_time": {"const": {}}}[name]
            jsonschema.validate(json.loads(arguments), schema)


awkward_text = st.lists(st.sampled_from([*'"\\{}<[ é', "<tool", "[TOOL", '{"name"'])).map("".join)


@given(st.sampled_from(FORMATS), awkward_text, st.lists(awkward_text, max_size=3), st.lists(st.integers(0, 200)))
def test_reading_does_not_depend_on_where_the_text_is_cut(form, content, values, cuts):
    calls = [("f", json.dumps({"a": {value: value + form.marker}})) for value in values][: 3 if form.separator else 1]
    content = content if form.after_text or not calls else ""
    reply = content + (form.write(calls) if calls else "")
    edges = [0, *sorted(cuts), None]
    assert read(form, *(reply[start:end] for start, end in pairwise(edges))) == (content, calls)


@either_tags
def test_text_may_come_before_a_call(special):
    reply = "Let me look.\n" + HERMES.write([OSLO])
    assert allows(HERMES, "auto", reply, special) and not allows(HERMES, "required", reply, special)
    assert read(HERMES, reply) == ("Let me look.\n", [OSLO])


def test_llama_s_json_is_a_call_only_at_the_start_or_after_its_tag():
    prose, tagged = 'Like so: {"name": "Ada"}', "<|python_tag|>" + LLAMA.write([OSLO])
    assert allows(LLAMA, "auto", prose) and allows(LLAMA, "none", prose)
    assert read(LLAMA, *prose) == (prose, [])
    assert allows(LLAMA, "auto", tagged, special=True)
    assert read(LLAMA, *tagged) == ("", [OSLO])


def test_a_schema_constrains_the_reply_that_calls_nothing():
    answer = Grammar.json_schema({"type": "array", "items": {"type": "integer"}})
    form = call_format(FAMILIES["mistral"][0])
    replies = ("[1, 2]", form.write([OSLO]), "Hello")
    assert [allows(form, "auto", reply, answer=answer) for reply in replies] == [True, True, False]
    with pytest.raises(RequestError, match="tool_choice"):
        allows(LLAMA, "auto", "", answer=answer)


def test_arguments_that_are_not_listed_must_be_asked_for():
    call = HERMES.write([("get_weather", '{"city": "Oslo", "mood": 1}')])
    lax = {**WEATHER, "parameters": {**WEATHER["parameters"], "additionalProperties": True}}
    assert allows(HERMES, "required", call, functions=[lax]) and not allows(HERMES, "required", call)


def test_only_a_strict_function_is_refused_for_a_keyword_that_is_not_enforced():
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    assert allows(HERMES, "required", HERMES.write([("f", '{"a": []}')]), functions=[function])
    with pytest.raises(RequestError, match="uniqueItems"):
        allows(HERMES, "required", "", functions=[{**function, "strict": True}])


def test_a_template_with_no_known_format_is_taught_in_plain_text():
    assert call_format("{% if tools %}<tool_call>\n<function={{ call.name }}>{{ call.arguments }}") is None
    call = {"function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "", "tool_calls": [call, call]},
        {"role": "tool", "content": "rain"},
        {"role": "tool", "content": "snow"},
    ]
    question, calls, results = spell_out_tools(messages, FUNCTIONS)
    assert json.dumps(WEATHER) in question["content"] and question["content"].endswith("Weather?")
    assert read(HERMES, calls["content"]) == ("", [OSLO, OSLO])
    assert results["role"] == "user" and "rain" in results["content"] and "snow" in results["content"]
