"""NeMo's `llm.ptq` and `nemo llm ptq`."""

import json

import pytest

import unmoor
from tests.fixtures import checkpoint_path
from unmoor.checkpoint import open_checkpoint
from unmoor.cli.main import run
from unmoor.nemo import ExportConfig, QuantizationConfig, llm
from unmoor.quantize import pipeline

LLAMA, NEMOTRON = checkpoint_path("nemo2-llama3"), checkpoint_path("nemo2-nemotron-tp2-optim")
BRIEF = ["quantization_config.calibration_dataset_size=4", "quantization_config.calibration_seq_len=16"]


@pytest.fixture
def asked(monkeypatch):
    """What `ptq` asks of `quantize`."""
    calls = {}
    monkeypatch.setattr(pipeline, "quantize", lambda _, out, recipe, **rest: calls.update(vars(recipe) | rest))
    return calls


@pytest.mark.parametrize(
    ("ranks", "more", "algorithm"), [(2, [], "FP8"), (1, ["quantization_config.algorithm=int4_awq"], "W4A16_AWQ")]
)
def test_nemos_commands(ranks, more, algorithm, tmp_path, capsys, caplog):
    out = tmp_path / "model.qnemo"
    command = [f"nemo_checkpoint={LLAMA}", "calib_tp=8", f"export_config.inference_tensor_parallel={ranks}"]
    run(["llm", "ptq", *command, f"export_config.path={out}", *more, *BRIEF])
    quantization = json.loads((out / "config.json").read_text())["quantization"]
    assert (quantization["quant_algo"], quantization["kv_cache_quant_algo"]) == (algorithm, "FP8")
    assert sorted(path.name for path in out.glob("rank*")) == [f"rank{rank}.safetensors" for rank in range(ranks)]
    assert "KL divergence" in capsys.readouterr().out
    assert "not on 8 devices" in caplog.text
    with unmoor.load(out, threads=1) as model:
        assert len(model.generate(["Hello"], max_tokens=3, ignore_eos=True)[0].token_ids) == 3


def test_exports_without_quantizing_and_shows_a_sample(tmp_path, capsys):
    export = ExportConfig(tmp_path / "out", export_format="hf", dtype=16, generate_sample=True)
    out = llm.ptq(LLAMA, export, quantization_config=QuantizationConfig(algorithm=None))
    assert {tensor.dtype.name for tensor in open_checkpoint(out).weights.values()} == {"float16"}
    assert capsys.readouterr().out.startswith("Deep learning is")


def test_defaults_are_nemos(asked):
    llm.ptq(LLAMA, llm.ExportConfig("out"))
    wanted = {"algorithm": "fp8", "format": "trtllm", "dtype": "bfloat16", "samples": 512, "sequence_length": 128}
    assert asked.items() >= (wanted | {"kv_cache": True, "calibration": None}).items()


@pytest.mark.parametrize(
    ("source", "keys", "wanted"),
    [
        (LLAMA, "Q.algorithm=int8_sq Q.sq_alpha=0.8", {"kv_cache": False, "smoothing_alpha": 0.8, "input_floor": 0}),
        (LLAMA, "Q.algorithm=int8 Q.enable_kv_cache=true", {"kv_cache": True}),
        (LLAMA, "Q.algorithm=w4a8_awq Q.awq_block_size=64 Q.enable_kv_cache=False", {"group": 64, "kv_cache": False}),
        (LLAMA, "Q.algorithm=null E.dtype=16", {"algorithm": None, "kv_cache": False, "dtype": "float16"}),
        (LLAMA, "E.decoder_type=gptnext", {"kv_cache": False, "input_floor": 0.01}),
        (NEMOTRON, "", {"kv_cache": False, "input_floor": 0.01}),
        (LLAMA, "calibration_tp=2 calib_pp=2 E.inference_tp=2", {"most_devices": 4, "tensor_parallel": 2}),
        (LLAMA, "E.inference_pipeline_parallel=3", {"pipeline_parallel": 3}),
        (LLAMA, "E.export_format=hf Q.calibration_dataset=wikitext", {"format": "modelopt", "calibration": "wikitext"}),
    ],
)
def test_keys_have_nemos_meanings(source, keys, wanted, asked):
    run(["llm", "ptq", f"model_path={source}", "export_config.path=out", *spelled_out(keys)])
    assert asked.items() >= wanted.items()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("E.inference_tensor_paralel=2", "Did you mean export_config.inference_tensor_parallel"),
        ("E.inference_tp=2 E.inference_tensor_parallel=4", "same setting"),
        ("nemo_checkpoint=other", "same setting"),
        ("E.export_format=nemo", "does not write export_format=nemo"),
        ("E.decoder_type=lama", "Did you mean llama"),
        ("Q.algorithm=nvfp4", "int4_awq"),
        ("Q.kv_cache_qformat=nvfp4", "kv_cache_qformat"),
        ("calib_tp=0", "calibration_tp"),
        ("forward_loop=loop", "calibration_dataset"),
        ("Q.algorithm=int4_awq E.inference_tp=2", "splits a group"),
        ("Q.algorithm=int4", "zero points"),
    ],
)
def test_refuses_before_the_long_work(keys, message, tmp_path):
    with pytest.raises(unmoor.UnmoorError, match=message):
        run(["llm", "ptq", f"model_path={LLAMA}", f"export_config.path={tmp_path / 'out'}", *spelled_out(keys)])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("given", "missing"), [(f"model_path={LLAMA}", "path"), ("export_config.path=o", "model_path")]
)
def test_names_a_required_key(given, missing):
    with pytest.raises(unmoor.UnmoorError, match=f"{missing}=.* is required"):
        run(["llm", "ptq", given])


def spelled_out(keys):
    return keys.replace("Q.", "quantization_config.").replace("E.", "export_config.").split()
