"""Copies one rank's weights into the others' models, after a handshake in which any rank can call it off.

1. The members greet each other, and then the ranks of each mesh do. That tells each rank its role.
2. The sender offers its messages, and a manifest of what else decides its model's function.
3. Every other member answers with its objections, and the buffers that it needs. Only then do the bytes move.

Helpers outside the group hear the outcome from the sender, over the mesh that they share with it. All records
travel as JSON, and never as pickles, since the peers may be other jobs.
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
from samegrad.kernels.weights.core import Entry, Role, Transfer, by_name, plan_messages
from samegrad.kernels.weights.inventory import Inventory, layout_of
from samegrad.kernels.weights.shards import meeting, mesh_of, on_mesh

_OBJECTIONS_SHOWN = 3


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
    return run_update(module, src, group, Options(cast, version, bucket_bytes, keep_buffers))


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


@torch.no_grad()
def run_update(
    module: nn.Module, src: int, group: Group, options: Options, move: Callable[[Transfer], int] = Transfer.run
) -> Update:
    """After the handshake, `move` does this rank's part of the transfer, and returns the bytes that were sent."""
    transfer, version = _shake_hands(module, src, group, options)
    try:
        sent = move(transfer)
        if transfer.root is not None:
            exchange_json("received", group)
    except (RuntimeError, ValueError) as error:
        message = f"The update broke off, so receivers may hold a mix of old and new weights: {error}"
        raise TornUpdate(message) from error
    finally:
        torch.clear_autocast_cache()  # inside autocast, the next forward would use casts of the old weights
    return Update(version, len(transfer.entries), sent)


def _shake_hands(module: nn.Module, src: int, group: Group, options: Options) -> tuple[Transfer, int | str | None]:
    """This rank's part, and the sender's version. Raises a ValueError on every rank if any of them cannot take part."""
    place = None if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER else rank_in(group)
    is_module = isinstance(module, nn.Module)
    mesh = mesh_of(module) if is_module else None
    ranks = [] if mesh is None else mesh.mesh.flatten().tolist()
    greetings = []
    try:
        with meeting(mesh, is_helper=place is None) as axes, on_mesh(axes) as heard:
            if place is not None:  # the group speaks first, since only that shows who will come to the mesh
                greetings = exchange_json([rank_in(None), ranks, is_module and has_adapters(module)], group)
                _require_same_mesh(ranks, greetings, group, axes)
            if not is_module:
                advice = " Load its weights() into the model, and send that." * hasattr(module, "weights")
                raise ValueError(f"broadcast_weights needs an nn.Module, not a {type(module).__name__}.{advice}")
            options.check()
            root = None if place is None else group_rank(src, group)
            heard.append([place, mesh and layout_of(module), greetings if place == root else []])
        role, merge = _find_role(place, root, ranks, heard)
        axes = [] if role == "receiver" else axes  # each rank of a receiver speaks for itself
        with on_mesh(axes, ValueError):
            inventory = Inventory(module, role != "receiver", merge, options.keep_buffers)
    except Exception as error:
        if greetings:  # whatever the error is, the other members now wait to hear of it
            _vote(None, group, objection=str(error) or repr(error))
        raise

    with on_mesh(axes) as relayed:
        terms = {} if root is None else _negotiate(inventory, root, group, options)
        if role == "sender":
            relayed.append(terms)
    terms = terms or relayed[0]
    messages = [[Entry(*entry) for entry in message] for message in terms["messages"]]
    weights = by_name(inventory.weights + inventory.buffers)
    return Transfer(messages, weights, role, root, group, terms["bucket_bytes"], terms["direct"]), terms["version"]


def _require_same_mesh(ranks: list[int], greetings: list[Any], group: Group, axes: list[Group]) -> None:
    """A member that lacks this rank's shards would never join a call on their mesh, so then `axes` is emptied."""
    if [rank for rank, _, _ in greetings] != ranks_of(group):  # it joins several jobs, whose ranks mean nothing here
        return
    if absent := [rank for rank, theirs, _ in greetings if rank in ranks and theirs != ranks]:
        axes.clear()
        raise ValueError(
            f"its model is sharded over ranks {ranks}, but ranks {absent} pass one that is not. "
            "All of them must pass that model."
        )


def _find_role(place: int | None, root: int | None, ranks: list[int], heard: list[Any]) -> tuple[Role, bool]:
    """This rank's role, and whether it merges adapters. On its own mesh, the sender has passed the greetings on."""
    places, layouts, passed_on = zip(*heard)
    adapted = [has for _, _, has in next(filter(None, passed_on), [])]
    if place is None and not (ranks and adapted):
        raise ValueError(f"Rank {rank_in(None)} is not in the group, and holds no shard of the sender's.")
    if len(set(layouts)) > 1:
        raise ValueError(f"Ranks {ranks} share a mesh, but pass models with different shards or adapters.")
    if not adapted:
        return "receiver", False
    in_sender = {has for index, has in enumerate(adapted) if index in places}
    in_receivers = {has for index, has in enumerate(adapted) if index not in places}
    if any(in_sender) and len(in_receivers) > 1:
        raise ValueError(
            "Only some receivers have adapters, which are merged for all or for none. Use a group for each kind."
        )
    return "sender" if place is not None and place == root else "helper", any(in_sender) and not any(in_receivers)


def _negotiate(inventory: Inventory, root: int, group: Group, options: Options) -> dict[str, Any]:
    """The sender's offer, with a message added for each buffer that some member needs."""
    is_sender, offer = rank_in(group) == root, {}
    if is_sender:
        offer = inventory.manifest() | {"messages": plan_messages(inventory.weights, options.bucket_bytes)}
        offer |= {"cast": bool(options.cast), "version": options.version, "bucket_bytes": options.bucket_bytes}
    roots, offers = zip(*_vote([root, offer], group))
    if len(set(roots)) > 1:
        raise ValueError(f"Refused, and nothing was sent. The ranks name different senders: {list(roots)}.")
    offer = offers[root]

    objections, wanted = ([], []) if is_sender else inventory.answer(offer, options.cast or offer["cast"])
    if (hidden := len(objections) - _OBJECTIONS_SHOWN) > 0:
        objections[_OBJECTIONS_SHOWN:] = [f"and {hidden} more"]
    on_cpu = device_of(group).type == "cpu" and all(w.tensor.is_cpu for w in inventory.weights + inventory.buffers)
    wishes, are_on_cpu = zip(*_vote([wanted, on_cpu], group, objection="; ".join(objections)))
    offer["messages"] += [[offer["buffers"][index][0]] for index in sorted(set().union(*wishes))]
    return offer | {"direct": are_on_cpu == (True, True)}


def _vote(record: Any, group: Group, objection: str = "") -> Sequence[Any]:
    """All members' records. If any of them has an objection, all raise."""
    objections, records = zip(*exchange_json([objection, record], group))
    if named := [f"Rank {rank}: {each.removesuffix('.')}." for rank, each in enumerate(objections) if each]:
        raise ValueError(f"Refused, and nothing was sent. {' '.join(named)}")
    return records
