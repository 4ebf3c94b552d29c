"""The manual's links resolve, and its examples run as they are written.

Each page's `sh` and `python` blocks run in order, in a new home folder that holds the files which they name. The hub's
cache holds a tiny model under each name that they use. They run where loopback is the only network, so the default
ports are free. A server runs until the next one starts or the page ends, as if in another terminal.
"""

import argparse
import ast
import contextlib
import functools
import io
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from tests.fixtures import CHECKPOINTS
from tests.isolation import isolated
from tests.tiny import random_graph
from unmoor.cli.commands import app
from unmoor.cli.main import run
from unmoor.model.spec import Rotary
from unmoor.paths import cache_folder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
HUB_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2"]

# A command or Python block that matches one of these is parsed and not run. Every other one is run.
ONLY_PARSED = {
    "installs or tests Unmoor": r"pip install|^(scripts/|pytest )",
    "takes measurements": r"-m benchmarks\.|^performance\.md:",
    "needs GPUs or other machines": r"^scaling\.md:|--ray-address|example\.com",
    "needs Ray, which tests/serve/test_ray.py starts": r"^clusters\.md:",
    "needs a real Triton, which tests/deploy starts": r"^tritonserver |^from pytriton",
    "needs lm-evaluation-harness": r"^lm_eval ",
}


class Example(NamedTuple):
    page: Path
    line: int
    language: str
    text: str  # a block of Python, or one line of shell with its continuations

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def is_run(self):
        return not any(re.search(rule, part) for rule in ONLY_PARSED.values() for part in (str(self), self.text))


@functools.cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def examples_of(page):
    for block in tokens_of(page):
        if block.type == "fence" and block.info == "python":
            yield Example(page, block.map[0] + 1, "python", block.content)
        elif block.type == "fence" and block.info == "sh":
            for line in re.finditer(r"^[^#\n](\\\n|.)*", block.content, re.MULTILINE):
                number = block.map[0] + 2 + block.content.count("\n", 0, line.start())
                yield Example(page, number, "sh", line[0].replace("\\\n", ""))


def commands_of(example):
    """The words of each command on the line, and the file that its output goes to."""
    for command in example.text.split(" && "):
        words = shlex.split(command, comments=True)
        yield (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)


def anchors_of(page):
    """As GitHub makes them."""
    tokens = tokens_of(page)
    titles = [tokens[number + 1].content for number, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def links_of(page):
    attributes = [part.attrs for token in tokens_of(page) for part in token.children or ()]
    targets = [urlsplit(each[key]) for each in attributes for key in ("href", "src") if key in each]
    return [((page.parent / to.path).resolve() if to.path else page, to.fragment) for to in targets if not to.scheme]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in links_of(page):
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{target.name} has no #{anchor}"


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links_of(PAGES[0])}


@pytest.mark.parametrize("example", [each for page in PAGES for each in examples_of(page) if not each.is_run], ids=str)
def test_an_example_that_cannot_run_here_parses(example, monkeypatch):
    if example.language == "python":
        for statement in ast.parse(example.text).body:
            if isinstance(statement, ast.ImportFrom) and statement.module.startswith("unmoor"):
                exec(ast.unparse(statement), {})
        return
    for words, _ in commands_of(example):
        for place, word in enumerate(words):
            if word in ("unmoor", ".venv/bin/unmoor"):
                parse_command(get_command(app), words[place + 1 :])
            elif word.startswith("benchmarks."):
                parse_benchmark(word, words[place + 1 :], monkeypatch)
            elif word.startswith(("scripts/", "tests/")):
                assert (ROOT / word).exists()


def parse_command(group, words):
    command = group.commands[words[0]]
    if hasattr(command, "commands"):
        parse_command(command, words[1:])
    else:
        command.make_context(words[0], words[1:])


def parse_benchmark(module, arguments, monkeypatch):
    class Parsed(BaseException):
        pass

    def parse_and_stop(parser, *_):
        assert not parser.parse_known_args(arguments)[1]
        raise Parsed

    path = ROOT / module.replace(".", "/")
    source = (path / "__main__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8")
    if arguments not in ([], ["--help"]):
        assert ".parse_args(" in source  # or nothing would stop the benchmark from running
        monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        try:
            with pytest.raises(Parsed):
                runpy.run_module(module, run_name="__main__")
        except ModuleNotFoundError as error:
            if error.name.startswith(("unmoor", "benchmarks", "tests")):
                raise
            pytest.skip(f"{module} needs {error.name}")


