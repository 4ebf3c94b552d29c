"""What people really point at: any part of a checkpoint, a broken one, or one with options that Unmoor lacks."""

import base64
import json
import shutil
from dataclasses import replace

import pytest
import torch
import yaml

from tests.checkpoint import megatron_writer as writer
from tests.checkpoint.megatron_writer import Layout
from tests.checkpoint.packing import unpack
from tests.fixtures import CHECKPOINTS, checkpoint_path
from tests.tiny import LLAMA, random_graph
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.containers import distributed
from unmoor.checkpoint.megatron import vocabulary
from unmoor.errors import CheckpointError
from unmoor.model.spec import Experts
from unmoor.text.loading import load_tokenizer

SMALL = replace(LLAMA, vocab_size=writer.VOCAB_SIZE)
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345678\n"


def contents(path, **options):
    checkpoint = open_checkpoint(path, **options)
    return checkpoint.spec, {name: tensor.read().tobytes() for name, tensor in checkpoint.weights.items()}


@pytest.fixture
def unpacked(tmp_path):
    return lambda name: unpack(name, tmp_path / "my modèle")


def edit_yaml(path, change):
    config = yaml.safe_load(path.read_text())
    change(config)
    path.write_text(yaml.safe_dump(config))


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("nemo1-llama-zarr-tp2", [".", "..", "model_weights", "model_config.yaml"]),
        ("nemo1-swiglu-tp2-pp2", [".", "tp_rank_01_pp_rank_001", "tp_rank_00_pp_rank_001/model_weights.ckpt"]),
        ("nemo1-gpt2b-style", ["model_weights.ckpt"]),
        ("nemo2-llama3", ["context", "weights", "context/model.yaml", "weights/__0_1.distcp", "weights/.."]),
        (
            "megatron-llama-tp2",
            ["iter_0000100", "iter_0000100/mp_rank_01", "iter_0000100/mp_rank_01/model_optim_rng.pt"],
        ),
        ("bridge-qwen2-style", ["iter_0000100", "iter_0000100/run_config.yaml", "latest_checkpointed_iteration.txt"]),
    ],
)
def test_any_part_of_a_checkpoint_opens_the_whole(name, parts, unpacked, monkeypatch):
    folder, whole = unpacked(name), contents(checkpoint_path(name))
    for part in parts:
        assert contents(folder / part) == whole, part
    monkeypatch.chdir(folder / parts[0] if (folder / parts[0]).is_dir() else folder)
    assert contents(".") == whole


def test_a_trainers_folder_opens_its_last_checkpoint(tmp_path):
    shutil.copytree(checkpoint_path("nemo2-mixtral"), tmp_path / "checkpoints/run--step=9")
    last = shutil.copytree(checkpoint_path("nemo2-llama3"), tmp_path / "checkpoints/run--step=19-last")
    (tmp_path / "logs").mkdir()
    assert contents(tmp_path) == contents(last)
    last.rename(tmp_path / "checkpoints/run--step=19")
    with pytest.raises(CheckpointError, match=r"several checkpoints.*run--step=19, run--step=9"):
        open_checkpoint(tmp_path)


def test_the_tracker_picks_the_iteration(unpacked):
    folder = unpacked("megatron-gpt-v3")
    (folder / "iter_0009000").mkdir()
    (folder / "latest_checkpointed_iteration.txt").write_bytes(b"\xef\xbb\xbf5000\r\n")
    assert contents(folder) == contents(checkpoint_path("megatron-gpt-v3"))
    (folder / "latest_checkpointed_iteration.txt").write_text("7")
    with pytest.raises(CheckpointError, match="iter_0000007, which is missing"):
        open_checkpoint(folder)


def test_a_345m_release_opens_zipped_or_as_a_lone_file(tmp_path):
    source = checkpoint_path("megatron-gpt-345m-style")
    paths = [
        shutil.make_archive(tmp_path / "flat", "zip", source),
        shutil.make_archive(tmp_path / "wrapped", "zip", source.parent, "model"),
        shutil.copy(source / "release/mp_rank_00/model_optim_rng.pt", tmp_path / "MegatronGPT.pt"),
    ]
    for path in paths:
        assert contents(path, heads=2) == contents(source, heads=2)
    for heads in (None, 3):
        with pytest.raises(CheckpointError, match="--heads"):
            open_checkpoint(source, heads=heads)


