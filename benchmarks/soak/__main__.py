"""Mixed protocols, lengths, disconnects and bad requests, with loads and unloads, on a small KV cache.

    python -m benchmarks.soak

It fails on a greedy answer that differs from its solo run, a hang, an error that was not asked for, a KV block that
an idle model still holds, a stray line in the log, or memory that keeps growing.
"""

import argparse
import time

from benchmarks.soak.run import soak

ROUNDS, WARM_ROUNDS = 10, 3
MOST_GROWTH = 1.05

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--requests", type=int, default=20_000)
parser.add_argument("--clients", type=int, default=64)
parser.add_argument("--seed", type=int, default=0)
began = time.monotonic()
findings = soak(**vars(parser.parse_args()), rounds=ROUNDS)

for outcome, count in sorted(findings.outcomes.items()):
    print(f"{count:7} {outcome}")
print(f"{findings.preemptions:7} preemptions, in {time.monotonic() - began:.0f} s")
memory, threads, files = zip(*findings.footprints, strict=True)
for name, figures in {"MiB": memory, "Threads": threads, "Open files": files}.items():
    print(f"{name} after each round:", *map(round, figures))
if memory[-1] > MOST_GROWTH * max(memory[:WARM_ROUNDS]):
    findings.problems["The server's memory kept growing."] += 1
if findings.problems:
    raise SystemExit("\n".join(f"{count:7} {problem}" for problem, count in findings.problems.most_common(30)))
