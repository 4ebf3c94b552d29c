"""Each stated limit, on each protocol. `python -m benchmarks.soak.limits` tries them at full size, and times them."""

import asyncio
import gc
import gzip
import json
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tests.engine.scripted import ScriptedBackend, scripted_model
from tests.serve.clients import connect, generate, open_request, request, stream, tensors
from tests.serve.toys import Echo, Words, eventually
from unmoor.client.over_grpc import infer_request
from unmoor.errors import RequestError
from unmoor.serve import limits, listeners, memory, prompts
from unmoor.serve.dialects import dialect_signature, tensor_model
from unmoor.serve.http import event_stream, plain_error
from unmoor.serve.kserve import grpc_service
from unmoor.serve.kserve.bodies import read_generation
from unmoor.serve.registry import FixedRepository
from unmoor.serve.sampling import SamplingFields
from unmoor.serve.served import Served
from unmoor.serve.server import Server, ServerOptions
from unmoor.serve.tensors import strings
from unmoor.serve.threads import HUGE_SIZE, off_loop
from unmoor.text.grammar import MAX_GRAMMAR_CHARACTERS

DIALECTS = ("vllm", "tensorrtllm", "nemo")
ECHO = "/v2/models/echo/generate"
HELLO = [{"role": "user", "content": "a"}]
TEMPLATE = '{# <tool_call> "arguments": #}{{ tools | tojson(indent=4) }}{{ messages }}'
LARGE = "a" * 2 * memory.SMALL_BODY_BYTES


@pytest.fixture(scope="module")
def model():
    model = scripted_model(speculate=False)
    model.tokenizer = model.tokenizer.replace(chat_template=TEMPLATE)
    return model


@pytest.fixture(scope="module")
def ports(model):
    loaders = {name: partial(tensor_model, model, name) for name in DIALECTS} | {"echo": Echo}
    repository = FixedRepository({name: {1: loader} for name, loader in loaders.items()})
    with Server(repository, ServerOptions(http_port=0, grpc_port=0, metrics_port=None)) as server:
        yield server.ports


def complete(ports, **fields):
    return request(ports, "POST", "/v1/completions", json={"model": "vllm", "prompt": "a", "max_tokens": 1, **fields})


def chat(ports, **fields):
    return request(ports, "POST", "/v1/chat/completions", json={"model": "vllm", "messages": HELLO, **fields})


