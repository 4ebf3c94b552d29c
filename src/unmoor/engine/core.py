"""The engine's thread, and the door to it that any other thread may use."""

import atexit
import dataclasses
import logging
import os
import threading
from collections.abc import Sequence
from queue import SimpleQueue

from unmoor.backends.protocol import Backend, Watchable
from unmoor.engine.channel import Channel
from unmoor.engine.jobs import Job
from unmoor.engine.scheduler import Scheduler, Stats
from unmoor.errors import EngineError, OverloadedError

logger = logging.getLogger(__name__)


class Engine:
    """Owns a back end, and closes it when the thread ends."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._scheduler = Scheduler(backend)
        # A request with its jobs, a request to cancel with none, the back end's failure, or None to stop.
        self._inbox: SimpleQueue[tuple[Channel, Sequence[Job]] | EngineError | None] = SimpleQueue()
        if isinstance(backend, Watchable):
            backend.watch(self._inbox.put)
        self._door = threading.Lock()
        self._submitted = 0
        self._refusal: str | None = None
        self._process = os.getpid()
        atexit.register(self.close)  # kernels must not be running when the interpreter frees their memory
        self._thread = threading.Thread(target=self._run, name="unmoor-engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._refusal is None and self._process == os.getpid()

    def submit(self, jobs: Sequence[Job], most_queued: int | None = None) -> Channel:
        if self._process != os.getpid():
            raise EngineError("A model's threads do not survive a fork. Load the model in the process that uses it.")
        channel = Channel()
        with self._door:
            if self._refusal:
                raise EngineError(self._refusal)
            queued = self._submitted - self._scheduler.retired
            if most_queued is not None and queued and queued + len(jobs) > most_queued:
                raise OverloadedError(f"The model has {queued} sequences queued, of at most {most_queued}. Try later.")
            self._submitted += len(jobs)
            if jobs:
                self._inbox.put((channel, jobs))
            else:
                channel.queue.put(None)
        return channel

    def cancel(self, channel: Channel) -> None:
        """Takes no lock, since the garbage collector may call it at any moment."""
        self._inbox.put((channel, ()))

    def stats(self) -> Stats:
        scheduler = self._scheduler
        running = scheduler.running
        return dataclasses.replace(
            scheduler.totals,
            waiting=max(0, self._submitted - scheduler.retired - running),
            running=running,
            cache_tokens_used=scheduler.pool.held * scheduler.pool.size,
        )

    def close(self) -> None:
        """Fails what is unfinished. It waits for the step under way, whose kernels still use the memory."""
        self._inbox.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def drop(self) -> None:
        """For the garbage collector, which may interrupt a thread that holds a lock that a step is waiting for."""
        if self._submitted == self._scheduler.retired:
            self.close()
        else:
            self._inbox.put(None)

    def _run(self) -> None:
        refusal = "The model has been closed."
        try:
            while self._read_inbox():
                self._scheduler.step()
        except BaseException as error:  # a panic in a Rust library is no Exception
            logger.exception("The engine failed.")
            refusal = f"The engine failed with {type(error).__name__}: {error}. Load the model again."
        finally:
            self._shut_down(refusal)

    def _read_inbox(self) -> bool:
        """Sleeps until there is work, and tells whether to go on."""
        scheduler = self._scheduler
        while not (scheduler.requests and self._inbox.empty()):
            if not scheduler.requests:
                scheduler.news.deliver()
            if (message := self._inbox.get()) is None:
                return False
            if isinstance(message, EngineError):
                raise message
            channel, jobs = message
            if jobs:
                scheduler.add(channel, jobs)
            else:
                scheduler.end(channel)
        return True

    def _shut_down(self, refusal: str) -> None:
        with self._door:
            self._refusal = refusal
        scheduler = self._scheduler
        while not self._inbox.empty():
            if isinstance(message := self._inbox.get(), tuple) and message[1]:
                scheduler.add(*message)
        scheduler.abandon(refusal)
        self._backend.close()
        atexit.unregister(self.close)
