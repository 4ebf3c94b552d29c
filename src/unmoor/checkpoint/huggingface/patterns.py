"""Matches a config's regular expressions against the names of layers, in a process of its own.

`re` can take years over a short name, and cannot be stopped within the process. This file is also that child's program.
"""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Sequence

MOST_SECONDS = 5.0  # of processor time


def first_matches(patterns: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """For each name that any pattern matches from its start, the first one's index. A ValueError gives a remedy."""
    if not patterns:
        return {}
    task = json.dumps([patterns, names, MOST_SECONDS])
    child = subprocess.run([sys.executable, "-I", "-S", __file__], input=task, capture_output=True, text=True)
    if child.returncode == -signal.SIGPROF:
        raise ValueError(f"Its regular expressions take over {MOST_SECONDS:g} s to match. Simplify them.")
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2][:200]
        raise ValueError(f"Each pattern must be a regular expression ({cause}).")
    return dict(json.loads(child.stdout))


def _match(patterns: list[str], names: list[str], seconds: float) -> dict[str, int]:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
    found: dict[str, int] = {}
    for index, pattern in enumerate(patterns):
        found |= dict.fromkeys(filter(re.compile(pattern).match, names), index)
        names = [name for name in names if name not in found]
    return found


if __name__ == "__main__":
    json.dump(_match(*json.load(sys.stdin)), sys.stdout)
