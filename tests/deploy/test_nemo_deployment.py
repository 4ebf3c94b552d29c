import itertools
import json

import httpx2
import numpy as np
import pytest

from benchmarks.serving.processes import UNMOOR, free_ports, server
from tests.fixtures import checkpoint_path, expected
from unmoor.cli.main import run
from unmoor.errors import RequestError, ServerError, UnmoorError
from unmoor.nemo import CommonInferenceParams, MegatronLLMDeployable, NemoQueryLLM, NemoQueryLLMPyTorch

CHECKPOINT = checkpoint_path("nemo1-gpt2b-style")
CASES = expected("nemo1-gpt2b-style")["cases"]
PROMPTS = [case["text"] for case in CASES]


@pytest.fixture(scope="module")
def answers(model):
    outputs = model.generate(PROMPTS, max_tokens=8, temperature=0, logprobs=0)
    assert [output.token_ids for output in outputs] == [case["greedy_ids"][:8] for case in CASES]
    return outputs


@pytest.fixture(scope="module")
def texts(answers):
    return [[output.text] for output in answers]


def urls(deployment):
    return f"127.0.0.1:{deployment.ports.http}", f"grpc://127.0.0.1:{deployment.ports.grpc}"


def test_a_checkpoint_is_deployed_and_queried_with_nemos_names(deployed, texts):
    deployable = MegatronLLMDeployable(CHECKPOINT, 1, params_dtype="torch.float32", inference_max_seq_length=4096)
    with deployable.model:
        for url in urls(deployed(deployable, max_batch_size=8)):
            query = NemoQueryLLM(url, "model")
            assert query.query_llm(PROMPTS, max_output_len=8).tolist() == texts
            completion = query.query_llm(PROMPTS, max_output_len=8, openai_format_response=True)
            assert completion["choices"][0]["text"].tolist() == texts
            stopped = query.query_llm(PROMPTS, max_output_len=8, stop_words_list=["never", "nor", texts[0][0][3:6]])
            assert stopped[0, 0] == texts[0][0].partition(texts[0][0][3:6])[0]


def test_the_pytorch_query_has_the_keys_of_early_and_late_nemo(deployed, model, answers, texts):
    for url in urls(deployed(MegatronLLMDeployable(existing_model=model))):
        reply = NemoQueryLLMPyTorch(url, "model").query_llm(PROMPTS, max_length=8, compute_logprob=True)
        assert (
            np.char.decode(reply["sentences"].astype(bytes)).tolist() == reply["choices"][0]["text"].tolist() == texts
        )
        scores = [[score.logprob for score in output.logprobs] for output in answers]
        np.testing.assert_allclose(reply["choices"][0]["logprobs"]["token_logprobs"], scores, atol=1e-6)


def test_streamed_text_is_cumulative(deployed, model, texts):
    http, grpc = urls(deployed(MegatronLLMDeployable(existing_model=model), streaming=True))
    for url, count in ((http, 1), (grpc, 2)):
        replies = list(NemoQueryLLM(url, "model").query_llm_streaming(PROMPTS[:count], max_output_len=8))
        assert all(np.char.startswith(later, earlier).all() for earlier, later in itertools.pairwise(replies))
        assert replies[-1].tolist() == texts[:count]
    assert NemoQueryLLM(grpc, "model").query_llm(PROMPTS, max_output_len=8).tolist() == texts
    with pytest.raises(RequestError, match="grpc://"):
        NemoQueryLLM(http, "model").query_llm(PROMPTS)


def test_a_failure_is_an_error_and_never_text(deployed, model):
    deployment = deployed(MegatronLLMDeployable(existing_model=model), max_batch_size=1, api_key="key")
    url = urls(deployment)[0]
    for name, key, prompts, options, reason in [
        ("other", "key", ["a"], {}, "Unknown model"),
        ("model", "wrong", ["a"], {}, "401"),
        ("model", "key", ["a", "b"], {}, "batch size"),
        ("model", "key", ["a"], {"task_id": "squad"}, "task_id"),
    ]:
        with pytest.raises(ServerError, match=reason):
            NemoQueryLLM(url, name, api_key=key).query_llm(prompts, **options)
    deployment.stop()
    assert model.healthy
    with pytest.raises(ServerError, match="No answer"):
        NemoQueryLLM(url, "model").query_llm(["a"], init_timeout=0.1)


