"""`unmoor convert`, judged by transformers against NVIDIA's saved logits."""

from dataclasses import replace

import numpy as np
import pytest
import transformers

from tests.checkpoint.judges import IDS, assert_close, load_strictly, their_logits
from tests.fixtures import CHECKPOINTS, checkpoint_path, expected
from tests.reference import reference_logits
from tests.text.kinds import tokenizer_of
from tests.tiny import LLAMA, random_graph
from unmoor.checkpoint import open_checkpoint
from unmoor.checkpoint.huggingface.writing import convert
from unmoor.checkpoint.record import Checkpoint, Pooling
from unmoor.checkpoint.staging import staged_folder
from unmoor.cli.main import run
from unmoor.errors import CheckpointError, UnmoorError
from unmoor.model.spec import Experts, Rotary

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")

FIXTURES = sorted(path.parent.name for path in CHECKPOINTS.glob("*/expected.json"))
LLAMA3 = str(checkpoint_path("nemo2-llama3"))


def convert_fixture(name, out, *flags):
    facts = expected(name)
    if tokenizer := facts.get("external_tokenizer"):
        flags += ("--tokenizer", str(CHECKPOINTS / name / tokenizer))
    if heads := facts.get("not_in_checkpoint", {}).get("num_attention_heads"):
        flags += ("--heads", str(heads))
    assert run(["convert", str(checkpoint_path(name)), str(out), *flags]) == 0
    return load_strictly(out)


def assert_cases(model, name, cases):
    for case in cases:
        types = {key: case[key] for key in case.keys() & {"token_type_ids"}}
        assert_close(their_logits(model, case["token_ids"], **types), np.load(CHECKPOINTS / name / case["logits"]))


@pytest.mark.parametrize("name", FIXTURES)
def test_transformers_gives_a_converted_fixture_its_logits_and_tokens(name, tmp_path):
    facts = expected(name)
    assert_cases(convert_fixture(name, tmp_path), name, facts["cases"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for case in facts["cases"]:
        assert tokenizer(case["text"], case.get("text_pair")).input_ids == case["token_ids"]
    for case in facts["tokenizer_cases"]:
        assert tokenizer.encode(case["text"], add_special_tokens=facts["task"] == "causal-lm") == case["token_ids"]
    text = "in 1990 the cafe\u0301's (object)\n\n"  # which Qwen's own rules would split otherwise
    assert tokenizer.encode(text) == transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).encode(text)
    if facts["task"] == "causal-lm":
        assert transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id == facts["eos_id"]
    assert open_checkpoint(tmp_path).spec.vocab_size == facts["vocab_size"]


def test_an_adapter_is_merged_into_the_result(tmp_path):
    name = "nemo2-llama-lora"
    model = convert_fixture(name, tmp_path, "--adapter", str(CHECKPOINTS / name / expected(name)["adapter"]))
    assert_cases(model, name, expected(name)["adapter_cases"])


def test_the_chat_template_comes_along(tmp_path):
    run(["convert", LLAMA3, str(tmp_path)])
    template = transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template
    assert template
    assert template == open_checkpoint(LLAMA3).load_tokenizer().chat_template


def random_checkpoint(biased=(), **changes):
    graph = random_graph(replace(LLAMA, **changes), biases=True)
    roles = (*biased, "attention_norm", "mlp_norm", "final_norm") if graph.spec.norm == "layer" else biased
    kept = {n: t for n, t in graph.weights.items() if n.endswith(".weight") or n.split(".")[-2] in roles}
    own = {name: tensor for name, tensor in kept.items() if name != "head.weight" or not graph.spec.tied_embeddings}
    return replace(graph, weights=kept), Checkpoint(
        format="random",
        spec=graph.spec,
        weights=own,
        load_tokenizer=lambda: tokenizer_of("gpt2"),
        tokenizer_description="GPT-2",
        generation_config={"bos_token_id": 1, "eos_token_id": 2},
    )


@pytest.mark.parametrize(
    ("changes", "model_type"),
    [
        ({"rotary": Rotary(12, interleaved=True), "biased": ("q", "k", "v")}, "llama"),
        ({"rotary": Rotary(12, interleaved=True), "qk_norm": True, "attention_scale": 0.2}, "qwen3"),
        ({"rotary": Rotary(8, interleaved=True)}, "phi3"),
        ({"norm_plus_one": True, "attention_scale": 0.5}, "llama"),
        ({"embedding_scale": 3.0, "tied_embeddings": True}, "llama"),
        ({"windows": (None, 4)}, "qwen2"),
        ({"hidden_size": 70}, "mistral"),
        ({"gated": False, "activation": "relu2"}, "arcee"),
        ({"norm": "layer", "gated": False, "rotary": Rotary(6), "biased": ("up", "q")}, "nemotron"),
        ({"norm": "layer", "gated": False, "rotary": None, "norm_plus_one": True, "biased": ("up",)}, "gpt2"),
        ({"experts": Experts(3, 2, renormalize=False)}, "qwen2_moe"),
    ],
)
def test_rewritten_weights_compute_the_same(changes, model_type, tmp_path):
    graph, checkpoint = random_checkpoint(**changes)
    assert convert(checkpoint, tmp_path, shard_bytes=100_000).family.model_type == model_type
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    assert_close(their_logits(load_strictly(tmp_path)), reference_logits(graph, IDS))


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"rotary": None}, "this model's rotary is None"),
        ({"norm": "layer", "biased": ("down",)}, "StableLm.*biases of this model's down layers"),
    ],
)
def test_a_model_with_no_equal_is_refused_with_the_difference(changes, difference, tmp_path):
    with pytest.raises(CheckpointError, match=difference):
        convert(random_checkpoint(**changes)[1], tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_pooling_comes_along(tmp_path):
    convert(replace(random_checkpoint()[1], pooling=Pooling("last", max_tokens=9)), tmp_path)
    assert open_checkpoint(tmp_path).pooling == Pooling("last", max_tokens=9)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_nothing_is_overwritten_unasked(tmp_path):
    out = tmp_path / "out"
    convert(random_checkpoint()[1], out, shard_bytes=100_000)
    (tmp_path / "config.json").write_text("{}")
    before = contents(tmp_path)
    for arguments, message in [
        ([LLAMA3, out], "--overwrite"),
        ([LLAMA3, tmp_path, "--overwrite"], "not a model folder"),
        ([LLAMA3, tmp_path / "config.json", "--overwrite"], "not a model folder"),
        ([out, out, "--overwrite"], "would delete the checkpoint"),
    ]:
        with pytest.raises(UnmoorError, match=message):
            run(["convert", *map(str, arguments)])
    assert contents(tmp_path) == before

    run(["convert", LLAMA3, str(out), "--overwrite"])
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]


def test_two_writers_do_not_mix(tmp_path):
    with staged_folder(tmp_path / "out") as folder:
        (folder / "first").touch()
        with pytest.raises(CheckpointError, match="Another process"):
            convert(random_checkpoint()[1], tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["first"]
