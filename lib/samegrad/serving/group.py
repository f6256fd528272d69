"""A process group between processes that already belong to different worlds."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from samegrad.serving import owners, torch_internals

TIMEOUT = 60.0  # seconds
DEFAULT_NAME = "weight_update_group"

_BACKEND_KEY = "samegrad/backend"
_BACKEND_PATIENCE = 3.0  # seconds for which to look for that key, which only our own senders set
_environment_lock = threading.Lock()


def check_backend(backend: object) -> None:
    if backend != "gloo" and not (backend == "nccl" and _has_nccl()):
        raise ValueError(f"backend must be 'gloo', or 'nccl' where there is a GPU, not {backend!r}.")


class UpdateGroup:
    """One member's end of an update group. Rank 0 is the sender, and listens on `master_address` alone.

    On gloo this blocks until all members have come. NCCL needs a card for each member, and uses the current
    one. Pass `process_group` to collectives, and name the sender by `group_src=0`, since the group has no global
    ranks. The store's keys are those of torch's own group helper, which SGLang and its trainers use.

    Args:
        master_address, master_port: Where the sender listens.
        rank, world_size: This member's place in the group, and the number of members.
        group_name: The same on all members.
        backend: "gloo" or "nccl". A receiver may pass None, to use what the sender uses.
        timeout: The seconds after which joining, or a collective, fails.

    Raises:
        ValueError: If an argument is bad, or the sender uses another backend.
        RuntimeError: If the other members do not come in time, or another user of the machine comes.
    """

    def __init__(
        self,
        master_address: str,
        master_port: int,
        rank: int,
        world_size: int,
        group_name: str = "weight_update_group",
        backend: str | None = "gloo",
        timeout: float = TIMEOUT,
    ) -> None:
        if backend is not None or rank == 0:
            check_backend(backend)
        if not 0 <= rank < world_size or not 0 < master_port < 65536:
            raise ValueError(f"Rank {rank} of {world_size} on port {master_port} is not possible.")
        host, patience = _address_facing(master_address), timedelta(seconds=timeout)
        listener = socket.create_server((master_address, master_port)).detach() if rank == 0 else None
        store: Any = dist.TCPStore(
            master_address,
            master_port,
            world_size,
            is_master=rank == 0,
            timeout=patience,
            wait_for_workers=rank != 0,  # a receiver signs in, and our sender goes on at once to name its backend
            master_listen_fd=listener,
        )
        if rank == 0:
            store.set(_BACKEND_KEY, backend)
        else:
            backend = _agree_on_backend(store, backend)
        store = dist.PrefixStore(f"{group_name}/", dist.PrefixStore(group_name, store))
        self._group: Any
        if backend == "nccl":
            with _failures_raised_by_wait():
                nccl = torch_internals.nccl_backend(dist.PrefixStore("cuda/", store), rank, world_size, patience)
            self._group = torch_internals.process_group(store, nccl, "nccl", ["cuda"])
        else:
            gloo = torch_internals.gloo_backend(dist.PrefixStore("cpu/", store), rank, world_size, host, patience)
            self._group = torch_internals.process_group(store, gloo, "gloo", ["cpu", "cuda"])
            if listener is not None:
                self._close_store_to_newcomers(listener)

    def _close_store_to_newcomers(self, listener: int) -> None:
        """All members have come. A store has no authentication, so nobody else may come, or have come with them."""
        with socket.socket(fileno=os.dup(listener)) as copy:
            address = copy.getsockname()
        with socket.socket() as unconnected:
            os.dup2(unconnected.fileno(), listener, inheritable=False)  # torch still owns the number, and closes it
        if strangers := owners.strangers_at(address):
            self.close()
            raise RuntimeError(
                f"Another user of this machine (uid {min(strangers)}) has connected to the update group."
            )

    @property
    def process_group(self) -> Any:
        if self._group is None:
            raise ValueError("This update group is closed.")
        return self._group

    def close(self) -> None:
        """Frees the port. On gloo, a peer that still waits for this rank fails at once."""
        group, self._group = self._group, None
        if group is not None:
            with contextlib.suppress(RuntimeError):
                group.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _has_nccl() -> bool:
    return dist.is_nccl_available() and torch.cuda.is_available()


def _agree_on_backend(store: Any, wanted: str | None) -> str:
    """The sender's backend. A sender that names none is SGLang's kind, whose default is NCCL where there is a GPU."""
    if wanted is None and _has_nccl():
        deadline = time.monotonic() + _BACKEND_PATIENCE
        while not store.check([_BACKEND_KEY]) and time.monotonic() < deadline:
            time.sleep(0.01)
    if not store.check([_BACKEND_KEY]):
        return wanted or ("nccl" if _has_nccl() else "gloo")
    backend = str(store.get(_BACKEND_KEY).decode())
    if wanted not in (None, backend):
        raise ValueError(f"The sender's backend is {backend}, but this member was told to use {wanted}.")
    check_backend(backend)
    return backend


@contextlib.contextmanager
def _failures_raised_by_wait() -> Iterator[None]:
    """By default NCCL's watchdog ends the process when a peer is lost. An engine has to outlive its senders.

    A group that is made with this variable set has no watchdog. Its `Work.wait` blocks, and raises at the timeout.
    torch reads the variable when it makes the group, so the process's other groups are not affected.
    """
    name = "TORCH_NCCL_BLOCKING_WAIT"
    with _environment_lock:
        before = os.environ.get(name)
        os.environ[name] = "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[name]
            else:
                os.environ[name] = before


def _address_facing(master: str) -> str:
    """This machine's address on the route to the master. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))
        return str(probe.getsockname()[0])
