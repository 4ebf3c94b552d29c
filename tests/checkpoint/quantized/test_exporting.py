"""What is refused before the long work, and what the other commands make of a quantized checkpoint."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.checkpoint.judges import IDS, edit_json, load_strictly, their_logits
from tests.checkpoint.quantized.rounding import SCHEMES, fixture, logits_of, quantized, written
from tests.fixtures import CHECKPOINTS
from unmoor import UnmoorError
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.quantized import packing
from unmoor.checkpoint.quantized.export import Export
from unmoor.checkpoint.quantized.writing import check_export
from unmoor.cli.main import run
from unmoor.model.quantization import Scheme
from unmoor.model.weights import QuantizedTensor

FORMATS = ["compressed-tensors", "modelopt", "trtllm"]


def planned(scheme, **changes):
    """A model whose quantized matrices do not exist yet."""
    source = fixture("nemo2-llama3")
    matrices = {
        name: QuantizedTensor.lazy(tensor.shape, scheme, lambda: pytest.fail("read before it was made"))
        for name, tensor in source.weights.items()
        if name.startswith("layers.") and len(tensor.shape) == 2
    }
    return replace(source, spec=replace(source.spec, **changes), weights=source.weights | matrices)


@pytest.mark.parametrize("layout", FORMATS)
def test_the_check_reads_no_matrix_and_writes_nothing(layout, tmp_path):
    check_export(planned(SCHEMES["w4a8_awq"]), tmp_path / "new/out", Export(layout))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("scheme", "changes", "export", "message"),
    [
        (Scheme("int4", 32), {}, ("trtllm", 2), "splits a group.* 80 inputs .*Choose from 1,"),
        (Scheme("int4", 32), {}, ("trtllm", 3), "4 heads.*Choose from 1, 2, 4"),
        (Scheme("int4", 32), {}, ("trtllm", 1, 2), "3 layers"),
        (Scheme("int4", 32), {}, ("trtllm", 0), "at least 1"),
        (Scheme("int4", 32), {}, ("modelopt", 2), "Only the trtllm format"),
        (Scheme("int4", 32), {}, ("trt-llm",), "Did you mean trtllm"),
        (Scheme("int4", 64), {}, ("modelopt",), "whole groups of 64"),
        (Scheme("int4", 64), {}, ("compressed-tensors",), "groups of 64 do not divide"),
        (Scheme("int8"), {}, ("modelopt",), "no algorithm"),
        (SCHEMES["fp8"], {"block": "parallel"}, ("trtllm",), "no equal architecture in TensorRT-LLM.*block"),
        (SCHEMES["fp8"], {"attention_scale": 1.0}, ("modelopt",), "attention_scale"),
    ],
)
def test_refuses_what_a_layout_cannot_hold(scheme, changes, export, message, tmp_path):
    with pytest.raises(UnmoorError, match=message):
        check_export(planned(scheme, **changes), tmp_path / "out", Export(*export))


def test_refuses_zero_points_and_smoothing_where_they_have_no_place(tmp_path):
    source, scheme = fixture("nemo2-llama3"), Scheme("int4", 32)
    with pytest.raises(UnmoorError, match=r"zero points.*int4_awq"):
        check_export(planned(scheme), tmp_path / "out", Export("trtllm"), algorithm="int4")
    with pytest.raises(UnmoorError, match="zero points"):
        written(quantized(source, scheme, asymmetric=True), tmp_path / "out", "modelopt")
    with pytest.raises(UnmoorError, match="smoothing"):
        written(quantized(source, scheme, smoothed=["down"]), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("out", "message"), [(".", "holds something"), ("notes", "holds"), ("notes/out", "Cannot write")]
)
def test_refuses_a_path_that_holds_something(out, message, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(UnmoorError, match=message):
        check_export(planned(SCHEMES["fp8"]), tmp_path / out, Export())
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("layout", FORMATS)
def test_inspect_tells_the_scheme_the_memory_and_the_provenance(layout, tmp_path, capsys):
    source = fixture("nemo2-llama3")
    written(quantized(source, Scheme("int4", 32), cached=True), tmp_path, layout)
    run(["inspect", str(tmp_path), "--json"])
    summary = json.loads(capsys.readouterr().out)
    in_matrices = 3 * 64 * (64 + 32 + 32 + 64 + 3 * 160)
    assert summary["parameters"] == sum(np.prod(tensor.shape) for tensor in source.weights.values())
    assert summary["memory_bytes"]["weights"]["stored"] == in_matrices * 5 / 8 + 2 * (
        summary["parameters"] - in_matrices
    )
    assert summary["memory_bytes"]["kv_cache_per_token"] == 3 * 2 * 32
    assert (summary["provenance"]["format_version"], summary["provenance"]["export"]["format"]) == (1, layout)
    run(["inspect", str(tmp_path)])
    assert "21 matrices in int4, groups of 32" in capsys.readouterr().out


def test_provenance_of_a_later_version_does_not_stop_the_model(tmp_path, caplog):
    written(quantized(fixture("nemo2-llama3"), SCHEMES["fp8"]), tmp_path)
    edit_json(tmp_path / "unmoor_quantization.json", format_version=2)
    assert not open_checkpoint(tmp_path).provenance
    assert "not of version 1" in caplog.text


def test_convert_expands_the_weights_and_their_smoothing(tmp_path):
    source = quantized(fixture("nemo2-llama3"), SCHEMES["int4_awq"], smoothed=["down"])
    written(source, tmp_path / "ranks", "trtllm", 2, dtype="float32")
    run(["convert", str(tmp_path / "ranks"), str(tmp_path / "plain")])
    np.testing.assert_allclose(their_logits(load_strictly(tmp_path / "plain")), logits_of(source, IDS), atol=1e-4)


@pytest.mark.parametrize("layout", FORMATS)
def test_refuses_an_adapter(layout, tmp_path):
    written(quantized(fixture("nemo2-llama-lora"), SCHEMES["fp8"]), tmp_path, layout)
    with pytest.raises(UnmoorError, match="adapter cannot be merged"):
        open_checkpoint(tmp_path, adapter=CHECKPOINTS / "nemo2-llama-lora/adapter")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.data(), st.sampled_from([4, 8]), st.integers(1, 4), st.integers(1, 20))
def test_packing_is_undone_for_any_width(data, bits, pairs, width):
    limit = 1 << bits - 1
    values = data.draw(arrays(np.int8, (2 * pairs, width), elements=st.integers(-limit, limit - 1)))
    np.testing.assert_array_equal(packing.unpack_words(packing.pack_words(values, bits), bits, width), values)
    if bits == 4:
        np.testing.assert_array_equal(packing.unpack_row_pairs(packing.pack_row_pairs(values)), values)
