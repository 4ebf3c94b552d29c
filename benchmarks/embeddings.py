"""Embeddings against sentence-transformers: how close they are, and how much faster.

pip install sentence-transformers
python -m benchmarks.embeddings [--quantize int8]

Unmoor is timed through /v1/embeddings, and sentence-transformers in this process with no server.
Exits non-zero if a float32 embedding has a cosine below 0.9999 with theirs.
"""

import argparse
import base64
import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import httpx2
import numpy as np
import orjson
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

from benchmarks.serving.engines import serve_command
from benchmarks.serving.load import MODEL_NAME
from benchmarks.serving.processes import server

LEAST_COSINE = 0.9999
# For each workload: the least and most words in a text, the texts in one call, and the share of --texts that it uses.
WORKLOADS = {"queries": (4, 16, 1, 0.25), "sentences": (6, 40, 256, 1.0), "passages": (80, 260, 256, 0.25)}
Encode = Callable[[list[str]], NDArray[np.float32]]


def through_server(client: httpx2.Client, texts: list[str]) -> NDArray[np.float32]:
    body = {"model": MODEL_NAME, "input": texts, "encoding_format": "base64"}
    items = orjson.loads(client.post("/v1/embeddings", json=body).raise_for_status().content)["data"]
    return np.stack([np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in items])


def compare(ours: Encode, theirs: Encode, calls: list[list[str]], rounds: int) -> dict[str, float]:
    """The two take turns, so that a slow spell of the machine falls on both."""
    rates: dict[Encode, list[float]] = {ours: [], theirs: []}
    vectors = {encode: encode(calls[0]) for encode in rates}
    for _ in range(rounds):
        for encode in rates:
            start = time.perf_counter()
            vectors[encode] = np.concatenate([encode(texts) for texts in calls])
            rates[encode].append(len(vectors[encode]) / (time.perf_counter() - start))
    units = [each / np.linalg.norm(each, axis=1, keepdims=True) for each in vectors.values()]
    our_rate, their_rate = map(statistics.median, rates.values())
    return {
        "unmoor_texts_per_s": round(our_rate, 1),
        "sentence_transformers_texts_per_s": round(their_rate, 1),
        "ratio": round(our_rate / their_rate, 2),
        "least_cosine": round(float((units[0] * units[1]).sum(axis=1).min()), 7),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a Hugging Face id")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="Unmoor's only")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="Unmoor's only")
    parser.add_argument(
        "--text", type=Path, default=Path(__file__).parents[1] / "LICENSE", help="where texts are cut from"
    )
    parser.add_argument("--texts", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    words, rng = options.text.read_text(encoding="utf-8-sig").split(), random.Random(0)
    theirs = SentenceTransformer(options.model, device="cpu").encode
    command, port = serve_command(f"hf:{options.model}", options.quantize or "bf16")
    command += [] if options.quantize else ["--dtype", options.dtype]
    results = {}
    with server(command, port, "/health"), httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client:
        for name, (least, most, per_call, share) in WORKLOADS.items():
            starts = [rng.randrange(len(words) - most) for _ in range(int(options.texts * share))]
            texts = [" ".join(words[start : start + rng.randint(least, most)]) for start in starts]
            calls = [texts[i : i + per_call] for i in range(0, len(texts), per_call)]
            results[name] = compare(partial(through_server, client), theirs, calls, options.rounds)
    print(json.dumps({"model": options.model, "weights": options.quantize or options.dtype, **results}, indent=2))
    exact = options.dtype == "float32" and not options.quantize
    if exact and min(result["least_cosine"] for result in results.values()) < LEAST_COSINE:
        raise SystemExit(f"An embedding has a cosine below {LEAST_COSINE} with sentence-transformers'.")


if __name__ == "__main__":
    main()
