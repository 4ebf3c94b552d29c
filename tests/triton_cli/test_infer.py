import json

import pytest

from tests.serve.toys import Batched, Echo, Words
from unmoor.errors import UnmoorError


@pytest.fixture(params=["grpc", "http"])
def infer(request, printed, serve):
    ports = serve({"echo": Echo(), "batched": Batched(), "words": Words()}).ports
    return lambda *flags: printed("infer", *flags, "-i", request.param, "-p", getattr(ports, request.param))


@pytest.mark.parametrize("model", ["echo", "batched", "words"])
def test_text_comes_back_unchanged(infer, model):
    assert infer("-m", model, "--prompt", "東京 🚀\u2028[b] \n") == "東京 🚀\u2028[b] \n\n"


def test_only_the_settings_that_are_given_are_sent(infer):
    def seen(*flags):
        return json.loads(json.loads(infer("-m", "echo", "--prompt", "a", "--json", *flags))["seen"][0])

    assert seen() == {}
    assert seen("--max-tokens", 7, "--temperature", 0.5) == {"max_tokens": [7], "temperature": [0.5]}


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("-m", "echo"), "Pass --prompt"),
        (("-m", "echo", "--prompt", "\udcff"), "UTF-8"),
        (("-m", "batched", "--prompt", "a", "--temperature", 1), "no input for --temperature"),
        (("-m", "echo", "--prompt", "!fail"), "model failed"),
        (("-m", "words", "--prompt", "!fail"), "model failed"),
    ],
)
def test_a_failure_names_its_cause(infer, flags, named):
    with pytest.raises(UnmoorError, match=named):
        infer(*flags)
