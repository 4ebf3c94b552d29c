"""Model Optimizer's Hugging Face layout and the TensorRT-LLM checkpoint."""

import json
import shutil
import tarfile
from dataclasses import replace

import numpy as np
import pytest

from tests.checkpoint.judges import IDS, edit_json, our_logits, tiny_model
from tests.checkpoint.quantized.rounding import (
    SCHEMES,
    TOKENIZER,
    assert_same_matrices,
    fixture,
    logits_of,
    quantized,
    written,
)
from tests.fixtures import CHECKPOINTS, checkpoint_path, expected
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.containers.region import Region
from unmoor.checkpoint.containers.safetensors import load_safetensors
from unmoor.checkpoint.quantized.trtllm.reading import open_trtllm
from unmoor.errors import CheckpointError
from unmoor.model.quantization import Scheme
from unmoor.text.loading import load_tokenizer

MADE_BY_MODELOPT = CHECKPOINTS.parent / "checkpoint/quantized/made_by_modelopt"
DECODERS = sorted(
    path.name for path in CHECKPOINTS.iterdir() if path.is_dir() and "bert" not in path.name and "345m" not in path.name
)
LAYOUTS = [("modelopt", 1, 1), ("trtllm", 1, 1), ("trtllm", 2, 2)]


def tensors_in(path):
    return load_safetensors(Region.of(path))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("algorithm", SCHEMES)
def test_each_algorithm_reads_back(algorithm, layout, tmp_path):
    smoothed = () if SCHEMES[algorithm].element == "fp8" else ("q", "k", "v", "down")
    source = quantized(fixture("bridge-qwen2-style"), SCHEMES[algorithm], cached=True, smoothed=smoothed)
    read_back = written(source, tmp_path / "out", *layout)
    assert_same_matrices(read_back, source)
    np.testing.assert_array_equal(logits_of(read_back, IDS), logits_of(source, IDS))
    assert read_back.load_tokenizer().encode("東京 is far") == source.load_tokenizer().encode("東京 is far")


@pytest.mark.parametrize("name", DECODERS)
def test_unquantized_ranks_give_nvidias_logits(name, tmp_path):
    """Four ranks repeat the key-value heads of most of these models, and pad most of their vocabularies."""
    source, case = fixture(name), expected(name)["cases"][0]
    read_back = written(source, tmp_path / "out", "trtllm", 4, source.spec.layers, "float32")
    assert len(list(tmp_path.glob("out/rank*.safetensors"))) == 4 * source.spec.layers
    wanted = np.load(CHECKPOINTS / name / case["logits"])
    np.testing.assert_allclose(logits_of(read_back, case["token_ids"]), wanted, atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("algorithm", ["fp8", "w4a8_awq"])
@pytest.mark.parametrize("name", ["nemo2-mixtral", "nemo1-gpt-tp2-gz", "nemo1-gpt2b-style"])
def test_other_families_read_back(name, algorithm, layout, tmp_path):
    source = quantized(fixture(name), SCHEMES[algorithm])
    assert_same_matrices(written(source, tmp_path / "out", *layout), source)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma", {"head_dim": 12}),
        ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "head_dim": 12}),
        ("mistral", {"sliding_window": 5}),
        ("opt", {"ffn_dim": 56, "word_embed_proj_dim": 48, "activation_function": "gelu"}),
        ("gpt2", {"scale_attn_weights": False}),
    ],
)
def test_ranks_keep_what_is_particular_to_a_family(model_type, settings, tmp_path):
    tiny_model(model_type, **settings).save_pretrained(tmp_path / "source")
    source = open_checkpoint(tmp_path / "source", TOKENIZER)
    np.testing.assert_allclose(
        logits_of(written(source, tmp_path / "out", "trtllm", 2), IDS), logits_of(source, IDS), atol=1e-5
    )


def test_unlike_groups_become_the_smallest(tmp_path):
    source = quantized(fixture("nemo2-llama3"), lambda name: Scheme("int4", 32 if "down" in name else 64))
    read_back = written(source, tmp_path / "out", "trtllm")
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization"]["group_size"] == 32
    np.testing.assert_array_equal(logits_of(read_back, IDS), logits_of(source, IDS))


def test_an_experts_rows_are_up_then_gate_on_each_rank(tmp_path):
    source = fixture("nemo2-mixtral")
    written(source, tmp_path / "out", "trtllm", 2)
    stored = tensors_in(tmp_path / "out/rank1.safetensors")
    halves = [source.weights[f"layers.1.experts.3.{role}.weight"].read()[32:] for role in ("up", "gate")]
    np.testing.assert_array_equal(stored["transformer.layers.1.mlp.fc.weight"].read()[3], np.concatenate(halves))
    assert stored["transformer.layers.1.mlp.router.weight"].dtype == np.float32


