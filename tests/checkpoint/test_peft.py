"""LoRA adapters against PEFT's own forward pass."""

import peft
import pytest

from tests.checkpoint.judges import assert_close, edit_json, our_logits, randomize, their_logits, tiny_model
from unmoor.checkpoint import open_checkpoint
from unmoor.errors import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def adapt(folder, model_type, safe_serialization=True, **settings):
    base = tiny_model(model_type, tie_word_embeddings=True)
    base.save_pretrained(folder / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    randomize(parameter for parameter in model.parameters() if parameter.requires_grad)
    model.save_pretrained(folder / "adapter", safe_serialization=safe_serialization)
    return model


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"use_rslora": True, "safe_serialization": False}),
        ("llama", {"rank_pattern": {"1.self_attn.q_proj": 2}, "alpha_pattern": {r"0\..*": 9, "v_proj": 1}}),
        ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"target_modules": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
        ("falcon", {}),
        ("bert", {}),
    ],
)
def test_an_adapter_is_merged(model_type, settings, tmp_path):
    model = adapt(tmp_path, model_type, **settings)
    assert_close(our_logits(tmp_path / "base", adapter=tmp_path / "adapter"), their_logits(model))


@pytest.mark.parametrize(
    "setting", [{"use_dora": True}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"rank_pattern": {"(": 1}}]
)
def test_other_adapters_are_refused_by_name(setting, tmp_path):
    adapt(tmp_path, "llama")
    edit_json(tmp_path / "adapter/adapter_config.json", **setting)
    with pytest.raises(CheckpointError, match=next(iter(setting))):
        open_checkpoint(tmp_path / "base", adapter=tmp_path / "adapter")


@pytest.mark.timeout(20, func_only=True)
@pytest.mark.parametrize("key", ["rank_pattern", "alpha_pattern"])
def test_a_pattern_that_takes_too_long_is_refused(key, tmp_path, monkeypatch):
    monkeypatch.setattr("unmoor.checkpoint.huggingface.patterns.MOST_SECONDS", 0.1)
    adapt(tmp_path, "llama")
    edit_json(tmp_path / "adapter/adapter_config.json", **{key: {"(.*)*!": 4}})
    with pytest.raises(CheckpointError, match=f"{key}.*take over 0.1 s"):
        open_checkpoint(tmp_path / "base", adapter=tmp_path / "adapter")


def test_a_rank_that_the_matrices_do_not_have_is_refused(tmp_path):
    adapt(tmp_path, "llama")
    edit_json(tmp_path / "adapter/adapter_config.json", r=8)
    with pytest.raises(CheckpointError, match="the rank 8"):
        open_checkpoint(tmp_path / "base", adapter=tmp_path / "adapter")


def test_an_adapter_needs_its_own_base(tmp_path):
    adapt(tmp_path, "llama")
    tiny_model("llama", hidden_size=32).save_pretrained(tmp_path / "other")
    with pytest.raises(CheckpointError, match="another model"):
        open_checkpoint(tmp_path / "other", adapter=tmp_path / "adapter")
    with pytest.raises(CheckpointError, match="--adapter"):
        open_checkpoint(tmp_path / "adapter")
