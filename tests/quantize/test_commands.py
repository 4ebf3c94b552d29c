import importlib.util
import json
import logging

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import unmoor
from tests.quantize.models import HELD_OUT, TEXT
from tests.text.kinds import tokenizer_of
from unmoor.checkpoint import open_checkpoint
from unmoor.cli.main import run
from unmoor.errors import UnmoorError
from unmoor.quantize import run as steps
from unmoor.quantize.pipeline import quantize
from unmoor.quantize.samples import write_samples
from unmoor.quantize.settings import ALGORITHMS, Recipe

SMALL = ["--samples=4", "--sequence-length=32", "--threads=1"]


def transformers_logits(folder, ids):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_transformers_and_the_engine_agree_on_what_was_written(algorithm, source, text, tmp_path, capsys):
    out = tmp_path / "out"
    run(["quantize", source, str(out), f"--algorithm={algorithm}", f"--calibration={text}", *SMALL, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert 0 < report["model"]["kl_divergence"] < 0.05
    assert report["model"]["weight_bytes"] < report["original"]["weight_bytes"]
    assert algorithm != "int4" or report["model"]["bits_per_weight"] <= 4.75
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    with unmoor.load(out, dtype="float32", threads=1) as model:
        ours = model.logits(HELD_OUT)
    theirs, original = (transformers_logits(folder, HELD_OUT).numpy() for folder in (out, source))
    assert np.median(np.abs(ours - theirs)) < 0.1 * np.median(np.abs(original - theirs))


def test_by_default_the_model_writes_its_own_text_once(source, tmp_path, monkeypatch, capsys, caplog):
    command, written = ["quantize", source, str(tmp_path / "out"), *SMALL], []
    monkeypatch.setattr(steps, "write_samples", lambda *given: written.append(write_samples(*given)) or written[-1])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(steps, "write_quantized", lambda *_: 1 / 0)
        run(command)
    assert not (tmp_path / "out").exists()
    with caplog.at_level(logging.INFO):
        run(command)
    assert "Resuming" in caplog.text
    assert "KL divergence" in capsys.readouterr().out
    [(used, held_out)] = written
    assert [len(sample) for sample in used] == [32] * 4
    assert len(set(map(tuple, used + held_out))) == 6
    assert open_checkpoint(tmp_path / "out").provenance.items() >= {("calibration", "generated"), ("tokens", 128)}
    with unmoor.load(source, quantize="int8", threads=1) as model:
        assert write_samples(model, Recipe(samples=4, sequence_length=32)) == (used, held_out)


def test_steps_that_need_the_whole_model_are_left_out_where_it_does_not_fit(source, text, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "free_memory", lambda: 1000)
    with pytest.raises(UnmoorError, match="cannot write its own calibration text"):
        quantize(source, tmp_path / "out")
    report = quantize(source, tmp_path / "out", Recipe(calibration=text, samples=4, sequence_length=32, fast=True))
    assert report.model.output_tokens_per_second is None
    assert report.model.kl_divergence > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--calibration=empty.txt"], "holds no text"),
        (["--calibration=missing.txt"], "does not exist"),
        (["--algorithm=nvfp4"], "Choose from int4, fp8"),
        (["--algorithm=fp8", "--bits=5"], "Only int4"),
        (["--algorithm=none", "--calibration=empty.txt"], "cannot take calibration"),
        (["--bits=4"], "Raise --bits"),
        (["--group=48"], "multiple of 32"),
        (["--algorithm=int4_awq", "--format=trtllm", "--tensor-parallel=2"], "group"),
    ],
)
def test_mistakes_are_refused_before_the_long_work(flags, message, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(steps.Run, "complete")
    (tmp_path / "empty.txt").touch()
    with pytest.raises(UnmoorError, match=message):
        run(["quantize", source, "out", *flags])
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


def test_an_empty_calibration_is_refused_before_the_model_is_fetched(tmp_path):
    (tmp_path / "empty.txt").touch()
    with pytest.raises(UnmoorError, match="holds no text"):
        quantize(tmp_path / "no such model", tmp_path / "out", Recipe(calibration=tmp_path / "empty.txt"))


def test_the_record_names_no_folder_and_survives_a_change_of_layout(source, text, tmp_path, caplog):
    recipe = Recipe(algorithm="int4_awq", calibration=text, samples=4, sequence_length=32)
    quantize(source, tmp_path / "out", recipe, threads=1)
    assert "get groups of 32 or groups of 64" in caplog.text
    quantize(tmp_path / "out", tmp_path / "ranks", Recipe(algorithm=None), format="trtllm")
    wanted = {"source": "model", "calibration": "text.txt", "algorithm": "int4_awq"}
    for name in ("out", "ranks"):
        assert open_checkpoint(tmp_path / name).provenance.items() >= wanted.items()


def test_a_used_output_path_is_left_alone(source, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(UnmoorError, match="already holds something"):
        quantize(source, tmp_path)
    assert (tmp_path / "notes").read_text() == "mine"


def test_only_calibration_needs_torch(source, tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "torch" else find_spec(name, *rest)
    )
    with pytest.raises(UnmoorError, match=r"unmoor\[torch\]"):
        quantize(source, tmp_path / "out")
    run(["quantize", source, str(tmp_path / "out"), "--algorithm=none"])
    assert torch.equal(*(transformers_logits(folder, HELD_OUT) for folder in (source, tmp_path / "out")))


def test_evaluate_measures_what_transformers_does(source, text, tmp_path, capsys):
    out = tmp_path / "out"
    quantize(source, out, Recipe(calibration=text, samples=4, sequence_length=32))
    flags = [f"--against={source}", f"--text={text}", "--samples=1", "--sequence-length=64", "--dtype=float32"]
    run(["evaluate", str(out), *flags, "--threads=1", "--json"])
    report, ids = json.loads(capsys.readouterr().out), tokenizer_of("gpt2").encode(TEXT)[:64]
    want, got = (transformers_logits(folder, ids)[31:63].log_softmax(1) for folder in (source, out))
    assert report["tokens"] == 32
    assert report["model"]["kl_divergence"] == pytest.approx(float((want.exp() * (want - got)).sum(1).mean()), rel=0.01)
    assert report["model"]["top1_agreement"] == float((want.argmax(1) == got.argmax(1)).float().mean())
    for name, scores in (("original", want), ("model", got)):
        assert report[name]["perplexity"] == pytest.approx(float((-scores[range(32), ids[32:]].mean()).exp()), rel=1e-3)
        assert report[name]["output_tokens_per_second"] > 0
