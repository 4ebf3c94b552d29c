"""The process of one rank. Rank 0 takes the engine's commands, and announces each step to the others."""

import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from unmoor.errors import UnmoorError

if TYPE_CHECKING:
    from unmoor.backends.torch.backend import TorchBackend
    from unmoor.backends.torch.peers import Announcer
    from unmoor.backends.torch.team import Orders

_SLOWEST_LOAD = timedelta(hours=1)
_SILENCE = timedelta(seconds=30)  # after which another machine counts as lost
_PULSE_SECONDS = 0.5
_parting = threading.Event()


def main() -> None:
    commands, lifeline = (Connection(int(end)) for end in sys.argv[1:])
    threading.Thread(target=_exit_after, args=[lambda: lifeline.poll(None)], daemon=True).start()
    _exit_after(lambda: _work(commands, commands.recv()))


def _exit_after(work: Callable[[], object]) -> None:
    """Without the interpreter's clean-up, which would wait for collectives that can no longer finish."""
    try:
        work()
    except BaseException:
        if not _parting.is_set():
            traceback.print_exc()
    os._exit(0 if _parting.is_set() else 1)


def _work(commands: Connection, orders: "Orders") -> None:
    # The lifeline is watched by now, so a caller that goes during these slow imports leaves nothing behind.
    from unmoor.backends.torch.backend import TorchBackend
    from unmoor.backends.torch.peers import Announcer, Peers

    device = orders.placement.device_of(orders.launch.local_rank)
    _meet(orders, device)
    announcer = Announcer()
    announcer.await_all()  # meeting through NCCL waits for nobody, and a slow start must not count as silence
    _watch_peers()
    peers = Peers.join(orders.placement.tensor_parallel, orders.launch.local_ranks if device == "cpu" else 1)
    try:
        backend = TorchBackend(orders.open_graph(), orders.options, device, peers, announcer.announce)
    except UnmoorError as error:
        commands.send(error)
        commands.poll(None)  # until it is killed: the others would report its leaving, and hide the cause
        return
    sizes = backend.block_size, backend.block_count, backend.idle_blocks
    commands.send((backend.spec, *sizes, backend.max_step_tokens, backend.max_step_outputs))
    if orders.launch.rank:
        while announced := announcer.listen():
            backend.follow(*announced)
    else:
        _lead(commands, backend, announcer)
    _parting.set()
    announcer.await_all()  # so that none takes another's leaving for a failure


def _meet(orders: "Orders", device: str) -> None:
    import torch
    import torch.distributed as dist

    launch, store = orders.launch, None
    if orders.meeting_file:  # torch's TCP store would listen on every interface
        store = dist.FileStore(orders.meeting_file, launch.ranks)  # type: ignore[attr-defined]
        loopback = socket.if_indextoname(1)
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=f"={loopback}", NCCL_IB_DISABLE="1")
    if device != "cpu":
        torch.cuda.set_device(device)
    library = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(library, store=store, rank=launch.rank, world_size=launch.ranks, timeout=_SLOWEST_LOAD)


def _watch_peers() -> None:
    """An idle rank would not otherwise notice that a rank on another machine has gone."""
    import torch
    import torch.distributed as dist

    pulse = dist.new_group(backend="gloo", timeout=_SILENCE)

    def feel_pulse() -> None:
        while True:
            dist.all_reduce(torch.zeros(1), group=pulse)
            time.sleep(_PULSE_SECONDS)

    threading.Thread(target=_exit_after, args=[feel_pulse], daemon=True).start()


def _lead(commands: Connection, backend: "TorchBackend", announcer: "Announcer") -> None:
    while True:
        match commands.recv():
            case ("logits", spans):
                backend.logits(spans)
            case ("choose_and_continue", *arguments):
                commands.send(backend.choose_and_continue(*arguments)[0])
            case ("close",):
                _parting.set()
                return announcer.announce_end()
            case (method, *arguments):
                commands.send(getattr(backend, method)(*arguments))


if __name__ == "__main__":
    main()
