"""Copies one rank's weights into the others' models, after a handshake in which any rank can call it off.

1. Every rank says whom it takes for the sender, and over which ranks its model is sharded.
2. The sender offers the plan of its messages, and a manifest of what else decides its model's function.
3. Every other rank answers with its objections, and the buffers that it needs. Only then do the bytes move.

Helpers outside the group hear the outcome of each step from the sender, over the mesh that they share with it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from samegrad.kernels._common.exchange import exchange_json
from samegrad.kernels._common.groups import Group, device_of, group_rank, rank_in, ranks_of
from samegrad.kernels.weights.adapters import has_adapters
from samegrad.kernels.weights.core import Entry, Plan, Role, Weight, plan_messages, transfer
from samegrad.kernels.weights.inventory import Inventory, layout_of, mesh_of

_OBJECTIONS_SHOWN = 3
_LOST = "The sender lost its connection to a receiver before anything was sent."


@dataclass(frozen=True)
class Update:
    """What was sent. A tied tensor counts once."""

    version: int | str | None
    tensors: int
    bytes: int


class TornUpdate(RuntimeError):
    """The transfer broke off, and a receiver may hold some old and some new weights."""


def broadcast_weights(
    module: torch.nn.Module,
    src: int = 0,
    group: Group = None,
    *,
    cast: bool = False,
    version: int | str | None = None,
    bucket_bytes: int = 64 << 20,
    keep_buffers: Sequence[str] = (),
) -> Update:
    """Overwrite `module`'s parameters and buffers, in place, with those of rank `src`.

    Frozen parameters are sent too, and so are non-persistent buffers that differ. peft's adapters are merged on the
    way, unless a receiver has its own. Either side may hold DTensors.

    Args:
        module: The model, with its outermost wrapper. Tensors are matched by name, and must have the same shapes.
        src: A global rank, or the rank within a group that reaches beyond this world.
        group: The sender and the receivers. All ranks that share the sender's shards must call too, and those
            outside the group pass `dist.GroupMember.NON_GROUP_MEMBER`.
        cast: On the sender or on a receiver, it lets that receiver convert dtypes.
        version: The sender's comes back on every rank.
        bucket_bytes: The most that one call to the backend carries.
        keep_buffers: Names, or patterns such as `*.cos_cached`, of non-persistent buffers to leave alone.

    Raises:
        ValueError: On every rank, with nothing changed, if an argument is bad or a receiver does not fit: in its
            names, shapes, dtypes or ties, in the state of its adapters, or in the shard or stage that it holds.
        RuntimeError: If a peer is lost. It is a `TornUpdate` if weights may already have been written.
    """
    return run_update(Handshake(module, src, group, Options(cast, version, bucket_bytes, keep_buffers)))


class Options(NamedTuple):
    """The keyword arguments of `broadcast_weights`."""

    cast: bool = False
    version: int | str | None = None
    bucket_bytes: int = 64 << 20
    keep_buffers: Sequence[str] = ()

    def check(self) -> None:
        if not isinstance(self.bucket_bytes, int) or self.bucket_bytes < 1:
            raise ValueError(f"bucket_bytes must be a positive whole number, not {self.bucket_bytes!r}.")
        if not isinstance(self.version, int | float | str | None):
            raise ValueError(f"version must be a number, a string or None, not a {type(self.version).__name__}.")
        if not isinstance(self.keep_buffers, list | tuple) or not all(isinstance(p, str) for p in self.keep_buffers):
            raise ValueError(f"keep_buffers must be a list of names or patterns, not {self.keep_buffers!r}.")


class _Greeting(NamedTuple):
    rank: int  # global, in its own job
    mesh: list[int]  # the ranks over which its model is sharded
    failure: str = ""
    root: int | None = None
    has_adapters: bool = False


class Handshake:
    """One rank's part in the handshake. After `run`, its `role`, `root` and `weights` say what it is to transfer."""

    def __init__(self, module: nn.Module, src: int, group: Group, options: Options) -> None:
        self._module, self._src, self.group, self._options = module, src, group, options
        self._is_member = not (isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER)
        self._mesh = mesh_of(module) if isinstance(module, nn.Module) else None
        self.role: Role = "receiver"
        self.root: int | None = None
        self.weights: list[Weight] = []

    def run(self) -> tuple[Plan, int | str | None]:
        """The plan and the sender's version. Raises a ValueError on every rank if any of them cannot take part."""
        receivers, failure = self._meet(own := self._greet())
        sends, options = self.role != "receiver", self._options
        merge = sends and own.has_adapters and not any(each.has_adapters for each in receivers)
        if sends and own.has_adapters and len({each.has_adapters for each in receivers}) > 1:
            failure = (
                "Only some receivers have adapters, which are merged for all or for none. Use a group for each kind."
            )
        try:
            inventory = None if failure else Inventory(self._module, sends, merge, options.keep_buffers)
        except Exception as error:  # whatever it is, the other ranks must hear of it
            inventory, failure = None, str(error) or repr(error)
        offer: dict[str, Any] = {"failure": first_on_mesh(failure or None, self._mesh if sends else None)}
        if self.role == "sender" and inventory is not None:
            offer |= inventory.manifest() | {"cast": bool(options.cast), "version": options.version}
            offer["plan"] = plan_messages(inventory.weights, options.bucket_bytes)
        offers = self._exchange(offer)
        _refuse_if_any([each["failure"] for each in offers])
        assert inventory is not None
        self.weights, offer = inventory.weights + inventory.buffers, next(each for each in offers if "plan" in each)
        messages, bucket_bytes, _ = offer["plan"]
        plan = Plan([[Entry(*entry) for entry in message] for message in messages], bucket_bytes, direct=False)

        answers, cast = self._is_member and self.role != "sender", options.cast or offer["cast"]
        objections, wanted = inventory.answer(plan.entries, offer, cast) if answers else ([], [])
        if (hidden := len(objections) - _OBJECTIONS_SHOWN) > 0:
            objections[_OBJECTIONS_SHOWN:] = [f"and {hidden} more"]
        on_cpu = self._is_member and device_of(self.group).type == "cpu" and all(w.tensor.is_cpu for w in self.weights)
        causes, wishes, are_on_cpu = zip(*self._exchange(["; ".join(objections), wanted, on_cpu]))
        _refuse_if_any(causes)
        plan.messages.extend({names[0]: [Entry(names, *kind)] for wish in wishes for names, *kind in wish}.values())
        return plan._replace(direct=are_on_cpu == (True, True)), offer["version"]

    def _meet(self, own: _Greeting) -> tuple[list[_Greeting], str]:
        """Find this rank's role. Returns the receivers' greetings, and any failure on this rank's mesh."""
        greetings, absent = [], []
        place = rank_in(self.group) if self._is_member else None
        is_sender = place is not None and place == self.root
        try:
            if self._is_member:
                greetings = [_Greeting(*each) for each in exchange_json(own, self.group)]
                absent = _absent_from_meshes(greetings, self.group)
        finally:  # if a receiver has died, the helpers must hear of that too
            # The group has spoken first, because a rank that lacks the shards would never join a call on their mesh.
            mesh = None if place is not None and absent and absent[place] else self._mesh
            word = [place, own.failure, mesh and layout_of(self._module), greetings if is_sender else None]
            words = all_on_mesh(word, mesh)
        if called_off := [each for each in words if isinstance(each, str)]:
            raise RuntimeError(f"The sender called the update off. {called_off[0]}")
        places, failures, layouts, relayed = zip(*words)
        failure = next(filter(None, failures), "")
        if len(set(layouts)) > 1:
            failure = f"Ranks {own.mesh} share a mesh, but pass models with different shards or adapters."
        if (heard := next((each for each in relayed if each is not None), None)) is not None:
            self.role, greetings = "sender" if is_sender else "helper", [_Greeting(*each) for each in heard]
        elif not self._is_member:
            raise ValueError(failure or f"Rank {own.rank} is not in the group, and holds no shard of the sender's.")
        if not greetings:
            raise RuntimeError(_LOST)
        _refuse_if_any([greeting.failure for greeting in greetings])
        _refuse_if_any(absent)
        if len(set(roots := [greeting.root for greeting in greetings])) > 1:
            raise ValueError(f"Refused, and nothing was sent. The ranks name different senders: {roots}.")
        return [each for index, each in enumerate(greetings) if index not in places], failure

    def _greet(self) -> _Greeting:
        rank, mesh = rank_in(None), [] if self._mesh is None else self._mesh.mesh.flatten().tolist()
        try:
            self.root = group_rank(self._src, self.group) if self._is_member else None
            if not isinstance(self._module, nn.Module):
                advice = " Load its weights() into the model, and send that." * hasattr(self._module, "weights")
                raise ValueError(f"broadcast_weights needs an nn.Module, not a {type(self._module).__name__}.{advice}")
            self._options.check()
        except ValueError as error:
            return _Greeting(rank, mesh, str(error))
        return _Greeting(rank, mesh, "", self.root, has_adapters(self._module))

    def _exchange(self, record: Any) -> list[Any]:
        """The records of all the group's ranks, which the sender passes on to its helpers."""
        records = []
        try:
            if self._is_member:
                records = exchange_json(record, self.group)
        finally:  # if a receiver has died, the helpers must hear of that too
            mesh = None if self.role == "receiver" else self._mesh
            relayed = first_on_mesh(records if self.role == "sender" else None, mesh)
        if mesh is not None and not relayed:
            raise RuntimeError(_LOST)
        return records or relayed


