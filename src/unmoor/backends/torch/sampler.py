"""Chooses tokens on the device. Nothing here waits for it, so the next step can be queued behind the choice."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmoor.backends.protocol import Choice, Pick
from unmoor.backends.torch.device import Device

_MOST_DRAWN = 64  # rows at once: sorting them takes about 48 bytes for each logit


def working_bytes(logits: Tensor) -> int:
    """The most that `choose` needs: three copies of the logits, and room to sort some."""
    return 3 * logits.nbytes + 48 * logits[:_MOST_DRAWN].numel()


class Chosen(NamedTuple):
    token_ids: Tensor
    wait: Callable[[], list[Choice]]


def choose(device: Device, logits: Tensor, picks: Sequence[Pick]) -> Chosen:
    """Leaves the logits unchanged."""
    scores = _constrained(device, logits, picks)
    best, tokens = scores.max(1)
    drawn = [row for row, pick in enumerate(picks) if pick.temperature and pick.forced is None]
    for start in range(0, len(drawn), _MOST_DRAWN):
        some = drawn[start : start + _MOST_DRAWN]
        rows = device.upload(np.array(some, np.int64))
        tokens.index_copy_(0, rows, _draw(device, scores[rows] - best[rows, None], [picks[row] for row in some]))
    tokens = torch.where(best.isfinite(), tokens, -1)
    if any(pick.forced is not None for pick in picks):
        forced = device.upload(np.array([-1 if pick.forced is None else pick.forced for pick in picks], np.int64))
        tokens = torch.where(forced < 0, tokens, forced)
    downloads = [device.download(tokens)]
    if asked := [pick.logprobs for pick in picks if pick.logprobs is not None]:
        logprobs = logits.log_softmax(1)
        own = logprobs.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
        downloads += map(device.download, (own, *logprobs.topk(min(max(asked), logits.shape[1]))))
    return Chosen(tokens, lambda: _choices(picks, *(wait().tolist() for wait in downloads)))


def _choices(picks: Sequence[Pick], tokens: list[int], *reports: list[Any]) -> list[Choice]:
    choices = [Choice(token) for token in tokens]
    for pick, choice, own, logprobs, ids in zip(picks, choices, *reports, strict=True) if reports else ():
        if pick.logprobs is not None and choice.token_id >= 0:
            top = sorted(zip(ids, logprobs, strict=True), key=lambda pair: (-pair[1], pair[0]))
            choice.logprob, choice.top = own, top[: pick.logprobs]
    return choices


def _constrained(device: Device, scores: Tensor, picks: Sequence[Pick]) -> Tensor:
    width = scores.shape[1]
    if changes := [(row, pick.adjustment) for row, pick in enumerate(picks) if pick.adjustment]:
        places = device.upload(np.concatenate([change.ids.astype(np.int64) + row * width for row, change in changes]))
        weaken = device.upload(np.concatenate([change.weaken for _, change in changes]))
        offsets = device.upload(np.concatenate([change.offsets for _, change in changes]))
        old = scores.flatten()[places]
        new = torch.where(old > 0, old / weaken, old * weaken) + offsets
        scores = scores.flatten().index_copy(0, places, new).view(-1, width)
    if masks := {row: pick.allowed for row, pick in enumerate(picks) if pick.allowed is not None}:
        words: NDArray[np.int32] = np.full((len(picks), -(-width // 32)), -1, np.int32)
        for row, mask in masks.items():
            words[row] = mask[: words.shape[1]]
        bits = device.upload(words)[..., None] >> torch.arange(32, dtype=torch.int32, device=scores.device) & 1
        scores = scores.masked_fill(bits.flatten(1)[:, :width] == 0, -torch.inf)
    return scores


def _draw(device: Device, scores: Tensor, picks: Sequence[Pick]) -> Tensor:
    """Each row's largest score is 0. `random` is a point on the cumulative distribution, in the order of the ids."""
    width = scores.shape[1]
    settings = [(p.temperature, min(p.top_k or width, width), p.top_p, p.min_p, p.random) for p in picks]
    temperature, top_k, top_p, min_p, random = device.upload(np.array(settings, np.float32)).split(1, 1)
    weights = (scores / temperature).exp()
    kept = (weights > 0) & (weights >= min_p)
    if any(pick.top_k or pick.top_p < 1 for pick in picks):
        order = scores.argsort(dim=1, descending=True, stable=True)
        within = torch.arange(width, device=scores.device) < top_k
        ranked = weights.gather(1, order) * within
        sums = ranked.cumsum(1)
        within &= (sums - ranked < top_p * sums[:, -1:]) | (top_p == 1)
        kept &= torch.empty_like(within).scatter(1, order, within)
    # A parallel sum need not rise steadily, so a token that was filtered out is excluded by name.
    sums = (weights * kept).cumsum(1) * kept
    total = sums.amax(1, keepdim=True)
    reached: Tensor = (sums > random * total) | (sums == total)
    return reached.to(torch.uint8).argmax(1)
