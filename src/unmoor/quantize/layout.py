"""How quantization divides a graph: into blocks, and within those, into the Linear ops that it rounds."""

from collections.abc import Iterator, Sequence

from unmoor.model.graph import Embed, Graph, Linear, Mixture, Norm, Op


def blocks(graph: Graph) -> list[tuple[Op, ...]]:
    """The ops of each layer. Every layer has equally many."""
    start = 1 + graph.spec.embedding_norm
    size = (len(graph.body) - start - len(_final_norm(graph))) // graph.spec.layers
    return [graph.body[start + layer * size : start + (layer + 1) * size] for layer in range(graph.spec.layers)]


def ending(graph: Graph) -> tuple[Op, ...]:
    """The ops from the last block's result to the logits."""
    return (*_final_norm(graph), *graph.head)


def _final_norm(graph: Graph) -> list[Op]:
    return [op for op in graph.body[-1:] if isinstance(op, Norm) and op.name == "final_norm"]


def is_rounded(op: Linear) -> bool:
    """A router is left alone: it is small, and an error there swaps a whole expert."""
    return not op.names[0].endswith(".router")


def is_expert(op: Linear) -> bool:
    return ".experts." in op.names[0]


def rounded_ops(block: Sequence[Op]) -> Iterator[tuple[Linear, Sequence[Op]]]:
    """Each op to round, with the block or expert that it is part of."""
    for op in block:
        if isinstance(op, Linear) and is_rounded(op):
            yield op, block
        elif isinstance(op, Mixture):
            for expert in op.experts:
                yield from rounded_ops(expert)


def shape_of(graph: Graph, op: Linear) -> tuple[int, int]:
    shapes = [graph.weights[f"{name}.weight"].shape for name in op.names]
    return sum(shape[0] for shape in shapes), shapes[0][1]


def inputs_of(op: Op) -> tuple[str, ...]:
    if isinstance(op, Embed):
        return ()
    return (op.x, op.scores) if isinstance(op, Mixture) else (op.x,)
