"""Finding and downloading checkpoints. Every address leads to a server on loopback."""

import json
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.checkpoint.file_server import COMMIT, FileServer
from tests.fixtures import CHECKPOINTS, checkpoint_path, expected
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.catalog import CATALOG
from unmoor.checkpoint.sources import locate, open_tokenizer
from unmoor.cli.main import run
from unmoor.errors import CheckpointError
from unmoor.nemo import megatron_utils

DATA = random.Random(0).randbytes(100_000)
NEMO = checkpoint_path("nemo1-gpt2b-style")


def loopback_only(host, *arguments, resolve=socket.getaddrinfo, **keywords):
    assert host == "127.0.0.1"
    return resolve(host, *arguments, **keywords)


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with FileServer() as server:
        settings = {"UNMOOR_CACHE": tmp_path / "cache", "NGC_CLI_API_URL": server.url, "NO_PROXY": "127.0.0.1"}
        settings |= {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": tmp_path / "hub", "HF_TOKEN": "hf_test"}
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        for name in ("NGC_API_KEY", "NGC_CLI_API_KEY"):
            monkeypatch.delenv(name, raising=False)
        # huggingface_hub read its variables when it was imported.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + template[template.index("/{repo_id}") :]
        )
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        yield server
        server.shutdown()


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("no/such/folder", "does not exist"),
        ("", "does not exist"),
        ("x" * 5000, "does not exist"),
        ("owner/model", "write hf:owner/model"),
        ("mistral7b", "Did you mean mistral-7b"),
        ("megatron-bert-cased", "--tokenizer"),
        ("hf:../x", "not of the form"),
        ("hf:a/b@../x", "not of the form"),
        ("hf:a/b", "The hub has no a/b"),
        ("ngc:nvidia/model", "VERSION"),
        ("ngc:nvidia/model:1/../../x", "not of the form"),
        ("ngc:nvidia/model:1", "404"),
        (Path(__file__), "not a checkpoint"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_source_gets_its_remedy(source, message):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(source)


def test_a_url_is_fetched_once_with_progress(server, capsys):
    server.files["/a model.nemo"] = NEMO.read_bytes()
    for _ in range(2):
        assert open_checkpoint(f"{server.url}/a%20model.nemo").spec == open_checkpoint(NEMO).spec
    assert server.gets() == ["/a model.nemo"]
    printed = capsys.readouterr()
    assert "Downloading a model.nemo" in printed.err
    assert not printed.out


def test_a_signature_stays_out_of_messages(server):
    with pytest.raises(CheckpointError, match="/gone answered 404") as caught:
        locate(f"{server.url}/gone?signature=secret")
    assert "secret" not in str(caught.value)


def interrupt(server, source):
    server.cut_after = 20_000
    with pytest.raises(CheckpointError, match="continues where it stopped"):
        locate(source)
    server.cut_after = None


def test_an_interrupted_download_is_hidden_and_resumed(server, tmp_path):
    server.files["/file"] = DATA
    interrupt(server, f"{server.url}/file")
    assert not list(tmp_path.rglob("file"))
    assert locate(f"{server.url}/file").read_bytes() == DATA
    assert server.sent < len(DATA) + 10


@pytest.mark.parametrize(("honours_ranges", "later"), [(False, DATA), (True, DATA[::-1])], ids=["no ranges", "changed"])
def test_a_download_that_cannot_be_resumed_starts_again(server, honours_ranges, later):
    server.files["/file"] = DATA
    interrupt(server, f"{server.url}/file")
    server.honours_ranges, server.files["/file"] = honours_ranges, later
    assert locate(f"{server.url}/file").read_bytes() == later


def locate_in_processes(source, count):
    script = "import sys; from unmoor.checkpoint.sources import locate; print(locate(sys.argv[1]).stat().st_size)"
    command = [sys.executable, "-c", script, source]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]
    return [int(process.communicate(timeout=120)[0]) for process in processes]


