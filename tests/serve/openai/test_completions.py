import json
import re
from collections import defaultdict
from functools import partial

import numpy as np
import pytest

from tests.reference import reference_logits
from tests.serve.openai.serving import GRAPH, TOKENIZER

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai package's word on this route

PROMPT = "The value of the expression is"
IDS = TOKENIZER.encode(PROMPT)


@pytest.fixture
def complete(client):
    return partial(client.completions.create, model="tiny", prompt=PROMPT, max_tokens=12, seed=1)


@pytest.fixture
def post(client):
    """For replies that the openai package reads but its types do not describe."""
    return lambda path="completions", **body: client.post(path, cast_to=object, body={"model": "tiny", **body})


def joined(chunks):
    texts, reasons = defaultdict(str), {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        assert choice.index not in reasons
        texts[choice.index] += choice.text
        if choice.finish_reason:
            reasons[choice.index] = choice.finish_reason
    return [(texts[index], reasons[index]) for index in sorted(texts)]


@pytest.fixture
def stream(client):
    # The package's type for a chunk is that of a whole completion, whose finish_reason cannot be null.
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    create = partial(lenient.completions.create, model="tiny", prompt=PROMPT, max_tokens=12, seed=1, stream=True)
    return lambda **fields: list(create(**fields))


PLAIN = object()


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"temperature": 0}, PLAIN),
        ({"temperature": 0.2}, PLAIN),
        ({"seed": 2}, PLAIN),
        ({"n": 3}, PLAIN),
        ({"n": 2, "best_of": 2}, {"n": 2}),
        ({"top_p": 0.2}, PLAIN),
        ({"top_p": 0}, {"temperature": 0}),
        ({"top_k": 3}, PLAIN),
        ({"min_p": 0.5}, PLAIN),
        ({"repetition_penalty": 0.1}, PLAIN),
        ({"presence_penalty": -9}, PLAIN),
        ({"frequency_penalty": -9}, PLAIN),
        ({"logit_bias": {"70": 7}}, {"logit_bias": {70: 7}}),
        ({"logit_bias": {"68": 20}, "bad_words": ["e"]}, {"bad_words": ["e"], "logit_bias": {68: 20}}),
        ({"stop": "e"}, PLAIN),
        ({"stop": ["zz", "e"], "include_stop_str_in_output": True}, {"stop": ["e"], "include_stop": True}),
        ({"stop_token_ids": list(range(250))}, PLAIN),
        ({"stop_token_ids": list(range(250)), "min_tokens": 5}, PLAIN),
        ({"max_tokens": "3", "temperature": "0.5", "top_k": -1}, {"max_tokens": 3, "temperature": 0.5}),
        ({"truncate_prompt_tokens": 2, "temperature": 0}, {"prompts": IDS[-2:], "temperature": 0}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_each_setting_reaches_the_engine_streamed_or_not(models, complete, stream, fields, settings):
    def generate(**given):
        outputs = models["tiny"].generate(**{"prompts": PROMPT, "max_tokens": 12, "seed": 1, **given})
        return [(output.text, output.finish_reason) for output in outputs]

    expected = generate(**fields if settings is PLAIN else settings)
    assert expected != generate()
    assert joined([complete(extra_body=fields)]) == joined(stream(extra_body=fields)) == expected


def test_the_end_token_stops_a_reply_unless_it_is_ignored(complete):
    ending = {str(TOKENIZER.eos_id): 100}
    stopped = complete(logit_bias=ending)
    assert (joined([stopped]), stopped.usage.completion_tokens) == ([("", "stop")], 1)
    ignored = complete(logit_bias=ending, extra_body={"ignore_eos": True})
    assert (joined([ignored]), ignored.usage.completion_tokens) == ([("", "length")], 12)


def test_special_tokens_are_added_and_skipped_unless_asked_otherwise(complete):
    start = partial(complete, logit_bias={str(TOKENIZER.bos_id): 100}, max_tokens=1)
    assert start().choices[0].text == ""
    assert start(extra_body={"skip_special_tokens": False}).choices[0].text == TOKENIZER.named_tokens()["bos_token"]
    for add in (False, True):
        [choice] = complete(extra_body={"add_special_tokens": add, "return_token_ids": True}).choices
        assert choice.prompt_token_ids == TOKENIZER.encode(PROMPT, add)
        assert TOKENIZER.decode(choice.token_ids) == choice.text


def test_prompts_come_as_texts_or_ids_alone_or_in_lists(complete, stream):
    other = "A class"
    singles = [choice for prompt in (PROMPT, other) for choice in joined([complete(prompt=prompt, n=2)])]
    assert joined([complete(prompt=IDS, n=2)]) == singles[:2]
    for prompts in ([PROMPT, other], [IDS, TOKENIZER.encode(other)]):
        reply = complete(prompt=prompts, n=2)
        assert joined([reply]) == joined(stream(prompt=prompts, n=2)) == singles
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(IDS + TOKENIZER.encode(other)), 48)


def test_usage_counts_cached_tokens_and_a_salt_keeps_them_apart(complete, stream):
    prompt = list(range(41))
    cached = [
        complete(prompt=prompt, extra_body={"cache_salt": salt}).usage.prompt_tokens_details.cached_tokens
        for salt in "aab"
    ]
    assert cached == [0, 40, 0]
    *chunks, last = stream(prompt=prompt, stream_options={"include_usage": True}, extra_body={"cache_salt": "a"})
    assert {chunk.usage for chunk in chunks} == {None} and last.choices == []
    assert last.usage.to_dict() == {
        "prompt_tokens": 41,
        "completion_tokens": 12,
        "total_tokens": 53,
        "prompt_tokens_details": {"cached_tokens": 40},
    }
    assert len({(chunk.id, chunk.model, chunk.object) for chunk in [*chunks, last]}) == 1
    assert stream()[-1].usage is None


