"""Tiny random models made by transformers, and the logits that it and Unmoor give for a folder."""

import json

import numpy as np
import torch
import transformers

import unmoor
from tests.fixtures import CHECKPOINTS

IDS = np.random.default_rng(0).integers(3, 90, 21).tolist()
SIZES = {
    "vocab_size": 97,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 56,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
ENCODERS = ("bert", "megatron-bert", "xlm-roberta-xl")


def auto_class(model_type):
    return transformers.AutoModelForMaskedLM if model_type in ENCODERS else transformers.AutoModelForCausalLM


def randomize(parameters):
    """Fresh biases are zero and fresh norms are one, which would hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in parameters:
            parameter.add_(torch.randn(parameter.shape, generator=generator) * 0.15)


def tiny_model(model_type, auto=None, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = (auto or auto_class(model_type)).from_config(config, attn_implementation="eager").eval()
    randomize(model.parameters())
    return model


def load_strictly(folder):
    """As a user would, but every tensor that the architecture has must come from the folder."""
    model_type = transformers.AutoConfig.from_pretrained(folder).model_type
    model, report = auto_class(model_type).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    assert not [key for key in report["unexpected_keys"] if "pooler" not in key and "seq_relationship" not in key]
    return model


def their_logits(model, ids=IDS, **inputs):
    with torch.no_grad():
        return model(torch.tensor([ids]), **{k: torch.tensor([v]) for k, v in inputs.items()}).logits[0].numpy()


def our_logits(source, ids=IDS, **options):
    tokenizer = CHECKPOINTS / "megatron-gpt-v3/tokenizer"
    with unmoor.load(source, tokenizer, dtype="float32", threads=1, cache_tokens=64, **options) as model:
        return model.logits(ids)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def edit_json(path, drop=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in drop}))