def test_opening_reads_no_chunk_and_a_tensor_reads_only_its_own(monkeypatch):
    loaded, load_torch = [], distributed.load_torch
    monkeypatch.setattr(distributed, "load_torch", lambda region, align: loaded.append(region) or load_torch(region))
    checkpoint = open_checkpoint(checkpoint_path("nemo2-nemotron-tp2-optim"))
    assert loaded == []
    checkpoint.weights["layers.1.down.weight"].read()
    assert len(loaded) == checkpoint.tensor_parallel == 2


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("nemo1-gpt2b-style", "."),
        ("nemo1-gpt-tp2-gz", "."),
        ("nemo2-llama3", "weights/__0_1.distcp"),
        ("nemo2-llama3", "weights/.metadata"),
        ("megatron-llama-tp2", "iter_0000100/mp_rank_01/model_optim_rng.pt"),
        ("megatron-gpt-345m-style", "release/mp_rank_00/model_optim_rng.pt"),
    ],
)
def test_a_truncated_file_or_lfs_pointer_is_named(name, part, unpacked, tmp_path):
    path = shutil.copy(checkpoint_path(name), tmp_path / "model.nemo") if part == "." else unpacked(name)
    whole = (file := path / part).read_bytes()
    for size in (0, 40, 512 * 3, len(whole) // 2, len(whole) * 9 // 10):
        file.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match=f"{file.name} is truncated"):
            open_checkpoint(path)
    file.write_text(LFS_POINTER)
    with pytest.raises(CheckpointError, match=f"{file.name} is a Git LFS pointer"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [
        ("nemo1-swiglu-tp2-pp2", "tp_rank_01_pp_rank_001", "missing the rank folder tp_rank_01_pp_rank_001"),
        ("nemo1-gpt-tp2-gz", "mp_rank_01", "missing the rank folder mp_rank_01"),
        ("nemo1-gpt-tp2-gz", "mp_rank_01/model_weights.ckpt", "mp_rank_01/model_weights.ckpt is missing"),
        ("megatron-llama-tp2", "iter_0000100/mp_rank_00", "missing the rank folder mp_rank_00"),
        ("megatron-llama-tp2", "iter_0000100/mp_rank_01", "missing the rank folder mp_rank_01"),
        ("nemo2-nemotron-tp2-optim", "weights/__1_0.distcp", "__1_0.distcp is missing"),
        ("nemo2-llama3", "weights", "weights/metadata.json is missing"),
        ("nemo2-llama3", "context", "no config"),
        ("nemo1-llama-zarr-tp2", "model_weights/model.output_layer.weight/1.0", "chunk file is missing"),
        ("nemo1-llama-zarr-tp2", "model_weights/model.output_layer.weight", "lacks.*head.weight"),
    ],
)
def test_a_missing_part_is_named(name, part, message, unpacked):
    folder = unpacked(name)
    shutil.rmtree(folder / part) if (folder / part).is_dir() else (folder / part).unlink()
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(folder)


EXPERTS = {
    "moe_router_score_function": "sigmoid",
    "moe_router_load_balancing_type": ["aux_loss", "sinkhorn"],
    "moe_shared_expert_intermediate_size": 8,
    "moe_layer_freq": [0, 1],
}
EVERYWHERE = {
    "apply_residual_connection_post_layernorm": True,
    "position_embedding_type": "alibi",
    "multi_latent_attention": True,
    "attn_logit_softcapping": 50.0,
    "window_size": [4, 4],
    "normalization": "other",
    "layernorm_epsilon": "${oc.env:EPSILON}",
    "num_layers": 3,
    "transformer_block_type": "post_ln",
}
NEMO1 = {
    "transformer_block_type": "normformer",
    "headscale": True,
    "normalize_attention_scores": False,
    "attention_type": "multiquery",
    "activation": "approx-gelu",
    "name": "megatron_gemma2",
    "mcore_customization_config": {"final_logit_softcapping": 30},
}
CLASSES = {"activation_func": {"_target_": "x.quick_gelu"}, "transformer_layer_spec": {"_target_": "x.custom_spec"}}