def test_a_subclass_with_its_own_function_is_served_through_it(deployed, model, texts):
    class Short(MegatronLLMDeployable):
        def triton_infer_fn(self, prompts, **_):
            return super().triton_infer_fn(prompts=prompts, max_length=np.full(prompts.shape, 8))

    assert NemoQueryLLM(urls(deployed(Short(existing_model=model)))[0], "model").query_llm(PROMPTS).tolist() == texts


def test_a_deployables_seed_repeats_its_series_of_samples(model):
    def series():
        deployable = MegatronLLMDeployable(existing_model=model, random_seed=5)
        inputs = {"prompts": np.array([["a"]]), "top_k": np.array([[0]]), "max_length": np.array([[8]])}
        served = [deployable.triton_infer_fn(**inputs)["sentences"].item() for _ in range(2)]
        return [*served, deployable.generate(["a"], CommonInferenceParams())[0].generated_text]

    assert series() == series()
    assert len(set(series())) == 3


def test_a_requests_own_seed_wins_over_the_deployables(model):
    inputs = {"prompts": np.array([["a"]]), "top_k": np.array([[0]]), "seed": np.array([[1]])}
    deployables = (MegatronLLMDeployable(existing_model=model, random_seed=seed) for seed in (5, None))
    assert len({each.triton_infer_fn(**inputs)["sentences"].item() for each in deployables}) == 1


def test_the_lower_of_two_context_limits_holds():
    with MegatronLLMDeployable(CHECKPOINT, inference_max_seq_length=64, max_context=32, threads=1).model as model:
        assert model.context_length == 32


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({}, "needs a checkpoint"),
        ({"nemo_checkpoint_filepath": CHECKPOINT, "num_nodes": 2}, "torchrun"),
        ({"megatron_checkpoint_filepath": CHECKPOINT, "tensor_model_parallel_size": 7}, "does not divide"),
        ({"nemo_checkpoint_filepath": CHECKPOINT, "fp8": "hybrid"}, "fp8"),
        ({"existing_model": object()}, "unmoor.load"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_named(arguments, reason):
    with pytest.raises(UnmoorError, match=reason):
        MegatronLLMDeployable(**arguments)


def test_nemos_own_query_classes_work_against_our_server(deployed, model, with_pytriton, answers, texts):
    deployment = deployed(MegatronLLMDeployable(existing_model=model))
    over_http, over_grpc = json.loads(with_pytriton("nemo_clients.py", json.dumps(PROMPTS), *urls(deployment)))
    assert over_http == over_grpc
    assert over_http["texts"] == [texts] * 4
    assert over_http["log_probs"][0] == pytest.approx([score.logprob for score in answers[0].logprobs])
    assert [max(top.values()) for top in over_http["top_logprobs"][0]] == pytest.approx(over_http["log_probs"][0])


def test_our_deployable_binds_in_a_real_pytriton(with_pytriton, texts):
    assert json.loads(with_pytriton("bound_in_pytriton.py", CHECKPOINT, json.dumps(PROMPTS))) == [texts, texts]


def test_the_deploy_and_query_commands_take_nemos_flags(texts, tmp_path, capsys):
    port, rest_port = free_ports(2)
    flags = f"-tmn gpt -mt gptnext -ng 1 -dt float32 -mil 64 -mol 32 -es -trp {port} -srs True -sp {rest_port}"
    command = [UNMOOR, "deploy", "-nc", CHECKPOINT, *flags.split(), "--grpc-port", 0, "--metrics-port", 0]
    (tmp_path / "prompt.txt").write_text(PROMPTS[0], encoding="utf-8-sig")
    with server(command, port, "/v2/health/ready"):
        query = ["query", "-u", f"127.0.0.1:{port}", "-mn", "gpt", "-mol", "8"]
        run([*query, "-p", PROMPTS[0]])
        run([*query, "--prompt_file", str(tmp_path / "prompt.txt"), "--enable_streaming"])
        body = {"model": "gpt", "prompt": PROMPTS[0], "max_tokens": 8, "temperature": 0}
        completion = httpx2.post(f"http://127.0.0.1:{rest_port}/v1/completions/", json=body).json()
    assert capsys.readouterr().out == f"{texts[0][0]}\n" * 2
    assert completion["choices"][0]["text"] == texts[0][0]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("-ng 4 -tps 2", "--num_gpus"),
        ("-lc a b", "--lora_ckpt"),
        ("-ptnc a", "--ptuning_nemo"),
        ("-srs False", "'False'"),
    ],
)
def test_a_deploy_flag_that_cannot_be_honoured_is_named(flags, reason):
    with pytest.raises(UnmoorError, match=reason):
        run(["deploy", "-nc", str(CHECKPOINT), "-tmn", "gpt", *flags.split()])
