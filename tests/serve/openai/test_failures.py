import json
import socket

import httpx2
import openai
import pytest

from tests.serve.clients import request, scrape
from tests.serve.openai.serving import SPEC, Puppet, eventually, serving, tiny_model
from unmoor.serve.dialects import tensor_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}
VALID = {"completions": {"prompt": "a"}, "chat/completions": {"messages": HELLO}, "embeddings": {"input": "a"}}
REFUSED = {
    "completions": [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": [SPEC.vocab_size]}, "prompt"),
        ({"prompt": [-1], "echo": True}, "prompt"),
        ({"prompt": "a " * 2000}, "prompt"),
        ({"prompt": ["a"] * 3000}, "prompt"),
        ({"model": None}, "model"),
        ({"temperature": "warm"}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "end"}, "suffix"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"stream_options": {"other": 1}}, "stream_options.other"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_regex": "(", "stream": True}, "grammar"),
    ],
    "chat/completions": [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "owl", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"model": "org/base"}, "messages"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "add_generation_prompt"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        ({"tools": [TOOL, TOOL]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": TOOL}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {}}, "tool_choice.type"),
        ({"tools": [TOOL], "guided_regex": "a"}, "tool_choice"),
    ],
    "embeddings": [
        ({"input": []}, "input"),
        ({"input": [[]]}, "input"),
        ({"dimensions": 8}, "dimensions"),
        ({"encoding_format": "hex"}, "encoding_format"),
    ],
}


@pytest.mark.parametrize(("path", "fields", "name"), [(path, *case) for path in REFUSED for case in REFUSED[path]])
def test_a_bad_request_is_refused_by_name(client, path, fields, name):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.post(path, cast_to=object, body={"model": "tiny", **VALID[path], **fields})
    assert (refusal.value.param, refusal.value.type) == (name, "invalid_request_error")


def test_nulls_and_features_that_are_switched_off_are_accepted(client):
    fields = {"top_p": None, "suffix": "", "tools": None, "use_beam_search": False, "length_penalty": 1.0}
    assert client.completions.create(model="tiny", prompt="a", extra_body=fields).choices


def test_a_call_in_the_history_may_have_nulls(client):
    call = {"id": None, "type": "function", "function": {"name": "f", "arguments": None}}
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "1"}]
    assert client.chat.completions.create(model="tiny", messages=messages, max_tokens=1).choices


def test_models_unload_and_load_by_tritons_spellings(serve):
    url = f"http://127.0.0.1:{serve({'m': lambda: tensor_model(tiny_model())}, api_key='k').ports.http}/v1/models"
    assert httpx2.post(f"{url}/m/unload").status_code == 401
    with httpx2.Client(headers={"authorization": "Bearer k"}) as http:
        assert http.post(f"{url}/m/unload").json() == {"status": "success", "model": "m"}
        assert http.get(url).json()["data"] == []
        assert [http.post(f"{url}/m/load").json()] == http.get(url).json()["data"]
        assert http.post(f"{url}/other/load").status_code == 404


@pytest.mark.parametrize("route", ["/v1/completions", "/v2/models/m/generate"])
def test_an_unstreamed_request_is_timed_to_its_first_token(serve, route):
    puppet = Puppet()
    puppet.say("", then=70, pause=0.01)
    ports = serve({"m": tensor_model(tiny_model(puppet))}).ports
    body = {"prompt" if "v1" in route else "text_input": "a", "max_tokens": 11}
    assert request(ports, "POST", route, json=body).is_success
    first, whole = (
        scrape(ports)[f'vllm:{name}_seconds_sum{{model="m",version="1"}}']
        for name in ("time_to_first_token", "e2e_request_latency")
    )
    assert 0.01 <= first <= whole - 10 * 0.01


def test_broken_json_is_a_400(client):
    response = httpx2.post(f"{client.base_url}completions", content=b'{"prompt": ')
    assert response.status_code == 400 and "JSON" in response.json()["error"]["message"]


def test_models_are_listed_and_an_unknown_one_is_a_404(client):
    assert [model.id for model in client.models.list()] == ["org/base", "puppet", "tiny"]
    assert client.models.retrieve("org/base").max_model_len == SPEC.context_length
    for call in (lambda: client.models.retrieve("x"), lambda: client.completions.create(model="x", prompt="a")):
        with pytest.raises(openai.NotFoundError) as refusal:
            call()
        assert refusal.value.code == "model_not_found"


def test_the_key_guards_all_but_health_and_a_lone_model_needs_no_name():
    with serving({"tiny": tiny_model()}, api_key="secret") as client:
        stranger = client.with_options(api_key="guess")
        for path in VALID:
            assert client.post(path, cast_to=object, body=VALID[path])["model"] == "tiny"
            with pytest.raises(openai.AuthenticationError) as refusal:
                stranger.post(path, cast_to=object, body=VALID[path])
            assert refusal.value.code == "invalid_api_key"
        for path in ("models", "models/tiny", "stats"):
            with pytest.raises(openai.AuthenticationError):
                stranger.get(path, cast_to=object)
        assert stranger.get("health", cast_to=object) == {"status": "ok"}


def test_a_full_queue_is_a_429_even_for_a_stream():
    puppet = Puppet()
    puppet.say("", then=70, pause=0.02)
    model = tiny_model(puppet, max_queued=1)
    with serving({"busy": model}) as client, model.stream("a"), pytest.raises(openai.RateLimitError) as refusal:
        client.completions.create(model="busy", prompt=["a", "b"], stream=True)
    assert refusal.value.response.headers["retry-after"]


@pytest.mark.parametrize(("stream", "said"), [(False, "some text"), (True, ""), (True, "some text")])
def test_a_dead_engine_fails_its_requests_and_health(stream, said):
    puppet = Puppet()
    puppet.say(said, then=MemoryError(), pause=0.01)
    with serving({"puppet": tiny_model(puppet)}) as client:
        probes = [client.base_url.join(path) for path in ("health", "triton_health", "/health", "/health/ready")]
        assert {httpx2.get(probe).status_code for probe in probes} == {200}
        with pytest.raises(openai.APIError) as failure:
            list(client.chat.completions.create(model="puppet", messages=HELLO, stream=stream))
        assert failure.value.type == "server_error"
        assert getattr(failure.value, "status_code", None) == (None if stream and said else 503)
        assert {httpx2.get(probe).status_code for probe in probes} == {503}


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_the_work(client, models, puppet, stream):
    puppet.say("", then=70, pause=0.02)
    stats, body = models["puppet"].stats, json.dumps({"model": "puppet", "messages": HELLO, "stream": stream})
    before = stats().generated_tokens
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        eventually(lambda: stats().generated_tokens > before)
    eventually(lambda: stats().running == stats().cache_tokens_used == 0)
    assert stats().generated_tokens - before < SPEC.context_length // 2
