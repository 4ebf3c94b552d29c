"""The instruction sets that this machine can run."""

import pytest

from unmoor.backends.cpu.target import Target

HOST = Target.detect()
_AVX2 = "sse2 avx avx2 fma f16c"
_LESSER = {"avx2": ("x86-64-v3", _AVX2), "portable": ("generic", "")}
# These differ from another target only in how they multiply bytes.
_OTHER_DOTS = {
    "avx512": ("host", "skylake-avx512", f"{_AVX2} avx512f avx512bw avx512dq avx512vl"),
    "avx-vnni": ("avx2", "x86-64-v3", f"{_AVX2} avxvnni"),
}


def _runnable(rows):
    return {
        name: Target(cpu, ",".join(f"+{feature}" for feature in features.split()))
        for name, (*_, cpu, features) in rows.items()
        if all(map(HOST.has, features.split()))
    }


TARGETS = {"host": HOST} | _runnable(_LESSER)
BYTE_TARGETS = TARGETS | _runnable(_OTHER_DOTS)
SIBLINGS = {target: TARGETS[_OTHER_DOTS[name][0]] for name, target in _runnable(_OTHER_DOTS).items()}
every_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
every_byte_dot = pytest.mark.parametrize("target", BYTE_TARGETS.values(), ids=BYTE_TARGETS)


def with_targets(cases):
    """Parameters `options` and `target`. Only formats that multiply bytes are run with every dot product."""
    return pytest.mark.parametrize(
        ("options", "target"),
        [
            pytest.param(options, target, id=f"{options}-{name}")
            for options in cases
            for name, target in (BYTE_TARGETS if "quantize" in options else TARGETS).items()
        ],
    )
