import json
import random
import re

import jsonschema
import numpy as np
import pytest

from tests.text.kinds import LOSSLESS, tokenizer_of
from unmoor.errors import RequestError
from unmoor.text.decoding import TextStream
from unmoor.text.grammar import MAX_GRAMMAR_CHARACTERS, Grammar, Matcher

SCHEMA = {
    "type": "object",
    "properties": {"città": {"type": "string", "maxLength": 5}, "n": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["città", "n"],
    "additionalProperties": False,
}
CHOICES = ['say "yes"', " no\n", "東京 🚀", "a</s><|endoftext|>b", "a.*"]


def allowed_ids(matcher):
    return np.flatnonzero(np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little")).tolist()


def random_replies(grammar, tokenizer, count=12):
    start = Matcher(grammar, tokenizer, tokenizer.vocab_size + 70, [tokenizer.eos_id])
    for seed in range(count):
        matcher, stream, chance = start.copy(), TextStream(tokenizer, tokenizer.encode("Say:")), random.Random(seed)
        text = ""
        while not matcher.finished:
            token = chance.choice(allowed_ids(matcher))
            assert token < tokenizer.vocab_size
            matcher.accept(token)
            text += stream.push(token)
        yield text + stream.finish()


@pytest.mark.parametrize("kind", LOSSLESS)
def test_any_allowed_tokens_make_a_valid_reply(kind):
    tokenizer = tokenizer_of(kind)
    for reply in random_replies(Grammar.json_schema(SCHEMA), tokenizer):
        jsonschema.validate(json.loads(reply), SCHEMA)
    for reply in random_replies(Grammar.regex(r"[0-9]{3}/é[a-z ]{1,4}"), tokenizer):
        assert re.fullmatch(r"[0-9]{3}/é[a-z ]{1,4}", reply)
    assert set(random_replies(Grammar.choice(CHOICES), tokenizer, count=60)) == set(CHOICES)


def test_forced_text_uses_the_tokens_that_the_model_knows():
    tokenizer = tokenizer_of("sentencepiece")
    matcher = Matcher(Grammar.choice([" the the the."]), tokenizer, tokenizer.vocab_size, [tokenizer.eos_id])
    assert allowed_ids(matcher) == tokenizer.encode("the")


@pytest.mark.parametrize("eos_ids", [[], [496], [496, 499]])
def test_every_end_token_is_allowed_once_the_reply_is_valid(eos_ids):
    tokenizer = tokenizer_of("huggingface")
    matcher = Matcher(Grammar.regex("7+"), tokenizer, 512, eos_ids)
    seven = tokenizer.token_id("7")
    assert (len(matcher.allowed()), allowed_ids(matcher)) == (16, [seven])
    matcher.accept(seven)
    assert allowed_ids(matcher) == list(filter(matcher.permits, range(512))) == [seven, *eos_ids]


def test_a_lark_grammar_can_name_special_tokens():
    tokenizer = tokenizer_of("huggingface")
    matcher = Matcher(Grammar.lark('start: <|start_header_id|> "a"'), tokenizer, 500, [496])
    assert allowed_ids(matcher) == [tokenizer.token_id("<|start_header_id|>")]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Grammar.regex("(unclosed"),
        lambda: Grammar.regex("a" * (MAX_GRAMMAR_CHARACTERS + 1)),
        lambda: Grammar.regex("\ud800"),
        lambda: Grammar.lark("start: missing"),
        lambda: Grammar.lark("start: " + "(" * 50_000 + '"a"' + ")" * 50_000),
        lambda: Grammar.choice([]),
        lambda: Grammar.json_schema("{broken"),
        lambda: Grammar.json_schema('{"items":' * 5000 + "{}" + "}" * 5000),
        lambda: Grammar.json_schema({"type": "nothing"}),
        lambda: Grammar.json_schema({"type": "array", "uniqueItems": True}),
    ],
)
def test_a_grammar_that_cannot_be_honoured_is_refused(make):
    with pytest.raises(RequestError, match=r"grammar|schema|choice"):
        Matcher(make(), tokenizer_of("gpt2"), 390, [389])


def rule_chain(length, brackets=0):
    links = (f'r{i}: "a" {"(" * brackets}r{i + 1}{")" * brackets}\n' for i in range(length))
    return Grammar.lark(f'start: <|endoftext|> r0\n{"".join(links)}r{length}: "a"')


def schema_chain(length):
    links = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    return Grammar.json_schema({"$ref": "#/$defs/0", "$defs": links | {str(length): {}}})


@pytest.mark.parametrize(
    "grammar", [rule_chain(10_000), rule_chain(1000, brackets=25), schema_chain(4000), Grammar.regex("a?" * 100_000)]
)
def test_a_grammar_that_would_crash_or_hang_its_compiler_is_refused(grammar):
    with pytest.raises(RequestError, match="too deep or too costly"):
        Matcher(grammar, tokenizer_of("gpt2"), 390, [389])


@pytest.mark.parametrize("grammar", [rule_chain(210), schema_chain(70), Grammar.choice([*map(str, range(2000))])])
def test_a_large_grammar_passes_its_trial(grammar):
    assert allowed_ids(Matcher(grammar, tokenizer_of("gpt2"), 390, [389]))


@pytest.mark.parametrize("kind", ["huggingface", "sentencepiece"])
def test_a_single_token_is_permitted_only_if_the_reply_stays_valid(kind):
    tokenizer, chance = tokenizer_of(kind), random.Random(0)
    size = tokenizer.vocab_size + 8
    for _ in range(5):
        matcher, reply = Matcher(Grammar.json_schema(SCHEMA), tokenizer, size, [tokenizer.eos_id]), []
        while not matcher.finished:
            permitted = [token for token in range(size) if matcher.permits(token)]
            assert set(allowed_ids(matcher)) <= set(permitted)
            assert all(tokenizer.token_bytes(token) and token not in tokenizer.special_ids for token in permitted)
            reply.append(chance.choice(permitted))
            matcher.accept(reply[-1])
        jsonschema.validate(json.loads(tokenizer.decode(reply)), SCHEMA)
