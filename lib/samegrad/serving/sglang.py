"""The trainer's side of SGLang's protocol, in its routes and spellings only. It has met no engine but ours."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from samegrad.kernels._common.blocks import as_bytes
from samegrad.kernels._common.groups import device_of, rank_in
from samegrad.kernels.weights.adapters import has_adapters
from samegrad.kernels.weights.broadcast import Options
from samegrad.kernels.weights.core import Weight, dtype_name
from samegrad.kernels.weights.inventory import FSDP1_ADVICE, WHOLE, Inventory
from samegrad.kernels.weights.shards import meeting, mesh_of, on_mesh
from samegrad.serving.errors import EngineError
from samegrad.serving.fleet import Fleet
from samegrad.serving.raw import FLATTENED


@dataclass(frozen=True)
class SendOptions:
    """What `WeightSender.send` takes with this protocol."""

    version: int | str | None = None
    bucket_bytes: int = 64 << 20
    keep_buffers: tuple[str, ...] = ()
    load_format: str | None = None

    def check(self) -> None:
        Options(False, self.version, self.bucket_bytes, self.keep_buffers).check()
        if self.load_format not in (None, FLATTENED):
            raise ValueError(f"load_format must be {FLATTENED!r} or None, not {self.load_format!r}.")


@torch.no_grad()
def send(model: torch.nn.Module, fleet: Fleet | None, options: SendOptions) -> list[Any]:
    """One whole update. A rank without a `fleet` only helps to gather the sender's shards."""
    mesh = mesh_of(model)
    with meeting(mesh, is_helper=fleet is None) as axes, on_mesh(axes) as have_engines:
        if fleet is None and mesh is None:
            raise ValueError(f"Rank {rank_in(None)} has no engines, and holds no shard of a rank that has.")
        options.check()
        have_engines.append(fleet is not None)
    if not any(have_engines):
        raise ValueError("This rank has no engines, and holds no shard of a rank that has.")
    with on_mesh(axes, EngineError):
        weights = _weights_to_send(model, options)

    def on_sender(step: Callable[[Fleet], Any]) -> Any:
        """If `step` fails, the other ranks of the mesh raise too, and do not wait in the next gather."""
        with on_mesh(axes, EngineError):
            return [] if fleet is None else step(fleet)

    on_sender(Fleet.check_alive)
    try:
        on_sender(_begin)
        for bucket in _buckets(weights, options.bucket_bytes):
            values = [(weight.names, weight.value()) for weight in bucket]
            # The engine may keep apart what is tied here, so each name is sent.
            tensors = {name: value for names, value in values for name in names}
            on_sender(functools.partial(_send_bucket, tensors=tensors, load_format=options.load_format))
        return on_sender(functools.partial(_end, version=options.version))
    except BaseException:
        if fleet is not None:
            fleet.tell_those_alive("continue_generation")
        raise


def _weights_to_send(model: torch.nn.Module, options: SendOptions) -> list[Weight]:
    # An engine derives its rotary frequencies from its configuration, and SGLang does not load them.
    inventory = Inventory(model, True, has_adapters(model), [*options.keep_buffers, "*inv_freq"])
    if inventory.part != WHOLE:
        raise ValueError(f"An engine needs the whole model, and this is {inventory.part}. {FSDP1_ADVICE}.")
    return inventory.weights + [buffer for buffer in inventory.buffers if buffer.tensor.numel()]


def _buckets(weights: list[Weight], bucket_bytes: int) -> Iterator[list[Weight]]:
    """A request cannot carry a part of a tensor, so one that is too large has a bucket to itself."""
    bucket: list[Weight] = []
    filled = 0
    for weight in weights:
        size = weight.entry.nbytes * len(weight.names)
        if bucket and filled + size > bucket_bytes:
            yield bucket
            bucket, filled = [], 0
        bucket.append(weight)
        filled += size
    if bucket:
        yield bucket


def _begin(fleet: Fleet) -> None:
    fleet.ask("pause_generation", mode="retract")  # the default would abort what is being generated
    fleet.ask("flush_cache")
    fleet.ask("begin_weight_update", selector="all")


def _send_bucket(fleet: Fleet, tensors: dict[str, torch.Tensor], load_format: str | None) -> None:
    # SGLang wants each tensor of a flattened bucket aligned for its dtype, which holds if the widest come first.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    device = device_of(fleet.group.process_group)
    payloads = [as_bytes(tensors[name]).to(device) for name in names]
    fields: dict[str, Any] = {
        "names": names,
        "dtypes": [dtype_name(tensors[name].dtype) for name in names],
        "shapes": [list(tensors[name].shape) for name in names],
    }
    if load_format is not None:
        payloads, fields["load_format"] = [torch.cat(payloads)], load_format

    def broadcast() -> None:
        for payload in payloads:
            dist.broadcast(payload, group=fleet.group.process_group, group_src=0, async_op=True).wait()

    fleet.ask_during(broadcast, "update_weights_from_distributed", **fields)


def _end(fleet: Fleet, version: int | str | None) -> list[Any]:
    replies = fleet.ask("end_weight_update")
    if version is not None:
        fleet.ask("update_weight_version", new_version=str(version))
        replies = [reply | {"weight_version": str(version)} for reply in replies]
    fleet.ask("continue_generation")
    return replies
