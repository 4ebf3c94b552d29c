"""Each row of the family table against transformers, in both directions."""

from dataclasses import replace

import pytest
import torch
import transformers

from tests.checkpoint.judges import (
    assert_close,
    edit_json,
    load_strictly,
    our_logits,
    their_logits,
    tiny_model,
)
from tests.text.kinds import GPT2_FOLDER, tokenizer_of
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.huggingface.families import FAMILIES
from unmoor.checkpoint.huggingface.writing import convert
from unmoor.errors import CheckpointError

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
CASES = {
    "gpt2": {},
    "gpt2 unscaled": {"scale_attn_weights": False, "n_inner": 40, "tie_word_embeddings": False},
    "llama": {},
    "llama 3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, "tie_word_embeddings": True},
    "llama linear": {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "head_dim": 20},
    "llama dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "llama biased": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "mixtral": {"num_local_experts": 4, "sliding_window": 7},
    "qwen2": {},
    "qwen2 windows": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"head_dim": 16, "attention_bias": True},
    "nemotron": {"head_dim": 16},
    "gemma": {"head_dim": 16},
    "opt": {"ffn_dim": 56},
    "opt post-norm": {"ffn_dim": 56, "do_layer_norm_before": False, "enable_bias": False},
    "falcon": {},
    "falcon 40b": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon 11b": {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1},
    "falcon sequential": {"multi_query": False, "parallel_attn": False, "bias": True},
    "bert": {},
    "bert untied": {"tie_word_embeddings": False, "hidden_act": "relu"},
    "megatron-bert": {},
    "stablelm": {"use_qkv_bias": True, "partial_rotary_factor": 0.5},
    "phi3": {"partial_rotary_factor": 0.5},
    "arcee": {},
    "qwen2_moe": {**MOE, "shared_expert_intermediate_size": 0},
    "qwen3_moe": {**MOE, "norm_topk_prob": True},
    "xlm-roberta-xl": {"hidden_act": "gelu_new", "pad_token_id": 1},
}


def test_every_family_has_a_case():
    assert {case.split()[0] for case in CASES} == set(FAMILIES)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("case", CASES)
def test_a_family_opens_and_converts_to_what_transformers_computes(case, tmp_path):
    model = tiny_model(case.split()[0], **CASES[case])
    model.save_pretrained(tmp_path / "saved")
    expected = their_logits(model)
    assert_close(our_logits(tmp_path / "saved"), expected)

    transformers.Qwen2Tokenizer.from_pretrained(GPT2_FOLDER).save_pretrained(tmp_path / "tokenizer")
    checkpoint = open_checkpoint(tmp_path / "saved", tokenizer=tmp_path / "tokenizer")
    match = convert(checkpoint, tmp_path / "converted")
    assert (match.family.model_type, match.changes) == (case.split()[0], [])
    assert_close(their_logits(load_strictly(tmp_path / "converted")), expected)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_absent_keys_mean_what_they_mean_to_transformers(model_type):
    family, theirs = FAMILIES[model_type], transformers.AutoConfig.for_model(model_type).to_dict()
    theirs |= {key: value for key, value in family.only.items() if key in theirs and value is not None}
    essential = [family.keys[size] for size in ("vocab_size", "hidden_size", "layers", "heads", "ffn_size")]
    essential += ["num_local_experts", "num_experts", *family.only]
    assert family.read({key: theirs[key] for key in essential if key in theirs}) == family.read(theirs)


@pytest.mark.parametrize(
    ("model_type", "spelling"),
    [
        ("llama", {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}, "pretraining_tp": 2}),
        ("nemotron", {"rope_theta": 300, "partial_rotary_factor": 1.0, "rope_scaling": None}),
        ("gemma", {"hidden_act": "gelu", "hidden_activation": None}),
        ("qwen2", {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 0}),
        ("qwen2", {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}),
    ],
)
def test_configs_of_transformers_4(model_type, spelling, tmp_path):
    tiny_model(model_type, head_dim=12).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", drop=("rope_parameters", "layer_types"), **spelling)
    assert_close(our_logits(tmp_path), their_logits(load_strictly(tmp_path)))


@pytest.mark.parametrize(
    ("model_type", "setting", "named"),
    [
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, 'rope_type to "yarn"'),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "longrope"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"hidden_act": "mish"}, "hidden_act"),
        ("llama", {"model_type": "mamba"}, "architecture 'mamba'"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"num_hidden_layers": 1}, "model.layers.1"),
        ("llama", {"num_hidden_layers": 3}, "lack model.layers.2"),
        ("llama", {"hidden_size": "48"}, "hidden_size"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("llama", {"intermediate_size": 57}, "has shape"),
        ("mixtral", {"num_local_experts": 10**9}, "experts"),
        ("falcon", {"alibi": True}, "alibi"),
        ("opt", {"word_embed_proj_dim": 24}, "word_embed_proj_dim"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gemma", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(model_type, setting, named, tmp_path):
    tiny_model(model_type).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **setting)
    with pytest.raises(CheckpointError, match=named):
        open_checkpoint(tmp_path)


def test_a_stored_head_that_differs_from_the_table_is_used(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_close(our_logits(tmp_path), their_logits(load_strictly(tmp_path)))


def test_a_classifier_is_not_dropped_silently(tmp_path):
    tiny_model("bert", transformers.AutoModelForSequenceClassification).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="classifier"):
        open_checkpoint(tmp_path)


def test_a_model_without_a_head_stays_without_one(tmp_path):
    model = tiny_model("bert", transformers.AutoModel)
    model.save_pretrained(tmp_path / "saved")
    checkpoint = replace(open_checkpoint(tmp_path / "saved"), load_tokenizer=lambda: tokenizer_of("gpt2"))
    assert checkpoint.spec.head == "none"
    convert(checkpoint, tmp_path / "converted")
    converted, ids = transformers.AutoModel.from_pretrained(tmp_path / "converted"), torch.tensor([[5, 6, 7]])
    assert converted.config.architectures == ["BertModel"]
    torch.testing.assert_close(converted(ids).pooler_output, model(ids).pooler_output)