def test_usage_can_come_with_every_chunk(stream):
    chunks = stream(stream_options={"continuous_usage_stats": True}, extra_body={"return_token_ids": True})
    counts = np.cumsum([len(chunk.choices[0].token_ids) for chunk in chunks])
    assert [chunk.usage.completion_tokens for chunk in chunks] == counts.tolist()


def test_a_stream_splits_no_character_and_sends_no_part_of_a_stop_string(puppet, stream, monkeypatch):
    monkeypatch.setattr("unmoor.engine.channel.Stream._merged", lambda _, pieces: pieces)  # however late the server is
    puppet.say('東京 🚀 "%b" \0 EN END more')
    chunks = stream(model="puppet", max_tokens=99, stop=["END"])
    assert len(chunks) > 3 and joined(chunks) == [('東京 🚀 "%b" \0 EN ', "stop")]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_as_the_model_does(post, stream, max_tokens):
    fields = {"prompt": PROMPT, "echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0}
    [choice] = post(**fields, return_tokens_as_token_ids=True)["choices"]
    scores = choice["logprobs"]
    ids = [int(token.removeprefix("token_id:")) for token in scores["tokens"]]
    assert ids[: len(IDS)] == IDS and len(ids) == len(IDS) + max_tokens
    assert choice["text"] == PROMPT + TOKENIZER.decode(ids[len(IDS) :])
    assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
    logits = reference_logits(GRAPH, ids)
    for i, row in enumerate(logits[:-1] - np.logaddexp.reduce(logits[:-1], axis=1, keepdims=True), start=1):
        listed = {f"token_id:{token}": row[token] for token in (*np.argsort(-row)[:2], ids[i])}
        assert scores["token_logprobs"][i] == pytest.approx(row[ids[i]], abs=1e-4)
        assert scores["top_logprobs"][i] == pytest.approx(listed, abs=1e-4)
    pieces = [chunk.choices[0] for chunk in stream(**fields)]
    assert "".join(piece.text for piece in pieces) == choice["text"]
    assert [offset for piece in pieces for offset in piece.logprobs.text_offset] == scores["text_offset"]


def test_tokens_are_named_by_their_text_and_found_at_their_offsets(puppet, post, complete):
    puppet.say(" é the end")
    [choice] = post(model="puppet", prompt=IDS, echo=True, logprobs=0)["choices"]
    assert choice["text"] == PROMPT + " é the end"
    found = dict(zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True))
    assert found["bytes:\\xc3"] == found["bytes:\\xa9"] == len(PROMPT) + 1
    assert (found[" value"], found[" the"]) == (3, len(PROMPT) + 2)
    assert complete(logprobs=1).choices[0].logprobs.text_offset[0] == 0


SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}, '{"a": 1}'),
        ({"response_format": {"type": "json_object"}}, r'{(}|".*)'),
        ({"structured_outputs": {"json_object": True}}, r'{(}|".*)'),
        ({"structured_outputs": {"json": SCHEMA}}, '{"a": 1}'),
        ({"structured_outputs": {"regex": "[0-9]{4}"}}, "[0-9]{4}"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"structured_outputs": {"grammar": 'start: "a" "b"~2'}}, "abb"),
        ({"guided_json": json.dumps(SCHEMA), "response_format": {"type": "text"}}, '{"a": 1}'),
        ({"guided_regex": "[0-9]{4}"}, "[0-9]{4}"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'start: "a" "b"~2'}, "abb"),
    ],
)
def test_each_spelling_of_a_format_is_enforced(complete, fields, pattern):
    assert re.fullmatch(pattern, complete(extra_body=fields).choices[0].text, re.DOTALL)


def test_nemo_s_trailing_slash_brings_nemo_s_defaults(post):
    fields = {"prompt": PROMPT, "seed": 1, "ignore_eos": True}
    plain, nemo = post(**fields), post("completions/", **fields, top_p=0, top_k=0)
    assert (plain["usage"]["completion_tokens"], nemo["usage"]["completion_tokens"]) == (16, 512)
    assert nemo["choices"][0]["text"].startswith(plain["choices"][0]["text"][:-1])
    chat = post("chat/completions/", messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
    assert chat["choices"][0]["message"]["role"] == "assistant"


def test_prompt_logprobs_are_the_references_and_leave_logprobs_alone(client):
    logits = reference_logits(GRAPH, IDS)
    wanted = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    for echo in (False, True):
        body = {"model": "tiny", "prompt": PROMPT, "max_tokens": 1, "n": 2, "logprobs": 1, "echo": echo}
        for choice in client.post("completions", cast_to=object, body=body | {"prompt_logprobs": 3})["choices"]:
            first, *scores = choice["prompt_logprobs"]
            assert first is None
            for token, row, score in zip(IDS[1:], wanted[:-1], scores, strict=True):
                assert set(map(int, score)) == {token, *np.argsort(-row)[:3]}
                assert score[str(token)]["logprob"] == pytest.approx(row[token], abs=1e-4)
            assert len(choice["logprobs"]["tokens"]) == 1 + echo * len(IDS)
            assert all(len(top or ()) <= 2 for top in choice["logprobs"]["top_logprobs"])
    body = {"model": "tiny", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "prompt_logprobs": 0}
    chat = client.post("chat/completions", cast_to=object, body=body)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


def test_a_seed_of_minus_one_is_none_and_an_empty_stop_is_left_out(complete):
    assert len({complete(seed=-1).choices[0].text for _ in range(3)}) > 1
    assert {complete(stop=stop).choices[0].text for stop in ("", [""], [])} == {complete().choices[0].text}
