"""`all_reduce_gradients`, and its check that the ranks are replicas: otherwise their mean is no model's gradient."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import nn

from samegrad.kernels._common.exchange import Verdict, digest, exchange, one_verdict
from samegrad.kernels._common.groups import Group, local, ranks_of, size_of
from samegrad.kernels._common.ownership import Owners, fingerprints, shard_index
from samegrad.kernels._common.torch_internals import persistent_buffers, version_of
from samegrad.kernels.data_parallel.core import BUCKET_BYTES, kinds_of, reduce_gradients

Parameters = torch.nn.Module | torch.Tensor | Iterable[torch.Tensor]
# The mark is an attribute, because a weak reference to a tensor would stop `Module.to` from swapping it.
_COMPARED_MARK = "samegrad_compared"


@torch.no_grad()
def all_reduce_gradients(
    parameters: Parameters,
    group: Group = None,
    *,
    op: Literal["mean", "sum"] = "mean",
    bucket_bytes: int = BUCKET_BYTES,
) -> None:
    """Replace each `.grad` by its mean (or sum) over ranks, with one all-reduce for each bucket of small tensors.

    A gradient that only some ranks have counts as zero on the others. One that no rank has stays None, so the
    optimizer skips it as it would in one process. Sparse gradients stay sparse.

    Args:
        parameters: A module, a tensor or several tensors, of which every rank of `group` holds a replica. A DTensor
            is accepted if it is sharded over other ranks only, as in tensor parallelism beside data parallelism.
        group: The ranks to reduce over.
        op: "mean" or "sum".
        bucket_bytes: The most bytes of small gradients that share an all-reduce.

    Raises:
        ValueError: On every rank and before any gradient changes, if the ranks pass different shapes, or a tensor
            is not a replica: a shard of FSDP's, a pipeline's stage, or a weight whose values differ. Values, frozen
            ones too, are compared at the first call, and again if only some ranks have written to them.
    """
    with one_verdict(group) as call:
        if op not in ("mean", "sum"):
            raise ValueError(f"op must be 'mean' or 'sum', not {op!r}.")
        if isinstance(parameters, torch.nn.Module):
            named = weights_of(parameters, owners := Owners(parameters))
        else:
            listed = [parameters] if isinstance(parameters, torch.Tensor) else dict.fromkeys(parameters)
            named, owners = {f"Tensor {index}": tensor for index, tensor in enumerate(listed)}, Owners()
        trainable = [tensor for tensor in named.values() if tensor.requires_grad]
        for tensor in trainable:
            owners.of(tensor).require_replicated(group, "FSDP or tensor parallelism already reduces its gradient.")
        call.alike(
            [op, bucket_bytes, *((tensor.shape, tensor.dtype) for tensor in trainable)],
            "Ranks must pass the same op and bucket_bytes, and trainable tensors of the same shapes in the same order.",
        )
        expect_equal(call, named, owners)
        kinds = call.share(kinds_of(trainable))
    reduce_gradients(trainable, group, op, bucket_bytes, kinds)


def weights_of(model: nn.Module, owners: Owners) -> dict[str, torch.Tensor]:
    """The parameters and saved buffers, without the buffers that a rank updates from its own rows."""
    found = {
        name: owners.gradient_holder(parameter)
        for name, parameter in model.named_parameters()
        if isinstance(parameter, nn.Parameter) and not nn.parameter.is_lazy(parameter)  # FSDP1 puts views there
    }
    for name, buffer in persistent_buffers(model).items():
        owner = model.get_submodule(name.rpartition(".")[0])
        is_own = owner.training if getattr(owner, "track_running_stats", False) else version_of(buffer)
        if not is_own and not nn.parameter.is_lazy(buffer):
            found[name] = buffer
    return found


def expect_equal(verdict: Verdict, tensors: Mapping[str, torch.Tensor], owners: Owners) -> None:
    """Have the verdict raise a ValueError unless ranks that hold the same part of a tensor hold the same values.

    Replicas that were equal stay so while every rank applies the same averaged gradient. So the values are compared
    at first, and again only if the ranks differ in how often they have written to them since.
    """

    def judge(histories: list[int | None]) -> None:
        if None in histories or len(set(histories)) > 1:
            _require_equal(tensors, owners, verdict.group)

    if size_of(verdict.group) > 1:
        verdict.judge(_history_of(tensors.values(), verdict.group), judge)


def _history_of(tensors: Iterable[torch.Tensor], group: Group) -> int | None:
    """A number for what each tensor was last compared as, and how often it has been written to since."""
    ranks, history = digest(ranks_of(group)), []
    for tensor in tensors:
        identity, compared_over, compared_as, version = getattr(tensor, _COMPARED_MARK, (None, None, None, 0))
        if identity != id(tensor) or compared_over != ranks:  # a copy of a tensor inherits its attributes
            return None
        history.append((compared_as, version_of(tensor) - version))
    return digest(history)


def _require_equal(tensors: Mapping[str, torch.Tensor], owners: Owners, group: Group) -> None:
    parts = {name: part for name, each in tensors.items() if (part := _part_held(each, owners, group)) is not None}
    first_seen: dict[object, tuple[int, int]] = {}
    own = dict(zip(parts.items(), fingerprints(tensors[name] for name in parts)))
    for rank, found in zip(ranks_of(group), exchange(own, group)):
        for (name, part), value in found.items():
            first_rank, first_value = first_seen.setdefault((name, part), (rank, value))
            if value != first_value:
                raise ValueError(
                    f"{name} differs between ranks {first_rank} and {rank}, so they are not replicas, and the average "
                    "of their gradients would be no model's gradient. Seed all ranks alike before you build the "
                    "model, or call broadcast_weights. Leave out any tensor that is one rank's own."
                )
    ranks, comparison = digest(ranks_of(group)), digest(first_seen)
    for name, tensor in tensors.items():
        setattr(tensor, _COMPARED_MARK, (id(tensor), ranks, (comparison, name), version_of(tensor)))


def _part_held(tensor: Any, owners: Owners, group: Group) -> tuple[int, ...] | None:
    """A key that is equal on the ranks whose values must be equal. It is None if there is nothing to compare."""
    values = local(tensor.detach())
    if type(values) is not torch.Tensor or values.is_meta or values.is_quantized:
        return None
    try:
        ownership = owners.of(tensor)
    except ValueError:  # another library's shard, which is frozen or it would have been refused
        return None
    if ownership.mesh_ranks:
        return shard_index(tensor)
    is_own = ownership.manager == "ignored by DDP" and not tensor.requires_grad
    return () if ownership.over(group) == "replicated" and not is_own else None
