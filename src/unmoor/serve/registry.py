"""The models that a server holds: finding, loading and unloading them."""

import asyncio
import contextlib
import gc
import logging
import os
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Protocol

from unmoor.backends.cpu.machine import trim_heap
from unmoor.errors import NotFoundError, RequestError, UnmoorError
from unmoor.serve.failures import ModelError, UnavailableError
from unmoor.serve.served import Served
from unmoor.serve.tensors import TensorModel
from unmoor.serve.threads import in_loader_thread

logger = logging.getLogger(__name__)
Versions = Mapping[int, Callable[[], TensorModel]]

DRAIN_SECONDS = 30  # how long requests in flight may hold up an unload or a shutdown


def model_name(source: str, name: str | None = None) -> str:
    """What clients call a model: the name given, or else its source's last part."""
    if name is None:
        location = re.sub(r"^(?:hf|ngc):([^@:]*).*|^local:(.*)", r"\1\2", source)
        name = Path(os.path.abspath(location)).name.removesuffix(".nemo")  # noqa: PTH100 (resolve() would follow links)
    if not name or "/" in name:
        raise UnmoorError(f"A model's name is one part of a URL's path, so it cannot be {name!r}. Pass another --name.")
    return name


class Repository(Protocol):
    """Where models come from. Every call may block."""

    def names(self) -> Iterable[str]: ...

    def versions(self, name: str, memory_share: float) -> Versions:
        """The versions to serve of one of `names()`, each with the function that loads it."""


@dataclass(frozen=True)
class FixedRepository:
    models: Mapping[str, Versions]

    def names(self) -> Iterable[str]:
        return self.models.keys()

    def versions(self, name: str, memory_share: float) -> Versions:
        return self.models[name]


