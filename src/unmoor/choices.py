"""The values of options that several parts share. The command line reads them without importing those parts."""

from typing import Literal, get_args

DType = Literal["float32", "bfloat16", "float16"]
Quantize = Literal["int8", "int4"]  # what weights can be rounded to as they load
KvCache = Literal["fp8", "float"]
DialectName = Literal["vllm", "tensorrtllm", "nemo"]

FLOAT_TYPES: tuple[str, ...] = get_args(DType)
DIALECT_NAMES: tuple[str, ...] = get_args(DialectName)
