import json
import shutil

import pytest

from tests.cli.processes import job
from tests.fixtures import CHECKPOINTS, checkpoint_path
from unmoor.errors import NotFoundError, UnmoorError

NEMO = checkpoint_path("nemo1-gpt2b-style")


@pytest.mark.parametrize("source", ["local:{}", "{}", "~/run", "run"])
def test_a_folder_is_imported_by_its_absolute_path(printed, home, source):
    folder = shutil.copytree(checkpoint_path("nemo2-llama3"), home / "run")
    printed("import", "-m", "m", "-s", source.format(folder), "--backend", "nemo", "--model-store", "store")
    [entry] = json.loads(printed("list", "--model-repository", "store", "--json"))
    assert entry == {"name": "m", "version": 1, "backend": "nemo", "source": str(folder), "options": {}}


def test_the_loading_flags_are_kept(printed, home):
    fixture = shutil.copytree(CHECKPOINTS / "megatron-llama-tp2", home / "run")
    (home / "chat.jinja").write_text("{{ messages[0].content }}", encoding="utf-8-sig")
    flags = ("--tokenizer", "run/tokenizer", "--quantize", "int8", "--chat-template", "chat.jinja", "--no-speculation")
    printed("import", "-m", "m", "-s", "run/model", *flags)
    assert json.loads(printed("list", "--json"))[0]["options"] == {
        "tokenizer": str(fixture / "tokenizer"),
        "quantize": "int8",
        "chat_template": "{{ messages[0].content }}",
        "speculate": False,
    }


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ((), "--source"),
        (("-s", "local:absent"), "does not exist"),
        (("-s", "empty"), "not a checkpoint"),
        (("-s", "cut.nemo"), "cut.nemo"),
        (("-s", checkpoint_path("megatron-llama-tp2")), "--tokenizer"),
        (("-s", NEMO, "--device", "cuda:99"), "cuda"),
        (("-s", NEMO, "--max-context", 4096), "128 tokens"),
    ],
)
def test_a_failed_import_leaves_nothing_behind(printed, home, flags, named):
    (home / "empty").mkdir()
    (home / "cut.nemo").write_bytes(NEMO.read_bytes()[:50_000])
    with pytest.raises(UnmoorError, match=named):
        printed("import", "-m", "m", *flags)
    assert not (home / "models").exists()


def test_remove_refuses_a_path(printed, home):
    printed("import", "-m", "x", "-s", NEMO, "--repo", home)
    printed("import", "-m", "m", "-s", NEMO)
    with pytest.raises(NotFoundError):
        printed("remove", "-m", "../x")
    assert (home / "x/1/unmoor.json").exists()


def test_list_says_why_a_model_cannot_be_served(printed, home):
    (home / "models/resnet/1").mkdir(parents=True)
    (home / "models/resnet/config.pbtxt").write_text('backend: "onnxruntime"')
    assert "resnet: cannot be served: 'resnet' needs Triton's onnxruntime backend" in printed("list")


@pytest.mark.parametrize("command", ["list", "remove -m m", "stop", "status", "config -m m -i http", "metrics"])
def test_a_command_that_loads_no_model_imports_no_heavy_library(printed, free_ports, command):
    printed("import", "-m", "m", "-s", NEMO)
    port = [] if command.startswith(("list", "remove")) else ["-p", str(free_ports[0])]
    report = "import atexit; atexit.register(lambda: print('\\0', *sys.modules))"
    with job(*command.split(), *port, first=report) as process:
        imported = set(process.communicate()[0].split("\0")[1].split())
    assert "unmoor.cli.main" in imported
    assert not imported & {"numba", "huggingface_hub", "tokenizers", "starlette", "jinja2", "unmoor.api"}
