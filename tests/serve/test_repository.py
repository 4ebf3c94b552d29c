import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from unmoor.errors import NotFoundError, RepositoryError
from unmoor.serve.registry import Registry
from unmoor.serve.repository.folder import Repository
from unmoor.serve.repository.stored import StoredModel

VLLM_CONFIG = 'backend: "vllm"\ninstance_group [{kind: KIND_MODEL}]'


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "modèles à moi")


def write_vllm(repository, config=VLLM_CONFIG, versions=(1,), name="m", **arguments):
    arguments = {"model": "gpt2", "gpu_memory_utilization": 0.85, "disable_log_requests": True, **arguments}
    for version in versions:
        (repository.path / name / str(version)).mkdir(parents=True)
        (repository.path / name / str(version) / "model.json").write_text(json.dumps(arguments, indent=1))
    (repository.path / name / "config.pbtxt").write_text(config)


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_a_model_is_read_as_it_was_added(repository):
    model = StoredModel(name="m", source="hf:a/b", dialect="nemo", options={"quantize": "int8", "speculate": False})
    repository.add(model)
    assert repository.read("m") == [model]
    assert tree(repository.path) == ["m", "m/1", "m/1/unmoor.json", "m/config.pbtxt"]


def test_format_1_opens_and_a_later_one_asks_for_an_upgrade(repository):
    path = repository.path / "m/1/unmoor.json"
    path.parent.mkdir(parents=True)
    path.write_text('{"format": 1, "source": "gpt2", "backend": "TensorRTLLM", "options": {"threads": 2}}')
    assert repository.read("m") == [StoredModel(name="m", source="gpt2", dialect="tensorrtllm", options={"threads": 2})]
    path.write_text('{"format": 2, "origin": "gpt2"}')
    with pytest.raises(RepositoryError, match=r"format 2.*Upgrade"):
        repository.read("m")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{"format": 1, "source": "a", "options": {"colour": 1}}', "colour"),
        ('{"format": 1, "source": "a", "options": {"threads": "2"}}', "threads"),
        ('{"format": 1, "source": "a", "backend": "onnx"}', "onnx"),
        ('{"format": 1, "source": "a", "dtype": "float32"}', "dtype"),
        ('{"format": 1}', "source"),
        ('{"source": "a"}', '"format": 1'),
        ('{"format": "1", "source": "a"}', '"format": 1'),
        ("[1]", "object"),
        ("{", "JSON"),
        pytest.param("[" * 100_000, "JSON", id="nested"),
    ],
)
def test_a_bad_description_is_refused_by_name(repository, text, named):
    repository.add(StoredModel(name="m", source="gpt2"))
    (repository.path / "m/1/unmoor.json").write_text(text)
    with pytest.raises(RepositoryError, match=named):
        repository.read("m")


def test_the_triton_clis_vllm_model_opens_however_it_was_saved(repository):
    write_vllm(repository)
    assert repository.read("m") == [StoredModel(name="m", source="hf:gpt2")]
    for file in ("config.pbtxt", "1/model.json"):
        path = repository.path / "m" / file
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert repository.read("m") == [StoredModel(name="m", source="hf:gpt2")]


def test_vllm_arguments_are_honoured(repository):
    arguments = {"revision": "v2", "tokenizer": "/vocabulary", "dtype": "half", "max_model_len": 512}
    write_vllm(repository, **arguments, tensor_parallel_size=1, quantization=None, kv_cache_dtype="auto")
    [model] = repository.read("m")
    assert model.source == "hf:gpt2@v2"
    assert model.options == {
        "tokenizer": "local:/vocabulary",
        "dtype": "float16",
        "max_context": 512,
        "tensor_parallel": 1,
    }


@pytest.mark.parametrize(
    "argument",
    [
        {"quantization": "awq"},
        {"enable_lora": True},
        {"rope_scaling": {"factor": 2}},
        {"unheard_of": 0},
        {"max_model_len": "4k"},
    ],
)
def test_vllm_arguments_that_would_change_answers_are_refused_by_name(repository, argument):
    write_vllm(repository, **argument)
    with pytest.raises(RepositoryError, match=next(iter(argument))):
        repository.read("m")


