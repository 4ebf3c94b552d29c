"""Archives, pickles and YAML are read as data, exactly, or refused with a message."""

import io
import os
import zipfile
from collections import OrderedDict

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.checkpoint.packing import tar_of, zip_of
from unmoor.checkpoint.containers.arrays import contiguous, strips
from unmoor.checkpoint.containers.inert_pickle import Inert
from unmoor.checkpoint.containers.mosaic import Mosaic, Tile
from unmoor.checkpoint.containers.plain_yaml import load_yaml
from unmoor.checkpoint.containers.region import Region
from unmoor.checkpoint.containers.torch_pickle import load_torch
from unmoor.checkpoint.containers.tree import open_tree
from unmoor.errors import CheckpointError
from unmoor.model.weights import Tensor

both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "pre-zip"])


@pytest.fixture
def written(tmp_path):
    def write(content):
        (tmp_path / "file").write_bytes(content)
        return Region.of(tmp_path / "file")

    return write


def saved(value, zipped=True):
    torch.save(value, buffer := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return buffer.getvalue()


class Call:
    """Pickles as a call."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@both_formats
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64])
def test_views_keep_their_offsets_and_strides(written, dtype, zipped):
    whole = torch.arange(120).reshape(4, 5, 6).to(dtype)
    views = [
        whole,
        whole[2],
        whole[1:, ::2, 3],
        whole.permute(2, 0, 1),
        whole[3, 4, 5],
        whole[:0],
        whole[0, 0].expand(3, 6),
    ]
    views.append(torch.nn.Parameter(whole[1], requires_grad=False))
    for tensor, view in zip(load_torch(written(saved(views, zipped))), views, strict=True):
        assert (tensor.shape, tensor.dtype.name) == (view.shape, str(dtype).removeprefix("torch."))
        np.testing.assert_array_equal(tensor.read().astype(np.float32), view.float().numpy())


@both_formats
@pytest.mark.parametrize(
    ("offset", "shape", "strides"), [(1, (8,), (1,)), (0, (8,), (2,)), (7, (2,), (-1,)), (0, (2**40,), (0,))]
)
def test_a_view_cannot_leave_its_storage(written, offset, shape, strides, zipped):
    rebuild, (storage, *_) = torch.ones(8).__reduce_ex__(2)
    with pytest.raises(CheckpointError, match="damaged"):
        load_torch(written(saved(Call(rebuild, (storage, offset, shape, strides, False, OrderedDict())), zipped)))


@both_formats
def test_a_pickle_runs_nothing(written, tmp_path, zipped):
    calls = [
        Call(os.mkdir, (str(tmp_path / "made"),)),
        io.BytesIO(b"fp8"),
        np.arange(3),
        Call(list, (), None, iter([1])),
    ]
    state = load_torch(written(saved({"calls": calls, "weight": torch.ones(2)}, zipped)))
    assert all(isinstance(call, Inert) for call in state["calls"])
    assert state["weight"].read().tolist() == [1, 1]
    assert not (tmp_path / "made").exists()


def test_a_pickle_cannot_change_a_tensor(written):
    with pytest.raises(CheckpointError, match="rewrites a tensor"):
        load_torch(written(saved(Call(*torch.ones(2).__reduce_ex__(2), {"shape": (9,)}))))


@pytest.mark.parametrize("shape", [(1, 5), (5, 1), (300, 513)])
def test_a_transposed_matrix_is_put_in_order(shape):
    matrix = np.random.default_rng(0).standard_normal(shape).astype(np.float16).T
    assert contiguous(matrix).flags.c_contiguous
    assert b"".join(strips(Tensor.of(matrix))) == contiguous(matrix).tobytes() == matrix.tobytes()


def test_yaml_tags_are_data(written, tmp_path):
    text = f"\ufeffa: !!python/object/apply:os.mkdir [{tmp_path}/made]\r\nb: !!python/tuple [1, 0]\r\n"
    assert load_yaml(written(text.encode())) == {"a": [f"{tmp_path}/made"], "b": [1, 0]}
    assert not (tmp_path / "made").exists()


def test_a_slip_in_yaml_is_placed_in_one_line(written):
    with pytest.raises(CheckpointError, match=r"^.* is not valid YAML \(.* on line 2\)\. Repair it"):
        load_yaml(written(b"a:\n\tb: 1\n"))


@pytest.mark.parametrize(
    "pack",
    [
        tar_of,
        lambda m: tar_of(m, "w:gz"),
        lambda m: zip_of(m, zipfile.ZIP_STORED),
        lambda m: zip_of(m, zipfile.ZIP_DEFLATED),
    ],
    ids=["tar", "gzip", "zip", "deflate"],
)
def test_an_archive_is_read_without_writing_its_members(pack, tmp_path):
    (tmp_path / "in").mkdir()
    members = {"./a/b": b"one", "a/é": b"", "../up": b"two", f"{tmp_path}/absolute": b"three"}
    (path := tmp_path / "in/archive").write_bytes(pack(members))
    files = open_tree(path)
    assert files.names("a") == ["b", "é"]
    assert files.under("a").file("b").bytes() == b"one"
    assert [files.file(name).bytes() for name in members] == list(members.values())
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


def test_a_name_or_link_does_not_lead_out_of_a_tree(written, tmp_path):
    (tmp_path / "in").mkdir()
    (outside := tmp_path / "outside").write_text("private")
    written(tar_of({"link": str(outside), "other": b"x"}))
    for path, name in (("file", "link"), ("in", "../outside"), ("in", str(outside))):
        with pytest.raises(CheckpointError, match="missing"):
            open_tree(tmp_path / path).file(name)


@pytest.mark.skipif(psutil.MACOS, reason="macOS does not list a process's mappings")
def test_a_mapping_goes_with_its_array(written):
    region = written(bytes(1 << 20))

    def is_mapped():
        return any(mapping.path == region.name for mapping in psutil.Process().memory_maps())

    array = region.map(np.dtype(np.float32), (1 << 17,), 4)[::2]
    assert is_mapped()
    del array
    assert not is_mapped()


cuts = st.sets(st.integers(1, 11), max_size=3).map(lambda inner: [0, *sorted(inner), 12])
row_ranges = st.builds(
    lambda a, n, step: range(a, min(a + n, 12), step), st.integers(0, 11), st.integers(1, 12), st.integers(1, 3)
)


@given(cuts, cuts, cuts, st.integers(0, 11), st.lists(row_ranges, min_size=1, max_size=3))
def test_a_mosaic_gives_any_rows_from_only_the_tiles_that_hold_them(layers, rows, columns, layer, ranges):
    whole, wanted = np.arange(12**3).reshape(12, 12, 12), [row for part in ranges for row in part]

    def tile(*spans):
        def read():
            assert layer in spans[0]
            assert set(wanted) & set(spans[1])
            return whole[np.ix_(*spans)]

        return Tile(tuple(span.start for span in spans), Tensor(tuple(map(len, spans)), whole.dtype, read))

    spans = [list(map(range, edges, edges[1:])) for edges in (layers, rows, columns)]
    tiles = [tile(a, b, c) for a in spans[0] for b in spans[1] for c in spans[2]]
    part = Mosaic("x", whole.shape, whole.dtype, tiles).unstack()[layer].rows(ranges)
    np.testing.assert_array_equal(part.read(), whole[layer, wanted])


def test_overlapping_tiles_are_refused():
    half = Tensor.of(np.ones((2, 3)))
    with pytest.raises(CheckpointError, match="overlap or leave gaps"):
        Mosaic("x", (4, 3), half.dtype, [Tile((0, 0), half), Tile((1, 0), half)]).rows().read()
