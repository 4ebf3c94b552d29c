"""The engine's own CPU time per step, on a back end that computes nothing.

The kernels stand idle for this long between steps. Run: python benchmarks/engine_overhead.py
"""

import argparse
import asyncio
import json
import time
from itertools import count

import unmoor
from unmoor.backends.protocol import Choice
from unmoor.checkpoint import open_checkpoint

PROMPT_TOKENS, NEW_TOKENS = 128, 128
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "about": {"type": "string"}},
    "required": ["name", "age", "about"],
    "additionalProperties": False,
}
ABOUT = "An engineer from a small town by the sea, who writes long letters and repairs old clocks at the weekend. "
CASES = {
    "greedy": {"temperature": 0},
    "top-p": {"top_p": 0.9},
    "stop strings": {"temperature": 0, "stop": ["\n\n", "User:"]},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.1},
    "JSON schema": {"temperature": 0, "grammar": unmoor.Grammar.json_schema(PERSON)},
}


class NullBackend:
    """Recites one answer, and keeps count of the engine thread's time outside its own calls."""

    block_size, block_count, idle_blocks, max_step_tokens, max_step_outputs = 32, 4096, 256, 512, 256

    def __init__(self, spec, answer):
        self.spec = spec
        self.choices = [Choice(token) for token in [0] * (PROMPT_TOKENS - 1) + answer]
        self.seconds, self.left = 0.0, 0.0

    def logits(self, spans):
        self.seconds += time.thread_time() - self.left
        self.rows = []
        for span in spans:
            end = span.start + len(span.token_ids)
            self.rows += self.choices[end - span.outputs : end]
        time.sleep(0.0005)  # readers run meanwhile, as they do during real kernels
        self.left = time.thread_time()
        return self

    def choose(self, picks):
        return self.rows

    def close(self):
        pass


async def serve(model, clients, settings, firsts):
    async def client():
        for _ in range(max(2, 16 // clients)):
            start = next(firsts)
            async for _ in model.astream([range(start, start + PROMPT_TOKENS)], settings):
                pass

    await asyncio.gather(*(client() for _ in range(clients)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    checkpoint = open_checkpoint(parser.parse_args().source)
    tokenizer = checkpoint.load_tokenizer()
    words = [f"{word}{number % 7 or ''}" for number, word in enumerate(ABOUT.split() * 8)]  # seldom repeats itself
    answer = tokenizer.encode(json.dumps({"name": "Ada Lind", "age": 36, "about": " ".join(words)}))
    print(f"{'µs per step':14}" + "".join(f"{f'{clients} clients':>12}" for clients in (1, 16, 64)))
    for name, keywords in CASES.items():
        row = f"{name:14}"
        for clients in (1, 16, 64):
            backend = NullBackend(checkpoint.spec, answer)
            with unmoor.Model(backend, tokenizer) as model:
                settings = unmoor.Settings(max_tokens=NEW_TOKENS, **keywords)
                asyncio.run(serve(model, clients, settings, count(1000)))
                row += f"{backend.seconds / model.stats().steps * 1e6:12.0f}"
        print(row)


if __name__ == "__main__":
    main()
