"""Runs a graph with PyTorch, alone or as the leader of several ranks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from unmoor.backends.protocol import IDLE_TOKENS, BackendOptions, Choice, Logits, Pick, Span
from unmoor.backends.torch.batch import Step
from unmoor.backends.torch.device import Device, open_device
from unmoor.backends.torch.peers import Peers
from unmoor.backends.torch.rank import Rank
from unmoor.backends.torch.sampler import choose
from unmoor.errors import UnmoorError
from unmoor.model.graph import Graph


class TorchBackend:
    """It is its own `Logits`. `announce` tells other ranks of each step, and how many of its tokens are fed."""

    def __init__(
        self,
        graph: Graph,
        options: BackendOptions | None = None,
        device: Device | str = "cpu",
        peers: Peers | None = None,
        announce: Callable[[Step, int], None] = lambda step, fed: None,
    ) -> None:
        options = options or BackendOptions()
        if options.threads:
            torch.set_num_threads(options.threads)
        try:
            self.device = open_device(device) if isinstance(device, str) else device
            with self._working():
                self._rank = rank = Rank(graph, options, self.device, peers or Peers())
        except (UnmoorError, OSError):
            raise
        except Exception as error:  # from the driver, Triton's compiler or the allocator
            raise UnmoorError(
                f"PyTorch could not start the model ({type(error).__name__}: {error}). --device cpu does without it."
            ) from error
        self.spec, self.block_size, self.block_count = graph.spec, rank.block_size, rank.block_count
        self.max_step_tokens, self.max_step_outputs = rank.max_step_tokens, rank.max_step_outputs
        committed = self.device.place.type == "cuda" or options.cache_tokens
        self.idle_blocks = rank.block_count if committed else IDLE_TOKENS // rank.block_size
        self._announce, self._rows = announce, 0

    def logits(self, spans: Sequence[Span]) -> Logits:
        if self.spec.head == "none":
            raise UnmoorError("This checkpoint has no output head, so it gives embeddings but no logits.")
        with self._working():
            self._start(spans)
        return self

    def hidden(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        with self._working():
            self._start(spans, headed=False)
            return self._rank.states[: self._rows].to("cpu", copy=True).numpy()

    def numpy(self) -> NDArray[np.float32]:
        with self._working():
            return self._rank.logits[: self._rows].to("cpu", copy=True).numpy()

    def choose(self, picks: Sequence[Pick]) -> list[Choice]:
        with self._working():
            return choose(self.device, self._rank.logits[: self._rows], picks).wait()

    def choose_and_continue(
        self, picks: Sequence[Pick], rows: Sequence[int], spans: Sequence[Span]
    ) -> tuple[list[Choice], Logits]:
        with self._working():
            chosen = choose(self.device, self._rank.logits[: self._rows], picks)
            self._start(spans, fed=chosen.token_ids[self.device.upload(np.array(rows, np.int64))].clamp(min=0))
            return chosen.wait(), self

    def follow(self, step: Step, fed: int) -> None:
        """Takes part in a step that the leader has announced."""
        with self._working():
            self._rank.run(step, torch.zeros(fed, dtype=torch.int32, device=self.device.place) if fed else None)

    def close(self) -> None:
        if rank := vars(self).pop("_rank", None):
            with self._working():
                rank.close()
                del rank
                self.device.release()

    def _start(self, spans: Sequence[Span], headed: bool = True, fed: torch.Tensor | None = None) -> None:
        step = self._rank.packer.pack(spans, headed)
        self._announce(step, 0 if fed is None else len(fed))
        self._rank.run(step, fed)
        self._rows = sum(span.outputs for span in spans)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with torch.inference_mode(), self.device.current():
            yield
