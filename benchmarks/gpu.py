"""Decoding on one GPU, against its memory bandwidth and against transformers. It downloads nothing."""

import argparse
import gc
import math
import sys
import time

import numpy as np
import torch

from benchmarks.gpu_models import FORMATS, SHAPES, random_llama
from tests.fixtures import checkpoint_path
from unmoor.api import Model
from unmoor.backends.devices import place
from unmoor.backends.protocol import BackendOptions
from unmoor.backends.torch.backend import TorchBackend
from unmoor.checkpoint import open_checkpoint
from unmoor.model.graph import weight_shapes


def seconds(work):
    """The best of three, after a run that compiles. The work must wait for its own result."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def bandwidth(device):
    """Bytes per second, in reading a buffer far larger than the caches."""
    buffer = torch.ones(1 << (24 if device == "cpu" else 30), device=device)
    return 10 * buffer.nbytes / seconds(lambda: torch.stack([buffer.sum() for _ in range(10)]).tolist())


def speeds(generate, spec, args):
    """One client's tokens per second once its prompt is read, and many clients' with their prompts included."""
    rng = np.random.default_rng(0)

    def timed(clients, tokens):  # new prompts each time, so that none is found in the cache
        return seconds(lambda: generate(rng.integers(0, spec.vocab_size, (clients, args.prompt)).tolist(), tokens))

    alone = (args.tokens - 1) / (timed(1, args.tokens) - timed(1, 1))
    if args.profile:
        with torch.profiler.profile() as profile:
            generate([[1] * args.prompt], args.tokens)
        print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=20), file=sys.stderr)
    return alone, args.clients * args.tokens / timed(args.clients, args.tokens)


def unmoor_speeds(spec, form, device, args):
    scheme, options = FORMATS[form]
    backend = TorchBackend(random_llama(spec, scheme), BackendOptions(**options), device)
    # Random weights repeat themselves, which would flatter drafts.
    with Model(backend, open_checkpoint(checkpoint_path("nemo2-llama3")).load_tokenizer(), speculate=False) as model:
        return speeds(lambda ids, n: model.generate(ids, max_tokens=n, temperature=0, ignore_eos=True), spec, args)


def transformers_speeds(spec, cache, device, args):
    """With a static cache, transformers compiles its decode step and replays it as a CUDA graph."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        intermediate_size=spec.ffn_size,
        num_hidden_layers=spec.layers,
        num_attention_heads=spec.heads,
        num_key_value_heads=spec.kv_heads,
        tie_word_embeddings=spec.tied_embeddings,
        eos_token_id=None,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()

    def generate(prompts, tokens):
        ids = torch.tensor(prompts, device=device)
        settings = {"max_new_tokens": tokens, "do_sample": False, "cache_implementation": cache}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **settings).tolist()

    return speeds(generate, spec, args)


RUNS = dict.fromkeys(FORMATS, unmoor_speeds) | dict.fromkeys(("dynamic", "static"), transformers_speeds)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["llama-3.2-1b", "llama-3-8b"])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS, help="formats, and transformers' caches")
    parser.add_argument("--profile", action="store_true", help="also list the kernels that take one client's time")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args(argv)
    device = place(args.device).device_of(0)
    limit = bandwidth(device)
    name = "CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"{name}, torch {torch.__version__}: reads {limit / 1e9:.0f} GB/s")
    for shape in args.shapes:
        spec = SHAPES[shape]
        bf16_bytes = 2 * sum(math.prod(size) for name, size in weight_shapes(spec).items() if name != "tokens")
        print(
            f"\n| {shape} | 1 client, tokens/s | Of the bandwidth's limit for bf16 | {args.clients} clients, tokens/s |"
        )
        print("|---|---|---|---|")
        for run in args.runs:
            gc.collect()
            torch.cuda.empty_cache()
            alone, together = RUNS[run](spec, run, device, args)
            label = f"Unmoor {run}" if run in FORMATS else f"transformers, {run} cache"
            print(f"| {label} | {alone:.0f} | {alone * bf16_bytes / limit:.0%} | {together:.0f} |", flush=True)


if __name__ == "__main__":
    main()
