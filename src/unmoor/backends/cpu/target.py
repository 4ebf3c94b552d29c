"""The instruction set to compile for, and the tile sizes and number formats that follow from it."""

import os
import platform
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from llvmlite import binding as llvm

Packed = Literal["nibbles", "scaled_nibbles", "scaled_bytes", "scaled_values"]  # words of weights: see `tile.py`
Element = Literal["f32", "f16", "bf16", "f8", "i8", "u16", "i32", "i64", Packed]
SIZES = dict.fromkeys(get_args(Element), 4) | {"f16": 2, "bf16": 2, "u16": 2, "f8": 1, "i8": 1, "i64": 8}

ROTATION = 64  # inputs in a Hadamard block; every row is padded to a multiple of this
FLOAT8_GAIN = 256  # kernels load an 8-bit float as its value over this, which saves them a multiplication
GROUP = 32  # 4-bit weights that share a multiplier and an offset


@dataclass(frozen=True)
class Format:
    """How a product's two operands are stored. A 32-bit word holds one, two or four inputs, and as many weights."""

    name: str
    weights: Element
    inputs: Element

    @property
    def packing(self) -> int:
        return 4 // SIZES[self.inputs]

    def column_bytes(self, depth: int) -> int:
        """The size of one output's weights."""
        if self.weights == "nibbles":
            return depth // 2 + 2 * depth // GROUP
        if self.weights in ("scaled_nibbles", "scaled_bytes"):  # at most
            return (depth // 2 if self.weights == "scaled_nibbles" else depth) + 4 * depth // GROUP
        if self.weights == "scaled_values":
            return depth + 4
        return depth // self.packing * SIZES[self.weights]


FLOAT32 = Format("float32", "f32", "f32")
FLOAT16 = Format("float16", "f16", "f32")
BFLOAT16 = Format("bfloat16", "bf16", "f32")
BFLOAT16_PAIRS = Format("bfloat16_pairs", "i32", "bf16")
INT8 = Format("int8", "i32", "i8")
INT4 = Format("int4", "nibbles", "i8")
FLOAT8 = Format("float8", "f8", "f32")
SCALED_INT8 = Format("scaled_int8", "scaled_bytes", "i8")
SCALED_INT4 = Format("scaled_int4", "scaled_nibbles", "i8")
BYTE_CACHE = Format("byte_cache", "scaled_values", "i8")


@dataclass(frozen=True)
class Target:
    cpu: str
    features: str  # in LLVM's spelling: "+avx2,+fma"

    @classmethod
    def detect(cls) -> "Target":
        """This machine, or the lesser one that Numba's variables name."""
        if cpu := os.environ.get("NUMBA_CPU_NAME"):
            return cls(cpu, os.environ.get("NUMBA_CPU_FEATURES", ""))
        if platform.machine() in ("aarch64", "arm64"):  # LLVM does not report Arm's dot product, but NumPy does
            simd = np.show_config(mode="dicts")["SIMD Extensions"]
            has_dot = "ASIMDDP" in (*simd.get("baseline", ()), *simd.get("found", ()))
            cpu, features = "generic", "+neon,+dotprod" if has_dot else "+neon"
        else:
            cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        return cls(cpu, os.environ.get("NUMBA_CPU_FEATURES", features))

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def lanes(self) -> int:
        """32-bit lanes in a vector."""
        return 16 if self.has("avx512bw") else 8 if self.has("avx2") else 4

    @property
    def panel(self) -> int:
        """Outputs in a register tile, and tokens in a block of the KV cache."""
        return 2 * self.lanes

    @property
    def tile_rows(self) -> int:
        """Rows in a register tile. Its sums fill half of the registers."""
        return 8 if self.has("avx512bw") or self.has("neon") else 4

    @property
    def byte_dot(self) -> Literal["vnni", "avx2", "arm", "portable"]:
        if self.has("avx512vnni" if self.lanes == 16 else "avxvnni"):
            return "vnni"
        return "avx2" if self.has("avx2") else "arm" if self.has("dotprod") else "portable"

    @property
    def byte_offset(self) -> int:
        """VNNI multiplies unsigned bytes by signed ones, so there weights are stored with this added."""
        return 128 if self.byte_dot == "vnni" else 0

    @property
    def bfloat16(self) -> Format:
        """The fastest way to multiply by bfloat16 weights."""
        return BFLOAT16_PAIRS if self.has("avx512bf16") else BFLOAT16


def padded(size: int, multiple: int = ROTATION) -> int:
    return -(-size // multiple) * multiple
