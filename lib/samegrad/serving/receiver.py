"""The engine's end of its update groups: joining them, and taking weights from them by either protocol."""

import time
from typing import Any

import torch

from samegrad.kernels.weights.broadcast import Options, TornUpdate, Update, run_update
from samegrad.kernels.weights.core import Transfer
from samegrad.serving.changes import receive_changes
from samegrad.serving.errors import EngineError
from samegrad.serving.fields import require_at_least
from samegrad.serving.group import UpdateGroup
from samegrad.serving.peers import Peers
from samegrad.serving.raw import Announcement
from samegrad.serving.served import Reply, ServedWeights

_GRACE = 5.0  # seconds to wait for the broadcast of a request that is refused
_DROPPABLE_BYTES = 1 << 30  # a refused broadcast is received only if it is below this, or below the model's size


class Receiver:
    def __init__(self, model: Any, served: ServedWeights, peers: Peers, timeout: float) -> None:
        self._model, self._served, self._peers, self._timeout = model, served, peers, timeout
        self._groups: dict[str, UpdateGroup] = {}

    def join(self, address: str, port: int, rank_offset: int, size: int, name: str, backend: str | None) -> None:
        require_at_least("master_port", port, 1)
        require_at_least("rank_offset", rank_offset, 1)
        require_at_least("world_size", size, rank_offset + self._peers.size)
        if backend == "nccl" and self._model.device.type != "cuda":
            raise EngineError("The backend nccl needs an engine on a GPU, and this one is not. Use gloo.")
        if self._model.device.type == "cpu":  # on a machine with a GPU, the group would otherwise choose NCCL
            backend = backend or "gloo"
        self.leave(name)  # a trainer that restarts joins under the same name
        self._served.spoil("Its sender joined anew.")

        def connect() -> None:
            rank = rank_offset + self._peers.rank
            self._groups[name] = UpdateGroup(address, port, rank, size, name, backend, self._timeout)

        if failure := self._peers.first_failure(connect):
            self.leave(name)
            raise EngineError(f"Could not join {name}: {failure}")

    def leave(self, name: str) -> None:
        if name in self._groups:
            self._groups.pop(name).close()

    def leave_all(self) -> None:
        for name in list(self._groups):
            self.leave(name)

    def require_group(self, name: str) -> None:
        if name not in self._groups:
            raise EngineError(f"There is no update group {name}: call init_weights_update_group first.")

    def receive_whole(self, name: str, changes_only: bool) -> Reply:
        """Take part in a `broadcast_weights`, which writes in place."""
        self.require_group(name)
        started, served, was_torn = time.perf_counter(), self._served, self._served.torn
        update: Update | None = None
        refusal = ""

        def receive() -> None:
            nonlocal update, refusal
            served.torn = True
            try:
                move = receive_changes if changes_only else Transfer.run
                update = run_update(self._model, 0, self._groups[name].process_group, Options(), move)
            except ValueError as error:
                refusal, served.torn = str(error), was_torn
            except RuntimeError as error:
                served.torn = was_torn or isinstance(error, TornUpdate)
                raise

        if failure := self._peers.first_failure(receive):
            served.torn = any(self._peers.exchange(served.torn))
            self.leave(name)
            raise EngineError(f"The update failed, and {name} is closed. {failure}")
        if update is None:
            raise EngineError(refusal)
        return served.note_whole_update(update.version, started)

    def receive_bare(self, name: str, announcement: Announcement, cast: bool) -> dict[str, torch.Tensor]:
        """Receive the announced tensors, without writing them.

        Their sender does not wait for an answer. So the broadcasts of a refused request are received and dropped,
        and if that is not possible the group is closed, which fails the sender's call.
        """
        refusal = "; ".join(self._served.objections_to(announcement.entries, cast)[:3])
        received: dict[str, torch.Tensor] = {}

        def receive() -> None:
            received.update(announcement.receive(self._groups[name].process_group, self._timeout))

        def drop() -> None:
            largest = max(sum(entry.nbytes for entry in entries) for entries in announcement.broadcasts)
            if largest > max(_DROPPABLE_BYTES, sum(parameter.nbytes for parameter in self._model.parameters())):
                raise ValueError("It is too large to receive and drop.")
            for _ in announcement.receive(self._groups[name].process_group, _GRACE):
                pass

        if failure := self._peers.first_failure(drop if refusal else receive):
            self.leave(name)
            cause = f"Refused: {refusal}. Its broadcast was not taken" if refusal else f"The update failed ({failure})"
            raise EngineError(f"{cause}, so {name} is closed. The weights are unchanged.")
        if refusal:
            raise EngineError(f"Refused: {refusal}. The weights are unchanged.")
        return received
