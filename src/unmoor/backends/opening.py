"""From a graph and a place to a back end. Only the one that is wanted is imported."""

from collections.abc import Callable

from unmoor.backends.devices import Placement
from unmoor.backends.protocol import Backend, BackendOptions
from unmoor.model.graph import Graph


def open_backend(graph: Graph, reopen: Callable[[], Graph], options: BackendOptions, placement: Placement) -> Backend:
    """`reopen` is pickled, and gives the same graph in the process of each rank."""
    if placement.device == "cpu":
        from unmoor.backends.cpu.backend import CpuBackend

        return CpuBackend(graph, options)
    if placement.ranks == 1:
        from unmoor.backends.torch.backend import TorchBackend

        return TorchBackend(graph, options, placement.device_of(0))
    from unmoor.backends.sharding import check_split
    from unmoor.backends.torch.team import Team

    check_split(graph.spec, placement.tensor_parallel, placement.pipeline_parallel)
    return Team(reopen, options, placement)
