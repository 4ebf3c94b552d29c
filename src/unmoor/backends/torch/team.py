"""A model split over worker processes, one for each rank, as a back end. This side needs no torch.

No rank runs in the caller's process: a collective that has lost a peer can block for good, and a process can be killed.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from unmoor.backends.cpu.machine import usable_cores
from unmoor.backends.devices import Launch, Placement
from unmoor.backends.protocol import BackendOptions, Choice, Logits, Pick, Span
from unmoor.errors import EngineError, UnmoorError
from unmoor.model.graph import Graph

_PARTING_SECONDS = 10
_launch_used = threading.Lock()


@dataclass(frozen=True)
class Orders:
    open_graph: Callable[[], Graph]  # each rank opens the checkpoint for itself
    options: BackendOptions
    placement: Placement
    launch: Launch
    meeting_file: str | None  # None meets where torchrun says


class Worker:
    """The lifeline carries nothing. Each side learns from its end that the other has gone."""

    def __init__(self, orders: Orders) -> None:
        self.rank = orders.launch.rank
        (self.connection, commands), (self.lifeline, lifeline) = Pipe(), Pipe()
        with commands, lifeline:
            ends = commands.fileno(), lifeline.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "unmoor.backends.torch.worker", *map(str, ends)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=ends,
                start_new_session=True,  # Ctrl-C is for the caller, which may still have requests to finish
            )
        self.connection.send(orders)


class Team:
    """It is its own `Logits`. Under torchrun each process starts one worker, and only rank 0's gets a back end."""

    def __init__(self, open_graph: Callable[[], Graph], options: BackendOptions, placement: Placement) -> None:
        launch, ranks = Launch.current(), placement.ranks
        if launch and not _launch_used.acquire(blocking=False):
            raise UnmoorError("Under torchrun, a launch runs one split model. Start another launch for the next.")
        launches = [launch] if launch else [Launch(rank, ranks, rank, ranks) for rank in range(ranks)]
        options = replace(options, threads=max(1, (options.threads or usable_cores()) // launches[0].local_ranks))
        self._folder = tempfile.TemporaryDirectory(prefix="unmoor-ranks-")
        self._workers: list[Worker] = []
        self._ended: str | None = None
        self._ending = threading.Lock()
        try:
            for each in launches:
                meeting_file = None if launch else f"{self._folder.name}/meeting"
                self._workers.append(Worker(Orders(open_graph, options, placement, each, meeting_file)))
            sizes = self._await_start()
            if launch and launch.rank:
                self._follow()
        except BaseException:
            self._end("The model could not be loaded.")
            raise
        self.spec, self.block_size, self.block_count, self.idle_blocks = sizes[:4]
        self.max_step_tokens, self.max_step_outputs = sizes[4:]

    def logits(self, spans: Sequence[Span]) -> Logits:
        self._send("logits", spans)
        return self

    def hidden(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        return np.asarray(self._ask("hidden", spans))

    def numpy(self) -> NDArray[np.float32]:
        return np.asarray(self._ask("numpy"))

    def choose(self, picks: Sequence[Pick]) -> list[Choice]:
        return list(self._ask("choose", picks))

    def choose_and_continue(
        self, picks: Sequence[Pick], rows: Sequence[int], spans: Sequence[Span]
    ) -> tuple[list[Choice], Logits]:
        return self._ask("choose_and_continue", picks, rows, spans), self

    def watch(self, report: Callable[[EngineError], None]) -> None:
        def await_death() -> None:
            wait([worker.lifeline for worker in self._workers])
            report(self._failure())

        threading.Thread(target=await_death, name="unmoor-ranks", daemon=True).start()

    def close(self) -> None:
        """The ranks part by agreement, so that those of other machines end with success."""
        with self._ending, contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if self._ended is None:
                self._workers[0].connection.send(("close",))
                self._workers[0].process.wait(_PARTING_SECONDS)
        self._end("The model has been closed.")

    def _await_start(self) -> tuple[Any, ...]:
        starting = [worker.connection for worker in self._workers]
        while starting:
            ready = wait(starting)[0]
            assert isinstance(ready, Connection)
            if isinstance(reply := self._receive(ready), UnmoorError):
                raise reply
            starting.remove(ready)
        return tuple(reply)

    def _follow(self) -> NoReturn:
        if self._workers[0].process.wait():
            raise self._failure()
        raise SystemExit(0)

    def _ask(self, *command: Any) -> Any:
        self._send(*command)
        return self._receive(self._workers[0].connection)

    def _send(self, *command: Any) -> None:
        try:
            self._workers[0].connection.send(command)
        except OSError:
            raise self._failure() from None

    def _receive(self, connection: Connection) -> Any:
        try:
            return connection.recv()
        except (EOFError, OSError):
            raise self._failure() from None

    def _failure(self) -> EngineError:
        """The others fail in turn, so a rank that a signal ended is the likeliest cause."""
        gone = wait([worker.lifeline for worker in self._workers], _PARTING_SECONDS)
        code, rank = min(((w.process.wait(), w.rank) for w in self._workers if w.lifeline in gone), default=(1, 0))
        cause = f"was killed ({signal.strsignal(-code)})" if code < 0 else "failed or lost a peer; the log says why"
        return EngineError(self._end(f"Rank {rank} of the split model {cause}"))

    def _end(self, reason: str) -> str:
        """Gives the first reason that there was."""
        with self._ending:
            self._ended = self._ended or reason
            for worker in self._workers:
                worker.process.kill()
            for worker in self._workers:
                worker.process.wait()
            self._folder.cleanup()
            return self._ended
