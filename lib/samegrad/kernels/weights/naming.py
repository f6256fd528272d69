"""What a model's weights are called, with wrappers dropped and adapters merged, and which of them share memory."""

from collections.abc import Iterator

import torch
from torch import nn

from samegrad.kernels._common.groups import is_sharded
from samegrad.kernels._common.torch_internals import children, own_tensors, reshard, unwrap
from samegrad.kernels.weights import adapters
from samegrad.kernels.weights.core import Weight


def weights_of(model: nn.Module, merge: bool = False) -> list[Weight]:
    """All parameters and buffers, each tied one once. With `merge`, as the model without adapters would have them."""
    reshard(model.modules())
    found: dict[object, Weight] = {}
    for weight in _walk(model, "", merge):
        tensor = weight.tensor
        if tensor.layout != torch.strided or nn.parameter.is_lazy(tensor):
            raise ValueError(f"{weight.names[0]} is sparse or not yet initialised, so its bytes cannot be copied.")
        identity: object = id(tensor)
        if not is_sharded(tensor) and tensor.numel() and not tensor.is_meta and tensor.data_ptr():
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


def overlaps(weights: list[Weight]) -> dict[str, str]:
    """For each weight that is another view of an earlier one's memory, such as its transpose, where it lies."""
    dense = []
    for weight in weights:
        tensor = weight.tensor
        if not (weight.compute or is_sharded(tensor) or tensor.is_meta) and tensor.numel() and tensor.data_ptr():
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
            if span == tensor.numel():  # views with gaps may interleave without touching
                start = tensor.data_ptr()
                dense.append((str(tensor.device), start, min(weight.names), start + tensor.nbytes, tensor.stride()))
    found = {}
    furthest: tuple[str, int, int, str, tuple[int, ...]]
    furthest = "", 0, 0, "", ()  # of the tensors so far, the one whose memory reaches furthest
    for device, start, name, end, strides in sorted(dense):
        other_device, other_end, other_start, other_name, other_strides = furthest
        if device == other_device and start < other_end:
            found[name] = f"{other_name} (from its byte {start - other_start}, with strides {strides}, {other_strides})"
        furthest = max(furthest, (device, end, start, name, strides), key=lambda each: each[:2])
    return found
