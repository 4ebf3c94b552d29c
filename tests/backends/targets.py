"""The instruction sets that this machine can run."""

import pytest

from unmoor.backends.cpu.target import Target

HOST = Target.detect()
_AVX2 = "sse2 avx avx2 fma f16c"
_LESSER = {
    "avx512": ("skylake-avx512", f"{_AVX2} avx512f avx512bw avx512dq avx512vl"),
    "avx-vnni": ("x86-64-v3", f"{_AVX2} avxvnni"),
    "avx2": ("x86-64-v3", _AVX2),
    "portable": ("generic", ""),
}
TARGETS = {"host": HOST} | {
    name: Target(cpu, ",".join(f"+{feature}" for feature in features.split()))
    for name, (cpu, features) in _LESSER.items()
    if all(map(HOST.has, features.split()))
}
every_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