@pytest.mark.parametrize(
    ("save", "options"),
    [
        (writer.save_nemo1, NEMO1),
        (writer.save_nemo2, CLASSES),
        (writer.save_bridge, CLASSES | {"use_mup": True}),
        (writer.save_megatron, {"hybrid_override_pattern": "M*", "spec": ["x", "y"], "quick_geglu": True}),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(save, options, tmp_path):
    graph = random_graph(replace(SMALL, experts=Experts(2, 1, True)))
    for option, value in (EVERYWHERE | EXPERTS | options).items():
        path = save(tmp_path / option, graph, Layout("zarr", changes={option: value}))
        with pytest.raises(CheckpointError, match=f"(sets|gives) {option}"):
            open_checkpoint(path)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("nemo.collections.asr.models.ctc_bpe_models.EncDecCTCModelBPE", "speech model"),
        ("nemo.collections.nlp.models.language_modeling.megatron_t5_model.MegatronT5Model", "holds a MegatronT5Model"),
    ],
)
def test_another_kind_of_nemo_file_is_named(target, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(writer.save_nemo1(tmp_path / "x.nemo", random_graph(SMALL), Layout(changes={"target": target})))


def test_a_bridge_adapter_is_merged(tmp_path):
    base, adapter = checkpoint_path("nemo2-llama-lora"), CHECKPOINTS / "nemo2-llama-lora/adapter"
    folder = shutil.copytree(adapter / "weights", tmp_path / "iter_0000001")
    config = {
        "model": yaml.safe_load((adapter / "context/model.yaml").read_text())["config"],
        "peft": {"_target_": "megatron.bridge.peft.lora.LoRA", "dim": 4, "alpha": 8},
        "checkpoint": {"pretrained_checkpoint": str(base)},
    }
    (folder / "run_config.yaml").write_text(yaml.safe_dump(config))
    assert contents(tmp_path) == contents(adapter) != contents(base)
    edit_yaml(folder / "run_config.yaml", lambda config: config["peft"].update(_target_="megatron.bridge.peft.DoRA"))
    with pytest.raises(CheckpointError, match="DoRA"):
        open_checkpoint(base, adapter=tmp_path)


def test_an_unknown_config_class_is_refused(unpacked):
    folder = unpacked("nemo2-llama3")
    edit_yaml(folder / "context/model.yaml", lambda m: m["config"].update(_target_="nemo.llm.Gemma2Config2B"))
    with pytest.raises(CheckpointError, match="Gemma2Config2B"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("changes", "activation"),
    [
        ({"_target_": "nemo.collections.llm.MistralNeMo2407Config12B"}, "gelu"),
        ({"moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"]}, "gelu"),
        ({"activation_func": "gelu_pytorch_tanh"}, "gelu_tanh"),
        ({"use_te_activation_func": True}, "gelu_tanh"),
    ],
)
def test_other_releases_spellings(changes, activation, tmp_path):
    spec = replace(SMALL, activation="gelu", experts=Experts(2, 1, True))
    opened = open_checkpoint(writer.save_nemo2(tmp_path, random_graph(spec), Layout("zarr", changes=changes))).spec
    assert opened == replace(spec, family=opened.family, activation=activation)


def test_scores_that_are_not_normalized_get_a_scale_of_one(unpacked):
    folder = unpacked("nemo1-gpt2b-style")
    changes = {"normalize_attention_scores": False, "apply_query_key_layer_scaling": False}
    edit_yaml(folder / "model_config.yaml", lambda config: config.update(changes))
    assert open_checkpoint(folder).spec.attention_scale == 1


def test_a_tensor_is_neither_dropped_nor_done_without(unpacked):
    folder = unpacked("nemo1-bert")
    state, at = torch.load(folder / "model_weights.ckpt", "cpu"), "model.language_model.encoder.layers.1"
    torch.save(state | {f"{at}.mlp.mystery.weight": torch.ones(2)}, folder / "model_weights.ckpt")
    with pytest.raises(CheckpointError, match=r"mlp\.mystery\.weight"):
        open_checkpoint(folder)
    del state[f"{at}.mlp.dense_4h_to_h.bias"]
    torch.save(state, folder / "model_weights.ckpt")
    with pytest.raises(CheckpointError, match=r"lacks layers\.1\.down\.bias"):
        open_checkpoint(folder)


