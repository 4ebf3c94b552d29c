"""Whether a model's weights fit a device's memory, and how much of the rest its KV cache takes."""

import math
from dataclasses import dataclass

from unmoor.backends.protocol import BackendOptions
from unmoor.errors import UnmoorError


@dataclass(frozen=True)
class Sizing:
    options: BackendOptions
    cache_share: float  # of the memory that is left, unless the options set the cache's size
    remedy: str  # for a lack of memory, beside fewer bits

    def check_weights(self, needed: float, free: int) -> None:
        if needed > free:
            raise self._shortage(f"The weights need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free.")

    def count_blocks(
        self, left: int, token_bytes: int, block_size: int, useful_tokens: int, promised: int = 0, least_tokens: int = 0
    ) -> int:
        """By default the cache leaves alone the bytes `promised` to other models, but for its `least_tokens`."""
        room, asked = max(0, left) // token_bytes, self.options.cache_tokens
        if room < block_size:
            raise self._shortage("The weights leave no memory for the KV cache.")
        if asked is None:
            share = self.cache_share * self.options.memory_share * (room - promised // token_bytes)
            tokens = max(share, min(least_tokens, self.cache_share * room))
            return max(1, min(int(tokens), useful_tokens) // block_size)
        if not 0 < asked <= room:
            raise UnmoorError(f"cache_tokens must be from 1 to {room}, which fills the free memory.")
        return math.ceil(asked / block_size)

    def _shortage(self, problem: str) -> UnmoorError:
        fewer_bits = "" if self.options.quantize == "int4" else ", or try --quantize int8 or int4"
        return UnmoorError(f"{problem} {self.remedy}{fewer_bits}.")
