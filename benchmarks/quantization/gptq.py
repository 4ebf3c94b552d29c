"""llm-compressor's GPTQ, symmetric in groups of 32, timed from loading to saving. It runs without Unmoor."""

import argparse
import time
from pathlib import Path

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoTokenizer

from benchmarks.quantization.judge import WINDOW, load

WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=64)
    args = parser.parse_args()
    started, tokenizer, model = time.perf_counter(), AutoTokenizer.from_pretrained(args.model), load(args.model)
    ids = tokenizer(args.calibration.read_text(encoding="utf-8"), verbose=False).input_ids
    samples = [ids[at : at + WINDOW] for at in range(0, args.samples * WINDOW, WINDOW)]
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": samples, "attention_mask": [[1] * len(one) for one in samples]}),
        recipe=GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": WEIGHTS}}, ignore=["lm_head"]),
        num_calibration_samples=len(samples),
        output_dir=args.out,
    )
    print(f"{time.perf_counter() - started:.0f} s")


main()
