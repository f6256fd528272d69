"""Where the ranks meet. Whichever address the script names may be another machine's, or a running job's."""

import contextlib
import functools
import itertools
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from samegrad._runtime.wire import LOOPBACK
from samegrad.check.probe.patches import wrap
from samegrad.check.probe.running.jobs import Job

_STORE_ARGUMENTS = ("host_name", "port", "world_size", "is_master", "timeout")


def install(job: Job) -> None:
    """Process groups meet in a file in the check's folder, which only its owner can open.

    Only for a script that opens a TCPStore at MASTER_PORT itself is there a server, as torchrun's agent would have one.
    """
    meetings = itertools.count()

    def create_store(
        _: Callable[..., Any], host: str, port: int, rank: int, size: int, timeout: timedelta, /, *__: Any, **___: Any
    ) -> Any:
        store = dist.FileStore(str(job.path("meeting", next(meetings))))
        store.set_timeout(timeout)
        return store

    @functools.cache  # the server lasts as long as this process
    def serve() -> Any:
        with contextlib.suppress(OSError):  # another rank has been quicker
            listener = socket.create_server((LOOPBACK, job.port)).detach()
            return dist.TCPStore(LOOPBACK, job.port, is_master=True, wait_for_workers=False, master_listen_fd=listener)

    def open_store(original: Callable[..., None], store: Any, /, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(_STORE_ARGUMENTS, args)) | kwargs
        if given.get("port") != job.port or given.get("master_listen_fd") is not None:
            return original(store, *args, **kwargs)
        serve()
        original(store, LOOPBACK, job.port, **{name: given[name] for name in given.keys() & {"timeout"}})

    wrap(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store", create_store)
    wrap(dist.TCPStore, "__init__", open_store)
