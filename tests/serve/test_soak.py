from benchmarks.soak.asking import WAYS
from benchmarks.soak.run import soak


def test_a_short_soak_finds_nothing():
    findings = soak(requests=500, clients=32, rounds=1)
    assert not findings.problems
    assert findings.outcomes.keys() >= {*WAYS, "bad, and refused", "disconnected"} and findings.preemptions