class Registry:
    """Used only from the server's event loop."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._loaded: dict[str, dict[str, Served]] = {}  # versions in rising order
        self._absent: dict[str, list[dict[str, str]]] = {}  # index entries of the models that are not ready
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._changes: set[asyncio.Task[None]] = set()
        self._phase: Literal["starting", "serving", "stopping"] = "starting"

    @property
    def live(self) -> bool:
        return all(served.tensor_model.healthy for served in self.served())

    @property
    def ready(self) -> bool:
        return self._phase == "serving" and self.live

    def served(self) -> list[Served]:
        return [served for _, versions in sorted(self._loaded.items()) for served in versions.values()]

    def versions(self, name: str) -> list[str]:
        return list(self._loaded.get(name, ()))

    def get(self, name: str, version: str = "") -> Served:
        """The given version, or else the latest."""
        if self._phase == "stopping":
            raise UnavailableError("The server is stopping.")
        if version and not (version.isascii() and version.isdigit()):
            raise RequestError(f"A model's version is a whole number, not {version!r}.")
        if versions := self._loaded.get(name):
            if served := versions.get(version) if version else next(reversed(versions.values())):
                return served
            raise NotFoundError(f"Model {name!r} has no version {version}; it has {', '.join(versions)}.")
        if entries := self._absent.get(name):
            if entries[0]["state"] == "LOADING":
                raise UnavailableError(f"Model {name!r} is still loading.")
            raise NotFoundError(f"Model {name!r} is not loaded: {entries[0].get('reason', 'unloading')}")
        raise NotFoundError(f"Unknown model {name!r}; this server has {', '.join(self._loaded) or 'none loaded'}.")

    def is_ready(self, name: str, version: str = "") -> bool:
        try:
            return self.get(name, version).tensor_model.healthy
        except UnmoorError:
            return False

    async def names(self) -> set[str]:
        return await in_loader_thread(lambda: set(self._repository.names()))

    async def index(self, ready_only: bool = False) -> list[dict[str, str]]:
        entries = []
        for name in sorted(await self.names() | self._loaded.keys()):
            for served in self._loaded.get(name, {}).values():
                failed = {} if served.tensor_model.healthy else {"state": "UNAVAILABLE", "reason": "its engine failed"}
                entries.append({"name": name, "version": served.version, "state": "READY", **failed})
            if name not in self._loaded:
                entries += [{"name": name, **entry} for entry in self._absent.get(name, [{}])]
        return [entry for entry in entries if not ready_only or entry.get("state") == "READY"]

    async def start(self, names: Iterable[str] | None) -> None:
        """Loads the first models, one at a time. Their failures are logged, unless all of them fail."""
        known = await self.names()
        names = sorted(known) if names is None else list(names)
        self._absent |= {name: [{"state": "LOADING"}] for name in names}
        failures = []
        for name in names:
            try:
                await self._change(name, known, partial(self._load, name, len(known)))
            except ModelError as error:
                failures.append(error)
        if failures and not self._loaded:
            raise ModelError("\n".join(map(str, failures))) from failures[0].__cause__
        for failure in failures:
            logger.error("%s", failure)
        self._phase = "serving"

    async def load(self, name: str) -> None:
        """Loads a model, or loads it afresh. The old copy serves until the new one is ready, and stays if it fails."""
        known = await self.names()
        await self._change(name, known, partial(self._load, name, len(known)))

    async def unload(self, name: str) -> None:
        """Returns once the requests in flight have ended and the memory is free."""
        known = self._loaded if name in self._loaded else await self.names()
        await self._change(name, known, partial(self._unload, name))

    async def drain(self) -> None:
        """Refuses new requests, and waits for those in flight."""
        self._phase = "stopping"
        await _drain(self.served())

    async def close(self) -> None:
        for change in self._changes:
            change.cancel()
        served, self._loaded = self.served(), {}
        await _close(served)

    async def _change(self, name: str, known: Collection[str], change: Callable[[], Awaitable[None]]) -> None:
        async def locked() -> None:
            async with self._locks[name]:
                await change()

        if name not in self._loaded and name not in known:
            raise NotFoundError(f"The model repository has no model named {name!r}.")
        task = asyncio.create_task(locked())
        self._changes.add(task)
        task.add_done_callback(self._forget)
        await asyncio.shield(task)  # a client that hangs up must not leave a model half loaded

    def _forget(self, change: asyncio.Task[None]) -> None:
        self._changes.discard(change)
        if not change.cancelled():
            change.exception()  # if its caller has gone, asyncio would log it with a traceback

    async def _load(self, name: str, model_count: int) -> None:
        logger.info("Loading %s", name)
        self._absent[name] = [{"state": "LOADING"}]
        fresh: dict[str, Served] = {}
        try:
            versions = await in_loader_thread(partial(self._repository.versions, name, 1 / max(model_count, 1)))
            for version, loader in sorted(versions.items()):
                fresh[str(version)] = Served(name, str(version), await in_loader_thread(loader))
            if not fresh:
                raise ModelError("It has no version to serve.")
        except Exception as error:
            reason = str(error) if isinstance(error, UnmoorError) else f"{type(error).__name__}: {error}"
            self._absent[name] = [{"state": "UNAVAILABLE", "reason": reason}]
            await _close(list(fresh.values()))
            raise ModelError(f"Could not load {name}: {reason}") from error
        old, self._loaded[name] = self._loaded.get(name, {}), fresh
        del self._absent[name]
        await self._retire(name, old)

    async def _unload(self, name: str) -> None:
        if old := self._loaded.pop(name, None):
            versions = list(old)
            self._absent[name] = [{"version": version, "state": "UNLOADING"} for version in versions]
            await self._retire(name, old)
            self._absent[name] = [{"version": v, "state": "UNAVAILABLE", "reason": "unloaded"} for v in versions]
            logger.info("Unloaded %s", name)

    async def _retire(self, name: str, old: dict[str, Served]) -> None:
        # A repository may hand out the same object again, and then it stays open.
        kept = [served.tensor_model for served in self._loaded.get(name, {}).values()]
        retired = [served for served in old.values() if served.tensor_model not in kept]
        old.clear()
        if retired:
            await _drain(retired)
            await _close(retired)
            gc.collect()
            await in_loader_thread(trim_heap)


async def _drain(models: Iterable[Served]) -> None:
    """Waits, for a limited time, until the models have no request in flight."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_SECONDS):
            for served in models:
                await served.statistics.in_flight.ended()


async def _close(models: list[Served]) -> None:
    while models:
        await in_loader_thread(models.pop().tensor_model.close)
