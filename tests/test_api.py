"""`unmoor.load` and its Model, on the CPU back end, against what NVIDIA's code gave."""

from dataclasses import replace

import numpy as np
import pytest

import unmoor
from tests.engine.scripted import SPEC, ScriptedBackend, habitual, scripted_model
from tests.fixtures import CHECKPOINTS, checkpoint_path, expected
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.record import Pooling

NAMES = sorted(path.parent.name for path in CHECKPOINTS.glob("*/expected.json"))
LLAMA = checkpoint_path("nemo2-llama3")


def load_fixture(name):
    facts = expected(name)
    tokenizer = CHECKPOINTS / name / facts["external_tokenizer"] if "external_tokenizer" in facts else None
    heads = facts.get("not_in_checkpoint", {}).get("num_attention_heads")
    return unmoor.load(checkpoint_path(name), tokenizer, dtype="float32", heads=heads)


def test_the_public_names():
    errors = {"CheckpointError", "EngineError", "NotFoundError", "OverloadedError", "RequestError", "UnmoorError"}
    assert set(unmoor.__all__) == {"Grammar", "Model", "Output", "Settings", "load", *errors}
    assert all(getattr(unmoor, name).__name__ == name for name in unmoor.__all__)
    assert all(issubclass(getattr(unmoor, name), unmoor.UnmoorError) for name in errors)
    assert {name for name in vars(unmoor.Model) if name[0] != "_"} == {
        *("generate", "stream", "chat", "chat_prompt", "embed", "embedding_prompts", "logits", "fill_mask"),
        *("astream", "aembed", "alogits", "afill_mask", "healthy", "stats", "close"),
    }
    from unmoor import nemo

    assert set(nemo.__all__) >= {
        *("llm", "lightning", "CommonInferenceParams", "InferenceRequest", "megatron_utils"),
        *("MegatronLLMDeployable", "DeployPyTriton", "ITritonDeployable", "NemoQueryLLM", "NemoQueryLLMPyTorch"),
    }
    assert all(getattr(nemo, name) for name in nemo.__all__)


@pytest.mark.parametrize("name", NAMES)
def test_a_fixture_gives_its_stored_logits_and_greedy_tokens(name):
    with load_fixture(name) as model:
        for case in expected(name)["cases"]:
            logits = model.logits(case["token_ids"], case.get("token_type_ids"))
            np.testing.assert_allclose(logits, np.load(CHECKPOINTS / name / case["logits"]), atol=1e-4, rtol=0)
            if "greedy_ids" in case:
                [output] = model.generate(case["text"], max_tokens=16, temperature=0, ignore_eos=True)
                assert (output.prompt_token_ids, output.token_ids) == (case["token_ids"], case["greedy_ids"])


def test_an_encoder_embeds_and_fills_masks_but_does_not_generate():
    case = expected("nemo1-bert")["cases"][0]
    hidden, logits = (np.load(CHECKPOINTS / "nemo1-bert" / case[key]) for key in ("hidden", "logits"))
    with load_fixture("nemo1-bert") as model:
        np.testing.assert_allclose(model.embed(case["text"], normalize=False)[0], hidden.mean(0), atol=1e-4)
        [predictions] = model.fill_mask(case["text"], top=3)
        row = np.exp(logits[case["token_ids"].index(model.tokenizer.mask_id)])
        assert [p.token_id for p in predictions] == np.argsort(-row)[:3].tolist()
        assert predictions[0].probability == pytest.approx(row.max() / row.sum(), rel=1e-3)
        with pytest.raises(unmoor.RequestError, match="no mask token"):
            model.fill_mask("The value")
        with pytest.raises(unmoor.RequestError, match="type_ids has id 2"):
            model.logits([1, 2], [0, 2])
        with pytest.raises(unmoor.RequestError, match="cannot generate"):
            model.generate("The value")


