"""The graph in plain NumPy: a slow, obvious back end to check the fast one against, and to test the engine on."""

import math

import ml_dtypes
import numpy as np

from unmoor.backends.protocol import Choice, Span
from unmoor.model.graph import HIDDEN, LOGITS, Activate, Attention, Embed, Linear, Mixture, Norm
from unmoor.model.weights import input_treatment

ACTIVATIONS = {
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rounded(x, element, scale):
    scale = scale or np.abs(x).max(-1, keepdims=True) / (448 if element == "fp8" else 127) + 1e-30
    if element == "fp8":
        return np.clip(x / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(x.dtype) * scale
    return np.clip(x / scale, -128, 127).round() * scale


def reference_logits(graph, token_ids, type_ids=None):
    backend = ReferenceBackend(graph, block_size=len(token_ids), block_count=1, max_step_tokens=len(token_ids))
    return backend.logits([Span(token_ids, 0, [0], len(token_ids), type_ids)]).numpy()


def probabilities(row, pick):
    """The distribution that a pick draws from, or None if it bans every token."""
    row = row.astype(np.float64)
    if change := pick.adjustment:
        old = row[change.ids]
        row[change.ids] = np.where(old > 0, old / change.weaken, old * change.weaken) + change.offsets
    if pick.allowed is not None:
        row[np.unpackbits(pick.allowed.view(np.uint8), bitorder="little")[: len(row)] == 0] = -np.inf
    if not np.isfinite(row.max()):
        return None
    order = np.argsort(-row, kind="stable")
    ranked = softmax(row[order[: 1 if pick.temperature == 0 else pick.top_k or None]] / (pick.temperature or 1))
    ranked = ranked[((ranked.cumsum() - ranked < pick.top_p) | (pick.top_p == 1)) & (ranked >= pick.min_p * ranked[0])]
    result = np.zeros(len(row))
    result[order[: len(ranked)]] = ranked / ranked.sum()
    return result


class ReferenceLogits:
    def __init__(self, rows):
        self.rows = rows

    def numpy(self):
        return self.rows.copy()

    def choose(self, picks):
        return [self._choose(row, pick) for row, pick in zip(self.rows, picks, strict=True)]

    def _choose(self, row, pick):
        token = pick.forced
        if token is None:
            if (chances := probabilities(row, pick)) is None:
                return Choice(-1)
            token = int(np.searchsorted(chances.cumsum(), pick.random * chances.cumsum()[-1], side="right"))
        if pick.logprobs is None:
            return Choice(token)
        scores = np.log(softmax(row.astype(np.float64)))
        top = np.argsort(-row, kind="stable")[: pick.logprobs]
        return Choice(token, float(scores[token]), [(int(t), float(scores[t])) for t in top])


class ReferenceBackend:
    def __init__(self, graph, block_size=4, block_count=256, max_step_tokens=512, max_step_outputs=None):
        self.graph, self.spec = graph, graph.spec
        self.block_size, self.block_count, self.idle_blocks = block_size, block_count, block_count
        self.max_step_tokens, self.max_step_outputs = max_step_tokens, max_step_outputs or max_step_tokens
        self.weights = {name: tensor.read().astype(np.float64) for name, tensor in graph.weights.items()}
        shape = (self.spec.layers, block_count * block_size, 2, self.spec.kv_heads, self.spec.head_size)
        self.cache = np.full(shape, np.nan)

    def logits(self, spans):
        assert sum(span.outputs for span in spans) <= self.max_step_outputs
        return ReferenceLogits(self._run(self.graph.head, {HIDDEN: self._hidden(spans)})[LOGITS].astype(np.float32))

    def hidden(self, spans):
        return self._hidden(spans).astype(np.float32)

    def close(self):
        self.cache = None

    def _hidden(self, spans):
        assert sum(len(span.token_ids) for span in spans) <= self.max_step_tokens
        states = [self._run(self.graph.body, {}, span)[HIDDEN] for span in spans]
        return np.concatenate([rows[len(rows) - span.outputs :] for rows, span in zip(states, spans, strict=True)])

    def _run(self, ops, values, span=None):
        for op in ops:
            match op:
                case Embed():
                    values[op.out] = self._embed(span)
                case Norm():
                    values[op.out] = self._norm(values[op.x], op.name)
                case Linear():
                    y = np.concatenate([self._linear(values[op.x], name) for name in op.names], axis=1)
                    values[op.out] = values[op.out] + y if op.add else y
                case Attention():
                    values[op.out] = self._attend(values[op.x], op, span)
                case Activate():
                    gate, up = np.split(values[op.x], 2, axis=1) if op.gated else (values[op.x], 1)
                    values[op.out] = ACTIVATIONS[op.function](gate) * up
                case Mixture():
                    values[op.out] = values[op.out] + self._mix(values, op)
        return values

    def _embed(self, span):
        x = self.weights["tokens.weight"][list(span.token_ids)] * self.spec.embedding_scale
        if self.spec.rotary is None:
            x += self.weights["positions.weight"][span.start : span.start + len(x)]
        if self.spec.token_types:
            x += self.weights["token_types.weight"][list(span.type_ids or [0])]
        return x

    def _linear(self, x, name):
        smoothing, rounding = input_treatment(self.graph.weights, [name])
        x = x if smoothing is None else x * smoothing
        x = x if rounding is None else rounded(x, rounding.element, rounding.scale)
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def _norm(self, x, name):
        if self.spec.norm == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.spec.norm_eps)
        return x * (self.weights[f"{name}.weight"] + self.spec.norm_plus_one) + self.weights.get(f"{name}.bias", 0)

    def _rotate(self, x, positions):
        rotary = self.spec.rotary
        angles = (positions[:, None] * rotary.frequencies())[:, None]
        pairs = np.arange(rotary.channels)
        first, second = (pairs[0::2], pairs[1::2]) if rotary.interleaved else np.split(pairs, 2)
        turned = x.copy()
        turned[..., first] = x[..., first] * np.cos(angles) - x[..., second] * np.sin(angles)
        turned[..., second] = x[..., second] * np.cos(angles) + x[..., first] * np.sin(angles)
        return turned

    def _attend(self, x, op, span):
        spec, seen = self.spec, np.arange(span.start + len(x))
        positions = seen[span.start :]
        q, k, v = np.split(x.reshape(len(x), -1, spec.head_size), [spec.heads, spec.heads + spec.kv_heads], axis=1)
        if op.qk_norms:
            q, k = self._norm(q, op.qk_norms[0]), self._norm(k, op.qk_norms[1])
        if spec.rotary:
            q, k = self._rotate(q, positions), self._rotate(k, positions)
        if spec.cache_scales:
            k, v = (rounded(x, "fp8", scale) for x, scale in zip((k, v), spec.cache_scales[op.layer], strict=True))
        slots = np.array(span.blocks)[seen // self.block_size] * self.block_size + seen % self.block_size
        self.cache[op.layer, slots[positions]] = np.stack([k, v], axis=1)
        k, v = self.cache[op.layer, slots].repeat(spec.heads // spec.kv_heads, axis=2).swapaxes(0, 1)
        behind = positions[:, None] - seen
        visible = ((behind >= 0) | (not spec.causal)) & (behind < (op.window or np.inf))
        scores = np.where(visible, np.einsum("qhd,khd->hqk", q, k) * op.scale, -np.inf)
        return np.einsum("hqk,khd->qhd", softmax(scores), v).reshape(len(x), -1)

    def _mix(self, values, op):
        shares = softmax(values[op.scores])
        np.put_along_axis(shares, np.argsort(-shares, kind="stable")[:, self.spec.experts.active :], 0, axis=1)
        if self.spec.experts.renormalize:
            shares /= shares.sum(1, keepdims=True)
        return sum(shares[:, [e]] * self._run(ops, dict(values))["expert"] for e, ops in enumerate(op.experts))
