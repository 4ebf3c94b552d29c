import json
import logging

import numpy as np
import pytest

from tests.fixtures import CHECKPOINTS, checkpoint_path, expected
from unmoor import UnmoorError
from unmoor.nemo import CommonInferenceParams, InferenceRequest, Status, llm
from unmoor.nemo import lightning as nl

NAME = "nemo2-nemotron-tp2-optim"
PATH, CASES = checkpoint_path(NAME), expected(NAME)["cases"]
GREEDY = CommonInferenceParams(top_k=1, num_tokens_to_generate=16)


@pytest.mark.parametrize("tp", [None, 1, 2, 8])
def test_nemos_example_runs_at_any_parallel_size(tp, caplog):
    strategy = nl.MegatronStrategy(tensor_model_parallel_size=tp, init_model_parallel=False, setup_optimizers=False)
    trainer = tp and nl.Trainer(accelerator="gpu", devices=tp, strategy=strategy)
    prompts = [case["text"] for case in CASES]
    with caplog.at_level(logging.INFO, "unmoor"):
        results = llm.generate(PATH, trainer=trainer, prompts=prompts, inference_params=GREEDY, params_dtype="float32")
    assert ("one process" in caplog.text) == (tp in (2, 8))
    for result, case in zip(results, CASES, strict=True):
        assert isinstance(result, InferenceRequest) and result.status is Status.COMPLETED
        assert (result.prompt, result.prompt_tokens) == (case["text"], case["token_ids"])
        assert (result.generated_tokens.tolist(), result.generated_length) == (case["greedy_ids"], 16)
        assert result.inference_parameters is GREEDY and result.generated_log_probs is None


def test_log_probabilities_and_segments_with_a_precision_plugin():
    import torch

    params = CommonInferenceParams(1, 1, 0, True, True, num_tokens_to_generate=1, top_n_logprobs=1)
    trainer = nl.Trainer(plugins=nl.MegatronMixedPrecision(precision="32", params_dtype=torch.float32))
    [result] = llm.generate(PATH, trainer, [CASES[0]["text"]], inference_params=params)
    row = np.load(CHECKPOINTS / NAME / CASES[0]["logits"])[-1]
    assert result.generated_log_probs == pytest.approx([row.max() - np.log(np.exp(row).sum())], abs=1e-4)
    assert result.generated_top_n_logprobs == [{result.generated_segments[0]: result.generated_log_probs[0]}]
    assert "".join(result.segments).strip() == (CASES[0]["text"] + result.generated_text).strip()


def test_a_seed_repeats_and_bos_is_added_once():
    params = CommonInferenceParams(top_p=0.9, num_tokens_to_generate=8)
    one, same, other = (
        llm.generate(PATH, None, ["A"], add_BOS=True, random_seed=s, inference_params=params)[0] for s in (1, 1, 2)
    )
    assert one.generated_text == same.generated_text != other.generated_text
    assert one.prompt_tokens[0] == expected(NAME)["bos_id"] != one.prompt_tokens[1]


def test_a_data_set_gets_its_predictions(tmp_path):
    rows = [{"input": "The value", "output": "is 3", "id": 7}, {"input": "A class"}]
    (tmp_path / "in.jsonl").write_text("\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    files = {"input_dataset": tmp_path / "in.jsonl", "output_path": tmp_path / "out.jsonl"}
    texts = llm.generate(PATH, inference_params=GREEDY, text_only=True, **files)
    assert texts == llm.generate(PATH, prompts=["The value", "A class"], inference_params=GREEDY, text_only=True)
    assert [json.loads(line) for line in files["output_path"].read_text().splitlines()] == [
        {"input": "The value", "id": 7, "label": "is 3", "prediction": texts[0]},
        {"input": "A class", "label": None, "prediction": texts[1]},
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": None}, "either prompts or input_dataset"),
        ({"encoder_prompts": ["a"]}, "encoder_prompts"),
        ({"inference_params": CommonInferenceParams(top_k=2, top_p=0.5)}, "both"),
        ({"inference_params": CommonInferenceParams(temperature=-1)}, "temperature"),
        ({"params_dtype": "torch.int8"}, "torch.int8"),
        ({"output_path": "no/such/folder/out.jsonl"}, "output_path"),
    ],
)
def test_a_mistake_is_reported_before_the_model_is_opened(arguments, message):
    with pytest.raises(UnmoorError, match=message):
        llm.generate("no-such-model", **{"prompts": ["a"]} | arguments)
