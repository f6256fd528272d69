"""The control channel: one JSON object a line. Nothing that arrives here is ever unpickled or run."""

import contextlib
import json
import socket
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar, cast

Message = dict[str, Any]  # one whose type is not known yet
Address = tuple[str, int]

Outgoing = TypeVar("Outgoing", bound=Mapping[str, object])
Incoming = TypeVar("Incoming", bound=Mapping[str, object])

LOOPBACK = "127.0.0.1"


def encode(message: Mapping[str, object]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def decode(line: bytes | bytearray) -> Message | None:
    """The message on this line, or None if it holds anything else."""
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return message if isinstance(message, dict) else None


def free_port(host: str = LOOPBACK) -> int:
    """A TCP port on which nothing listens at this moment."""
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])


def connect(address: Address) -> socket.socket:
    sock = socket.create_connection(address, timeout=10)
    sock.settimeout(None)
    tune(sock)
    return sock


def tune(sock: socket.socket) -> None:
    """Send small messages at once, and notice within about half a minute a machine that has vanished."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4)):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def hang_up(sock: socket.socket) -> None:
    """End a connection, even if a thread is blocked on it or a forked child has inherited it."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()


class Link(Generic[Outgoing, Incoming]):
    """A blocking connection. Any thread may send, and one thread iterates over what arrives until it closes."""

    def __init__(self, address: Address) -> None:
        self._socket = connect(address)
        self._lock = threading.RLock()

    def send(self, message: Outgoing) -> None:
        data = encode(message)
        with self._lock, contextlib.suppress(OSError):  # the reader reports a lost connection
            self._socket.sendall(data)

    def __iter__(self) -> Iterator[Incoming]:
        with contextlib.suppress(OSError, ValueError), self._socket.makefile("rb") as lines:
            for line in lines:
                message = decode(line)
                if message is None:
                    return
                yield cast(Incoming, message)

    def next_reply(self, timeout: float | None) -> Incoming | None:
        """For a question that gets exactly one message in reply. None if that does not come."""
        self._socket.settimeout(timeout)
        try:
            return next(iter(self), None)
        finally:
            self._socket.settimeout(None)

    def close(self) -> None:
        hang_up(self._socket)
