"""Each dialect over the real engine, judged by the tokens and logits that NVIDIA's own code gave."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import unmoor
from tests.engine.scripted import ScriptedBackend, scripted_model
from tests.fixtures import CHECKPOINTS, checkpoint_path, expected
from tests.serve.clients import connect, events, generate, open_request, request, scrape, stream, tensors
from tests.serve.toys import eventually
from unmoor.serve.dialects import tensor_model
from unmoor.serve.registry import FixedRepository
from unmoor.serve.server import Server, ServerOptions

DECODER, ENCODER = "nemo2-llama3", "nemo1-bert"
CASES = expected(DECODER)["cases"]
PROMPTS = [case["text"] for case in CASES]
PROMPT = PROMPTS[0]


@pytest.fixture(scope="module")
def model():
    return unmoor.load(checkpoint_path(DECODER), dtype="float32", threads=1)


@pytest.fixture(scope="module")
def ports(model):
    loaders = {
        "vllm": lambda: tensor_model(model),
        "trt": lambda: tensor_model(model, "tensorrtllm"),
        "trt-plain": lambda: tensor_model(model, "tensorrtllm", decoupled=False),
        "nemo": lambda: tensor_model(model, "nemo"),
        "nemo-stream": lambda: tensor_model(model, "nemo", decoupled=True),
        "bert": lambda: tensor_model(unmoor.load(checkpoint_path(ENCODER), dtype="float32", threads=1)),
    }
    repository = FixedRepository({name: {1: loader} for name, loader in loaders.items()})
    with Server(repository, ServerOptions(http_port=0, grpc_port=0, metrics_port=0)) as server:
        yield server.ports


@pytest.fixture
def greedy(model):
    return lambda count, case=0: model.tokenizer.decode(CASES[case]["greedy_ids"][:count])


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def saved_logprobs(name, case=0):
    return log_softmax(np.load(CHECKPOINTS / name / f"logits_{case}.npy")[:, : expected(name)["vocab_size"]])


def column(value, dtype=None, rows=1):
    return np.full((rows, 1), value, dtype)


def infer(ports, name, **values):
    with connect(ports, "http") as client:
        result = client.infer(name, tensors("http", **values))
    return {output["name"]: result.as_numpy(output["name"]) for output in result.get_response()["outputs"]}


def texts(array):
    return [item.decode() for item in array.flat]


def test_vllm_repeats_the_prompt_unless_told_not_to(ports, greedy):
    body = {"text_input": PROMPT, "parameters": {"temperature": 0, "max_tokens": 8}}
    assert generate(ports, "vllm", **body).json()["text_output"] == PROMPT + greedy(8)
    assert generate(ports, "vllm", **body, exclude_input_in_output=True).json()["text_output"] == greedy(8)


def test_vllm_streams_what_genai_perf_asks_for(ports, greedy):
    flags = dict.fromkeys(["stream", "exclude_input_in_output", "return_finish_reason"], (True,))
    flags |= dict.fromkeys(["return_num_input_tokens", "return_num_output_tokens"], (True,))
    sampling = json.dumps({"max_tokens": "8", "min_tokens": "8", "temperature": "0", "ignore_eos": "true"})
    replies = stream(ports, "vllm", text_input=[PROMPT], sampling_parameters=[sampling], **flags)
    assert b"".join(reply["text_output"][0] for reply in replies).decode() == greedy(8)
    assert [reply["finish_reason"][0] for reply in replies] == [b"None"] * (len(replies) - 1) + [b"length"]
    assert sum(reply["num_output_tokens"][0] for reply in replies) == 8
    assert {reply["num_input_tokens"][0] for reply in replies} == {len(CASES[0]["token_ids"])}


def test_vllm_takes_grpc_parameters_and_stops_at_sixteen_tokens(ports):
    [reply] = stream(
        ports, "vllm", {"ignore_eos": True, "top_k": -1}, text_input=[PROMPT], return_num_output_tokens=[True]
    )
    assert reply["num_output_tokens"] == [16]


def test_vllm_samples_stream_to_the_same_texts_as_unstreamed(ports):
    body = {"text_input": PROMPT, "exclude_input_in_output": True, "sampling_parameters": {"n": 3, "seed": 1}}
    whole = generate(ports, "vllm", **body).json()["text_output"]
    pieces = [event["text_output"] for event in events(generate(ports, "vllm", "generate_stream", **body, stream=True))]
    assert ["".join(sample) for sample in zip(*pieces, strict=True)] == whole and len(set(whole)) == 3


def test_vllm_scores_tokens(ports):
    flags = {"return_logprobs": True, "return_cumulative_logprob": True}
    reply = generate(ports, "vllm", text_input=PROMPT, temperature=0, max_tokens=1, logprobs=2, **flags).json()
    saved, [scores] = saved_logprobs(DECODER)[-1], json.loads(reply["logprobs"])
    assert {int(token): entry["rank"] for token, entry in scores.items()} == dict(
        zip(np.argsort(-saved), (1, 2), strict=False)
    )
    assert [entry["logprob"] for entry in scores.values()] == pytest.approx(np.sort(saved)[:-3:-1], abs=1e-3)
    assert reply["cumulative_logprob"] == pytest.approx(saved.max(), abs=1e-3)


def test_vllm_honours_stops_grammars_biases_and_truncation(ports, model, greedy):
    def text(prompt=PROMPT, **sampling):
        body = {"text_input": prompt, "exclude_input_in_output": True, "temperature": 0, "max_tokens": 8, **sampling}
        return generate(ports, "vllm", **body).json()["text_output"]

    stop = model.tokenizer.decode(CASES[0]["greedy_ids"][2:3])
    assert text(stop=["never", stop]) == greedy(8).partition(stop)[0]
    assert text(guided_decoding=json.dumps({"choice": ["yes", "no"]})) in ("yes", "no")
    assert text(logit_bias={str(model.tokenizer.encode("a")[0]): 100}) == "a" * 8
    assert text(f"other words\n{PROMPT}", truncate_prompt_tokens=len(CASES[0]["token_ids"])) == greedy(8)


def test_vllm_embeds(ports, model):
    reply = generate(ports, "vllm", text_input="", embedding_request={"input": PROMPT, "pooling_params": {}}).json()
    assert json.loads(reply["text_output"]) == pytest.approx(model.embed([PROMPT])[0])


@pytest.mark.parametrize(
    ("name", "body", "named"),
    [
        ("vllm", {"temprature": 1}, "temprature"),
        ("vllm", {"sampling_parameters": '{"lora_name": "a"}'}, "lora_name"),
        ("vllm", {"sampling_parameters": "{"}, "sampling_parameters"),
        ("vllm", {"max_tokens": "many"}, "max_tokens"),
        ("vllm", {"sampling_parameters": "{}", "max_new_tokens": 1}, "max_new_tokens"),
        ("vllm", {"guided_decoding": {"regex": "a"}, "structured_outputs": {"regex": "b"}}, "one format"),
        ("vllm", {"best_of": 2}, "best_of"),
        ("vllm", {"image": "AA=="}, "image"),
        ("vllm", {"guided_decoding": {"choice": [1]}}, "choice"),
        ("vllm", {"stream": True, "exclude_input_in_output": False}, "exclude_input_in_output"),
        ("vllm", {"text_input": "x y " * 2000}, "context"),
        ("vllm", {"text_input": "x" * 2**22}, "context"),
        ("trt", {"max_tokens": 1, "beam_width": 2}, "beam_width"),
        ("trt", {"max_tokens": 1, "return_context_logits": True}, "return_context_logits"),
        ("trt", {"max_tokens": 1, "stop": "a"}, "stop"),
        ("trt-plain", {"max_tokens": 1, "stream": True}, "decoupled"),
        ("nemo", {"max_length": -1}, "max_length"),
        ("nemo", {"max_length": 1, "max_output_len": 2}, "disagree"),
        ("nemo", {"no_repeat_ngram_size": 2}, "no_repeat_ngram_size"),
        ("nemo", {"lora_uids": "3"}, "lora_uids"),
        ("nemo", {"apply_chat_template": True}, "apply_chat_template"),
        ("bert", {"top_k": 0}, "top_k"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(ports, name, body, named):
    response = generate(ports, name, **{"prompts" if name == "nemo" else "text_input": PROMPT, **body})
    assert response.status_code == 400 and named in response.json()["error"]


def test_a_prompt_that_is_not_utf8_is_refused(ports):
    with pytest.raises(InferenceServerException, match=r"text_input.*UTF-8"):
        stream(ports, "vllm", text_input=[b"\xff"])


def test_tensorrtllm_is_greedy_and_gives_each_row_its_own_settings(ports, greedy):
    reply = infer(
        ports,
        "trt-plain",
        text_input=[[prompt] for prompt in PROMPTS],
        max_tokens=np.int32([[1], [6]]),
        exclude_input_in_output=[[False], [True]],
        stop_words=column("", rows=2),
        bad_words=column("", rows=2),
        beam_width=column(1, np.int32, 2),
        return_log_probs=column(True, rows=2),
        return_num_output_tokens=column(True, rows=2),
    )
    assert texts(reply["text_output"]) == [PROMPT + greedy(1), greedy(6, case=1)]
    assert reply["num_output_tokens"].tolist() == [[1], [6]] and reply["output_log_probs"].shape == (2, 1, 6)
    assert reply["output_log_probs"][:, 0, 0] == pytest.approx(
        [saved_logprobs(DECODER, n)[-1].max() for n in (0, 1)], abs=1e-3
    )
    assert reply["cum_log_probs"] == pytest.approx(reply["output_log_probs"].sum(-1))


def test_tensorrtllm_streams_pieces_that_name_their_row(ports, greedy):
    counts = {"max_tokens": column(6, np.int32, 2), "min_length": column(6, np.int32, 2)}
    joined = ["", ""]
    for reply in stream(ports, "trt", text_input=[[p] for p in PROMPTS], stream=column(True, rows=2), **counts):
        joined[reply["batch_index"].item()] += reply["text_output"].item().decode()
    assert joined == [greedy(6), greedy(6, case=1)]


def test_tensorrtllm_honours_end_id_seeds_and_guides(ports, greedy):
    def text(**body):
        body = {"text_input": PROMPT, "max_tokens": 8, "exclude_input_in_output": True, **body}
        return generate(ports, "trt", **body).json()["text_output"]

    assert text(text_input=PROMPTS) == [greedy(8), greedy(8, case=1)]
    assert text(end_id=CASES[0]["greedy_ids"][2]) == greedy(2)
    assert text(top_p=1, random_seed=1) == text(top_p=1, seed=1) != text(top_p=1, seed=2)
    assert re.fullmatch(r"\d{3}", text(guided_decoding_guide_type="regex", guided_decoding_guide="[0-9]{3}"))


def test_nemo_takes_what_its_query_clients_send(ports, model, greedy):
    stop = model.tokenizer.decode(CASES[0]["greedy_ids"][2:3])
    defaults = {"top_k": column(1, rows=2), "top_p": column(0, np.float32, 2), "temperature": column(1, np.float32, 2)}
    off = dict.fromkeys(
        ["output_context_logits", "output_generation_logits", "apply_chat_template"], column(False, rows=2)
    )
    reply = infer(
        ports,
        "nemo",
        prompts=[[prompt] for prompt in PROMPTS],
        max_output_len=column(6, rows=2),
        stop_words_list=[["never"], ["ever"], [stop]],  # a row for each word, not for each prompt
        **defaults,
        **off,
    )
    assert texts(reply["outputs"]) == [greedy(6, case).partition(stop)[0] for case in (0, 1)]
    assert reply["sentences"].shape == (2, 1) and texts(reply["sentences"]) == texts(reply["outputs"])
    assert generate(ports, "nemo", prompts=PROMPTS, max_length=6).json()["sentences"] == [greedy(6), greedy(6, 1)]


def test_nemo_echo_scores_the_prompt_too(ports, greedy):
    flags = {"echo": column(True), "compute_logprob": column(True), "n_top_logprobs": column(2)}
    reply = infer(ports, "nemo", prompts=column(PROMPT), max_length=column(1), **flags)
    following = CASES[0]["token_ids"][1:] + CASES[0]["greedy_ids"][:1]
    saved = saved_logprobs(DECODER)
    assert texts(reply["sentences"]) == [PROMPT + greedy(1)]
    assert reply["log_probs"][0] == pytest.approx(saved[range(len(following)), following], abs=1e-3)
    tops = json.loads(reply["top_logprobs"].item())
    assert [max(top.values()) for top in tops] == pytest.approx(saved.max(1), abs=1e-3)


def test_nemo_adds_bos_and_samples_only_when_asked(ports, model, greedy):
    def text(**body):
        return generate(ports, "nemo", prompts=PROMPT, max_length=8, **body).json()["sentences"]

    [with_bos] = model.generate([[model.tokenizer.bos_id, *CASES[0]["token_ids"]]], max_tokens=8, temperature=0)
    assert text(add_BOS=True) == with_bos.text != greedy(8)
    assert text(temperature=2) == text(use_greedy=True, top_k=0) == greedy(8) != text(top_p=0.99, random_seed=0)


def test_nemo_streams_all_the_text_so_far(ports, greedy):
    replies = stream(ports, "nemo-stream", prompts=column(PROMPT), max_output_len=column(8))
    so_far = [reply["outputs"].item().decode() for reply in replies]
    assert so_far[-1] == greedy(8) and all(so_far[-1].startswith(text) for text in so_far)


def test_an_encoder_embeds_and_fills_masks(ports):
    case = expected(ENCODER)["cases"][0]
    reply = infer(ports, "bert", text_input=[[case["text"]], ["No mask."]], top_k=column(3, np.int32, 2))
    pooled = np.load(CHECKPOINTS / ENCODER / "hidden_0.npy").mean(0)
    assert reply["embedding"][0] == pytest.approx(pooled / np.linalg.norm(pooled), abs=1e-4)
    [[guesses], none] = map(json.loads, reply["predictions"].flat)
    saved = np.exp(saved_logprobs(ENCODER)[case["token_ids"].index(4)])
    assert [guess["token_id"] for guess in guesses] == np.argsort(-saved)[:3].tolist() and none == []
    assert guesses[0]["probability"] == pytest.approx(saved.max(), abs=1e-4)


def test_metrics_count_the_tokens_and_requests_of_both_apis(ports):
    before = scrape(ports)
    generate(ports, "vllm", text_input=PROMPT, max_tokens=3, ignore_eos=True)
    request(
        ports, "POST", "/v1/completions", json={"model": "vllm", "prompt": PROMPT, "max_tokens": 4, "ignore_eos": True}
    )
    after = scrape(ports)
    for name, growth in {
        "nv_inference_request_success": 2,
        "nv_inference_first_response_histogram_ms_count": 2,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:generation_tokens_total": 7,
        "vllm:prompt_tokens_total": 2 * len(CASES[0]["token_ids"]),
    }.items():
        sample = f'{name}{{model="vllm",version="1"}}'
        assert after[sample] - before[sample] == growth


@pytest.mark.parametrize(
    ("name", "field", "rows"), [("vllm", "text_input", 0), ("trt", "text_input", 1), ("nemo", "prompts", 1)]
)
def test_only_requests_with_the_same_salt_share_a_prefix(ports, model, name, field, rows):
    prompt = "a b " * 40

    def cached(ask, salt):
        before = model.stats().cached_tokens
        ask(salt)
        return model.stats().cached_tokens - before

    def over_http(salt):
        assert generate(ports, name, **{field: prompt}, max_tokens=1, cache_salt=salt).is_success

    def over_grpc(salt):
        if rows:
            limit = column(1, np.int32 if name == "trt" else np.int64)
            stream(ports, name, **{field: [[prompt]]}, max_tokens=limit, cache_salt=[[salt]])
        else:
            stream(ports, name, {"max_tokens": 1, "cache_salt": salt}, text_input=[prompt])

    assert cached(over_http, f"{name} 1") == cached(over_grpc, f"{name} 2") == 0
    assert cached(over_grpc, f"{name} 1") == cached(over_http, f"{name} 2") > 0


def test_others_are_answered_while_a_long_prompt_is_tokenized(ports, model, monkeypatch):
    encode, busy, released = model.tokenizer.encode, threading.Event(), threading.Event()

    def held(text, *options):
        if text != PROMPT:
            busy.set()
            released.wait()
        return encode(text, *options)

    monkeypatch.setattr(model.tokenizer, "encode", held)
    with ThreadPoolExecutor() as pool:
        pool.submit(generate, ports, "vllm", text_input="long " * 1000)
        try:
            assert busy.wait(60)
            assert generate(ports, "vllm", text_input=PROMPT).status_code == 200
        finally:
            released.set()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_disconnect_stops_the_engines_work_and_frees_its_cache(serve, streamed):
    stepped = scripted_model(backend := ScriptedBackend(), speculate=False)
    backend.hold()
    ports = serve({"llm": tensor_model(stepped)}).ports
    route = "generate_stream" if streamed else "generate"
    with open_request(ports, route, text_input=PROMPT, max_tokens=200, ignore_eos=True, stream=streamed):
        backend.allow(2)
        eventually(lambda: stepped.stats().generated_tokens == 2)
        assert scrape(ports)['vllm:kv_cache_usage_perc{model="llm",version="1"}'] > 0
    eventually(lambda: scrape(ports)['nv_inference_request_failure{model="llm",reason="CANCELED",version="1"}'])
    backend.allow()
    eventually(lambda: stepped.stats().running == stepped.stats().cache_tokens_used == 0)
    assert stepped.stats().generated_tokens <= 3


def test_a_full_queue_sheds_load_and_a_dead_engine_fails_the_waiting(serve):
    stepped = scripted_model(backend := ScriptedBackend(lambda history: 1 / 0), max_queued=4)
    backend.hold()
    ports = serve({"llm": tensor_model(stepped)}).ports
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(generate, ports, "llm", text_input=PROMPT, n=4)
        backend.wait_for_step()
        shed = generate(ports, "llm", text_input=PROMPT, n=4)
        backend.allow()
    assert (shed.status_code, shed.headers["retry-after"]) == (429, "1")
    assert waiting.result().status_code == 503
    assert request(ports, "GET", "/v2/health/ready").status_code == 400
