"""A small file that declares or expands to something huge is refused, under a cap on memory and time."""

import gzip
import io
import json
import os
import pickle
import resource
import zipfile

import psutil
import pytest
import torch

from tests.checkpoint.judges import edit_json, tiny_model
from tests.checkpoint.packing import edit_index, tar_of, unpack, zip_of
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.containers.inert_pickle import unpickle
from unmoor.errors import CheckpointError

pytestmark = pytest.mark.timeout(20, func_only=True)

HUGE = 1 << 40
TABLE, STACKED = "module.embedding.word_embeddings.weight", "module.decoder.layers.mlp.linear_fc2.weight"


def assert_refused(path, message):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (512 << 20), before[1]))
    try:
        with pytest.raises(CheckpointError, match=message) as caught:
            open_checkpoint(path)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert "MemoryError" not in str(caught.value)


@pytest.fixture
def nemo2(tmp_path):
    return unpack("nemo2-llama3", tmp_path / "model")


@pytest.mark.parametrize(
    ("part", "limit"), [("weights/.metadata", 256), ("weights/metadata.json", 256), ("context/model.yaml", 16)]
)
def test_the_size_of_an_index_or_a_config(nemo2, part, limit):
    os.truncate(nemo2 / part, 1 << 30)
    assert_refused(nemo2, f"the limit for its kind is {limit} MiB")


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(40)),
        "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
        "a: " + "[" * 100 + "]" * 100,
    ],
    ids=["merges", "aliases", "depth"],
)
def test_yaml_that_multiplies_or_nests(nemo2, text):
    (nemo2 / "context/model.yaml").write_text(text)
    assert_refused(nemo2, "500000 values or 64 levels")


def recalled(setup, use):
    """A pickle that builds one large value, and then uses it again and again."""
    return pickle.dumps(setup, 3)[:-1] + pickle.BINPUT + b"\xff" + use * 50_000 + pickle.STOP


RECALL = pickle.BINGET + b"\xff"
ORDERED_DICT = b"ccollections\nOrderedDict\n"
PICKLES = {
    "long bytes": (pickle.BINBYTES8 + HUGE.to_bytes(8, "little") + b".", "not a pickle"),
    "long bytearray": (pickle.BYTEARRAY8 + HUGE.to_bytes(8, "little") + b".", "not a pickle"),
    "long text": (pickle.BINUNICODE8 + HUGE.to_bytes(8, "little") + b".", "not a pickle"),
    "deep tuple": (pickle.NONE + pickle.TUPLE1 * 500_000 + pickle.STOP, "nests over 32 levels"),
    "doubling tuple": (pickle.NONE + (pickle.DUP + pickle.TUPLE2) * 30 + pickle.STOP, "repeats its values"),
    "copied dict": (
        recalled([("a", 1)] * 20_000, ORDERED_DICT + RECALL + pickle.TUPLE1 + pickle.REDUCE),
        "repeats its values",
    ),
    "long key": (pickle.dumps({"a" * 4097: 1}), "a key has over 4096 characters"),
    "protocol 0": (pickle.dumps([], 0), "not a pickle"),
    "copied arguments": (recalled((0,) * 100_000, b"ca\nb\n" + RECALL + pickle.REDUCE), "repeats its values"),
    "copied name": (recalled("a" * 100_000, RECALL * 2 + pickle.STACK_GLOBAL), "repeats its values"),
    "classes": (b"ca\nb\n" * 1_000_000 + pickle.STOP, "repeats its values"),
}


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_that_claims_or_multiplies(nemo2, name):
    content, message = PICKLES[name]
    (nemo2 / "weights/.metadata").write_bytes(content)
    assert_refused(nemo2, message)


@pytest.mark.parametrize(
    ("opening", "entry", "closing"),
    [
        (pickle.EMPTY_DICT, b"%sN" + pickle.SETITEM, b""),
        (pickle.EMPTY_DICT + pickle.MARK, b"%sN", pickle.SETITEMS),
        (pickle.MARK, b"%sN", pickle.DICT),
        (pickle.EMPTY_SET + pickle.MARK, b"%s", pickle.ADDITEMS),
        (pickle.MARK, b"%s", pickle.FROZENSET),
        (ORDERED_DICT + pickle.MARK, b"%sN" + pickle.TUPLE2, pickle.LIST + pickle.TUPLE1 + pickle.REDUCE),
    ],
    ids=["item", "items", "dict", "set", "frozenset", "pairs"],
)
def test_keys_that_could_be_slow_to_hash_are_not_hashed(opening, entry, closing):
    keys = ["name", ((1, 2), (3,)), 2**61 - 1, 2 * (2**61 - 1), 0.5, ([],)]  # the last has no hash at all
    entries = b"".join(entry % pickle.dumps(key, 3)[2:-1] for key in keys)
    loaded = unpickle(io.BytesIO(opening + entries + closing + pickle.STOP))
    assert sorted(repr(key if isinstance(key, str) else key.args[0]) for key in loaded) == sorted(map(repr, keys))