def test_processes_that_ask_together_download_once(server):
    server.files["/file"], server.delay = DATA, 1
    assert locate_in_processes(f"{server.url}/file", 4) == [len(DATA)] * 4
    assert server.gets() == ["/file"]


def test_only_the_needed_files_of_a_repository_are_fetched_and_only_once(server):
    needed = {"config.json", "tokenizer.json", "model-00001-of-00001.safetensors", "model.safetensors.index.json"}
    others = {"README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "model.nemo", "model.py"}
    server.add_repository("a/b", {name: name.encode() for name in needed | others})
    assert set(files_in(locate("hf:a/b", "tokenizer"))) == {"config.json", "tokenizer.json"}
    assert files_in(locate("hf:a/b")) == {name: name.encode() for name in needed}
    downloads = [path for path in server.gets() if "/resolve/" in path]
    assert len(downloads) == len(needed)
    assert all(headers["Authorization"] == "Bearer hf_test" for _, _, headers in server.requests)

    server.requests.clear()
    assert locate("hf:a/b") == locate(f"hf:a/b@{COMMIT}")
    script = "import sys, unmoor.checkpoint.sources as s; s.locate('hf:a/b'); sys.exit('httpx2' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not server.requests


def test_a_repository_with_nemo_files(server):
    server.add_repository("a/one", {"README.md": b"", "gpt.nemo": NEMO.read_bytes()})
    server.add_repository("a/two", {"x.nemo": b"x", "y.nemo": b"y"})
    assert open_checkpoint("hf:a/one").spec == open_checkpoint(NEMO).spec
    with pytest.raises(CheckpointError, match="Choose one"):
        locate("hf:a/two")
    assert locate("hf:a/two/y.nemo").read_bytes() == b"y"
    with pytest.raises(CheckpointError, match="Choose one"):
        locate("hf:a/two")


def test_a_hub_download_is_resumed_and_checked(server):
    server.add_repository("a/b", {"model.nemo": DATA})
    interrupt(server, "hf:a/b")
    server.sent = 0
    assert locate("hf:a/b").read_bytes() == DATA
    assert server.sent < len(DATA) / 2

    server.add_repository("a/c", {"model.nemo": DATA})
    server.files[f"/a/c/resolve/{COMMIT}/model.nemo"] = DATA[::-1]
    with pytest.raises(CheckpointError, match="checksum"):
        locate("hf:a/c")


def test_a_cache_that_transformers_filled_opens_offline(tmp_path, monkeypatch):
    storage = tmp_path / "hub/models--a--b"
    for name in ("refs/main", f"snapshots/{COMMIT}/config.json", f"snapshots/{COMMIT}/model.safetensors"):
        (storage / name).parent.mkdir(parents=True, exist_ok=True)
        (storage / name).write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("hf:a/b") == storage / "snapshots" / COMMIT
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        locate("hf:a/c")


@pytest.mark.parametrize(
    ("key", "listing"),
    [(None, "/v2/models/org/o/team/t/m/1/files"), ("nvapi-test", "/v2/org/o/team/t/models/m/1/files")],
)
def test_a_version_on_ngc(server, monkeypatch, key, listing):
    monkeypatch.setenv("NGC_API_KEY", key or "")
    for page, (name, data) in enumerate({"notes/README": b"", "model.nemo": NEMO.read_bytes()}.items()):
        body = {"filepath": [name], "urls": [f"{server.url}/signed/{page}"], "paginationInfo": {"totalPages": 2}}
        server.files |= {f"{listing}?page-number={page}": json.dumps(body).encode(), f"/signed/{page}": data}
    for _ in range(2):
        assert open_checkpoint("ngc:o/t/m:1").spec == open_checkpoint(NEMO).spec
    bearer = key and f"Bearer {key}"
    assert [headers["Authorization"] for _, _, headers in server.requests] == [bearer, bearer, None, None]


def test_ngc_cannot_choose_where_a_file_goes(server):
    server.files["/v2/models/org/o/m/1/files"] = json.dumps({"filepath": ["../x"], "urls": [server.url]}).encode()
    with pytest.raises(CheckpointError, match="leaves the model's folder"):
        locate("ngc:o/m:1")


def test_the_catalog_supplies_what_the_345m_files_lack(server, monkeypatch):
    name, rank = "megatron-gpt-345m-style", "release/mp_rank_00/model_optim_rng.pt"
    server.add_repository("openai-community/gpt2", files_in(CHECKPOINTS / name / "tokenizer"))
    server.files[f"/v2/models/nvidia/megatron_lm_345m/versions/v0.0/files/{rank}"] = (
        checkpoint_path(name) / rank
    ).read_bytes()
    checkpoint, case = open_checkpoint("megatron-gpt-345m"), expected(name)["cases"][0]
    assert checkpoint.spec.heads == 16
    assert checkpoint.load_tokenizer().encode(case["text"]) == case["token_ids"]
    assert Path(megatron_utils.get_megatron_merges_file("megatron-gpt-345m")).name == "merges.txt"


def test_the_catalog_knows_which_vocabularies_are_cased(server):
    vocab = b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nword\nWord\n"
    server.add_repository("google-bert/bert-base-uncased", {"vocab.txt": vocab})
    server.files["/v2/models/nvidia/biomegatron345mcased/versions/0/files/vocab.txt"] = vocab
    assert open_tokenizer("megatron-bert-uncased").encode("Word") == [2, 5, 3]
    assert open_tokenizer("biomegatron-bert-345m-cased").encode("Word") == [2, 6, 3]
    assert Path(megatron_utils.get_megatron_vocab_file("megatron-bert-345m-uncased")).read_bytes() == vocab


def test_another_checkpoint_lends_its_tokenizer():
    case = expected("nemo1-gpt2b-style")["cases"][0]
    assert open_tokenizer(NEMO).encode(case["text"]) == case["token_ids"]


def test_the_catalog_is_listed(server, capsys):
    run(["catalog"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(CATALOG)
    locations = {model.pretrained_model_name: model.location for model in megatron_utils.list_available_models()}
    assert len(locations) == 8
    assert locations["biomegatron-bert-345m-cased"] == (
        f"{server.url}/v2/models/nvidia/nemo/biomegatron345mcased/versions/1/files/BioMegatron345mCased.nemo"
    )
    assert len(megatron_utils.get_megatron_lm_models_list()) == 7
    assert megatron_utils.get_megatron_tokenizer("megatron-bert-cased") == "bert-large-cased"
    assert megatron_utils.get_megatron_merges_file("megatron-bert-cased") is None
    with pytest.raises(ValueError, match="megatron-gpt-345m"):
        megatron_utils.get_megatron_vocab_file("gpt2")
    assert not server.requests


def test_a_tokenizer_that_is_only_named_comes_from_the_hub(server):
    name = "nemo1-llama31-torchdist"
    path, facts = checkpoint_path(name), expected(name)
    run(["inspect", str(path)])
    assert not server.requests
    with pytest.raises(CheckpointError, match=r"The hub has no example-org/tiny-llama.*--tokenizer"):
        open_checkpoint(path).load_tokenizer()

    server.add_repository("example-org/tiny-llama", {"model.nemo": DATA})
    assert open_checkpoint(path).tokenizer_description is None
    assert not server.gets()[-1].endswith(".nemo")

    server.add_repository("example-org/tiny-llama", files_in(CHECKPOINTS / name / facts["external_tokenizer"]))
    checkpoint, case = open_checkpoint(path), facts["cases"][0]
    assert checkpoint.spec.vocab_size == facts["vocab_size"]
    assert checkpoint.load_tokenizer().encode(case["text"]) == case["token_ids"]
