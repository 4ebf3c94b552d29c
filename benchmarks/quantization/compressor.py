"""Writes llm-compressor's checkpoints for the scheme of one of NeMo's algorithms. It runs without Unmoor."""

import argparse
import json
from pathlib import Path
from unittest import mock

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from llmcompressor.pipelines.cache import IntermediatesCache
from transformers import AutoTokenizer

from benchmarks.quantization.judge import load

INT4, INT8, FP8 = {"num_bits": 4, "type": "int"}, {"num_bits": 8, "type": "int"}, {"num_bits": 8, "type": "float"}
STATIC = {"strategy": "tensor", "observer": "static_minmax"}

# The recipe of its main example for each scheme, and GPTQ where that has none. Steps are joined by "+".
RECIPES = {
    "fp8": ["nearest", "gptq"],
    "fp8_dynamic": ["nearest", "gptq"],
    "int8": ["gptq"],
    "int8_sq": ["smoothquant 0.8+gptq", "smoothquant 0.5+gptq"],
    "int4_awq": ["awq+nearest", "awq+gptq"],
    "w4a8_awq": ["awq+nearest", "gptq"],
}


def scheme_of(algorithm, group):
    """Its presets W8A8 and W4AFP8 scale the inputs for each token, and W4A16_ASYM has zero points. NeMo's do not."""
    rows, groups = {"strategy": "channel"}, {"strategy": "group", "group_size": group}
    weights, inputs = {
        "fp8": (FP8 | {"strategy": "tensor"}, FP8 | STATIC),
        "fp8_dynamic": (FP8 | rows, FP8 | {"strategy": "token", "dynamic": True}),
        "int8": (INT8 | rows, INT8 | STATIC),
        "int8_sq": (INT8 | rows, INT8 | STATIC),
        "int4_awq": (INT4 | groups, None),
        "w4a8_awq": (INT4 | groups, FP8 | STATIC),
    }[algorithm]
    return {"targets": ["Linear"], "weights": weights, "input_activations": inputs}


def modifier(step, scheme):
    match step.split():
        case ["awq"]:
            return AWQModifier(duo_scaling=True if scheme["input_activations"] else "both")  # as in its examples
        case ["smoothquant", alpha]:
            return SmoothQuantModifier(smoothing_strength=float(alpha))
    rounding = {"nearest": QuantizationModifier, "gptq": GPTQModifier}[step]
    return rounding(config_groups={"all": scheme}, ignore=["lm_head"])


@mock.patch.object(IntermediatesCache, "pin_memory", lambda *_: None)  # AWQ pins memory for a GPU, and fails with none
def compress(name, samples, recipe, scheme, out):
    oneshot(
        model=load(name),
        processor=AutoTokenizer.from_pretrained(name),
        dataset=Dataset.from_dict({"input_ids": samples, "attention_mask": [[1] * len(one) for one in samples]}),
        recipe=[modifier(step, scheme) for step in recipe.split("+")],
        num_calibration_samples=len(samples),
        output_dir=str(out),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=RECIPES)
    parser.add_argument("out", type=Path, help="gets a folder for each recipe")
    parser.add_argument("--model", required=True)
    parser.add_argument("--samples", type=Path, required=True, help="token ids, as JSON")
    parser.add_argument("--group", type=int, required=True)
    args = parser.parse_args()
    samples = json.loads(args.samples.read_text())
    for recipe in RECIPES[args.algorithm]:
        compress(args.model, samples, recipe, scheme_of(args.algorithm, args.group), args.out / recipe)


if __name__ == "__main__":
    main()
