"""How far each width moves a model's predictions from transformers' in float32, measured through our own kernels."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import unmoor

WINDOW = 512
OPTIONS = {
    "as stored": {},
    "as stored, FP8 cache": {"kv_cache": "fp8"},
    "int8": {"quantize": "int8"},
    "int8, float cache": {"quantize": "int8", "kv_cache": "float"},
    "int4": {"quantize": "int4"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=16)
    args = parser.parse_args()
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    models = {name: unmoor.load(f"hf:{args.model}", cache_tokens=2 * WINDOW, **own) for name, own in OPTIONS.items()}
    ids = models["int8"].tokenizer.encode(args.text.read_text(encoding="utf-8"))
    windows = torch.tensor(ids[: args.windows * WINDOW]).view(args.windows, WINDOW)
    divergence = dict.fromkeys(models, 0.0)
    for window in windows:
        with torch.no_grad():
            want = original(window[None]).logits[0, WINDOW // 2 :].log_softmax(-1)
        for name, model in models.items():
            got = torch.from_numpy(model.logits(window.tolist())[WINDOW // 2 :]).log_softmax(-1)
            divergence[name] += float((want.exp() * (want - got)).sum(-1).mean()) / len(windows)
    for name, mean in divergence.items():
        print(f"{name}: mean KL {mean:.4f}")


if __name__ == "__main__":
    main()
