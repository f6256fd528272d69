"""The trainer's side: join engines in an update group, and send them weights."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
import torch.distributed as dist

from samegrad.kernels.weights.broadcast import Options, Update, broadcast_weights, run_update
from samegrad.kernels.weights.core import Transfer
from samegrad.kernels.weights.shards import meeting, mesh_of, on_mesh
from samegrad.serving import sglang
from samegrad.serving.changes import ChangeSender
from samegrad.serving.fleet import Fleet
from samegrad.serving.group import UpdateGroup, check_backend


class WeightSender:
    """Joins engines in a new update group, as its rank 0.

    With a sharded trainer, one rank passes the engines, the others pass none, and all of them call `send`.

    Args:
        engines: Clients, or in-process engines without a mesh.
        backend: "gloo", or "nccl" if the sender and every engine's rank has a card of its own.
        master_address: The address of this machine at which the engines reach it.
        group_name: The name under which the engines know the group.
        protocol: "samegrad" is `broadcast_weights`, in which the engines check the whole update first. "sglang" uses
            only SGLang's routes and spellings, and has been tried only against our engine. All ranks pass the same.
        changes_only: Whether to send only the values that differ from the last update. The engines end up with the
            same bits. It costs a copy of the weights in the sender's host memory, in the engines' dtype.

    Attributes:
        last_update: The `version`, `tensors` and `bytes` of the last update in samegrad's protocol, or None.

    Raises:
        ValueError: If an argument is bad.
        EngineError: If an engine does not answer, or cannot join.
    """

    def __init__(
        self,
        engines: Sequence[Any],
        *,
        backend: str = "gloo",
        master_address: str = "127.0.0.1",
        group_name: str = "weight_update_group",
        protocol: Literal["samegrad", "sglang"] = "samegrad",
        changes_only: bool = False,
    ) -> None:
        if protocol not in ("samegrad", "sglang"):
            raise ValueError(f"protocol must be 'samegrad' or 'sglang', not {protocol!r}.")
        if changes_only and protocol == "sglang":
            raise ValueError("SGLang's protocol carries only whole tensors. Use changes_only with protocol='samegrad'.")
        check_backend(backend)
        engines = list(engines)
        if len({getattr(engine, "url", id(engine)) for engine in engines}) < len(engines):
            raise ValueError("An engine is listed twice, and cannot join one group twice.")
        self._protocol = protocol
        self._changes = ChangeSender() if changes_only else None
        self._versions: list[Any] = []  # the engines', after the last update
        self.last_update: Update | None = None
        info_route = "server_info" if protocol == "sglang" else "get_server_info"
        self._fleet = Fleet(engines, backend, master_address, group_name, info_route) if engines else None
        self.group: UpdateGroup | None = self._fleet.group if self._fleet else None

    def send(self, model: torch.nn.Module, **options: Any) -> list[dict[str, Any]]:
        """Send one update, and return each engine's reply.

        The options are those of `broadcast_weights`. SGLang's protocol has no `cast`, and adds
        `load_format="flattened_bucket"`. A bad option or a refusal changes nothing, and the group stays usable.

        Raises:
            TypeError: If an option is unknown.
            ValueError: If an option or the model is refused before anything is sent.
            RuntimeError: If an engine is lost, or refuses a bare update (an EngineError).
        """
        if self._protocol == "sglang":
            return sglang.send(model, self._fleet, sglang.SendOptions(**options))
        settings, fleet, changes = Options(**options), self._fleet, self._changes
        if fleet is None:
            broadcast_weights(model, group=dist.GroupMember.NON_GROUP_MEMBER, **options)
            return []
        try:
            versions = fleet.check_alive()
            _ = fleet.group.process_group  # raises if the group is closed
        except (RuntimeError, ValueError):
            with meeting(mesh_of(model), is_helper=False) as axes, on_mesh(axes):  # where the helpers now wait
                raise
        if changes is not None and versions != self._versions:
            changes.copies.clear()

        def own_part() -> None:
            self.last_update = run_update(model, 0, fleet.group.process_group, settings, changes or Transfer.run)

        replies = fleet.ask_during(own_part, "receive_weights", changes_only=changes is not None)
        self._versions = [reply["weight_version"] for reply in replies]
        return replies

    def close(self) -> None:
        self._changes = None
        if self._fleet is not None:
            self._fleet.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
