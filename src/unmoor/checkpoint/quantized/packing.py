"""Small integers, packed as each layout packs them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def pack_words(values: NDArray[np.int8], bits: int) -> NDArray[np.int32]:
    """compressed-tensors: each row as 32-bit words, the first value lowest, each offset to be unsigned."""
    unsigned = np.pad(values.view(np.uint8) + np.uint8(1 << bits - 1), ((0, 0), (0, -values.shape[1] % (32 // bits))))
    if bits == 4:
        unsigned = unsigned[:, 0::2] | unsigned[:, 1::2] << 4
    return np.ascontiguousarray(unsigned).view(np.int32)


def unpack_words(words: NDArray[np.int32], bits: int, width: int) -> NDArray[np.int8]:
    unsigned: NDArray[Any] = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        spread = unsigned.astype("<u2")
        unsigned = ((spread | spread << 4) & 0x0F0F).view(np.uint8)
    return np.asarray(unsigned[:, :width] - np.uint8(1 << bits - 1)).view(np.int8)


def pack_row_pairs(values: NDArray[np.int8]) -> NDArray[np.int8]:
    """Model Optimizer: two rows in one, in two's complement, the even row in the low half of each byte."""
    return np.asarray(values[0::2] & 0x0F | values[1::2] << 4, np.int8)


def unpack_row_pairs(pairs: NDArray[np.int8]) -> NDArray[np.int8]:
    return np.stack([pairs << 4 >> 4, pairs >> 4], axis=1).reshape(-1, pairs.shape[1])