def send_everything(handshake: Handshake, plan: Plan) -> int:
    transfer(handshake.weights, plan, handshake.role, handshake.root, handshake.group)
    return plan.nbytes


@torch.no_grad()
def run_update(handshake: Handshake, move: Callable[[Handshake, Plan], int] = send_everything) -> Update:
    """After the handshake, `move` does this rank's part of the transfer, and returns the bytes that were sent."""
    plan, version = handshake.run()
    try:
        sent = move(handshake, plan)
        if handshake.root is not None:
            exchange_json("received", handshake.group)
    except (RuntimeError, ValueError) as error:
        message = f"The update broke off, so receivers may hold a mix of old and new weights: {error}"
        raise TornUpdate(message) from error
    finally:
        torch.clear_autocast_cache()  # inside autocast, the next forward would use casts of the old weights
    return Update(version, len(plan.entries), sent)


def _absent_from_meshes(greetings: list[_Greeting], group: Group) -> list[str]:
    """For each member, which other members should hold shards of its model and do not."""
    if [each.rank for each in greetings] != ranks_of(group):  # it joins several jobs, whose ranks mean nothing here
        return []
    meshes = {each.rank: each.mesh for each in greetings}
    absent = [[rank for rank in each.mesh if meshes.get(rank, each.mesh) != each.mesh] for each in greetings]
    cause = "its model is sharded over ranks {}, but ranks {} pass one that is not. All of them must pass that model"
    return [cause.format(each.mesh, ranks) if ranks else "" for each, ranks in zip(greetings, absent)]


def _refuse_if_any(causes: Sequence[str]) -> None:
    if named := [f"Rank {rank}: {cause.removesuffix('.')}." for rank, cause in enumerate(causes) if cause]:
        raise ValueError(f"Refused, and nothing was sent. {' '.join(named)}")


def call_off(module: nn.Module, cause: str) -> None:
    """For a sender that will not call `broadcast_weights` after all. Its helpers, which are in that call, raise."""
    all_on_mesh(cause, mesh_of(module))


def all_on_mesh(record: Any, mesh: Any) -> list[Any]:
    """The JSON records of all ranks of `mesh` that are not None. Without a mesh, this rank's own."""
    records = [] if record is None else [record]
    for group in mesh.get_all_groups() if mesh is not None else ():
        records = [each for found in exchange_json(records, group) for each in found]
    return records


def first_on_mesh(record: Any, mesh: Any) -> Any:
    return next(iter(all_on_mesh(record, mesh)), None)
