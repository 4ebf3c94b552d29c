from dataclasses import replace

import pytest

from tests.quantize.models import LLAMA, TEXT, saved
from tests.text.kinds import tokenizer_of
from tests.tiny import random_graph


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    graph = random_graph(replace(LLAMA, vocab_size=tokenizer_of("gpt2").vocab_size, layers=1))
    return saved(graph, tmp_path_factory.mktemp("source") / "model")


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT)
    return str(path)


@pytest.fixture(autouse=True)
def little_held_out(monkeypatch):
    monkeypatch.setattr("unmoor.quantize.samples.HELD_OUT_TOKENS", 64)