def test_bodies_past_the_limits_are_refused(ports):
    megabytes = [b" " * 2**20] * (limits.MAX_BODY_BYTES // 2**20 + 1)
    small, zipped = gzip.compress(b'{"text_input": "a"}'), {"content-encoding": "gzip"}
    for content, headers, status, words in [
        (b"".join(megabytes), {}, 413, "64 MiB"),
        (iter(megabytes), {}, 413, "64 MiB"),
        (gzip.compress(b"".join(megabytes), 1), zipped, 413, "64 MiB"),
        (small[:-4], zipped, 400, "whole gzip"),
        (b"{}", zipped, 400, "not valid gzip"),
        (small, {"content-encoding": "br"}, 400, "not supported"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, {}, 400, "nested"),
        (b'{"a":[' + b"0," * 2**21 + b"0]}", {}, 400, "too many values"),
        (b'\xef\xbb\xbf{"text_input": "\\\\\\"' + b"[{" * 99 + b'"}\r\n', {}, 200, "[{[{"),
    ]:
        response = request(ports, "POST", ECHO, content=content, headers=headers)
        assert response.status_code == status and words in response.text
    with connect(ports, "grpc") as client, pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
        client.infer("echo", tensors("grpc", text_input=[b"".join(megabytes)]), compression_algorithm="gzip")


def test_a_route_that_needs_no_key_reads_no_body(ports):
    assert request(ports, "GET", "/v2/health/live", content=b"?", headers={"content-encoding": "gzip"}).is_success


def test_an_endless_header_is_cut_off(ports):
    with socket.create_connection(("127.0.0.1", ports.http), timeout=60) as connection:
        answer = b""
        with suppress(ConnectionError):
            connection.sendall(b"GET /v2 HTTP/1.1\r\nX: " + b"a" * 2**22 + b"\r\n\r\n")
            answer = connection.recv(100)
    assert not answer or answer.startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(
    ("wire", "code"),
    [
        (b"\x2a\x05cut", "INVALID_ARGUMENT"),
        (b"\xff" * 9999, "INVALID_ARGUMENT"),
        (service_pb2.ModelInferRequest(outputs=[{}] * 5000).SerializeToString(), "RESOURCE_EXHAUSTED"),
        (service_pb2.ModelInferRequest(inputs=[{"name": "a" * 2**23}]).SerializeToString(), "RESOURCE_EXHAUSTED"),
    ],
    ids=["cut short", "noise", "many fields", "large outside the raw contents"],
)
def test_a_grpc_message_is_checked_before_it_is_parsed(ports, wire, code, caplog):
    with grpc.insecure_channel(f"127.0.0.1:{ports.grpc}") as channel:
        unary = channel.unary_unary(f"/{grpc_service.SERVICE}/ModelInfer").future(wire)
        streamed = channel.stream_stream(f"/{grpc_service.SERVICE}/ModelStreamInfer")(iter([wire]))
        assert unary.code().name == streamed.code().name == code
    assert not caplog.text


def test_raw_contents_may_fill_a_grpc_message(ports):
    [reply] = stream(ports, "echo", text_input=[text := b"a" * 2**24])
    assert reply["text_output"][0] == text


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"n": 129}, "from 1 to 128"),
        ({"stop": ["a"] * 65}, "the limit is 64"),
        ({"stop": "a" * 1025}, "1 to 1024 characters"),
        ({"bad_words": ["a"] * 1025}, "the limit is 1024"),
        ({"guided_regex": "a" * (MAX_GRAMMAR_CHARACTERS + 1)}, "at most 262144 characters"),
        ({"guided_choice": ["a"] * MAX_GRAMMAR_CHARACTERS}, "at most 262144 characters"),
        ({"guided_json": json.loads('{"not":' * 64 + "{}" + "}" * 64)}, "nested"),
        ({"max_tokens": 256, "logprobs": 20, "n": 128}, "log-probabilities"),
    ],
)
def test_settings_past_their_limits_are_refused_on_every_protocol(ports, fields, words, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SCORES", 10**5)
    for response in (complete(ports, **fields), generate(ports, "vllm", text_input="a", **fields)):
        assert response.status_code == 400 and words in response.text
    with pytest.raises(InferenceServerException, match=words):
        stream(ports, "vllm", text_input=["a"], sampling_parameters=[json.dumps(fields)])


def test_prompts_past_their_limits_are_refused_untokenized(ports, model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "encode", None)
    monkeypatch.setattr(limits, "MAX_CHARACTERS", 10**5)
    long, many = "a" * (model.context_length * limits.MAX_CHARACTERS_PER_TOKEN + 1), ["a" * 2000] * 64
    for response, words in [
        (complete(ports, prompt=long), "too long for a context"),
        (chat(ports, messages=[{"role": "user", "content": long}]), "too long for a context"),
        (generate(ports, "vllm", text_input=long), "too long for a context"),
        (complete(ports, prompt=many), "128000 characters of text"),
        (request(ports, "POST", "/v1/embeddings", json={"model": "vllm", "input": many}), "128000 characters of text"),
        (generate(ports, "tensorrtllm", text_input=many, max_tokens=1), "128000 characters of text"),
        (generate(ports, "nemo", prompts=many), "128000 characters of text"),
        (complete(ports, prompt=["a"] * 2049), "the limit is 2048"),
        (generate(ports, "tensorrtllm", text_input=["a"] * 65, max_tokens=1), "batch size"),
        (generate(ports, "nemo", prompts=["a"] * 129), "128 prompts"),
        (chat(ports, messages=HELLO * 20_000), "16384"),
        (generate(ports, "vllm", text_input="a", id="a" * 1025), "id may have"),
    ]:
        assert response.status_code == 400 and words in response.text


def test_what_a_template_writes_is_limited_too(ports, monkeypatch):
    nested = {"type": "function", "function": {"name": "f"}, "more": json.loads("[" * 55 + "0" + "]" * 55)}
    assert "characters is too long" in chat(ports, tools=[nested]).text
    monkeypatch.setattr("unmoor.serve.openai.conversation.MAX_TOOLS_BYTES", 100)
    assert "`tools` may take at most" in chat(ports, tools=[nested]).text


def test_an_answer_is_limited_over_all_rows_and_samples(ports, monkeypatch):
    rows = {"text_input": ["a"] * 20, "max_tokens": 1, "seed": list(range(20)), "num_return_sequences": 128}
    assert "2560 sequences" in generate(ports, "tensorrtllm", **rows).text
    monkeypatch.setattr(limits, "MAX_PROMPT_TOKENS", 999)
    assert "1000 prompt tokens" in complete(ports, prompt=[1] * 100, n=10).text
    monkeypatch.setattr(limits, "MAX_SCORES", 999)
    assert "1000 log-probabilities" in complete(ports, prompt=[1] * 100, prompt_logprobs=9).text


def test_a_scored_reply_with_no_limit_of_its_own_ends_at_the_servers(ports, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_SCORES", 60)
    reply = chat(ports, logprobs=True, top_logprobs=9, n=2, ignore_eos=True).json()
    assert [(len(each["logprobs"]["content"]), each["finish_reason"]) for each in reply["choices"]] == [
        (3, "length")
    ] * 2


def test_an_error_quotes_little_of_a_large_request(ports):
    assert len(complete(ports, model=LARGE).content) < 3000


def test_large_bodies_share_a_budget_from_which_small_ones_are_free(serve, monkeypatch):
    monkeypatch.setattr(memory, "MAX_HELD_BYTES", len(LARGE) * 3 // 2)
    ports = serve({"llm": (holder := Words()), "echo": Echo}).ports
    zipped = {"content": gzip.compress(json.dumps({"text_input": LARGE}).encode())}
    with open_request(ports, "generate", text_input="!hold", sampling_parameters=LARGE):
        assert holder.holding.wait(60)
        for options in ({"json": {"text_input": LARGE}}, zipped | {"headers": {"content-encoding": "gzip"}}):
            shed = request(ports, "POST", ECHO, **options)
            assert (shed.status_code, shed.headers["retry-after"]) == (429, "1")
        with connect(ports, "grpc") as client, pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
            client.infer("echo", tensors("grpc", text_input=[LARGE]))
        with pytest.raises(InferenceServerException, match="Try later"):
            stream(ports, "echo", text_input=[LARGE])
        assert generate(ports, "echo", text_input="a").is_success
    eventually(lambda: generate(ports, "echo", text_input=LARGE).is_success)


def test_a_full_queue_is_resource_exhausted_over_grpc(serve):
    model = scripted_model(backend := ScriptedBackend(), max_queued=1)
    backend.hold()
    with model.stream("a"), connect(serve({"llm": tensor_model(model, "nemo")}).ports, "grpc") as client:
        with pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED.*queued"):
            client.infer("llm", tensors("grpc", prompts=[["a"]]))
        backend.allow()


class Endless(Words):
    async def infer(self, request):
        try:
            while True:
                yield {"text_output": strings([LARGE])}, False
        finally:
            self.cancelled.set()


def test_an_http_client_that_stops_reading_or_sending_is_dropped_but_one_that_waits_is_not(serve, monkeypatch):
    monkeypatch.setattr(listeners, "PATIENCE_SECONDS", 0.2)
    ports = serve({"llm": (endless := Endless()), "slow": (slow := Words())}).ports
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(generate, ports, "slow", text_input="!hold")
        try:
            assert slow.holding.wait(60)
            with open_request(ports, "generate_stream", text_input="a"):
                assert endless.cancelled.wait(60)
            head = f"POST {ECHO.replace('echo', 'llm')} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
            for sent in ("", head[:9], head + "{"):
                with socket.create_connection(("127.0.0.1", ports.http), timeout=60) as connection:
                    connection.sendall(sent.encode())
                    assert connection.recv(1) == b""
        finally:
            slow.released.set()
    assert waiting.result().is_success


def test_a_grpc_client_that_stops_reading_is_dropped(serve, monkeypatch):
    monkeypatch.setattr(grpc_service, "PATIENCE_SECONDS", 0.2)
    with grpc.insecure_channel(f"127.0.0.1:{serve({'llm': (endless := Endless())}).ports.grpc}") as channel:
        message = infer_request("llm", {"text_input": np.array(["a"], object)})
        replies = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([message]))
        assert endless.cancelled.wait(60)
        with pytest.raises(grpc.RpcError, match="read nothing"):
            list(replies)


def test_a_stream_that_always_has_more_lets_others_run():
    async def events_until_another_task_runs():
        other = asyncio.create_task(asyncio.sleep(0))

        async def events():
            for _ in range(1000):
                if other.done():
                    return
                yield b"event"

        async def send(message):
            sent.append(message)

        await (await event_stream(events(), plain_error))({}, None, send)

    sent = []
    asyncio.run(events_until_another_task_runs())
    assert len(sent) < 500


@pytest.mark.parametrize(
    ("slow_part", "path", "body"),
    [
        ("unmoor.serve.openai.endpoints.parse_object", "/v1/completions", {"prompt": "a", "user": LARGE}),
        ("unmoor.serve.openai.completions.encode_prompts", "/v1/completions", {"prompt": ["a" * 99] * 99}),
        (
            "unmoor.serve.prompts.chat_text",
            "/v1/chat/completions",
            {"messages": HELLO, "chat_template_kwargs": {"a": 1}},
        ),
        ("unmoor.engine.sampling.Matcher", "/v1/completions", {"prompt": "a", "guided_regex": "a"}),
        ("unmoor.serve.openai.generation.json_response", "/v1/completions", {"prompt": "a", "logprobs": 20, "n": 16}),
        ("unmoor.serve.dialects.vllm.parse_object", "vllm", {"text_input": "a", "sampling_parameters": LARGE}),
        ("unmoor.serve.dialects.vllm.read_grammar", "vllm", {"text_input": "a", "guided_choice": ["a"] * 9999}),
        (
            "unmoor.serve.dialects.vllm.ranked_scores",
            "vllm",
            {"text_input": "a", "logprobs": 20, "n": 16, "return_logprobs": True},
        ),
        ("unmoor.serve.dialects.tensorrtllm.encode_prompts", "tensorrtllm", {"text_input": LARGE, "max_tokens": 1}),
        ("unmoor.serve.dialects.nemo.check_characters", "nemo", {"prompts": LARGE}),
        ("unmoor.text.tokenizer.Tokenizer.token_text", "nemo", {"prompts": "a", "n_top_logprobs": 20}),
    ],
)
def test_the_slow_parts_of_a_large_request_are_kept_off_the_event_loop(ports, monkeypatch, slow_part, path, body):
    threads = []

    def note_the_thread(*_, **__):
        threads.append(threading.current_thread().name)
        raise RequestError("Noted.")

    monkeypatch.setattr(slow_part, note_the_thread)
    response = (
        generate(ports, path, **body)
        if path in DIALECTS
        else request(ports, "POST", path, json=body | {"model": "vllm"})
    )
    assert "Noted." in response.text and "unmoor-server" not in threads


def test_huge_requests_wait_apart_and_leave_nothing_if_they_give_up():
    class Body:
        pass

    async def crowd():
        released, body = threading.Event(), Body()
        blocking = [asyncio.create_task(off_loop(HUGE_SIZE + 1, released.wait)) for _ in range(40)]
        leaving, kept = asyncio.create_task(off_loop(HUGE_SIZE + 1, id, body)), weakref.ref(body)
        del body
        try:
            await asyncio.sleep(0)
            assert await asyncio.wait_for(off_loop(HUGE_SIZE, len, "ab"), 60) == 2
            leaving.cancel()
            await asyncio.wait([leaving])
            del leaving
            gc.collect()
            assert kept() is None
        finally:
            released.set()
            await asyncio.gather(*blocking)

    asyncio.run(crowd())


VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 0.5, 2**63, "", "a", "5", "[", "[1]", "{}", "json", '[{"role": 1}]']),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["1", "input", "json"]), inner),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def brief_model():
    return scripted_model(max_context=8)


@pytest.mark.parametrize("dialect", DIALECTS)
@given(st.data())
def test_any_inputs_are_answered_or_refused_as_the_clients_mistake(brief_model, dialect, data):
    names = [spec.name for spec in dialect_signature(dialect).inputs]
    names += SamplingFields.__struct_encode_fields__ if dialect == "vllm" else ()
    body = {names[0]: data.draw(st.just("a") | VALUES), "max_tokens": 2}
    body |= data.draw(st.dictionaries(st.sampled_from(names), VALUES, max_size=2))
    served = Served("m", "1", tensor_model(brief_model, dialect))

    async def replies():
        asked, _ = read_generation(served.tensor_model.signature, json.dumps(body).encode())
        return [final async for _, final in served.infer(asked)]

    with suppress(RequestError):
        assert asyncio.run(replies())[-1]