@isolated
def test_the_other_examples_run(tmp_path, monkeypatch):
    """One test for all the pages, since its process takes seconds to import PyTorch."""
    fill_the_hubs_cache(tmp_path / "hub", monkeypatch)
    save_a_nemo_file(nemo_file := tmp_path / "model.nemo")
    calibrate_on_little_text(monkeypatch)
    monkeypatch.setenv("UNMOOR_CACHE", str(cache_folder("")))
    for variable in ("XDG_STATE_HOME", "UNMOOR_API_KEY"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    reader = Reader(monkeypatch)
    for page in PAGES:
        monkeypatch.setenv("HOME", str(home := furnished(tmp_path / page.stem, nemo_file)))
        monkeypatch.chdir(home)
        for example in examples_of(page):
            if example.is_run:
                reader.try_out(example)
        reader.stop_servers()


class Reader:
    """Runs an example until it ends or its server is ready."""

    def __init__(self, monkeypatch):
        from unmoor.serve.server import Server

        self._serving, self._outcome, serve = [], Future(), Server.run

        def serve_and_go_on(server, on_ready=None):
            self.stop_servers()
            self._serving.append((server, threading.current_thread()))
            serve(server, lambda: self._outcome.set_result(None))

        monkeypatch.setattr(Server, "run", serve_and_go_on)

    def try_out(self, example):
        outcome = self._outcome = Future()

        def work():
            try:
                run_example(example)
            except BaseException as error:
                error.add_note(f"The example is at {example}.")
                outcome.set_exception(error)
            if not outcome.done():
                outcome.set_result(None)

        if "unmoor start" in example.text:  # it serves from another process
            self.stop_servers()
        threading.Thread(target=work, daemon=True).start()
        outcome.result()

    def stop_servers(self):
        from unmoor.serve.launching.lifetime import started_servers

        while self._serving:
            server, thread = self._serving.pop()
            server.stop()
            thread.join()
        for detached in started_servers():
            detached.stop()


def run_example(example):
    if example.language == "python":
        exec(compile(example.text, str(example), "exec"), {"__name__": "__main__"})
        return
    for (program, *arguments), output in commands_of(example):
        if program == "curl":
            subprocess.run(["curl", "--fail", "--silent", "--show-error", *arguments], check=True)
            continue
        assert program == "unmoor", "Add a rule to ONLY_PARSED for a program that cannot run here."
        with contextlib.redirect_stdout(io.StringIO()) if output else contextlib.nullcontext():
            assert run(arguments) == 0


def furnished(home, nemo_file):
    """A folder with the files that the examples name."""
    from tests.quantize.models import TEXT

    (home / "runs/llama").mkdir(parents=True)
    links = {
        "runs/llama/iter_0020000": "megatron-llama-tp2/model/iter_0000100",
        "tokenizer.model": "megatron-llama-tp2/tokenizer/tokenizer.model",
        "base": "nemo2-llama-lora/model",
        "lora": "nemo2-llama-lora/adapter",
    }
    for name, target in links.items():
        (home / name).symlink_to(CHECKPOINTS / target)
    (home / "model.nemo").symlink_to(nemo_file)
    chats = [json.dumps([{"role": "user", "content": f"What is {number} squared?"}]) for number in range(8)]
    for name, text in {"book.txt": TEXT, "prompts.txt": "One\nTwo\n", "chats.jsonl": "\n".join(chats)}.items():
        (home / name).write_text(text)
    return home


def tiny_graph(vocab_size):
    """Wide enough for two ranks to hold whole groups of weights, and long enough for `profile`'s defaults."""
    from tests.quantize.models import LLAMA

    sizes = {"context_length": 320, "head_size": 64, "rotary": Rotary(64), "ffn_size": 256, "layers": 1}
    return random_graph(replace(LLAMA, vocab_size=vocab_size, **sizes))


def save_a_nemo_file(path):
    from tests.checkpoint.megatron_writer import VOCAB_SIZE, Layout, save_nemo1

    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer = {"library": "sentencepiece", "model": f"nemo:{'0' * 32}_tokenizer.model", "chat_template": template}
    save_nemo1(path, tiny_graph(VOCAB_SIZE), Layout(changes={"tokenizer": tokenizer}))


def fill_the_hubs_cache(hub, monkeypatch):
    from tests.text.kinds import GPT2_FOLDER, tokenizer_of
    from unmoor.checkpoint.huggingface.writing import convert
    from unmoor.checkpoint.record import Checkpoint

    tokenizer = tokenizer_of("huggingface")
    graph = tiny_graph(tokenizer.vocab_size)
    parts = {"load_tokenizer": lambda: tokenizer, "tokenizer_description": tokenizer.kind}
    for name in HUB_MODELS:
        storage = hub / f"models--{name.replace('/', '--')}"
        convert(Checkpoint(format="test", spec=graph.spec, weights=graph.weights, **parts), storage / "snapshots/main")
        files = [path.name for path in (storage / "snapshots/main").iterdir()]
        (storage / "trees").mkdir()
        (storage / "trees/main.json").write_text(json.dumps({"files": files}))
    # NeMo's megatron_utils asks this repository for vocab.json and merges.txt.
    shutil.copytree(GPT2_FOLDER, hub / "models--openai-community--gpt2/snapshots/main", dirs_exist_ok=True)
    monkeypatch.setenv("HF_HUB_CACHE", str(hub))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(hub))


def calibrate_on_little_text(monkeypatch):
    from unmoor.quantize.samples import write_samples

    def write_few(model, recipe):
        return write_samples(model, replace(recipe, samples=4, sequence_length=32))

    monkeypatch.setattr("unmoor.quantize.run.write_samples", write_few)
    monkeypatch.setattr("unmoor.quantize.samples.HELD_OUT_TOKENS", 64)