@pytest.mark.parametrize("mode", ["mean", "first", "last", "max"])
def test_pooling_spans_chunks(mode):
    ids = list(range(30))
    rows = np.array([habitual(ids[: last + 1])[: SPEC.hidden_size] for last in range(30)])
    pooled = {"mean": rows.mean(0), "first": rows[0], "last": rows[-1], "max": rows.max(0)}[mode]
    with scripted_model(ScriptedBackend(step_tokens=8), pooling=Pooling(mode)) as model:
        np.testing.assert_allclose(model.embed([[5], ids])[1], pooled / np.linalg.norm(pooled), rtol=1e-5)
        assert model.embed([]).shape == (0, SPEC.hidden_size)


def test_a_text_to_embed_is_cut_only_if_the_checkpoint_says_so():
    with load_fixture("nemo1-bert") as bert:
        tokenizer = bert.tokenizer
    text, backend = "the value " * 200, ScriptedBackend(spec=replace(SPEC, causal=False))
    with unmoor.Model(backend, tokenizer, pooling=Pooling("mean", max_tokens=6)) as model:
        assert model.embedding_prompts(text) == [tokenizer.encode("the value the value")]
    with unmoor.Model(backend, tokenizer) as model, pytest.raises(unmoor.RequestError, match="402 tokens"):
        model.embed(text)


def test_a_chat_has_one_bos_though_its_template_writes_one():
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    with unmoor.load(LLAMA, chat_template=template) as model:
        model.tokenizer = model.tokenizer.replace(adds_special_tokens=True)
        [output] = model.chat([{"role": "user", "content": "Hi"}], ignore_eos=True)
    assert model.tokenizer.decode(output.prompt_token_ids) == "user: Hi\n"
    assert output.prompt_token_ids.count(model.tokenizer.bos_id) == 1
    assert (len(output.prompt_token_ids + output.token_ids), output.finish_reason) == (model.context_length, "length")


def test_an_unknown_setting_gets_a_suggestion():
    with scripted_model() as model, pytest.raises(unmoor.RequestError, match="Did you mean max_tokens"):
        model.generate("a", max_new_tokens=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "'cuda:99'"),
        ({"device": "tpu"}, "'tpu'"),
        ({"tensor_parallel": 7, "device": "torch:cpu"}, "does not divide"),
        ({"pipeline_parallel": 0}, "pipeline_parallel"),
        ({"dtype": "int3"}, "dtype takes"),
        ({"quantize": "fp8"}, "int8 or int4"),
        ({"threads": 0}, "threads"),
        ({"cache_tokens": "many"}, "cache_tokens"),
        ({"max_context": 10**9}, "max_context"),
        ({"memory_share": 0}, "memory_share"),
        ({"chat_template": "chat.jinja"}, "text of a Jinja template"),
        ({"chat_template": LLAMA / "chat.jinja"}, "text of a Jinja template"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(unmoor.UnmoorError, match=message):
        unmoor.load(LLAMA, **options)


def test_max_context_lets_a_model_with_a_vast_context_run(monkeypatch):
    checkpoint = open_checkpoint(LLAMA)
    vast = replace(checkpoint, spec=replace(checkpoint.spec, context_length=10**7))
    monkeypatch.setattr("unmoor.checkpoint.open_checkpoint", lambda *_, **__: vast)
    with pytest.raises(unmoor.UnmoorError, match="--max-context"):
        unmoor.load(LLAMA, device="cpu")
    with unmoor.load(LLAMA, device="cpu", max_context=50) as model:
        assert len(model.generate([1], ignore_eos=True)[0].token_ids) == 49


def test_logits_too_large_to_hold_are_refused():
    backend = ScriptedBackend(spec=replace(SPEC, vocab_size=10**9))
    with scripted_model(backend) as model, pytest.raises(unmoor.RequestError, match="limit is 8 GiB"):
        model.logits([1] * 200)


def test_an_embedding_that_overflows_is_an_error():
    backend = ScriptedBackend(lambda history: habitual(history) * np.nan)
    with scripted_model(backend) as model, pytest.raises(unmoor.RequestError, match="not numbers"):
        model.embed([1])
