"""The one forward pass, as a list of ops over named values. Every value is `[tokens, width]`."""

from collections.abc import Iterator
from dataclasses import dataclass

from unmoor.errors import CheckpointError
from unmoor.model.spec import Activation, Spec
from unmoor.model.weights import Weights, verified


@dataclass(frozen=True)
class Embed:
    """Scaled token embeddings, plus learned positions and token types where the model has them."""

    out: str


@dataclass(frozen=True)
class Norm:
    x: str
    out: str
    name: str


@dataclass(frozen=True)
class Linear:
    """The outputs of the named layers, side by side. With `add`, they are added to what `out` holds."""

    x: str
    out: str
    names: tuple[str, ...]
    add: bool = False


@dataclass(frozen=True)
class Attention:
    """Splits `x` into queries, keys and values, norms and rotates them, extends the KV cache and attends."""

    x: str
    out: str
    layer: int
    scale: float
    window: int | None
    qk_norms: tuple[str, str] | None


@dataclass(frozen=True)
class Activate:
    """`function(x)`, or if gated, `function(first half) * second half`."""

    x: str
    out: str
    function: Activation
    gated: bool


@dataclass(frozen=True)
class Mixture:
    """Adds to `out` the picked experts' results, each weighted by its share of the router's `scores`."""

    x: str
    scores: str
    out: str
    experts: tuple[tuple[Linear, Activate, Linear], ...]  # each maps `x` to the value "expert"


Op = Embed | Norm | Linear | Attention | Activate | Mixture

HIDDEN, LOGITS = "hidden", "logits"
TABLES = ("tokens", "positions", "token_types")  # the matrices that Embed looks rows up in


@dataclass(frozen=True)
class Graph:
    """`body` leaves the final hidden states in HIDDEN; `head` maps any rows of those to LOGITS."""

    spec: Spec
    weights: Weights
    body: tuple[Op, ...]
    head: tuple[Op, ...]


def build_graph(spec: Spec, weights: Weights) -> Graph:
    check_weights(spec, weights)
    weights = {name: verified(name, tensor) for name, tensor in weights.items()}
    if spec.tied_embeddings:
        weights["head.weight"] = weights["tokens.weight"]
    return Graph(spec, weights, tuple(_body(spec)), tuple(_head(spec)))


def _body(spec: Spec) -> Iterator[Op]:
    yield Embed(HIDDEN)
    if spec.embedding_norm:
        yield Norm(HIDDEN, HIDDEN, "embedding_norm")
    for layer in range(spec.layers):
        yield from _block(spec, layer)
    if spec.block != "post_norm":
        yield Norm(HIDDEN, HIDDEN, "final_norm")


def _block(spec: Spec, layer: int) -> Iterator[Op]:
    attention_norm, mlp_norm = f"layers.{layer}.attention_norm", f"layers.{layer}.mlp_norm"
    match spec.block:
        case "pre_norm":
            yield Norm(HIDDEN, "normed", attention_norm)
            yield from _attention(spec, layer, "normed")
            yield Norm(HIDDEN, "normed", mlp_norm)
            yield from _feed_forward(spec, layer, "normed")
        case "post_norm":
            yield from _attention(spec, layer, HIDDEN)
            yield Norm(HIDDEN, HIDDEN, attention_norm)
            yield from _feed_forward(spec, layer, HIDDEN)
            yield Norm(HIDDEN, HIDDEN, mlp_norm)
        case "parallel":
            yield Norm(HIDDEN, "mlp_input", attention_norm if spec.shared_norm else mlp_norm)
            yield Norm(HIDDEN, "normed", attention_norm)
            yield from _attention(spec, layer, "normed")
            yield from _feed_forward(spec, layer, "mlp_input")


def _attention(spec: Spec, layer: int, x: str) -> Iterator[Op]:
    at = f"layers.{layer}"
    yield Linear(x, "qkv", (f"{at}.q", f"{at}.k", f"{at}.v"))
    yield Attention(
        "qkv",
        "attended",
        layer,
        scale=spec.attention_scale or spec.head_size**-0.5,
        window=spec.windows[layer] if spec.windows else None,
        qk_norms=(f"{at}.q_norm", f"{at}.k_norm") if spec.qk_norm else None,
    )
    yield Linear("attended", HIDDEN, (f"{at}.attention_out",), add=True)


