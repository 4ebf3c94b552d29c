"""Where the CPU back end spends a step, op by op, with no engine or server around it."""

import argparse
import collections
import itertools
import statistics
import threading
import time

from unmoor.backends.cpu import records
from unmoor.backends.cpu.backend import CpuBackend
from unmoor.backends.protocol import BackendOptions, Pick, Span
from unmoor.checkpoint import open_checkpoint
from unmoor.model.graph import build_graph


def label(call):
    if isinstance(call.record, records.Multiply):
        return f"{call.record.matrix.depth}>{call.record.out.width}"
    return call.kernel


def profile(backend, spans, seconds):
    """The median step, and each op's share by looking at the running instruction from another thread."""
    seen, done = collections.Counter(), threading.Event()
    picks = [Pick(temperature=0.7, random=0.5)] * len(spans)

    def look():
        while not done.wait(0.002):
            seen[int(backend.pool.crew.current[0])] += 1

    def run():
        times, end = [], time.perf_counter() + seconds / 2
        while (start := time.perf_counter()) < end:
            backend.logits(spans).choose(picks)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    median = run()
    threading.Thread(target=look).start()
    run()
    done.set()
    program = backend.logits(spans).program
    shares, calls = collections.Counter(), program.calls
    for address, count in seen.items():
        index = (address - program.address) // (8 * len(records.Instruction._fields))
        shares[label(calls[index]) if 0 <= index < len(calls) else "other"] += count / seen.total()
    return median, shares


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--steps", nargs="+", default=["1x1@192", "16x1@192", "1x512@0"], help="SEQUENCESxTOKENS@START")
    args = parser.parse_args()
    checkpoint, start = open_checkpoint(args.source), time.perf_counter()
    options = BackendOptions(quantize=args.quantize, threads=args.threads)
    backend = CpuBackend(build_graph(checkpoint.spec, checkpoint.weights), options)
    print(f"loaded in {time.perf_counter() - start:.2f} s")
    for step in args.steps:
        sequences, tokens, position = map(int, step.replace("@", "x").split("x"))
        each, blocks = -(-(position + tokens) // backend.block_size), itertools.count()
        tables = [list(itertools.islice(blocks, each)) for _ in range(sequences)]
        for table in tables:  # memory that was never written would all be one page of zeros
            for block in range(each):
                backend.logits([Span([1], block * backend.block_size, table, 0)])
        spans = [Span(range(100, 100 + tokens), position, table, 1) for table in tables]
        median, shares = profile(backend, spans, args.seconds)
        ops = ", ".join(f"{name} {share:.0%}" for name, share in shares.most_common(8))
        print(f"{step:>10}: {1e3 * median:7.2f} ms, {sequences * tokens / median:5.0f} tokens/s | {ops}")


if __name__ == "__main__":
    main()