@pytest.mark.parametrize(("field", "message"), [("fqn", "not text"), ("offset", "at most 16 axes")])
def test_a_torch_dist_key_that_is_a_large_tuple(nemo2, field, message):
    with edit_index(nemo2 / "weights") as index:
        vars(next(iter(index.storage_data)))[field] = (0,) * 1000
    assert_refused(nemo2, message)


@pytest.mark.parametrize(
    ("size", "chunk", "message"),
    [
        ((HUGE, HUGE), None, "do not add up to its shape"),
        ((HUGE, HUGE), (HUGE, HUGE), "smaller than its shape"),
        ((1,) * 17, None, "at most 16 axes"),
        ((1 << 48, 64), None, "sizes from 0 to"),
    ],
)
def test_a_torch_dist_shape(nemo2, size, chunk, message):
    with edit_index(nemo2 / "weights") as index:
        entry = index.state_dict_metadata[TABLE]
        entry.size, entry.chunks[0].sizes = size, chunk or entry.chunks[0].sizes
    assert_refused(nemo2, message)


@pytest.mark.parametrize("field", ["offset", "length"])
def test_a_torch_dist_offset(nemo2, field):
    with edit_index(nemo2 / "weights") as index:
        for place in index.storage_data.values():
            setattr(place, field, HUGE)
    assert_refused(nemo2, f"but should have.* {HUGE}")


def test_chunks_that_share_their_bytes_cannot_make_countless_pieces(nemo2):
    layers, columns = 50_000, 2000
    with edit_index(nemo2 / "weights") as index:
        entry = index.state_dict_metadata[STACKED]
        key, place = next((key, place) for key, place in index.storage_data.items() if key.fqn == STACKED)
        place.offset, place.length = 0, 2 * layers
        corners = [torch.Size((0, 0, column)) for column in range(columns)]
        entry.size = torch.Size((layers, 1, columns))
        entry.chunks = [type(entry.chunks[0])(corner, torch.Size((layers, 1, 1))) for corner in corners]
        index.storage_data |= {type(key)(STACKED, corner): place for corner in corners}
    assert_refused(nemo2, "over 1,000,000 pieces")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"shape": [HUGE, HUGE], "chunks": [1, 1]}, "a chunk file is missing"),
        ({"shape": [HUGE, HUGE], "chunks": [HUGE, HUGE]}, "but should have"),
        ({"shape": [10**4000] * 2000, "chunks": [1] * 2000}, "at most 16 axes"),
        ({"compressor": {"id": "zlib"}}, "compressor"),
    ],
    ids=["chunks", "chunk", "axes", "compressed"],
)
def test_a_zarr_header(tmp_path, header, message):
    folder = unpack("nemo1-llama-zarr-tp2", tmp_path)
    edit_json(folder / "model_weights/model.output_layer.weight/.zarray", **header)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (lambda: gzip.compress(bytes(16 << 20)) * 100, "expands to over 20 times"),
        (lambda: zip_of({"model_config.yaml": bytes(32 << 20)}, zipfile.ZIP_DEFLATED), "expands to over 20 times"),
        (lambda: tar_of({f"{n}/" + "a/" * 2000 + "a": b"" for n in range(500)}), "32 parts"),
        (lambda: tar_of({"a" * 5000: b""}), "4096 characters"),
    ],
    ids=["gzip", "zip", "deep names", "long name"],
)
def test_an_archive_that_expands(tmp_path, pack, message):
    (tmp_path / "model.nemo").write_bytes(pack())
    assert_refused(tmp_path / "model.nemo", message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 4097}, "from 1 to 4096"),
        ({"vocab_size": 2**31}, "from 1 to 2147483647"),
        ({"vocab_size": 2**31 - 1}, "config.json implies"),
        ({"num_local_experts": 2**31 - 1}, "separate experts"),
    ],
)
def test_a_hugging_face_config(tmp_path, changes, message):
    tiny_model("mixtral").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("num_layers", "the weights have"),
        ("num_attention_heads", "config implies"),
        ("tensor_model_parallel_size", "missing the rank folder"),
    ],
)
def test_a_megatron_config(tmp_path, option, message):
    with (unpack("nemo1-swiglu-tp2-pp2", tmp_path) / "model_config.yaml").open("a") as config:
        config.write(f"\nkv_channels: 8\n{option}: {1 << 30}\n")
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("length", "entry", "message"),
    [
        (100_000_001, {}, "safetensors header"),
        (None, {"shape": [HUGE], "data_offsets": [0, HUGE]}, "but should have"),
        (None, {"shape": [1] * 17, "data_offsets": [0, 1]}, "at most 16 axes"),
    ],
)
def test_a_safetensors_header(tmp_path, length, entry, message):
    tiny_model("llama").config.save_pretrained(tmp_path)
    header = json.dumps({"weight": {"dtype": "U8", **entry}}).encode()
    (tmp_path / "model.safetensors").write_bytes((length or len(header)).to_bytes(8, "little") + header + b"\0")
    assert_refused(tmp_path, message)
