"""Whatever a file holds, our parsers give its true contents or a message. docs/developing.md has the longer run."""

import functools
import io
import json
import pickle
import pickletools
import shutil
from contextlib import contextmanager, suppress
from itertools import product

import numpy as np
import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.checkpoint.packing import edit_index, unpack
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.containers.distributed import Distributed
from unmoor.checkpoint.containers.inert_pickle import unpickle
from unmoor.checkpoint.containers.region import Region, parsing
from unmoor.checkpoint.containers.safetensors import load_safetensors
from unmoor.checkpoint.containers.tree import open_tree
from unmoor.checkpoint.summary import describe
from unmoor.errors import CheckpointError

opens_a_model = settings(max_examples=settings().max_examples // 5)

SCALARS = st.none() | st.booleans() | st.integers(-2, 70) | st.integers() | st.floats() | st.text(max_size=4)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner), max_leaves=4
)
NUMBERS = st.lists(st.integers(-2, 16), max_size=3) | VALUES


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.fixture(scope="module")
def changing(scratch):
    """Gives a fixture's file to change. Then the checkpoint must be readable or refused, and the file is put back."""
    unpacked = functools.cache(lambda name: unpack(name, scratch / name))

    @contextmanager
    def change(name, part):
        whole = (file := unpacked(name) / part).read_bytes()
        try:
            yield file
            with suppress(CheckpointError):
                heads = 2 if "345m" in name else None
                describe(checkpoint := open_checkpoint(unpacked(name), heads=heads, fetch_tokenizer=False))
                assert all(np.shape(tensor.read()) == tensor.shape for tensor in checkpoint.weights.values())
        finally:
            file.write_bytes(whole)

    return change


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(PLAIN, st.integers(1, 5))
def test_plain_data_unpickles_as_itself(value, protocol):
    file = io.BytesIO(pickle.dumps(value, protocol) + b"more")
    assert (unpickle(file), file.read()) == (value, b"more")


PIECES = [
    *(opcode.code.encode("latin1") for opcode in pickletools.opcodes if not opcode.arg),
    *(pickle.dumps(value, 3)[2:-1] for value in (1, "name", "__class__", b"x", (1, 2), {"name": 1, "args": 2}, [0])),
    *(b"ctorch\nSize\n", b"ccollections\nOrderedDict\n", b"cos\nsystem\n", b"ia\nb\n", b"h\0", b"q\0"),
]


@given(st.lists(st.sampled_from(PIECES) | st.binary(max_size=5), max_size=20))
def test_any_run_of_opcodes_gives_data_or_a_message(pieces):
    stocked = pickle.MARK + b"ca\nb\n" + pickle.EMPTY_TUPLE + pickle.EMPTY_DICT
    with suppress(CheckpointError), parsing("file"):
        value = unpickle(io.BytesIO(stocked + b"".join(pieces) + pickle.STOP))
        if callable(value):
            assert value.__module__ == unpickle.__module__


@given(
    st.fixed_dictionaries({"dtype": st.sampled_from(["U8", "F32"]) | VALUES, "shape": NUMBERS, "data_offsets": NUMBERS})
)
def test_any_safetensors_header_is_read_within_the_file_or_refused(scratch, entry):
    path, header = scratch / "header.safetensors", json.dumps({"t": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(12)))
    with suppress(CheckpointError):
        tensor = load_safetensors(Region.of(path))["t"]
        assert tensor.read().tobytes() == bytes(range(12))[slice(*entry["data_offsets"])]


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(2, 7)), min_size=1, max_size=3))
def test_a_zarr_array_reads_back_whatever_its_chunks(scratch, axes):
    shape, chunks = zip(*axes, strict=True)
    whole = np.arange(np.prod(shape), dtype="<f4").reshape(shape)
    padded = np.pad(whole, [(0, step) for step in chunks], constant_values=-1)  # chunks at the edge are stored whole
    shutil.rmtree(store := scratch / "zarr", ignore_errors=True)
    (store / "w").mkdir(parents=True)
    (store / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    (store / "w/.zarray").write_text(json.dumps({"shape": shape, "chunks": chunks, "dtype": "<f4"}))
    for corner in product(*(range(0, size, step) for size, step in axes)):
        chunk = padded[*map(slice, corner, np.add(corner, chunks))]
        (store / "w" / ".".join(map(str, np.floor_divide(corner, chunks)))).write_bytes(chunk.tobytes())
    np.testing.assert_array_equal(Distributed(open_tree(store)).tensor("w").rows().read(), whole)


@opens_a_model
@given(
    st.dictionaries(st.sampled_from(["shape", "chunks", "order", "filters"]), NUMBERS, max_size=2),
    st.just("<f4") | st.text("<>|,(2)fiOSV48", max_size=5) | VALUES,
)
@example(changes={}, dtype=",")
def test_any_zarr_header(changing, changes, dtype):
    with changing("nemo1-llama-zarr-tp2", "model_weights/model.output_layer.weight/.zarray") as file:
        file.write_text(json.dumps(json.loads(file.read_text()) | {"dtype": dtype} | changes))


@opens_a_model
@given(st.data(), NUMBERS | st.lists(st.integers(0, 200), max_size=3).map(tuple))
def test_any_value_in_a_torch_dist_index(changing, data, value):
    with changing("nemo2-llama3", "weights/.metadata") as file, edit_index(file.parent) as index:
        tensors = [entry for entry in index.state_dict_metadata.values() if hasattr(entry, "chunks")]
        kinds = [[index], tensors, [entry.properties for entry in tensors], [entry.chunks[0] for entry in tensors]]
        kind = data.draw(st.sampled_from([*kinds, list(index.storage_data.values())]))
        fields = vars(kind[data.draw(st.integers(0, len(kind) - 1))])
        fields[data.draw(st.sampled_from(sorted(fields.keys() - {"memory_format", "storage_meta"})))] = value


@opens_a_model
@pytest.mark.parametrize(
    ("name", "part", "section"),
    [("nemo1-gpt2b-style", "model_config.yaml", None), ("nemo2-mixtral", "context/model.yaml", "config")],
)
@given(st.lists(st.tuples(st.integers(0, 300), VALUES), min_size=1, max_size=3))
def test_any_value_in_a_config(changing, name, part, section, changes):
    with changing(name, part) as file:
        config = yaml.load(file.read_text(), yaml.CSafeLoader)
        options = config[section] if section else config
        options |= {list(options)[position % len(options)]: value for position, value in changes}
        file.write_text(yaml.dump(config, Dumper=yaml.CSafeDumper))


@opens_a_model
@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("nemo2-llama3", "weights/.metadata"),
        ("nemo2-llama3", "weights/__0_0.distcp"),
        ("nemo1-gpt2b-style", "model_config.yaml"),
        ("nemo1-gpt2b-style", "model_weights.ckpt"),
        ("megatron-gpt-v3", "iter_0005000/mp_rank_00/model_optim_rng.pt"),
        ("megatron-gpt-345m-style", "release/mp_rank_00/model_optim_rng.pt"),
    ],
)
@given(st.randoms(use_true_random=True), st.sampled_from([1, 4]))
def test_any_changed_bytes(changing, name, part, rng, count):
    with changing(name, part) as file:
        content = bytearray(file.read_bytes())
        for _ in range(count):
            position = rng.randrange(-1500, 7000) % len(content)  # indexes lie at the two ends
            content[position] = rng.choice([rng.randrange(256), rng.choice(content[:7000])])
        file.write_bytes(content)