def test_a_task_model_opens_as_its_encoder(unpacked):
    folder = unpacked("nemo1-bert")
    state = {
        f"bert_model.{k}": v for k, v in torch.load(folder / "model_weights.ckpt", "cpu").items() if "_head" not in k
    }
    torch.save(state | {"classifier.mlp.layer0.weight": torch.ones(3, 64)}, folder / "model_weights.ckpt")
    changes = {"target": "nemo.collections.nlp.models.TokenClassificationModel", "language_model": {}}
    edit_yaml(folder / "model_config.yaml", lambda config: config.update(changes))
    (spec, weights), (base_spec, base_weights) = contents(folder), contents(checkpoint_path("nemo1-bert"))
    assert spec == replace(base_spec, head="none")
    assert weights.items() < base_weights.items()
    assert "classifier.mlp.layer0.weight" in open_checkpoint(folder).extra_weights


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("nemo1-llama31-torchdist", "example-org/tiny-llama.*--tokenizer"),
        ("megatron-gpt-v3", "gpt2-vocab.json.*--tokenizer"),
    ],
)
def test_a_checkpoint_without_a_tokenizer_opens_and_names_the_flag(name, remedy):
    checkpoint = open_checkpoint(checkpoint_path(name), fetch_tokenizer=False)
    assert (checkpoint.tokenizer_description, checkpoint.spec.vocab_size) == (None, 512)
    with pytest.raises(CheckpointError, match=remedy):
        checkpoint.load_tokenizer()


def with_tokenizer(tmp_path, tokenizer, vocab_size=writer.VOCAB_SIZE):
    graph = random_graph(replace(SMALL, vocab_size=vocab_size))
    return writer.save_nemo1(tmp_path / "model", graph, Layout(changes={"tokenizer": tokenizer}), archive=None)


def test_a_recorded_path_is_not_followed_out_of_the_checkpoint(tmp_path):
    folder = with_tokenizer(tmp_path, {"library": "sentencepiece", "model": str(writer.SENTENCEPIECE)})
    assert open_checkpoint(folder).tokenizer_description is None


def test_legacy_special_tokens_extend_the_vocabulary(tmp_path):
    tokenizer = {"library": "sentencepiece", "model": f"nemo:{'0' * 32}_tokenizer.model"}
    checkpoint = open_checkpoint(with_tokenizer(tmp_path, tokenizer | {"special_tokens": {"eos_token": "<end>"}}))
    assert checkpoint.spec.vocab_size == 401
    assert checkpoint.load_tokenizer().encode("a<end>")[-1] == checkpoint.load_tokenizer().eos_id == 400


def test_the_configs_end_token_holds_for_a_supplied_tokenizer_too(tmp_path):
    config = {"library": "sentencepiece", "model": "/cluster/gone.model", "special_tokens": {"eos_token": "<s>"}}
    tokenizer = open_checkpoint(with_tokenizer(tmp_path, config), writer.SENTENCEPIECE).load_tokenizer()
    assert tokenizer.eos_id == tokenizer.token_id("<s>") != load_tokenizer(writer.SENTENCEPIECE).eos_id


def test_tiktoken_ids_follow_the_reserved_ones(tmp_path):
    folder = with_tokenizer(tmp_path, {"library": "tiktoken", "vocab_file": "nemo:v.json"}, 1256)
    ranks = [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    (folder / "v.json").write_text(json.dumps(ranks))
    assert open_checkpoint(folder).load_tokenizer().encode("Hi") == [1000 + byte for byte in b"Hi"]


def test_a_stock_vocabulary_is_fetched_only_when_it_is_needed(tmp_path, monkeypatch):
    fetched, stand_in = [], load_tokenizer(CHECKPOINTS / "megatron-gpt-v3/tokenizer")
    monkeypatch.setattr(vocabulary, "open_tokenizer", lambda source: fetched.append(source) or stand_in)
    checkpoint = open_checkpoint(with_tokenizer(tmp_path, {"library": "megatron", "type": "GPT2BPETokenizer"}, 50304))
    assert (checkpoint.spec.vocab_size, fetched) == (50257, [])
    checkpoint.load_tokenizer()
    assert fetched == ["megatron-gpt-345m"]


def test_a_tokenizer_larger_than_the_table_is_refused():
    with pytest.raises(CheckpointError, match=r"470 tokens.*only 384"):
        open_checkpoint(checkpoint_path("nemo2-nemotron-tp2-optim"), CHECKPOINTS / "megatron-llama-torchdist/tokenizer")
