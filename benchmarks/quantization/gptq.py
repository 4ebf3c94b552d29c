"""llm-compressor's GPTQ, symmetric in groups of 32, timed from loading to saving. It runs without Unmoor."""

import argparse
import time
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.quantization.compressor import compress, scheme_of
from benchmarks.quantization.judge import WINDOW


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=64)
    args = parser.parse_args()
    started, tokenizer = time.perf_counter(), AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(args.calibration.read_text(encoding="utf-8"), verbose=False).input_ids
    samples = [ids[at : at + WINDOW] for at in range(0, args.samples * WINDOW, WINDOW)]
    compress(args.model, samples, "gptq", scheme_of("int4_awq", 32), args.out)
    print(f"{time.perf_counter() - started:.0f} s")


main()
