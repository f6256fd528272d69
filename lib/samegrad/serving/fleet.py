"""Several engines in one update group, as their sender sees them."""

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

import torch

from samegrad._runtime.wire import free_port
from samegrad.serving.errors import EngineError
from samegrad.serving.group import UpdateGroup

_PATIENCE = 5.0  # seconds for which to wait for the engines' side of a failure


class Fleet:
    """Makes the group, as its rank 0, and has the engines join it. `info_route` gives an engine's `tp_size`."""

    def __init__(self, engines: Sequence[Any], backend: str, address: str, name: str, info_route: str) -> None:
        self._engines, self._name, self._info_route = list(engines), name, info_route
        sizes = [info["tp_size"] for info in self.ask(info_route)]
        port, world_size = free_port(address), 1 + sum(sizes)
        place = {"master_address": address, "master_port": port, "world_size": world_size, "backend": backend}

        # Our own part has a thread too, so that an engine's refusal need not wait for the group to time out.
        joining = _start(UpdateGroup, address, port, 0, world_size, name, backend)
        requests = [
            _start(engine.init_weights_update_group, **place, group_name=name, rank_offset=1 + sum(sizes[:index]))
            for index, engine in enumerate(self._engines)
        ]
        for future in wait([joining, *requests], return_when=FIRST_EXCEPTION).done:
            future.result()
        self.group: UpdateGroup = joining.result()

    def ask(self, route: str, **fields: Any) -> list[Any]:
        return [getattr(engine, route)(**fields) for engine in self._engines]

    def check_alive(self) -> list[Any]:
        """An engine that is gone fails here, before any other waits for it. Returns each engine's version."""
        return [info.get("weight_version") for info in self.ask(self._info_route)]

    def tell_those_alive(self, route: str, **fields: Any) -> None:
        for engine in self._engines:
            with contextlib.suppress(EngineError):
                getattr(engine, route)(**fields)

    def ask_during(self, own_part: Callable[[], object], route: str, **fields: Any) -> list[Any]:
        """Make a request that returns only once the sender has done `own_part`, and so must run beside it."""
        _ = self.group.process_group  # raises if the group is closed, before any engine waits on it
        requests = [_start(getattr(engine, route), group_name=self._name, **fields) for engine in self._engines]
        try:
            own_part()
        except ValueError:  # a refusal, which the engines have heard too
            wait(requests, _PATIENCE)
            raise
        except BaseException as error:
            self.group.close()
            _release_frames(error)
            for request in wait(requests, _PATIENCE).done:
                if request.exception() is not None:
                    error.add_note(f"An engine said: {request.exception()}")
            raise
        wait(requests)
        return [request.result() for request in requests]

    def close(self) -> None:
        self.tell_those_alive("destroy_weights_update_group", group_name=self._name)
        self.group.close()


def _start(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Future[Any]:
    """Call on a thread that, unlike an executor's, does not hold up the caller or the process's exit."""
    future: Future[Any] = Future()
    call = functools.partial(function, *args, **kwargs)

    card = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        try:
            if card is not None:  # the current card belongs to a thread
                torch.cuda.set_device(card)
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="samegrad sender", daemon=True).start()
    return future


def _release_frames(error: BaseException | None) -> None:
    """gloo keeps its sockets open, and the engines waiting, for as long as a traceback refers to the group."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
