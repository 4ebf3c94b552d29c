"""NeMo 1, NeMo 2, Megatron-LM and Megatron-Bridge checkpoints.

`locate` finds one, and `layouts` reads it: its config through `dialects`, its tensors through `gather`.
`architecture` then makes the spec, and `unfuse` the weights.
"""

from unmoor.checkpoint.megatron.opening import open_megatron

__all__ = ["open_megatron"]
