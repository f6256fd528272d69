"""A process group between processes that already belong to different worlds."""

import contextlib
import socket
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

TIMEOUT = 60.0  # seconds


def free_port(host: str = "127.0.0.1") -> int:
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])


class UpdateGroup:
    """Blocks until all `world_size` members have come. Rank 0 is the sender, and listens on `master_address` alone.

    Pass `process_group` to collectives, and name the sender by `group_src=0`: it has no global ranks. The store's
    keys are those of torch's own group helper, which SGLang's senders use.
    """

    def __init__(
        self,
        master_address: str,
        master_port: int,
        rank: int,
        world_size: int,
        group_name: str = "weight_update_group",
        backend: str = "gloo",
        timeout: float = TIMEOUT,
    ) -> None:
        if backend not in ("gloo", "nccl") or (backend == "nccl" and not torch.cuda.is_available()):
            raise ValueError(f"backend must be 'gloo', or 'nccl' where there is a GPU, not {backend!r}.")
        if not 0 <= rank < world_size or not 0 < master_port < 65536:
            raise ValueError(f"Rank {rank} of {world_size} on port {master_port} is not possible.")
        patience = timedelta(seconds=timeout)
        listener = socket.create_server((master_address, master_port)).detach() if rank == 0 else None
        store: Any = dist.TCPStore(
            master_address, master_port, world_size, rank == 0, patience, master_listen_fd=listener
        )
        store = dist.PrefixStore(f"{group_name}/", dist.PrefixStore(group_name, store))
        devices = ["cuda"] if backend == "nccl" else ["cpu", "cuda"]
        inner = dist.PrefixStore(f"{devices[0]}/", store)
        transport: Any
        if backend == "nccl":
            settings = dist.ProcessGroupNCCL.Options()
            settings._timeout = patience
            transport = dist.ProcessGroupNCCL(inner, rank, world_size, settings)
        else:
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=_facing(master_address))]
            options._timeout = patience
            transport = dist.ProcessGroupGloo(inner, rank, world_size, options)
        kind = getattr(dist.ProcessGroup.BackendType, backend.upper())
        self._group: Any = dist.ProcessGroup(store, rank, world_size)
        self._group._set_default_backend(kind)
        for device in devices:
            self._group._register_backend(torch.device(device), kind, transport)

    @property
    def process_group(self) -> Any:
        if self._group is None:
            raise ValueError("This update group is closed.")
        return self._group

    def close(self) -> None:
        """Frees the port, and makes a peer that still waits for this rank fail at once."""
        group, self._group = self._group, None
        if group is not None:
            with contextlib.suppress(RuntimeError):
                group.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _facing(master: str) -> str:
    """This machine's address on the route to the master. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))
        return str(probe.getsockname()[0])
