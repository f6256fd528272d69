"""All that decides a model's function on one rank: weights, unsaved buffers, and settings that cannot be sent."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from samegrad.kernels._common.exchange import digest
from samegrad.kernels._common.groups import is_sharded, rank_in, size_of
from samegrad.kernels._common.ownership import Owners
from samegrad.kernels._common.torch_internals import (
    fsdp1_unit,
    is_gathered_by_fsdp1,
    modules_of,
    other_state,
    own_tensors,
    reshard,
    version_of,
)
from samegrad.kernels.replicas import hash_tensor
from samegrad.kernels.weights import adapters
from samegrad.kernels.weights.core import Entry, Weight, objections
from samegrad.kernels.weights.naming import overlaps, weights_of
from samegrad.kernels.weights.shards import gather

WHOLE = "the whole model"
FSDP1_ADVICE = "Send from inside FullyShardedDataParallel.summon_full_params(model), or shard with fully_shard"


class Inventory:
    """One rank's view of a model. For a model with DTensors, all ranks of their mesh must make one together.

    Args:
        model: The model, with its outermost wrapper.
        sends: Whether this rank holds the sender's model or a shard of it.
        merge: Whether to see it as a model without adapters.
        keep_buffers: Patterns for the names of non-persistent buffers to leave out.

    Raises:
        ValueError: If it is not known what the model's tensors are a part of, or its adapters cannot be merged.
    """

    def __init__(self, model: nn.Module, sends: bool, merge: bool = False, keep_buffers: Sequence[str] = ()) -> None:
        everything = weights_of(model, merge)
        self.weights = [weight for weight in everything if weight.persistent]
        unsaved = [weight for weight in everything if not weight.persistent]
        self.buffers = [each for each in unsaved if not any(fnmatch.filter(each.names, kept) for kept in keep_buffers)]
        self.part = _part_held(modules := list(model.modules()), sends)
        self.settings = _settings(model, sends, merge)
        for weight in self.weights + self.buffers:
            if sends and weight.tensor.is_meta:
                raise ValueError(f"The sender's {weight.names[0]} is on the meta device.")
        if not any(map(is_gathered_by_fsdp1, modules)):
            owners = Owners(model, accept_experts=True)
            for weight in self.weights:
                ownership = owners.of(weight.tensor, weight.names[0])  # it refuses unknown shards
                if ownership.stage:
                    self.part = f"the pipeline stage of ranks {sorted(ownership.stage.replicas)}"
                elif ownership.manager == "ignored by DDP":
                    subject = f"{weight.names[0]}, which DDP ignores and so may be each rank's own,"
                    self.settings[subject] = _summary(weight.tensor)
        if merge and self.part != WHOLE:
            raise ValueError(f"Adapters cannot be merged into {self.part}. {FSDP1_ADVICE}.")
        adapters.check_mergeable(self.weights)
        self._hashes = {buffer: _hash_of_values(buffer.tensor) for buffer in self.buffers}

    def manifest(self) -> dict[str, Any]:
        """What the sender tells besides its weights' entries. Buffers are sent only if a receiver's differ."""
        buffers = [(each.entry, self._hashes[each], _is_label(each.tensor)) for each in self.buffers]
        return {"buffers": buffers, "overlaps": overlaps(self.weights), "settings": self.settings, "part": self.part}

    def answer(self, entries: list[Entry], sender: dict[str, Any], cast: bool) -> tuple[list[str], list[Entry]]:
        """This rank's objections to the sender's entries and manifest, and the sender's buffers that it needs."""
        if self.part != (part := sender["part"]):
            advice = FSDP1_ADVICE if "FSDP1" in self.part + part else "Send a model with the pipeline's weights"
            return [f"it holds {self.part}, and the sender {part}. {advice}"], []
        found = objections(entries, self.weights, cast, complete=True)
        for name, place in overlaps(self.weights).items():
            if sender["overlaps"].get(name) != place:
                found.append(f"{name} shares memory with {place} here, but not in the sender")
        for subject, value in self.settings.items():
            if (theirs := sender["settings"].get(subject, value)) != value:
                found.append(f"{subject} is {value} here, but {theirs} in the sender")

        by_name = {name: buffer for buffer in self.buffers for name in buffer.names}
        wanted: list[Entry] = []
        hash_offered: dict[Weight, str] = {}
        for described, sender_hash, is_label in sender["buffers"]:
            entry = Entry(*described)
            for name in filter(by_name.__contains__, entry.names):
                buffer = by_name[name]
                if hash_offered.setdefault(buffer, sender_hash) != sender_hash:
                    found.append(f"{name} is tied to another buffer here, but not in the sender")
                elif self._hashes[buffer] == sender_hash:
                    continue
                elif is_label:
                    found.append(f"the constant {name} differs (if it is this rank's own, pass keep_buffers=)")
                elif cause := _why_unwritable(buffer, entry, cast):
                    found.append(f"the non-persistent buffer {name} {cause} (if it is a cache, pass keep_buffers=)")
                else:
                    wanted.append(entry)
        return found, wanted


