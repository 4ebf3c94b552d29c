"""Published weights from the hub, against transformers."""

import numpy as np
import pytest
import torch
import transformers

import unmoor
from tests.checkpoint.judges import their_logits
from tests.fixtures import GPT2, SMOL
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.record import Pooling


def theirs(source, auto):
    name = source.removeprefix("hf:")
    return auto.from_pretrained(name, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("source", [SMOL, GPT2])
def test_greedy_tokens(source):
    prompt = "The three primary colours are"
    with unmoor.load(source, dtype="float32", threads=1) as model:
        [result] = model.generate([prompt], max_tokens=16, temperature=0)
    judge, tokenizer = theirs(source, transformers.AutoModelForCausalLM)
    inputs = tokenizer(prompt, return_tensors="pt")
    expected = judge.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs.input_ids.shape[1] :]
    assert list(result.token_ids) == expected.tolist()


def test_bert_predicts_masked_tokens():
    source, text = "hf:google-bert/bert-base-uncased", "The Capital of France is [MASK]."
    with unmoor.load(source, dtype="float32", threads=1) as model:
        ids = model.tokenizer.encode(text)
        logits = model.logits(ids)
    judge, tokenizer = theirs(source, transformers.AutoModelForMaskedLM)
    assert ids == tokenizer.encode(text)
    assert tokenizer.decode(logits[ids.index(tokenizer.mask_token_id)].argmax()) == "paris"
    np.testing.assert_allclose(logits, their_logits(judge, ids), atol=2e-4, rtol=0)


def test_a_sentence_model_brings_its_pooling():
    checkpoint = open_checkpoint("hf:sentence-transformers/all-MiniLM-L6-v2")
    assert (checkpoint.spec.head, checkpoint.pooling) == ("none", Pooling("mean", normalize=True, max_tokens=256))