@pytest.mark.parametrize("name", sorted(path.name for path in MADE_BY_MODELOPT.iterdir() if path.is_dir()))
def test_reads_and_rewrites_model_optimizers_own_files(name, tmp_path):
    folder, layout = MADE_BY_MODELOPT / name, name.partition("-")[0]
    wanted = np.load(folder / "logits.npy")
    assert np.abs(our_logits(folder, IDS[:8]) - wanted).mean() < wanted.std() / 10

    # open_checkpoint would expand the layers whose smoothing differs.
    theirs = (
        open_trtllm(folder, load_tokenizer(TOKENIZER)) if layout == "trtllm" else open_checkpoint(folder, TOKENIZER)
    )
    written(theirs, tmp_path, layout, theirs.tensor_parallel)
    for file in folder.glob("*.safetensors"):
        ours = tensors_in(tmp_path / file.name)
        assert ours.keys() == tensors_in(file).keys()
        for key, tensor in tensors_in(file).items():
            assert (ours[key].shape, ours[key].dtype) == (tensor.shape, tensor.dtype), key
            if key.endswith("_2"):  # ours leaves room for the code -8, and theirs for 7
                np.testing.assert_allclose(ours[key].read(), tensor.read(), rtol=0.3)
            else:
                assert ours[key].read().tobytes() == tensor.read().tobytes(), key
    described = "config.json" if layout == "trtllm" else "hf_quant_config.json"
    ours, wanted = (json.loads((each / described).read_text())["quantization"] for each in (tmp_path, folder))
    assert ours | {"exclude_modules": None} == wanted | {"exclude_modules": None}


@pytest.fixture
def ranks(tmp_path):
    written(quantized(fixture("nemo2-llama-lora"), SCHEMES["int4_awq"]), tmp_path / "ranks", "trtllm", 2)
    return tmp_path / "ranks"


def test_opens_an_archive_with_nemos_tokenizer_and_padding(tmp_path):
    source = fixture("nemo2-llama-lora")
    padded = {
        name: replace(tensor, shape=(512, 64), read=lambda tensor=tensor: np.resize(tensor.read(), (512, 64)))
        for name, tensor in source.weights.items()
        if name in ("tokens.weight", "head.weight")
    }
    folder = tmp_path / "ranks"
    written(
        replace(source, spec=replace(source.spec, vocab_size=512), weights=source.weights | padded), folder, "trtllm"
    )
    (folder / "tokenizer.json").unlink()
    shutil.copytree(checkpoint_path("nemo2-llama-lora") / "context", folder / "nemo_context")
    with tarfile.open(tmp_path / "model.qnemo", "w") as archive:
        archive.add(folder, ".")
    opened, case = open_checkpoint(tmp_path / "model.qnemo"), expected("nemo2-llama-lora")["cases"][0]
    assert opened.load_tokenizer().encode(case["text"]) == case["token_ids"]
    np.testing.assert_array_equal(logits_of(opened, IDS), logits_of(source, IDS))


@pytest.mark.parametrize("missing", ["rank0.safetensors", "rank1.safetensors", "config.json"])
def test_names_a_missing_file(missing, ranks):
    (ranks / missing).unlink()
    with pytest.raises(CheckpointError, match=f"{missing} is missing"):
        open_checkpoint(ranks)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "MambaForCausalLM"}, "MambaForCausalLM"),
        ({"position_embedding_type": "alibi"}, "alibi"),
        ({"residual_multiplier": 0.5}, "residual_multiplier"),
        ({"quantization": {"quant_algo": "NVFP4"}}, "NVFP4"),
        ({"quantization": {"quant_algo": "W4A16_AWQ", "kv_cache_quant_algo": "INT8"}}, "INT8"),
        ({"quantization": {"quant_algo": "W4A16_AWQ", "group_size": 32}}, "scaling_factor has shape"),
        ({"quantization": {}}, "has shape"),
        ({"mapping": {"tp_size": 1}}, "implies"),
        ({"num_hidden_layers": 1}, "no part of the model"),
        ({"moe": {"num_experts": 2**30, "top_k": 2}}, "experts"),
    ],
)
def test_refuses_a_config_by_name(changes, message, ranks):
    edit_json(ranks / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(ranks)