@pytest.mark.parametrize(
    ("policy", "selected"),
    [
        ("", [10]),
        ("version_policy { latest { num_versions: 2 } }", [2, 10]),
        ("version_policy { all {} }", [1, 2, 10]),
        ("version_policy { specific { versions: [10, 1] } }", [1, 10]),
    ],
)
def test_the_version_policy_selects_versions(repository, policy, selected):
    write_vllm(repository, f"{VLLM_CONFIG}\n{policy}", versions=(1, 2, 10, "011", "old"))
    assert [model.version for model in repository.read("m")] == selected


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ('backend: "onnxruntime"', "onnxruntime"),
        ('platform: "ensemble"', "ensemble"),
        ('name: "other"', "other"),
        ("max_batch: 3", "max_batch"),
        ("version_policy { specific { versions: 7 } }", "version 7"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(repository, config, named):
    write_vllm(repository, config)
    with pytest.raises(RepositoryError, match=named):
        repository.read("m")


def test_the_config_sets_batching_and_streaming(repository):
    write_vllm(repository, "max_batch_size: 4 model_transaction_policy { decoupled: false }")
    [model] = repository.read("m")
    assert (model.max_batch_size, model.decoupled) == (4, False)


def test_models_share_the_memory_and_the_folder_is_listed_once(repository, monkeypatch):
    write_vllm(repository, name="a")
    write_vllm(repository, "version_policy { all {} }", versions=(1, 2), name="b")
    shares, listings, names = [], [], repository.names
    monkeypatch.setattr(StoredModel, "serve", lambda _, share: shares.append(share))
    monkeypatch.setattr(repository, "names", lambda: listings.append(1) or names())
    asyncio.run(Registry(repository).start(None))
    assert shares == [0.5, 0.25, 0.25] and len(listings) == 1


@pytest.mark.parametrize("name", ["../x", "/x", "a/b", "", ".", "..", ".hidden", "ALL", "a b", "-m", "x" * 300])
def test_a_new_name_is_one_plain_folder(repository, name):
    with pytest.raises(RepositoryError, match="cannot be named"):
        repository.add(StoredModel(name=name, source="gpt2"))
    assert tree(repository.path.parent) == []


def test_adding_never_overwrites(repository):
    repository.add(StoredModel(name="m", source="first"))
    with pytest.raises(RepositoryError, match="exists"):
        repository.add(StoredModel(name="m", source="second"))
    assert repository.read("m")[0].source == "first"


def test_a_model_is_never_seen_half_written_and_a_full_disk_leaves_nothing(repository, monkeypatch):
    seen = []

    def fill_up(_):
        seen.append(repository.names())
        if len(seen) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(RepositoryError, match="No space"):
        repository.add(StoredModel(name="m", source="gpt2"))
    assert seen == [[], []]
    assert tree(repository.path) == []


KILLED = """
import os, signal, sys
from unmoor.serve.repository.folder import Repository, StoredModel

os.fsync = os.unlink = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
repository = Repository(sys.argv[1])
repository.remove("old") if sys.argv[2] == "remove" else repository.add(StoredModel(name="new", source="gpt2"))
"""


@pytest.mark.parametrize(("action", "left"), [("add", ["old"]), ("remove", [])])
def test_a_kill_leaves_no_part_of_a_model(repository, action, left):
    repository.add(StoredModel(name="old", source="gpt2"))
    assert subprocess.run([sys.executable, "-c", KILLED, repository.path, action]).returncode == -signal.SIGKILL
    assert repository.names() == [path.name for path in repository.path.glob("[!.]*")] == left
    repository.add(StoredModel(name="new", source="gpt2"))


@pytest.mark.parametrize("name", ["../x", "{outside}", "m/../../x", "m/1", "m/", ".", "..", "", "\0", "x" * 300])
def test_remove_takes_only_a_models_name(repository, name):
    outside = Repository(repository.path.parent)
    outside.add(StoredModel(name="x", source="gpt2"))
    repository.add(StoredModel(name="m", source="gpt2"))
    before = tree(outside.path)
    with pytest.raises(NotFoundError):
        repository.remove(name.format(outside=outside.path / "x"))
    assert tree(outside.path) == before


def test_remove_all_follows_no_link_and_leaves_what_is_not_a_model(repository, tmp_path):
    elsewhere = Repository(tmp_path / "elsewhere")
    elsewhere.add(StoredModel(name="x", source="gpt2"))
    repository.add(StoredModel(name="m", source="gpt2"))
    (repository.path / "linked").symlink_to(elsewhere.path / "x")
    (repository.path / "m/1/weights").symlink_to(elsewhere.path)
    (repository.path / "downloads/1").mkdir(parents=True)
    (repository.path / "notes.txt").touch()
    before = tree(elsewhere.path)
    assert repository.remove("all") == ["linked", "m"]
    assert tree(repository.path) == ["downloads", "downloads/1", "notes.txt"]
    assert tree(elsewhere.path) == before


@pytest.mark.parametrize("name", ["home", "all"])
@pytest.mark.parametrize("through_link", [False, True])
def test_remove_spares_a_source_kept_inside_the_repository(repository, tmp_path, name, through_link):
    repository.add(StoredModel(name="home", source="gpt2"))
    checkpoint = Path(repository.path, "home/1/model.nemo")
    checkpoint.touch()
    (tmp_path / "link").symlink_to(checkpoint)
    repository.add(StoredModel(name="guest", source=str(tmp_path / "link" if through_link else checkpoint)))
    with pytest.raises(RepositoryError, match="would delete the checkpoint"):
        repository.remove(name)
    assert checkpoint.exists()
    assert repository.names() == ["guest", "home"]


def test_remove_spares_the_source_of_a_model_that_cannot_be_served(repository):
    checkpoint = repository.path / "m/1/weights"
    write_vllm(repository, model=str(checkpoint), quantization="awq")
    checkpoint.mkdir()
    with pytest.raises(RepositoryError, match="would delete the checkpoint"):
        repository.remove("m")
