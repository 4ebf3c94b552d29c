import json
from dataclasses import replace

import pytest

from tests.checkpoint.judges import tiny_model
from tests.fixtures import checkpoint_path, expected
from unmoor.backends.cpu.budget import _weight_bytes
from unmoor.backends.cpu.target import Target
from unmoor.backends.protocol import BackendOptions
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.summary import describe
from unmoor.cli.main import run
from unmoor.model.graph import build_graph


def inspect(source, capsys):
    assert run(["inspect", str(source), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_size_is_what_transformers_counts(tmp_path, capsys):
    model = tiny_model("llama", tie_word_embeddings=True).bfloat16()
    model.save_pretrained(tmp_path)
    summary = inspect(tmp_path, capsys)
    assert (summary["parameters"], summary["dtype"], summary["tokenizer"]) == (model.num_parameters(), "bfloat16", None)
    assert summary["memory_bytes"]["weights"]["stored"] == model.get_memory_footprint(return_buffers=False)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("tied", [True, False])
def test_the_estimate_is_near_what_the_cpu_holds(tied, quantize, tmp_path, capsys):
    sizes = {"vocab_size": 2000, "hidden_size": 256, "intermediate_size": 256}
    tiny_model("llama", tie_word_embeddings=tied, **sizes).save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    held = _weight_bytes(
        build_graph(checkpoint.spec, checkpoint.weights), BackendOptions(quantize=quantize), Target.detect()
    )
    assert inspect(tmp_path, capsys)["memory_bytes"]["weights"][quantize or "stored"] == pytest.approx(held, rel=0.02)


def test_the_layout_and_tokenizer_of_a_nemo_file(capsys):
    name = "nemo1-swiglu-tp2-pp2"
    summary = inspect(checkpoint_path(name), capsys)
    assert summary["format"].startswith("NeMo 1")
    assert (summary["tensor_parallel"], summary["pipeline_parallel"]) == (2, 2)
    assert summary["architecture"]["vocab_size"] == expected(name)["vocab_size"]
    run(["inspect", str(checkpoint_path(name))])
    assert summary["tokenizer"] in capsys.readouterr().out


def test_no_weight_is_read():
    checkpoint = open_checkpoint(checkpoint_path("nemo2-mixtral"))
    unreadable = {name: replace(tensor, read=pytest.fail) for name, tensor in checkpoint.weights.items()}
    assert "2 of 4 experts" in describe(replace(checkpoint, weights=unreadable))["Architecture"]