def _feed_forward(spec: Spec, layer: int, x: str) -> Iterator[Op]:
    at = f"layers.{layer}"
    if spec.experts is None:
        yield from _mlp(spec, at, x, HIDDEN, add=True)
    else:
        experts = tuple(_mlp(spec, f"{at}.experts.{e}", x, "expert", add=False) for e in range(spec.experts.count))
        yield Linear(x, "scores", (f"{at}.router",))
        yield Mixture(x, "scores", HIDDEN, experts)


def _mlp(spec: Spec, at: str, x: str, out: str, add: bool) -> tuple[Linear, Activate, Linear]:
    return (
        Linear(x, "expanded", (f"{at}.gate", f"{at}.up") if spec.gated else (f"{at}.up",)),
        Activate("expanded", "activated", spec.activation, spec.gated),
        Linear("activated", out, (f"{at}.down",), add),
    )


def _head(spec: Spec) -> Iterator[Op]:
    if spec.head == "lm":
        yield Linear(HIDDEN, LOGITS, ("head",))
    elif spec.head == "masked_lm":
        yield Linear(HIDDEN, "dense", ("head_dense",))
        yield Activate("dense", "transformed", spec.head_activation, gated=False)
        yield Norm("transformed", "normed", "head_norm")
        yield Linear("normed", LOGITS, ("head",))


def weight_shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    """The shape of the `.weight` of every layer that the graph names."""
    hidden, queries, keys = spec.hidden_size, spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    by_role: dict[str, tuple[int, ...]] = {
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "attention_out": (hidden, queries),
        "gate": (spec.ffn_size, hidden),
        "up": (spec.ffn_size, hidden),
        "down": (hidden, spec.ffn_size),
        "router": (spec.experts.count if spec.experts else 0, hidden),
        "head_dense": (hidden, hidden),
        "head": (spec.vocab_size, hidden),
    }
    shapes: dict[str, tuple[int, ...]] = {"tokens": (spec.vocab_size, hidden)}
    if spec.rotary is None:
        shapes["positions"] = (spec.context_length, hidden)
    if spec.token_types:
        shapes["token_types"] = (spec.token_types, hidden)
    ops = [*_body(spec), *_head(spec)]
    ops += [part for op in ops if isinstance(op, Mixture) for expert in op.experts for part in expert]
    for op in ops:
        match op:
            case Norm():
                shapes[op.name] = (hidden,)
            case Linear():
                shapes |= {name: by_role[name.rpartition(".")[2]] for name in op.names}
            case Attention(qk_norms=(q_norm, k_norm)):
                shapes |= dict.fromkeys((q_norm, k_norm), (spec.head_size,))
    return shapes


def check_weights(spec: Spec, weights: Weights) -> None:
    """Refuses weights that do not fit the spec. Back ends rely on this, since their kernels check no bounds."""
    if spec.layers * (spec.experts.count if spec.experts else 1) > len(weights):
        raise CheckpointError(f"The checkpoint has too few tensors for the {spec.layers} layers of its config.")
    shapes = weight_shapes(spec)
    required = {f"{name}.weight": shape for name, shape in shapes.items() if name != "head" or not spec.tied_embeddings}
    allowed = required | {f"{name}.bias": shape[:1] for name, shape in shapes.items() if name not in TABLES}
    linears = {name: shape for name, shape in shapes.items() if name not in TABLES and len(shape) == 2}
    allowed |= {f"{name}.smoothing": shape[1:] for name, shape in linears.items()}
    if missing := [name for name in required if name not in weights]:
        raise CheckpointError(
            f"The checkpoint lacks {len(missing)} of the model's tensors, starting with {missing[0]}."
        )
    for name, tensor in weights.items():
        if name not in allowed:
            raise CheckpointError(f"The checkpoint has a tensor, {name}, for which its config has no place.")
        if tensor.shape != allowed[name]:
            raise CheckpointError(f"Tensor {name} has shape {tensor.shape}, but the config implies {allowed[name]}.")
