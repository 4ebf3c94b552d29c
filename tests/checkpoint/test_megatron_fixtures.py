"""Checkpoints that NVIDIA's own code saved, against the results that NVIDIA's own code gave."""

import numpy as np
import pytest

import unmoor
from tests.fixtures import CHECKPOINTS, checkpoint_path, expected
from unmoor.checkpoint import open_checkpoint

NAMES = sorted(path.parent.name for path in CHECKPOINTS.glob("*/expected.json"))
LORA = "nemo2-llama-lora"


def supplied(name):
    """What a user would have to add."""
    facts = expected(name)
    tokenizer = facts.get("external_tokenizer")
    return {
        "tokenizer": tokenizer and CHECKPOINTS / name / tokenizer,
        "heads": facts.get("not_in_checkpoint", {}).get("num_attention_heads"),
    }


def assert_close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, atol=1e-4, rtol=0)


def assert_matches(model, name, cases):
    for case in cases:
        ids, logits = case["token_ids"], np.load(CHECKPOINTS / name / case["logits"])
        assert_close(model.logits(ids, case.get("token_type_ids")), logits)
        if model.spec.causal:
            (output,) = model.generate([case["text"]], max_tokens=16, temperature=0, ignore_eos=True)
            assert list(output.token_ids) == case["greedy_ids"]


@pytest.mark.parametrize("name", NAMES)
def test_logits_and_greedy_ids(name):
    with unmoor.load(checkpoint_path(name), dtype="float32", threads=1, **supplied(name)) as model:
        assert_matches(model, name, expected(name)["cases"])


@pytest.mark.parametrize(("source", "adapter"), [("model", CHECKPOINTS / LORA / "adapter"), ("adapter", None)])
def test_an_adapter_is_merged(source, adapter):
    with unmoor.load(CHECKPOINTS / LORA / source, adapter=adapter, dtype="float32", threads=1) as model:
        assert_matches(model, LORA, expected(LORA)["adapter_cases"])


def test_merged_weights_keep_their_stored_type_unless_a_dtype_is_asked_for():
    with unmoor.load(CHECKPOINTS / LORA / "adapter", threads=1) as model:
        case = expected(LORA)["adapter_cases"][0]
        logits = np.load(CHECKPOINTS / LORA / case["logits"])
        assert 1e-4 < np.abs(model.logits(case["token_ids"]) - logits).max() < 0.05 * np.abs(logits).max()
    weights = open_checkpoint(CHECKPOINTS / LORA / "adapter", exact_merge=False).weights.values()
    assert {dtype.name for tensor in weights for dtype in (tensor.dtype, tensor.read().dtype)} == {"bfloat16"}


@pytest.mark.parametrize("name", NAMES)
def test_tokenizer_and_stored_type(name):
    facts, checkpoint = expected(name), open_checkpoint(checkpoint_path(name), **supplied(name))
    tokenizer = checkpoint.load_tokenizer()
    assert checkpoint.weights["tokens.weight"].dtype.name == facts["stored_dtype"]
    assert (checkpoint.spec.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (
        facts["vocab_size"],
        facts["bos_id"],
        facts["eos_id"],
    )
    for case in facts["tokenizer_cases"]:
        assert tokenizer.encode(case["text"], add_special_tokens=checkpoint.spec.causal) == case["token_ids"]
    for case in facts["cases"]:
        if case.get("text_pair"):
            assert tokenizer.encode_pair(case["text"], case["text_pair"]) == (case["token_ids"], case["token_type_ids"])
        else:
            assert tokenizer.encode(case["text"]) == case["token_ids"]


@pytest.mark.parametrize("name", ["nemo1-bert", "megatron-bert-345m-style"])
def test_berts_pooler_and_binary_head_are_kept(name):
    extra = open_checkpoint(checkpoint_path(name), **supplied(name)).extra_weights
    for case in expected(name)["cases"]:
        first_token = np.load(CHECKPOINTS / name / case["hidden"])[0]
        pooled = np.tanh(extra["pooler.weight"].read() @ first_token + extra["pooler.bias"].read())
        assert_close(
            extra["binary_head.weight"].read() @ pooled + extra["binary_head.bias"].read(), case["binary_logits"]
        )
