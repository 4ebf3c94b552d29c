import csv
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.fixtures import checkpoint_path
from tests.reference import ReferenceBackend
from tests.serve.toys import Echo, Words
from unmoor.api import Model
from unmoor.checkpoint import open_checkpoint
from unmoor.errors import ServerError, UnmoorError
from unmoor.model.graph import build_graph
from unmoor.serve.dialects import tensor_model

NEMO = checkpoint_path("nemo1-gpt2b-style")
SMALL = ("--input-length", 20, "--output-length", 5, "--requests", 3)


@pytest.fixture
def model():
    checkpoint = open_checkpoint(NEMO)
    backend = ReferenceBackend(build_graph(checkpoint.spec, checkpoint.weights))
    tokenizer = checkpoint.load_tokenizer().replace(chat_template="Q: {{ messages[0].content }}")
    with Model(backend, tokenizer) as model:
        yield model


@pytest.mark.parametrize("mode", ["online", "offline"])
@pytest.mark.parametrize(
    ("dialect", "decoupled", "way"),
    [
        *((dialect, True, (way,)) for dialect in ("vllm", "tensorrtllm", "nemo") for way in ("grpc", "http")),
        ("nemo", False, ("grpc",)),
        ("tensorrtllm", False, ("http",)),
        ("vllm", True, ("openai",)),
        ("vllm", True, ("openai", "--chat")),
    ],
)
def test_the_engine_does_exactly_the_work_that_is_reported(printed, serve, model, dialect, decoupled, way, mode):
    ports = serve({"m": tensor_model(model, dialect, decoupled)}).ports
    remote = ("-i", *way, "-p", ports.grpc if "grpc" in way else ports.http)
    flags = ("-b", "1,3", "--profile-mode", mode, "--tokenizer", NEMO, "--json")
    profile = json.loads(printed("profile", "-m", "m", *remote, *SMALL, *flags))
    streamed = mode == "online" and decoupled
    assert profile["mode"] == ("online" if streamed else "offline")
    assert profile["output_counted_by"] == ("request" if dialect == "nemo" else "server")
    assert [run["concurrency"] for run in profile["runs"]] == [1, 3]
    for run in profile["runs"]:
        assert (run["requests"], run["failed"], run["input_tokens"], run["output_tokens"]) == (3, 0, 20, 5)
        assert (run["first_token_ms"] is not None) == streamed
        assert run["output_tokens_per_s"] == pytest.approx(5 * run["requests_per_s"], rel=0.01)
    assert model.stats().generated_tokens == 1 + 5 + 2 * 3 * 5  # a probe, a warm-up and the two runs


@pytest.mark.parametrize("way", ["grpc", "http", "openai"])
def test_default_lengths_fit_a_short_context(printed, serve, model, caplog, way):
    ports = serve({"m": tensor_model(model, "nemo")}).ports
    remote = ("-i", way, "-p", ports.grpc if way == "grpc" else ports.http)
    [run] = json.loads(printed("profile", "-m", "m", *remote, "--requests", 1, "--tokenizer", NEMO, "--json"))["runs"]
    assert (run["input_tokens"], run["output_tokens"], run["failed"]) == (48, 48, 0)
    assert "holds 128 tokens" in caplog.text


def test_a_local_server_gets_the_repositorys_tokenizer(printed, serve, model):
    printed("import", "-m", "m", "-s", NEMO)
    port = serve({"m": tensor_model(model, "nemo")}).ports.grpc
    assert json.loads(printed("profile", "-m", "m", "-p", port, *SMALL, "--json"))["runs"][0]["input_tokens"] == 20


def test_pieces_are_never_taken_for_tokens(printed, serve):
    port = serve({"m": Words()}).ports.grpc
    with pytest.raises(ServerError, match="--tokenizer"):
        printed("profile", "-m", "m", "-p", port, *SMALL)
    profile = json.loads(printed("profile", "-m", "m", "-p", port, *SMALL, "--tokenizer", NEMO, "--json"))
    assert profile["output_counted_by"] == "tokenizer"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("-b", "0"), "from 1 to"),
        (("-b", "many"), "1,4,16"),
        (("-b", 8, "--requests", 2), "--requests"),
        (("--requests", 10**9), "at most"),
        (("--backend", "nemo"), "vllm backend"),
        (("--chat",), "-i openai"),
        (("--report", "absent/report.html"), "no folder"),
        (("--input-length", 400), "128"),
        (("--input-length", 100, "--output-length", 100), "context of 128"),
        (("-m", "absent"), "absent"),
    ],
)
def test_a_profile_that_cannot_be_made_is_refused(printed, serve, model, flags, named):
    port = serve({"m": tensor_model(model), "echo": Echo()}).ports.grpc
    with pytest.raises(UnmoorError, match=named):
        printed("profile", "-m", "m", "-p", port, *flags)


class PlainOpenAi(BaseHTTPRequestHandler):
    """A strict server that ends each answer by closing the connection, and fails the request numbered `failing`."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, self.headers["authorization"], body["prompt"]))
        self.send_response(400 if "ignore_eos" in body else 200)
        self.end_headers()
        if "ignore_eos" in body:
            self.wfile.write(b'{"error": {"message": "Unrecognized request argument supplied: ignore_eos"}}')
            return
        usage = {"prompt_tokens": 1 + len(body["prompt"].split()), "completion_tokens": 4}
        events = [{"choices": [{"text": "two tokens"}]}] * 2 + [{"choices": [], "usage": usage}]
        if len(self.server.seen) == self.server.failing:
            events[1:] = [{"error": {"message": "out of memory"}}]
        lines = [": comment", *(f"data: {json.dumps(event)}" for event in events), "data: [DONE]", ""]
        self.wfile.write("\r\n\r\n".join(lines).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def plain_openai():
    with ThreadingHTTPServer(("127.0.0.1", 0), PlainOpenAi) as server:
        server.seen, server.failing = [], None
        server.flags = ("-i", "openai", "-u", f"http://127.0.0.1:{server.server_port}/proxy/v1/", *SMALL)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_any_openai_style_server_with_no_tokenizer_at_hand(printed, plain_openai, home):
    name = '=HYPERLINK("x"),<script>[/b]'
    flags = ("-m", name, *plain_openai.flags, "--api-key", "sesame")
    [row] = csv.DictReader(printed("profile", *flags, "--format", "csv", "--report", "report.html").splitlines())
    assert (row["model"], row["input_tokens"], row["output_tokens"]) == (f"'{name}", "20.0", "4.0")
    assert {seen[:2] for seen in plain_openai.seen} == {("/proxy/v1/completions", "Bearer sesame")}
    page = (home / "report.html").read_text()
    assert "<svg" in page
    assert "&lt;script&gt;" in page
    assert not any(outside in page for outside in ("<script", "src=", "href=", "url("))
    assert name in printed("profile", *flags)
    prompts = [prompt for *_, prompt in plain_openai.seen if len(prompt.split()) == 19]
    assert len(set(prompts)) == len(prompts) == 8


def test_a_failed_request_is_counted_and_fails_the_command(printed, plain_openai, capsys):
    plain_openai.failing = 6
    with pytest.raises(ServerError, match="out of memory"):
        printed("profile", "-m", "m", *plain_openai.flags, "--json")
    [run] = json.loads(capsys.readouterr().out)["runs"]
    assert (run["requests"], run["failed"]) == (3, 1)
