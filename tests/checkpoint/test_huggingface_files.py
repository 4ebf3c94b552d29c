"""The files of a Hugging Face folder, whole and damaged."""

import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import unmoor
from tests.checkpoint.judges import assert_close, edit_json, our_logits, their_logits, tiny_model
from tests.fixtures import CHECKPOINTS
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.containers.safetensors import save_safetensors
from unmoor.checkpoint.huggingface.writing import convert
from unmoor.checkpoint.record import Pooling
from unmoor.errors import CheckpointError, RequestError
from unmoor.model.weights import Tensor


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "a modèl")
    return tmp_path / "a modèl"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_of_16_bit_weights(dtype, tmp_path):
    model = tiny_model("llama")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(tmp_path, max_shard_size=20_000)
    assert_close(our_logits(tmp_path), their_logits(model.float()))

    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"{shard.name} is missing"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("model_type", ["gpt2", "bert"])
def test_pytorch_model_bin(model_type, zipped, tmp_path):
    model = tiny_model(model_type)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert open_checkpoint(tmp_path).spec.tied_embeddings
    assert_close(our_logits(tmp_path), their_logits(model))


@pytest.mark.parametrize("device", ["cpu", "torch:cpu"])
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_a_loaded_model_does_not_depend_on_its_file(model_type, device, tmp_path):
    # Tables must be this large to be mapped at all.
    tiny_model(model_type, vocab_size=500, max_position_embeddings=500).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    with unmoor.load(tmp_path, CHECKPOINTS / "megatron-gpt-v3/tokenizer", device=device, threads=1) as model:
        before = model.logits([3, 4, 5])
        file.write_bytes(bytes(file.stat().st_size))
        np.testing.assert_array_equal(model.logits([3, 4, 5]), before)


def test_a_folder_that_cannot_be_entered_is_named(folder, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied", str(path))

    with monkeypatch.context() as patch:  # modes do not stop root
        patch.setattr(type(folder), "exists", refuse)
        with pytest.raises(CheckpointError, match=r"Cannot read .*a modèl.*Permission denied"):
            open_checkpoint(folder)


def test_a_pickle_runs_no_code(folder):
    class Touch:
        def __reduce__(self):
            return open, (str(folder / "touched"), "w")

    (folder / "model.safetensors").unlink()
    torch.save({"weight": Touch()}, folder / "pytorch_model.bin", pickle_module=pickle)
    with pytest.raises(CheckpointError):
        open_checkpoint(folder)
    assert not (folder / "touched").exists()


def test_every_way_to_name_a_folder(folder):
    config = folder / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    sources = [f"local:{folder}", f"{folder}/", config, folder / "model.safetensors"]
    assert {open_checkpoint(source).spec for source in sources} == {open_checkpoint(folder).spec}


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "truncated"),
        ("model.safetensors", lambda data: b"", "truncated"),
        ("model.safetensors", lambda data: b"<html>Sign in</html>", "safetensors header"),
        ("model.safetensors", lambda data: data.replace(b"[97,48]", b"[98,48]"), "does not fit"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"I32"'), "int32"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n" + b"0" * 90, "Git LFS"),
        ("config.json", lambda data: data[:-9], "not valid JSON"),
        ("config.json", lambda data: b"[" * 100_000, "not valid JSON"),
        ("generation_config.json", lambda data: b'{"eos_token_id": "2"}', "eos_token_id"),
    ],
)
def test_damage_is_named(folder, file, damage, message):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(folder)


def test_an_index_cannot_point_outside_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../outside"}}')
    with pytest.raises(CheckpointError, match="outside its folder"):
        open_checkpoint(folder)


def test_a_missing_tokenizer_names_the_flag(folder):
    with pytest.raises(CheckpointError, match="--tokenizer"):
        open_checkpoint(folder).load_tokenizer()


def test_the_generation_config_wins_over_the_config(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 8])
    assert open_checkpoint(folder).generation_config["eos_token_id"] == [7, 8]
    (folder / "generation_config.json").unlink()
    assert open_checkpoint(folder).generation_config["eos_token_id"] == 2


def test_the_library_reads_what_we_write(tmp_path):
    arrays = {
        "odd": np.arange(3, dtype=np.float16),
        "strided": np.eye(3, 5, dtype=np.float32).T,
        "none": np.ones((0, 2)),
    }
    save_safetensors(tmp_path / "file", {name: Tensor.of(array) for name, array in arrays.items()}, lambda _: None)
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "file"), arrays)


def sentence_model(folder, modules, pooling):
    tiny_model("bert", transformers.AutoModel).save_pretrained(folder)
    listed = [{"path": f"{n}_{kind}", "type": f"sentence_transformers.models.{kind}"} for n, kind in enumerate(modules)]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 32, "do_lower_case": false}')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


@pytest.mark.parametrize(
    "pooling", [{"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, {"pooling_mode": "cls"}]
)
def test_pooling_in_both_spellings(pooling, tmp_path):
    folder = sentence_model(tmp_path, ["Transformer", "Pooling"], pooling)
    assert open_checkpoint(folder).pooling == Pooling("first", normalize=False, max_tokens=32)


@pytest.mark.parametrize(
    ("modules", "pooling", "named"),
    [
        (["Transformer", "Pooling", "Dense"], {}, "Dense"),
        (["Transformer", "Pooling"], {"pooling_mode": "weightedmean"}, "weightedmean"),
        (["Transformer", "Pooling"], {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, "max_tokens"),
    ],
)
def test_other_pooling_is_refused_only_where_it_is_needed(modules, pooling, named, tmp_path):
    folder, tokenizer = sentence_model(tmp_path / "in", modules, pooling), CHECKPOINTS / "nemo1-bert/model.nemo"
    tiny_model("bert").save_pretrained(folder)
    with unmoor.load(folder, tokenizer, threads=1) as model:
        assert model.logits([3, 4]).shape == (2, model.spec.vocab_size)
        with pytest.raises(RequestError, match=named):
            model.embed([[3, 4]])
    with pytest.raises(CheckpointError, match=named):
        convert(open_checkpoint(folder, tokenizer), tmp_path / "out")
