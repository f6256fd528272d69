"""The weights that an engine serves: their version, whether they are whole, and an update that is being collected."""

import time
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import torch

from samegrad.kernels.replicas import hash_tensor
from samegrad.kernels.weights.core import Entry, Weight, by_name, objections
from samegrad.kernels.weights.inventory import weights_of
from samegrad.kernels.weights.shards import assign
from samegrad.serving.errors import EngineError
from samegrad.serving.generation import Version


class Reply(TypedDict):
    """What the engine answers to a request that changes its state."""

    success: bool
    message: str
    weight_version: NotRequired[Version]
    new_version: NotRequired[Version]
    seconds: NotRequired[float]
    status: NotRequired[str]


def done(message: str) -> Reply:
    return Reply(success=True, message=message)


@dataclass
class _Session:
    """What has arrived since `begin_weight_update`."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    version: Version | None = None
    failure: str = ""


class ServedWeights:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._session: _Session | None = None
        self._updates = 0
        self.version: Version = 0
        self.torn = False  # whether an update broke off while it was being written

    def by_name(self) -> dict[str, Weight]:
        """It is read anew each time, since a model in process may have been changed by its owner."""
        return by_name(weights_of(self._model))

    def objections_to(self, entries: list[Entry], cast: bool) -> list[str]:
        return objections(entries, weights_of(self._model), cast, complete=False)

    @property
    def tensors_held_back(self) -> int:
        return len(self._session.tensors) if self._session else 0

    def begin(self) -> Reply:
        dropped, self._session = self.tensors_held_back, _Session()
        return done(f"Begun. {dropped} tensors of an update that never ended are dropped." if dropped else "Begun.")

    def spoil(self, cause: str) -> None:
        """Make sure that an update which was begun is never applied, since a part of it is missing."""
        if self._session is not None:
            self._session = _Session(failure=self._session.failure or cause)

    def accept(self, tensors: dict[str, torch.Tensor], version: Version | None, started: float) -> Reply:
        """Apply the tensors, or hold them back if an update was begun."""
        session = self._session
        if session is None:
            return self._apply(tensors, version, started)
        if session.failure:
            raise EngineError(f"The update that was begun has failed, so begin again. {session.failure}")
        session.tensors |= tensors
        if version is not None:
            session.version = version
        return done(f"{len(session.tensors)} tensors wait for end_weight_update or commit_weight_update.")

    def commit(self, version: Version | None) -> Reply:
        session, self._session = self._session, None
        if session is None:
            raise EngineError("There is nothing to commit: call begin_weight_update first.")
        if session.failure:
            raise EngineError(f"Nothing was committed, because a part of this update failed: {session.failure}")
        return self._apply(session.tensors, session.version if version is None else version, time.perf_counter())

    def rename(self, version: Version) -> None:
        """Give a version to the weights that are served or, once an update is begun, to those that will be."""
        if not self.tensors_held_back:
            self.version = version
        if self._session is not None:
            self._session.version = version

    def note_whole_update(self, version: Version | None, started: float) -> Reply:
        self.torn, self._session = False, None
        return self._advance(version, started)

    def _apply(self, tensors: dict[str, torch.Tensor], version: Version | None, started: float) -> Reply:
        by_name = self.by_name()
        for weight in dict.fromkeys(by_name[name] for name in tensors):
            given = [name for name in weight.names if name in tensors]
            if len(given) > 1 and len({hash_tensor(tensors[name]) for name in given}) > 1:
                names = " and ".join(given)
                raise EngineError(f"Refused: {names} are tied here, but differ. The weights are unchanged.")
        for name, tensor in tensors.items():  # a conversion that torch lacks must fail before anything is written
            tensor.flatten()[:1].to(by_name[name].tensor.dtype)
        was_torn, self.torn = self.torn, True
        for name, tensor in tensors.items():
            assign(by_name[name].tensor, tensor)
        not_written = {weight for weight in by_name.values() if weight.persistent} - {by_name[name] for name in tensors}
        self.torn = was_torn and bool(not_written)
        return self._advance(version, started)

    def _advance(self, version: Version | None, started: float) -> Reply:
        if self._model.device.type == "cuda":
            torch.cuda.synchronize(self._model.device)
        torch.clear_autocast_cache()
        self._updates += 1
        self.version = self._updates if version is None else version
        seconds = time.perf_counter() - started
        return Reply(success=True, message="Updated.", weight_version=self.version, seconds=seconds)
