"""Tiny decoders of every shape, and a way to quantize one with no files but its workspace."""

from dataclasses import replace

import numpy as np
import torch

from tests.reference import reference_logits
from tests.text.kinds import tokenizer_of
from tests.tiny import LLAMA as ODD_LLAMA
from unmoor.checkpoint.huggingface.writing import convert
from unmoor.checkpoint.record import Checkpoint
from unmoor.model.graph import build_graph
from unmoor.model.spec import Experts, Rotary
from unmoor.quantize.calibration import Job
from unmoor.quantize.model import quantize_graph
from unmoor.quantize.runner import Runner
from unmoor.quantize.schemes import choose_schemes
from unmoor.quantize.workspace import Workspace

LLAMA = replace(ODD_LLAMA, hidden_size=64, heads=4, head_size=16, rotary=Rotary(16), ffn_size=96)
GPT = replace(LLAMA, kv_heads=4, norm="layer", rotary=None, activation="gelu_tanh", gated=False, tied_embeddings=True)
SPECS = {
    "llama": LLAMA,
    "gpt": GPT,
    "1 + w, windows, q and k norms": replace(LLAMA, norm_plus_one=True, windows=(5, None), qk_norm=True),
    "parallel": replace(GPT, block="parallel", embedding_norm=True),
    "parallel, one norm": replace(GPT, block="parallel", shared_norm=True, kv_heads=1),
    "post-norm": replace(GPT, block="post_norm"),
    "experts": replace(LLAMA, experts=Experts(3, 2, renormalize=True)),
}
TEXT = " ".join(f"Line {number} counts to {number**2}." for number in range(40))


def random_samples(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(LLAMA.vocab_size, size=length).tolist() for length in lengths]


SAMPLES = random_samples([64, 17, 64, 40, 64, 64, 3, 64])
[HELD_OUT] = random_samples([48], seed=1)


def saved(graph, folder):
    tokenizer = tokenizer_of("gpt2")
    parts = {"load_tokenizer": lambda: tokenizer, "tokenizer_description": tokenizer.kind}
    convert(Checkpoint(format="test", spec=graph.spec, weights=graph.weights, **parts), folder)
    return str(folder)


def runner_of(graph):
    return Runner(graph, torch.device("cpu"), torch.float32)


def job_of(graph, recipe, holds_smoothing=True):
    return Job(recipe, choose_schemes(graph, recipe, 16), torch.bfloat16, holds_smoothing)


def quantized(graph, recipe, folder, samples=SAMPLES):
    folder.mkdir(exist_ok=True)
    return changed(graph, *quantize_graph(runner_of(graph), job_of(graph, recipe), samples, Workspace(folder)))


def changed(graph, spec, tensors):
    own = {name: t for name, t in graph.weights.items() if name != "head.weight" or not spec.tied_embeddings}
    return build_graph(spec, own | tensors)


def logit_error(graph, other):
    """Relative, and judged by the NumPy reference."""
    want, got = (reference_logits(model, HELD_OUT) for model in (graph, other))
    return np.linalg.norm(got - want) / np.linalg.norm(want)
