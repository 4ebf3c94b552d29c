"""compressed-tensors, judged by transformers and by the package of that name."""

import json

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import unmoor
from tests.checkpoint.judges import IDS, load_strictly, our_logits, their_logits, tiny_model
from tests.checkpoint.quantized.rounding import (
    SCHEMES,
    TOKENIZER,
    assert_agree,
    assert_same_matrices,
    fixture,
    quantized,
    written,
)
from unmoor.checkpoint import open_checkpoint
from unmoor.errors import CheckpointError
from unmoor.model.quantization import Rounding, Scheme
from unmoor.model.weights import QuantizedTensor

DOWN = "model.layers.0.mlp.down_proj"


def mixed(name):
    if ".experts." in name:
        return Scheme("int4", 32)
    if name.endswith("attention_out.weight"):
        return None if name.startswith("layers.0") else Scheme("int8")
    return Scheme("int4", 32 if name.startswith("layers.0") else 16)


def agrees_with_transformers(checkpoint, out, **settings):
    assert_same_matrices(written(checkpoint, out, **settings), checkpoint)
    assert_agree(our_logits(out), their_logits(load_strictly(out)))


@pytest.mark.parametrize("algorithm", SCHEMES)
def test_each_scheme_loads_in_transformers(algorithm, tmp_path):
    agrees_with_transformers(quantized(fixture("nemo2-llama3"), SCHEMES[algorithm]), tmp_path / "out")


@pytest.mark.parametrize("name", ["nemo2-llama3", "nemo1-gpt-tp2-gz", "nemo2-nemotron-tp2-optim"])
def test_cache_scales_load_in_transformers(name, tmp_path):
    agrees_with_transformers(quantized(fixture(name), SCHEMES["int4_awq"], cached=True), tmp_path / "out")


@pytest.mark.parametrize(
    "name", ["nemo1-gpt-tp2-gz", "nemo1-gpt2b-style", "bridge-qwen2-style", "megatron-qwen3-runconfig"]
)
def test_mixed_schemes_with_zero_points_load_in_transformers(name, tmp_path):
    agrees_with_transformers(quantized(fixture(name), mixed, asymmetric=True), tmp_path / "out")


@pytest.mark.parametrize("scheme", [mixed, Scheme("int4", 32), Scheme("int8"), Scheme("fp8")])
def test_experts_load_in_transformers(scheme, tmp_path):
    # transformers expands experts in the type of their scales, which would round them to bfloat16.
    agrees_with_transformers(quantized(fixture("nemo2-mixtral"), scheme), tmp_path / "out", dtype="float32")


@pytest.mark.parametrize("algorithm", ["fp8", "fp8_dynamic", "int8_sq", "w4a8_awq"])
def test_experts_with_rounded_inputs_have_the_same_weights_in_transformers(algorithm, tmp_path):
    ours = written(quantized(fixture("nemo2-mixtral"), SCHEMES[algorithm]), tmp_path / "out", dtype="float32")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not report["missing_keys"]
    theirs = model.model.layers[1].mlp.experts.down_proj[2].detach()
    np.testing.assert_array_equal(theirs, ours.weights["layers.1.experts.2.down.weight"].read())


@pytest.mark.parametrize(
    ("model_type", "settings"), [("phi3", {}), ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2})]
)
def test_fused_matrices_load_in_transformers(model_type, settings, tmp_path):
    tiny_model(model_type, hidden_size=64, intermediate_size=96, **settings).save_pretrained(tmp_path / "source")
    source = open_checkpoint(tmp_path / "source", TOKENIZER)
    agrees_with_transformers(quantized(source, mixed, asymmetric=True), tmp_path / "out")


def saved_by_the_package(folder, preset, cached=False, **changes):
    """What llm-compressor does after calibration, with scales from the smallest and largest weights."""
    model = tiny_model("llama", hidden_size=128, intermediate_size=128)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"} if cached else None
    config = QuantizationConfig(config_groups={"group": scheme}, ignore=["lm_head"], kv_cache_scheme=cache)
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            rows, groups = (*module.weight_scale.shape, 1)[:2]
            blocks = module.weight.data.unflatten(1, (groups, -1)).unflatten(0, (rows, -1))
            scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
            module.weight_zero_point.data.copy_(zeros.view_as(module.weight_scale))
        for name, scale in {"input_scale": 0.03, "k_scale": 0.02, "v_scale": 0.05}.items():
            if hasattr(module, name):
                getattr(module, name).data.fill_(scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


@pytest.fixture
def w4a16(tmp_path):
    return saved_by_the_package(tmp_path / "w4a16", "W4A16", group_size=32)


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, path, value):
    holder = config = json.loads((folder / "config.json").read_text())
    *parents, key = f"quantization_config.{path}".replace("GROUP", "config_groups.group_0").split(".")
    for parent in parents:
        holder = holder[parent]
    holder[key] = value
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("W4A16", {"group_size": 32, "actorder": "weight"}),
        ("W4A16_ASYM", {"group_size": 32}),
        ("W4A16_ASYM", {"group_size": None, "strategy": "channel"}),
        ("W8A16", {"group_size": None, "strategy": "channel"}),
        ("FP8", {"cached": True}),
        ("FP8_DYNAMIC", {}),
    ],
)
def test_reads_what_the_package_writes(preset, changes, tmp_path):
    folder = saved_by_the_package(tmp_path, preset, **changes)
    assert isinstance(open_checkpoint(folder).weights["layers.1.down.weight"], QuantizedTensor)
    assert_agree(our_logits(folder), their_logits(load_strictly(folder)))


