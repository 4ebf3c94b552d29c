import collections
import json
import math
import re
import sys

import numpy as np
import pytest

from tests.engine.scripted import EOS, TOKENIZER, VOCAB, ScriptedBackend, answer_of, habitual, reciting, scripted_model
from unmoor import Grammar, RequestError, Settings
from unmoor.engine.sampling import Rules, Sampler

PROMPT = TOKENIZER.encode("The class of the object is")
NOT_THE_LIKELIEST = Grammar.regex(f"[{TOKENIZER.decode([1, 2, 3])}]+")


@pytest.fixture(scope="module")
def model():
    with scripted_model() as model:
        yield model


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("max_tokens", -1),
        ("max_tokens", 1.5),
        ("max_tokens", "5"),
        ("max_tokens", True),
        ("min_tokens", 11),
        ("n", 0),
        ("n", 129),
        ("temperature", math.nan),
        ("temperature", math.inf),
        ("temperature", None),
        ("top_k", -1),
        ("top_p", 1.01),
        ("min_p", -0.1),
        ("seed", 2**64),
        ("repetition_penalty", 0),
        ("presence_penalty", math.nan),
        ("frequency_penalty", 1e9),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {VOCAB: 1}),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", [1]),
        ("bad_words", [""]),
        ("bad_words", ["a" * 1000] * 17),
        ("grammar", "[a-z]+"),
        ("grammar", Grammar.regex("(")),
        ("stop", [1]),
        ("stop", ["a"] * 65),
        ("stop", "a" * 1025),
        ("stop_token_ids", [VOCAB]),
        ("stop_token_ids", 5),
        ("include_stop", "no"),
        ("ignore_eos", 1),
        ("skip_special_tokens", None),
        ("logprobs", 21),
        ("prompt_logprobs", -1),
        ("cache_salt", 7),
    ],
)
def test_a_bad_setting_is_refused_by_name(model, field, value):
    with pytest.raises(RequestError, match=field) as raised:
        model.stream("a", **{"max_tokens": 10, field: value})
    assert raised.value.field == field


def test_settings_take_numpy_numbers_and_keep_their_own_copy():
    stop = ["a"]
    settings = Settings(max_tokens=np.int64(3), temperature=np.float32(0.5), stop=stop)
    stop.append("b")
    assert settings == Settings(max_tokens=3, temperature=0.5, stop="a")


def test_penalties_bans_and_bias_match_transformers_processors(model):
    import torch
    import transformers

    word = TOKENIZER.encode("ce")
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.7),
            transformers.SequenceBiasLogitsProcessor({(EOS,): 30.0, (67,): 2.0, (PROMPT[0],): 9.0}),
            transformers.NoBadWordsLogitsProcessor([word, TOKENIZER.encode(" ce"), [71], TOKENIZER.encode(" h")]),
            transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), 60, EOS),
        ]
    )
    tokens = list(PROMPT)
    while tokens[-1] != EOS:
        tokens.append(int(processors(torch.tensor([tokens]), torch.tensor(habitual(tokens))[None]).argmax()))
    [output] = model.generate(
        PROMPT,
        temperature=0,
        repetition_penalty=1.7,
        logit_bias={EOS: 30, 67: 2, PROMPT[0]: 9},
        bad_words=["ce", TOKENIZER.decode([71])],
        min_tokens=60,
    )
    assert output.token_ids == tokens[len(PROMPT) :] and len(output.token_ids) == 61


def test_a_long_logit_bias_costs_the_engines_thread_no_more_calls_than_a_short_one():
    def calls(count):
        rules, events = Rules(Settings(logit_bias=dict.fromkeys(range(count), 1)), TOKENIZER, VOCAB, frozenset()), []
        sys.setprofile(lambda *event: events.append(event))
        sampler = Sampler(rules, PROMPT, 0)
        sys.setprofile(None)
        assert len(sampler.pick(0).adjustment.ids) == count
        return len(events)

    assert calls(VOCAB) <= 2 * calls(1)


def test_a_bad_word_of_several_tokens_never_appears(model):
    [free] = model.generate(PROMPT, temperature=0, max_tokens=60)
    word = TOKENIZER.decode(free.token_ids[3:5])
    assert TOKENIZER.encode(word) == free.token_ids[3:5]
    [output] = model.generate(PROMPT, temperature=0, max_tokens=60, bad_words=[word])
    assert word not in output.text and word[0] in output.text and word[1] in output.text


