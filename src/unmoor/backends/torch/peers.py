"""What a rank exchanges with the others. A model on one device has no others."""

from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from unmoor.backends.sharding import Share
from unmoor.backends.torch.batch import Shape, Step


@dataclass(frozen=True)
class Peers:
    """Stages are numbered against the ranks, so that rank 0, which leads, has the logits."""

    share: Share = field(default_factory=Share)
    stage_group: "dist.ProcessGroup | None" = None
    neighbours: int = 1  # ranks that draw on the same memory

    @classmethod
    def join(cls, parts: int, neighbours: int) -> "Peers":
        """Every rank of the default process group must call this."""
        stages, (from_end, part) = dist.get_world_size() // parts, divmod(dist.get_rank(), parts)
        group, _ = dist.new_subgroups(parts)
        return cls(Share(part, parts, stages - 1 - from_end, stages), group, neighbours)

    def summed(self, x: Tensor) -> Tensor:
        """Over the stage's ranks, in place."""
        if self.share.parts > 1:
            dist.all_reduce(x, group=self.stage_group)
        return x

    def largest(self, x: Tensor) -> Tensor:
        if self.share.parts > 1:
            dist.all_reduce(x, dist.ReduceOp.MAX, self.stage_group)
        return x

    def side_by_side(self, x: Tensor) -> Tensor:
        if self.share.parts == 1:
            return x
        parts = [torch.empty_like(x) for _ in range(self.share.parts)]
        dist.all_gather(parts, x, self.stage_group)
        return torch.cat(parts, 1)

    def receive(self, states: Tensor) -> None:
        if self.share.stage:
            dist.recv(states, dist.get_rank() + self.share.parts)

    def send(self, states: Tensor) -> None:
        if not self.share.is_last:
            dist.send(states, dist.get_rank() - self.share.parts)

    def copy_leader(self, x: Tensor) -> None:
        if self.stage_group is not None:
            dist.broadcast(x, 0)

    def least(self, count: int, place: torch.device) -> int:
        """Over all ranks."""
        counts = torch.tensor([count], device=place)
        if self.stage_group is not None:
            dist.all_reduce(counts, dist.ReduceOp.MIN)
        return int(counts)


class Announcer:
    """Carries steps from rank 0 to the others, as plain integers from host to host. Every rank must make one."""

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=3650))  # a server may idle for long
        self._header = torch.zeros(2 + len(Shape._fields), dtype=torch.int64)

    def announce(self, step: Step, fed: int) -> None:
        dist.broadcast(torch.tensor([len(step.numbers), fed, *step.shape]), 0, self._group)
        dist.broadcast(torch.from_numpy(step.numbers), 0, self._group)

    def announce_end(self) -> None:
        dist.broadcast(self._header.zero_(), 0, self._group)

    def listen(self) -> tuple[Step, int] | None:
        dist.broadcast(self._header, 0, self._group)
        length, fed, tokens, tiles, outputs, decoding, headed = self._header.tolist()
        if not length:
            return None
        numbers = torch.empty(length, dtype=torch.int32)
        dist.broadcast(numbers, 0, self._group)
        return Step(Shape(tokens, tiles, outputs, bool(decoding), bool(headed)), numbers.numpy()), fed

    def await_all(self) -> None:
        dist.all_reduce(torch.zeros(1), group=self._group)
