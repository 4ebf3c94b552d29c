"""Mean KL divergence from the original, over the second halves of the first windows of each text."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)


class Judge:
    """Every model runs in bfloat16, as users run it. The original's last hidden states stand in for its logits."""

    @torch.no_grad()
    def __init__(self, name, texts, windows):
        tokenizer, original = AutoTokenizer.from_pretrained(name), load(name)
        self.head, self.texts = original.lm_head, {}
        for path in texts:
            ids = tokenizer(path.read_text(encoding="utf-8")[: 16 * WINDOW * windows], verbose=False).input_ids
            cut = torch.tensor(ids[: windows * WINDOW]).view(windows, 1, WINDOW)
            self.texts[path.name] = [(one, original.model(one).last_hidden_state[0, WINDOW // 2 :]) for one in cut]

    @torch.no_grad()
    def divergences(self, model):
        def of(window, hidden):
            want = self.head(hidden).float().log_softmax(-1)
            got = model(window, logits_to_keep=WINDOW // 2).logits[0].float().log_softmax(-1)
            return float((want.exp() * (want - got)).sum(-1).mean())

        return {name: sum(of(*pair) for pair in pairs) / len(pairs) for name, pairs in self.texts.items()}

    def report(self, label, model):
        print(label, *(f"{name}: {kl:.4f}" for name, kl in self.divergences(model).items()), sep="  ", flush=True)


def judging_parser(description, model):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model, help="the original")
    parser.add_argument("--text", type=Path, action="append", required=True)
    parser.add_argument("--windows", type=int, default=16)
    return parser


if __name__ == "__main__":
    parser = judging_parser(__doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("folders", nargs="+", help="compressed-tensors checkpoints")
    args = parser.parse_args()
    judge = Judge(args.model, args.text, args.windows)
    for folder in args.folders:
        judge.report(folder, load(folder))
