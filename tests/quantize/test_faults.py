"""Whenever a run stops, the output is whole or absent, and the next run gives the right files."""

import errno
import io
from dataclasses import replace
from pathlib import Path

import pytest

from tests.quantize.models import LLAMA, changed, saved
from tests.text.kinds import tokenizer_of
from tests.tiny import random_graph
from unmoor.checkpoint import open_checkpoint
from unmoor.errors import UnmoorError
from unmoor.model.weights import Tensor
from unmoor.quantize import run as steps
from unmoor.quantize.pipeline import quantize
from unmoor.quantize.settings import Recipe
from unmoor.quantize.workspace import workspace_for


@pytest.fixture
def recipe(text):
    return Recipe(algorithm="int8", calibration=text, samples=4, sequence_length=32)


def interrupt(*_, **__):
    raise KeyboardInterrupt


def weights_of(source, out, recipe):
    quantize(source, out, recipe, threads=1)
    return (out / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("fault", "seen", "message"),
    [
        (OSError(errno.ENOSPC, "No space left"), UnmoorError, "No space left. The same command continues"),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_a_record_that_is_cut_short_is_not_taken_up(fault, seen, message, source, recipe, tmp_path, monkeypatch):
    class Failing(io.FileIO):
        def write(self, data):
            if "block.0" in written and self.tell() + len(data) > 2000:
                raise fault
            return super().write(data)

    def opened(path, *given, **named):
        written.update(file.name for file in tmp_path.glob(".out.work/*/*"))
        return Failing(path, "w") if given == ("wb",) else plain_open(path, *given, **named)

    written, plain_open = set(), Path.open
    with monkeypatch.context() as patch, pytest.raises(seen, match=message):
        patch.setattr(Path, "open", opened)
        quantize(source, tmp_path / "out", recipe, threads=1)
    assert not (tmp_path / "out").exists()
    assert weights_of(source, tmp_path / "out", recipe) == weights_of(source, tmp_path / "whole", recipe)


def test_an_interrupted_comparison_leaves_the_output_and_nothing_else(source, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(steps.Scorer, "score", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, tmp_path / "out", recipe, threads=1)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert open_checkpoint(tmp_path / "out").provenance["algorithm"] == "int8"


@pytest.mark.parametrize("other", ["settings", "weights"])
def test_the_leftovers_of_another_run_are_not_taken_up(other, recipe, tmp_path, monkeypatch):
    graph = random_graph(replace(LLAMA, vocab_size=tokenizer_of("gpt2").vocab_size))
    first = saved(graph, tmp_path / "first")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(steps, "write_quantized", interrupt)
        quantize(first, tmp_path / "out", recipe, threads=1)
    if other == "settings":
        source, recipe = first, replace(recipe, algorithm="fp8")
    else:
        tuned = {"layers.0.up.weight": Tensor.of(-graph.weights["layers.0.up.weight"].read())}
        Path(first).rename(tmp_path / "old")
        source = saved(changed(graph, graph.spec, tuned), Path(first))
    assert weights_of(source, tmp_path / "out", recipe) == weights_of(source, tmp_path / "whole", recipe)


def test_a_second_run_leaves_the_first_ones_work_alone(source, recipe, tmp_path):
    with workspace_for(tmp_path / "out", "first") as workspace:
        workspace.save("block.0", 1)
        with pytest.raises(UnmoorError, match="Another process"):
            quantize(source, tmp_path / "out", recipe)
        assert workspace.load("block.0") == 1
