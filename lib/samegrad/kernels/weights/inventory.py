"""All that decides a model's function on one rank: weights, unsaved buffers, and settings that cannot be sent."""

import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from samegrad.kernels._common.exchange import digest
from samegrad.kernels._common.groups import is_sharded, rank_in, size_of
from samegrad.kernels._common.ownership import Owners
from samegrad.kernels._common.torch_internals import (
    children,
    fsdp1_unit,
    is_gathered_by_fsdp1,
    modules_of,
    other_state,
    own_tensors,
    reshard,
    unwrap,
    version_of,
)
from samegrad.kernels.replicas import hash_tensor
from samegrad.kernels.weights import adapters
from samegrad.kernels.weights.core import Entry, Weight, by_name, objections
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
        """What the sender tells besides its messages. Buffers are sent only if a receiver's differ."""
        buffers = [(each.entry, self._hashes[each], _is_label(each.tensor)) for each in self.buffers]
        return {"buffers": buffers, "overlaps": _overlaps(self.weights), "settings": self.settings, "part": self.part}

    def answer(self, sender: dict[str, Any], cast: bool) -> tuple[list[str], list[int]]:
        """This rank's objections to the sender's messages and manifest, and which of its buffers this rank needs."""
        if self.part != (part := sender["part"]):
            advice = FSDP1_ADVICE if "FSDP1" in self.part + part else "Send a model with the pipeline's weights"
            return [f"it holds {self.part}, and the sender {part}. {advice}"], []
        entries = [Entry(*entry) for message in sender["messages"] for entry in message]
        found = objections(entries, self.weights, cast, complete=True)
        for name, place in _overlaps(self.weights).items():
            if sender["overlaps"].get(name) != place:
                found.append(f"{name} shares memory with {place} here, but not in the sender")
        for subject, value in self.settings.items():
            if (theirs := sender["settings"].get(subject, value)) != value:
                found.append(f"{subject} is {value} here, but {theirs} in the sender")

        here, wanted = by_name(self.buffers), []
        hash_offered: dict[Weight, str] = {}
        for index, (described, sender_hash, is_label) in enumerate(sender["buffers"]):
            entry = Entry(*described)
            for name, buffer in ((name, here[name]) for name in entry.names if name in here):
                if hash_offered.setdefault(buffer, sender_hash) != sender_hash:
                    found.append(f"{name} is tied to another buffer here, but not in the sender")
                elif self._hashes[buffer] == sender_hash:
                    continue
                elif is_label:
                    found.append(f"the constant {name} differs (if it is this rank's own, pass keep_buffers=)")
                elif cause := buffer.misfit(entry, cast or _widens(getattr(torch, entry.dtype), buffer.tensor.dtype)):
                    found.append(f"the non-persistent buffer {name} {cause} (if it is a cache, pass keep_buffers=)")
                else:
                    wanted.append(index)
        return found, wanted


def weights_of(model: nn.Module, merge: bool = False) -> list[Weight]:
    """All parameters and buffers, each tied one once. With `merge`, as the model without adapters would have them."""
    reshard(model.modules())
    found: dict[object, Weight] = {}
    for weight in _walk(model, "", merge):
        tensor = weight.tensor
        if tensor.layout != torch.strided or nn.parameter.is_lazy(tensor):
            raise ValueError(f"{weight.names[0]} is sparse or not yet initialised, so its bytes cannot be copied.")
        identity: object = id(tensor)
        if _has_memory(tensor):
            identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        first = found.setdefault((identity, weight.compute, weight.persistent), weight)
        if first is not weight:
            first.names += weight.names
    return list(found.values())


def _walk(wrapped: nn.Module, prefix: str, merge: bool) -> Iterator[Weight]:
    module = unwrap(wrapped)
    if merge and (inner := adapters.module_in_use(module)) is not None:
        yield from _walk(inner, prefix, merge)
    elif merge and adapters.is_adapter_layer(module):
        *layers, base = adapters.nested_layers(module)
        for weight in _walk(base, prefix, merge):
            if any(map(adapters.pending_step, layers)) and weight.compute is None and weight.persistent:
                weight.compute = adapters.Merge(module, weight.names[0].removeprefix(prefix))
            yield weight
    else:
        for name, tensor, persistent in own_tensors(module):
            if not persistent and _follows_the_input(module, name):
                continue
            if tensor is not None:
                yield Weight([prefix + name], tensor, persistent=persistent)
            elif not persistent:  # not filled here, though it may be on the other side
                yield Weight([prefix + name], torch.empty(0), persistent=False)
        for name, child in children(module):
            yield from _walk(child, f"{prefix}{name}.", merge)


def _follows_the_input(module: nn.Module, buffer: str) -> bool:
    """transformers' dynamic rotary embeddings compute their frequencies anew from the lengths that they have seen."""
    return buffer.endswith("inv_freq") and "dynamic" in str(getattr(module, "rope_type", ""))


def _has_memory(tensor: torch.Tensor) -> bool:
    return not is_sharded(tensor) and not tensor.is_meta and tensor.numel() > 0 and tensor.data_ptr() != 0


def _overlaps(weights: list[Weight]) -> dict[str, str]:
    """For each weight that is another view of an earlier one's memory, such as its transpose, where it lies."""
    dense = []
    for name, tensor in ((min(each.names), each.tensor) for each in weights if not each.compute):
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        if _has_memory(tensor) and span == tensor.numel():  # views with gaps may interleave without touching
            dense.append((str(tensor.device), tensor.data_ptr(), name, tensor))
    found, reach = {}, ("", 0)  # the device, and how far the memory of the tensors so far reaches on it
    for device, start, name, tensor in sorted(dense):
        if (device, start) >= reach:
            first, origin, strides = name, start, tensor.stride()
        else:
            found[name] = f"{first} (from its byte {start - origin}, with strides {tensor.stride()}, {strides})"
        reach = max(reach, (device, start + tensor.nbytes))
    return found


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


def _settings(model: nn.Module, sends: bool, merge: bool) -> dict[str, Any]:
    settings: dict[str, Any] = {}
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


def _widens(source: torch.dtype, target: torch.dtype) -> bool:
    return torch.promote_types(source, target) == target