def mesh_of(model: nn.Module) -> Any:
    """The largest mesh over which the model's tensors are sharded, or None."""
    reshard(modules := list(model.modules()))
    tensors: list[Any] = [tensor for module in modules for _, tensor, _ in own_tensors(module)]
    return max((each.device_mesh for each in tensors if is_sharded(each)), key=lambda mesh: mesh.size(), default=None)


def layout_of(model: nn.Module) -> int:
    """A number that is equal on ranks that would gather the same shards in the same order."""
    tensors = (*model.parameters(), *filter(is_sharded, model.buffers()))
    described = [(each.shape, each.dtype, each.is_meta, getattr(each, "placements", None)) for each in tensors]
    return digest([described, *filter(None, map(adapters.settings_of, model.modules()))])


def _part_held(modules: list[nn.Module], sends: bool) -> str:
    """FSDP1's shards look like ordinary tensors, and may only be copied to a rank that holds the same shard."""
    for module in modules:
        if is_gathered_by_fsdp1(module):
            if not sends:
                raise ValueError("A receiver cannot be inside summon_full_params, which may drop what is written.")
        elif (unit := fsdp1_unit(module)) is not None and unit.shard_group is not None:
            return f"FSDP1's shard {rank_in(unit.shard_group)} of {size_of(unit.shard_group)}"
    return WHOLE


def _settings(model: nn.Module, sends: bool, merge: bool) -> dict[str, str]:
    settings = {}
    for prefix, module in modules_of(model):
        plain_prefix = prefix.removeprefix("base_model.model.").replace("base_layer.", "") if merge else prefix
        for name, value in other_state(module).items():
            settings[f"{plain_prefix}{name}, which is not a parameter or buffer and cannot be sent,"] = _summary(value)
        if not merge:
            settings |= {prefix + name: value for name, value in adapters.settings_of(module).items()}
        if not sends and adapters.remembers_old_weights(module):
            raise ValueError(f"The adapter of {prefix[:-1]} could not be unmerged after an update. Unmerge it first.")
    return settings


def _summary(value: object) -> str:
    """A short text that is the same for equal values."""
    if isinstance(value, torch.Tensor):
        return f"a tensor with hash {_hash_of_values(value)[:16]}"
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return f"a collection with hash {digest([_summary(each) for each in value]):x}"
    return repr(value)


def _hash_of_values(tensor: torch.Tensor) -> str:
    """It ignores the precision: models often hold the same rotary frequencies in different dtypes."""
    if tensor.is_meta:
        return "meta"
    tensor = tensor.dequantize() if tensor.is_quantized else gather(tensor)
    return hash_tensor(tensor.cpu().double() if tensor.is_floating_point() else tensor)


def _is_label(buffer: torch.Tensor) -> bool:
    """Whether it is one integer that was never written to, as a rank's number is. To overwrite it could do harm."""
    is_integer = not (buffer.is_floating_point() or buffer.is_complex() or buffer.dtype == torch.bool)
    return is_integer and buffer.ndim == 0 and version_of(buffer) == 0


def _why_unwritable(buffer: Weight, entry: Entry, cast: bool) -> str | None:
    own, tensor = buffer.entry, buffer.tensor
    if own.shape != entry.shape:
        return f"has shape {own.shape} here, not {entry.shape}"
    if tensor.is_meta or any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape)):
        return "differs from the sender's, and has no memory of its own to write to"
    if not cast and torch.promote_types(getattr(torch, entry.dtype), tensor.dtype) != tensor.dtype:
        return f"differs from the sender's, and is {own.dtype} here, not {entry.dtype}, which needs cast=True"
    return None
