"""Times `unmoor inspect` and `unmoor convert` on a sharded .nemo of over 3 GB, against copying the file."""

import argparse
import math
import multiprocessing
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.serving.processes import UNMOOR
from benchmarks.serving.report import describe_machine, table

HIDDEN_SIZE, FFN_SIZE, VOCAB_SIZE = 4096, 14336, 400  # Llama 3 8B's layers, and the test tokenizer's vocabulary
LARGEST_TENSOR_BYTES = 2 * HIDDEN_SIZE * FFN_SIZE
STORES = ("ranks", "zarr", "torch_dist")


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # resident, mapped pages of the checkpoint included


def build(path: Path, store: str, layers: int) -> None:
    """Runs in a process of its own: a child's peak memory starts from its parent's."""
    import ml_dtypes
    import numpy as np

    from tests.checkpoint.megatron_writer import Layout, save_nemo1
    from tests.tiny import LLAMA
    from unmoor.model.graph import build_graph, weight_shapes
    from unmoor.model.spec import Rotary
    from unmoor.model.weights import Tensor

    sizes = {"hidden_size": HIDDEN_SIZE, "ffn_size": FFN_SIZE, "vocab_size": VOCAB_SIZE, "layers": layers}
    spec = replace(LLAMA, **sizes, heads=32, kv_heads=8, head_size=128, rotary=Rotary(128))
    noise = np.random.default_rng(0).standard_normal(HIDDEN_SIZE * FFN_SIZE, np.float32).astype(ml_dtypes.bfloat16)
    weights = {
        f"{name}.weight": Tensor.of(noise[: math.prod(shape)].reshape(shape))
        for name, shape in weight_shapes(spec).items()
    }
    save_nemo1(path, build_graph(spec, weights), Layout(store=store, tp=4))


def cost_of(*command: str | Path) -> Cost:
    os.sync()  # so that no command pays for the writes of the one before
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            raise SystemExit(log.read().decode(errors="replace"))
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def measure(folder: Path, store: str, layers: int, runs: int) -> list[str]:
    nemo, copy, converted = folder / "model.nemo", folder / "copy.nemo", folder / "converted"
    builder = multiprocessing.get_context("spawn").Process(target=build, args=(nemo, store, layers))
    builder.start()
    builder.join()
    if builder.exitcode:
        raise SystemExit("Could not build the checkpoint.")
    shutil.copyfile(nemo, copy)  # a virtual machine's first use of its memory is slow, and would flatter convert
    copy.unlink()
    inspects, copies, converts = [], [], []
    for _ in range(runs):
        inspects.append(cost_of(UNMOOR, "inspect", nemo))
        copies.append(cost_of("cp", "--reflink=never", nemo, copy))
        copy.unlink()
        converts.append(cost_of(UNMOOR, "convert", nemo, converted))
        shutil.rmtree(converted)
    inspect, copying, convert = (
        Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in (inspects, copies, converts)
    )
    return [
        store,
        f"{nemo.stat().st_size / 1e9:.2f}",
        *(f"{cost.seconds:.2f} ({cost.cpu_seconds:.2f})" for cost in (inspect, copying, convert)),
        f"{convert.seconds / copying.seconds:.2f}",
        f"{max(cost.peak_bytes for cost in converts) / 1e6:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--layers", type=int, default=7, help="436 MB each")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="two runs each of ranks and torch_dist: about a minute")
    arguments = parser.parse_args()
    if arguments.quick:
        arguments.stores, arguments.runs = ["ranks", "torch_dist"], 2
    rows = []
    for store in arguments.stores:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(Path(folder), store, arguments.layers, arguments.runs))
    print(describe_machine())
    print(f"Medians of {arguments.runs} runs from the page cache, at tensor parallel size 4; CPU seconds in brackets.")
    print(f"The largest tensor has {LARGEST_TENSOR_BYTES / 1e6:.0f} MB.\n")
    print(table(["Layout", "GB", "inspect, s", "cp, s", "convert, s", "convert / cp", "Peak MB of convert"], rows, 1))


if __name__ == "__main__":
    main()
