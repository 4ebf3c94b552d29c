"""The graph's ops in plain, differentiable torch. Values are `[..., tokens, width]`, in any float type."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from unmoor.backends.torch.grids import LIMITS
from unmoor.model.graph import Activate, Attention
from unmoor.model.quantization import Rounding
from unmoor.model.spec import Activation, Experts, Rotary, Spec

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}

# A tensor by its name in the graph, such as "tokens.weight", or None if the model has none.
Lookup = Callable[[str], Tensor | None]


def required(lookup: Lookup, name: str) -> Tensor:
    if (tensor := lookup(name)) is None:
        raise KeyError(name)
    return tensor


def embed(spec: Spec, lookup: Lookup, token_ids: Tensor, positions: Tensor, type_ids: Tensor | None = None) -> Tensor:
    """In float32."""
    return finish_embedding(spec, lookup, required(lookup, "tokens.weight")[token_ids].float(), positions, type_ids)


def finish_embedding(spec: Spec, lookup: Lookup, x: Tensor, positions: Tensor, type_ids: Tensor | None) -> Tensor:
    if spec.embedding_scale != 1:
        x = x * spec.embedding_scale
    if spec.rotary is None:
        x = x + required(lookup, "positions.weight")[positions]
    if spec.token_types:
        x = x + required(lookup, "token_types.weight")[0 if type_ids is None else type_ids]
    return x


def norm(spec: Spec, lookup: Lookup, name: str, x: Tensor) -> Tensor:
    y = x.float()
    if spec.norm == "layer":
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + spec.norm_eps)
    y = y * (required(lookup, f"{name}.weight").float() + spec.norm_plus_one)
    bias = lookup(f"{name}.bias")
    return (y if bias is None else y + bias).to(x.dtype)


def activate(op: Activate, x: Tensor) -> Tensor:
    if not op.gated:
        return ACTIVATIONS[op.function](x)
    gate, up = x.chunk(2, -1)
    return ACTIVATIONS[op.function](gate) * up


def turn(rotary: Rotary, x: Tensor, positions: Tensor) -> Tensor:
    """Applies rotary positions to `[..., tokens, heads, head size]`."""
    angles = positions[..., None, None] * torch.from_numpy(rotary.frequencies()).to(x.device)
    cos, sin, paired = angles.cos(), angles.sin(), x[..., : rotary.channels]
    first, second = (paired[..., 0::2], paired[..., 1::2]) if rotary.interleaved else paired.chunk(2, -1)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], -1 if rotary.interleaved else -2)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., rotary.channels :]], -1)


def split_heads(
    spec: Spec, lookup: Lookup, op: Attention, x: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, `[..., tokens, heads, head size]`, normed and turned."""
    q, k, v = x.unflatten(-1, (-1, spec.head_size)).split([spec.heads, spec.kv_heads, spec.kv_heads], -2)
    if op.qk_norms:
        q, k = norm(spec, lookup, op.qk_norms[0], q), norm(spec, lookup, op.qk_norms[1], k)
    if spec.rotary:
        q, k = turn(spec.rotary, q, positions), turn(spec.rotary, k, positions)
    return q, k, v


def attend(spec: Spec, op: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Dense attention, in which the queries are the last of the keys' tokens. Gives `[..., tokens, width]`."""
    queries, keys, visible = q.shape[-3], k.shape[-3], None
    if (op.window or keys) < keys or (spec.causal and 1 < queries < keys):
        seen = torch.arange(keys, device=q.device)
        behind = seen[keys - queries :, None] - seen
        visible = ((behind >= 0) | (not spec.causal)) & (behind < (op.window or keys))
    causal = spec.causal and visible is None and queries > 1
    rows = q.shape[:-2]
    q, k, v = (part.reshape(-1, *part.shape[-3:]).transpose(1, 2) for part in (q, k, v))
    y = functional.scaled_dot_product_attention(q, k, v, visible, is_causal=causal, scale=op.scale, enable_gqa=True)
    return y.transpose(1, 2).reshape(*rows, -1)


def route(experts: Experts, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The picked experts' shares, in float32, and their numbers. Both are `[..., tokens, active]`."""
    shares, picked = scores.float().softmax(-1).topk(experts.active)
    return shares / shares.sum(-1, keepdim=True) if experts.renormalize else shares, picked


def rounded(x: Tensor, rounding: Rounding) -> Tensor:
    """What is left of `x` after rounding. No gradient passes through it."""
    y = x.detach().float()
    scale = rounding.scale or row_scales(y, rounding.element)
    return (snap(y / scale, rounding.element) * scale).to(x.dtype)


def row_scales(x: Tensor, element: str) -> Tensor:
    """`[..., 1]`, in float32: what makes each row's largest magnitude the largest int8 or FP8 value."""
    return (x.abs().amax(-1, keepdim=True).float() / LIMITS[element][1]).clamp(min=1e-30)


def snap(x: Tensor, element: str) -> Tensor:
    """The nearest int8 or FP8 values, in float32."""
    x = x.clamp(*LIMITS[element])
    return x.round() if element == "int8" else x.to(torch.float8_e4m3fn).float()