def test_int8_with_zero_points_runs_without_options(tmp_path):
    folder = saved_by_the_package(tmp_path, "W8A16", group_size=None, strategy="channel", symmetric=False)
    assert open_checkpoint(folder).weights["layers.1.down.weight"].read_stored().zeros.any()
    ids = list(range(20))
    with unmoor.load(folder, TOKENIZER, cache_tokens=64) as model:
        np.testing.assert_allclose(model.logits(ids), our_logits(folder, ids), atol=our_logits(folder, ids).std() / 10)


@pytest.mark.parametrize(("preset", "changes"), [("W8A8", {}), ("FP8_BLOCK", {"block_structure": [32, 128]})])
def test_reads_the_weights_where_the_package_rounds_inputs_otherwise(preset, changes, tmp_path):
    folder = saved_by_the_package(tmp_path, preset, **changes)
    model = load_strictly(folder)
    theirs = their_logits(model)
    ours = open_checkpoint(folder).weights["layers.0.down.weight"]
    np.testing.assert_array_equal(ours.read(), model.get_submodule(DOWN).weight.detach())
    assert np.abs(our_logits(folder) - theirs).mean() < theirs.std() / 8


def test_scattered_groups_are_expanded(w4a16, caplog):
    before = open_checkpoint(w4a16).weights["layers.0.down.weight"].read_stored()
    groups, codes, scales = np.random.default_rng(0).permutation(128) // 32, before.codes.copy(), before.scales.copy()
    edit_tensors(w4a16, lambda tensors: tensors.update({f"{DOWN}.weight_g_idx": torch.tensor(groups).int()}))
    after = open_checkpoint(w4a16).weights["layers.0.down.weight"]
    np.testing.assert_array_equal(after.read(), codes * scales[:, groups])
    assert "actorder=group" in caplog.text


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("quant_method", "awq", "quant_method 'awq'"),
        ("quantization_status", "frozen", "save_compressed"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparsity_config"),
        ("transform_config", {"config_groups": {"v": {"apply": [{"location": "input"}]}}}, "transform v"),
        ("kv_cache_scheme", {"num_bits": 8, "type": "int"}, "kv_cache_scheme"),
        ("GROUP.format", "nvfp4-pack-quantized", "nvfp4"),
        ("GROUP.targets", ["re:.*q_proj"], "targets"),
        ("GROUP.targets", ["re:("], "regular expression"),
        ("GROUP.weights.num_bits", 3, "num_bits 3"),
        ("GROUP.weights.group_size", 16, "weight_scale has shape"),
        ("GROUP.weights.group_size", 0, "group_size"),
        ("GROUP.weights.symmetric", False, "lack .*weight_zero_point"),
        ("GROUP.input_activations", {"symmetric": False}, "symmetric"),
        ("GROUP.input_activations", {"strategy": "tensor"}, "lack .*input_scale"),
        ("GROUP.output_activations", {"num_bits": 8}, "output_activations"),
    ],
)
def test_refuses_a_setting_by_name(path, value, message, w4a16):
    edit_config(w4a16, path, value)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(w4a16)


@pytest.mark.parametrize(
    ("preset", "key", "change", "message"),
    [
        ("W4A16", "weight_scale", lambda tensor: tensor * torch.inf, "not finite"),
        ("W4A16", "weight_scale", lambda tensor: tensor[1:], "has shape"),
        ("W4A16", "weight_packed", lambda tensor: tensor.long(), "int64"),
        ("W4A16", "weight_shape", lambda tensor: tensor * 2**30, "has shape"),
        ("FP8", "weight", lambda tensor: torch.full_like(tensor, torch.nan), "no fp8 number"),
        ("FP8", "input_scale", lambda tensor: tensor * 0, "positive"),
    ],
)
def test_refuses_a_damaged_tensor(preset, key, change, message, tmp_path):
    folder = saved_by_the_package(tmp_path, preset, **({"group_size": 32} if "W4" in preset else {}))
    edit_tensors(folder, lambda tensors: tensors.update({f"{DOWN}.{key}": change(tensors[f"{DOWN}.{key}"])}))
    with pytest.raises(CheckpointError, match=message):
        our_logits(folder, IDS)


def test_refuses_a_byte_that_is_no_int4(tmp_path):
    written(quantized(fixture("nemo2-llama3"), Scheme("int4", 32, inputs=Rounding("int8"))), tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors[f"{DOWN}.weight"][3, 5].fill_(8))
    with pytest.raises(CheckpointError, match="no int4 number"):
        our_logits(tmp_path)
