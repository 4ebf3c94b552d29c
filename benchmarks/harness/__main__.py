"""Checks that lm-evaluation-harness scores a model the same through our server as through transformers.

pip install "lm-eval[api]" accelerate
python -m benchmarks.harness

The questions beside this file were written by a model, to exercise the harness's three kinds of request.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

from benchmarks.serving.engines import serve_command
from benchmarks.serving.load import MODEL_NAME
from benchmarks.serving.processes import server

LOGPROB_TOLERANCE = 2e-3
QUESTIONS = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": str(Path(__file__).with_name("questions.jsonl"))}},
    "test_split": "test",
    "doc_to_text": "{{start}}",
    "doc_to_target": "{{choices[answer]}}",
}
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "finish": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 12, "do_sample": False, "temperature": 0},
        "filter_list": [{"name": "trim", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{start}} {{choices[answer]}}.",
    },
}


def evaluate(kind: str, **arguments: Any) -> tuple[dict[str, float], list[Any]]:
    """The scores, and every answer that the model gave."""
    tasks = [{"task": name, **QUESTIONS, **task} for name, task in TASKS.items()]
    manager = TaskManager(include_defaults=False)
    run = lm_eval.simple_evaluate(kind, arguments, tasks, batch_size=4, device="cpu", task_manager=manager)
    scores = {
        f"{name} {metric.partition(',')[0]}": value
        for name, metrics in run["results"].items()
        for metric, value in metrics.items()
        if isinstance(value, float) and "stderr" not in metric
    }
    return scores, flattened([sample["resps"] for name in TASKS for sample in run["samples"][name]])


def flattened(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in flattened(item)] if isinstance(value, list | tuple) else [value]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face id")
    model = parser.parse_args().model

    command, port = serve_command(f"hf:{model}", "bf16")
    with server([*command, "--dtype", "float32"], port, "/health"):
        url = f"http://127.0.0.1:{port}/v1/completions"
        ours, our_answers = evaluate(
            "local-completions", base_url=url, model=MODEL_NAME, tokenizer=model, tokenizer_backend="huggingface"
        )
    theirs, their_answers = evaluate("hf", pretrained=model, dtype="float32")

    pairs = list(zip(our_answers, their_answers, strict=True))
    gap = max(abs(our - their) for our, their in pairs if isinstance(their, float))
    different = [(our, their) for our, their in pairs if not isinstance(their, float) and our != their]
    report = {"unmoor": ours, "transformers": theirs, "largest_logprob_gap": gap, "different_answers": different}
    print(json.dumps(report, indent=2))
    if different or gap > LOGPROB_TOLERANCE or not all(math.isclose(ours[k], theirs[k], rel_tol=1e-4) for k in theirs):
        raise SystemExit("The two do not agree.")


if __name__ == "__main__":
    main()