def test_presence_and_frequency_follow_openais_formula(model):
    tokens, counts = list(PROMPT), np.zeros(VOCAB)
    for _ in range(80):
        tokens.append(int(np.argmax(habitual(tokens) - counts * 0.75 - (counts > 0) * 1.5)))
        counts[tokens[-1]] += 1
    settings = {"presence_penalty": 1.5, "frequency_penalty": 0.75, "ignore_eos": True}
    assert model.generate(PROMPT, temperature=0, max_tokens=80, **settings)[0].token_ids == tokens[len(PROMPT) :]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [8, 4, 2, 1]),
        ({"temperature": 0.5}, [64, 16, 4, 1]),
        ({"top_k": 3}, [8, 4, 2, 0]),
        ({"top_p": 0.7}, [8, 4, 0, 0]),
        ({"min_p": 0.2}, [8, 4, 2, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"grammar": NOT_THE_LIKELIEST}, [0, 4, 2, 1]),
        ({"grammar": NOT_THE_LIKELIEST, "top_k": 2}, [0, 4, 2, 0]),
        ({"grammar": NOT_THE_LIKELIEST, "temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(settings, weights):
    logits = np.full(VOCAB, -99, np.float32)
    logits[:4] = np.log([8, 4, 2, 1])
    with scripted_model(ScriptedBackend(lambda history: logits)) as model:
        outputs = model.generate([5], n=50, max_tokens=40, seed=1, **settings)
    counts = collections.Counter(token for output in outputs for token in output.token_ids)
    assert set(counts) == set(np.flatnonzero(weights))
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(np.divide(weights, sum(weights)), abs=0.035)


def test_a_seed_fixes_each_sample_and_no_seed_does_not(model):
    def texts(**settings):
        return [output.text for output in model.generate(PROMPT, max_tokens=12, temperature=3, **settings)]

    assert len(set(texts(seed=5, n=4))) == 4
    assert texts(seed=5, n=4)[:2] == texts(seed=5, n=2) != texts(seed=6, n=2)
    assert texts() != texts()


def test_concurrent_requests_each_get_their_own_settings():
    cases = [
        {"temperature": 0},
        {"seed": 1, "temperature": 2, "logprobs": 3},
        {"seed": 1, "temperature": 2, "top_k": 3},
        {"temperature": 0, "frequency_penalty": 2},
        {"seed": 2, "grammar": Grammar.regex("[x-z]+")},
    ]
    backend = ScriptedBackend()
    with scripted_model(backend) as model:
        alone = [answer_of(model.generate(PROMPT, max_tokens=20, **case)[0]) for case in cases]
        backend.hold()
        streams = [model.astream(PROMPT, Settings(max_tokens=20, **case), incremental=False) for case in cases]
        backend.allow()
        assert [answer_of(next(stream)) for stream in streams] == alone
    assert max(map(len, backend.steps)) == len({answer[0] for answer in alone}) == len(cases)


def test_log_probabilities_are_the_models_own(model):
    [output] = model.generate(PROMPT, max_tokens=5, temperature=2, top_k=4, logprobs=2, prompt_logprobs=1)
    tokens = PROMPT + output.token_ids
    assert output.prompt_logprobs[0].logprob is None
    for position, score in enumerate([*output.prompt_logprobs, *output.logprobs][1:], 1):
        logits = habitual(tokens[:position]).astype(float)
        expected = logits - np.log(np.exp(logits).sum())
        assert (score.token_id, score.logprob) == (tokens[position], pytest.approx(expected[tokens[position]]))
        assert [token for token, _ in score.top] == list(np.argsort(-logits)[: 1 if position < len(PROMPT) else 2])


def test_a_prompt_that_fills_the_context_can_be_scored(model):
    [output] = model.generate([7] * model.context_length, max_tokens=0, prompt_logprobs=0)
    assert (output.token_ids, output.finish_reason, len(output.prompt_logprobs)) == ([], "length", model.context_length)


@pytest.mark.parametrize("top_p", [1, 0.9])
def test_every_sample_keeps_to_its_grammar(model, top_p):
    for output in model.generate(
        PROMPT, n=8, temperature=2, top_p=top_p, grammar=Grammar.regex(r"[0-9]{3}-[a-f]{2,5}\.")
    ):
        assert re.fullmatch(r"[0-9]{3}-[a-f]{2,5}\.", output.text) and output.finish_reason == "stop"
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    [output] = model.generate(PROMPT, grammar=Grammar.json_schema(schema))
    assert [type(item) for item in json.loads(output.text)] == [bool, bool]


@pytest.mark.parametrize(
    ("settings", "text", "reason"),
    [
        ({}, "one 東京 🚀 two. END", "stop"),
        ({"skip_special_tokens": False}, "one 東京 🚀 two. END", "stop"),
        ({"stop": ["京 🚀", "never"]}, "one 東", "stop"),
        ({"stop": "two", "include_stop": True}, "one 東京 🚀 two", "stop"),
        ({"stop": "ENDING"}, "one 東京 🚀 two. END", "stop"),
        ({"stop": "o", "min_tokens": 5}, "one 東京 🚀 tw", "stop"),
        ({"stop_token_ids": TOKENIZER.encode(".")}, "one 東京 🚀 two", "stop"),
        ({"stop_token_ids": TOKENIZER.encode("."), "include_stop": True}, "one 東京 🚀 two.", "stop"),
        ({"stop": "one more", "max_tokens": len(TOKENIZER.encode("one"))}, "one", "length"),
        ({"ignore_eos": True, "max_tokens": 60}, "one 東京 🚀 two. END", "length"),
    ],
)
def test_streamed_pieces_join_to_the_whole_answer_alone_and_in_a_batch(settings, text, reason):
    backend = ScriptedBackend(reciting("one 東京 🚀 two. END", after=1))
    with scripted_model(backend) as model:
        [whole] = model.generate([1], temperature=0, **settings)
        assert (whole.text, whole.finish_reason) == (text, reason)
        backend.hold()
        stream, pieces = model.stream([[1], [2]], temperature=0, **settings), [[], []]
        while not all(own and own[-1].finish_reason for own in pieces):
            backend.allow(1)
            for piece in (next(stream), next(stream)):
                pieces[piece.index].append(piece)
        backend.allow()
    for own in pieces:
        assert "".join(piece.text for piece in own) == text and len(own) > 1
        assert [token for piece in own for token in piece.token_ids] == whole.token_ids


def test_the_generation_config_adds_end_tokens():
    backend = ScriptedBackend(reciting("a.b", after=1))
    with scripted_model(backend, generation_config={"eos_token_id": TOKENIZER.encode(".")}) as model:
        [output] = model.generate([1], temperature=0)
    assert (output.text, output.token_ids, output.finish_reason) == ("a", TOKENIZER.encode("a."), "stop")
