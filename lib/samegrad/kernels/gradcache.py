"""GradCache (Gao et al., 2021): the gradient of a loss over a whole batch, in the memory of one chunk."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from samegrad.kernels import _wrappers
from samegrad.kernels._group import Group, exchange, exchange_objects, is_sharded, size_of
from samegrad.kernels.chunking import Batch, split_batch
from samegrad.kernels.replay import RandomState
from samegrad.kernels.sync import all_reduce_gradients

Encoder = Callable[..., torch.Tensor]


@dataclass(eq=False)
class _Chunk:
    batch: Batch
    filler: bool = False  # run only to keep in step with other ranks; its rows count for nothing
    rows: int = 0
    random_state: RandomState = field(init=False)


@dataclass(eq=False)
class _Tower:
    encoder: Encoder
    chunks: list[_Chunk]
    most_chunks: int  # on any rank
    modules: list[nn.Module] = field(default_factory=list)
    replayed: bool = False

    @property
    def replicas(self) -> list[DistributedDataParallel]:
        return [module for module in self.modules if isinstance(module, DistributedDataParallel)]


def gradcache_step(
    encoders: Encoder | Sequence[Encoder],
    inputs: Sequence[Batch],
    loss_fn: Callable[..., torch.Tensor],
    chunk_size: int | Sequence[int],
    *,
    group: Group = None,
    scaler: torch.amp.GradScaler | None = None,
) -> torch.Tensor:
    """Add to `.grad` what `loss_fn(*embeddings).backward()` would, and return the detached loss.

    `encoders[i]` embeds `inputs[i]`, as `encoder(chunk)` for a tensor and `encoder(**chunk)` for a mapping. One
    encoder, or one `chunk_size`, serves all inputs. `loss_fn` gets this rank's rows in their original order.

    Gradients end up averaged over `group`: by DDP once a step, by FSDP2, or here for everything else, such as the
    loss's own parameters. Ranks may have different numbers of rows, or none. For mixed precision, call this under
    autocast, and pass your GradScaler if you use one.
    """
    towers = _plan(encoders, inputs, chunk_size, group)
    embeddings = [_embed(tower, group) for tower in towers]
    _wrappers.warn_of_batch_norm(module for tower in towers for module in tower.modules)
    loss, loose = _cache(loss_fn, embeddings, scaler)
    loose += _replay(towers, embeddings)
    if size_of(group) > 1:
        _average_the_rest(towers, inputs, loose, group)
    return loss


def _embed(tower: _Tower, group: Group) -> torch.Tensor:
    """Phase 1: embed every chunk without a graph, noting the random state that each started from."""
    parts, devices = [], _devices(tower)
    with torch.no_grad(), _wrappers.modules_run_by(tower.encoder) as tower.modules:
        for chunk in tower.chunks:  # the list may grow on the way
            chunk.random_state = RandomState(devices)
            with chunk.random_state.replayed() if chunk.filler else contextlib.nullcontext():
                output = _encode(tower.encoder, chunk.batch)
            chunk.rows = 0 if chunk.filler else len(output)
            parts.append(output[: chunk.rows].clone())  # a view would pin the whole hidden state it is cut from
            if len(tower.chunks) < tower.most_chunks and any(map(_wrappers.communicates_in_forward, tower.modules)):
                tower.chunks.append(_Chunk(tower.chunks[0].batch, filler=True))
    _wrappers.check(tower.modules, group)  # again, for those that a function hid
    torch.clear_autocast_cache()  # weights that were cast without a graph would get no gradient later
    frozen = isinstance(tower.encoder, nn.Module) and not any(p.requires_grad for p in tower.encoder.parameters())
    return torch.cat(parts).requires_grad_(not frozen or any(t.requires_grad for t in _tensors(tower)))


def _cache(
    loss_fn: Callable[..., torch.Tensor], embeddings: list[torch.Tensor], scaler: torch.amp.GradScaler | None
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Phase 2: one backward through the loss alone leaves its gradient on the embeddings."""
    loss = loss_fn(*embeddings)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
        raise TypeError(f"loss_fn must return a tensor with one element, not {got}.")
    if not loss.requires_grad:
        raise ValueError("The loss depends on nothing trainable. Is every encoder frozen, or is grad mode off?")
    own = [leaf for leaf in _wrappers.leaves_of(loss) if not any(leaf is each for each in embeddings)]
    with _outside_autocast(loss):
        (scaler.scale(loss) if scaler is not None else loss).backward()
    return loss.detach(), own


def _replay(towers: list[_Tower], embeddings: list[torch.Tensor]) -> list[torch.Tensor]:
    """Phase 3: run each chunk again with a graph, and push its share of the cached gradient through it."""
    work = [
        (tower, chunk, gradient)
        for tower, embedding in zip(towers, embeddings)
        if embedding.grad is not None
        for chunk, gradient in zip(tower.chunks, embedding.grad.split([chunk.rows for chunk in tower.chunks]))
    ]
    last_chunk = {replica: chunk for tower, chunk, _ in work for replica in tower.replicas}
    norms = _wrappers.batch_norms(module for tower in towers for module in tower.modules)
    statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    leaves: list[torch.Tensor] = []
    for tower, chunk, gradient in work:
        with contextlib.ExitStack() as stack:
            for replica in tower.replicas:
                stack.enter_context(
                    _wrappers.completing(replica) if last_chunk[replica] is chunk else replica.no_sync()
                )
            with chunk.random_state.replayed():
                output = _encode(tower.encoder, chunk.batch)
            tower.replayed = True
            if output.requires_grad:
                if chunk is tower.chunks[0] and not isinstance(tower.encoder, nn.Module):
                    leaves += _wrappers.leaves_of(output)
                with _outside_autocast(output):
                    output.backward(torch.zeros_like(output) if chunk.filler else gradient)
    for buffer, value in statistics:  # each chunk counts once
        buffer.copy_(value)
    return leaves


def _average_the_rest(towers: list[_Tower], inputs: Sequence[Batch], loose: list[torch.Tensor], group: Group) -> None:
    """Average whatever neither DDP nor FSDP2 has."""
    modules = [module for tower in towers for module in tower.modules]
    candidates = [*(parameter for module in modules for parameter in module.parameters(recurse=False)), *loose]
    exempt = {tensor for batch in inputs for tensor in _tensors_of(batch)}  # each rank's own data
    for tower in towers:
        for replica in tower.replicas if tower.replayed else ():
            exempt.update(
                p for name, p in replica.module.named_parameters() if name not in replica.parameters_to_ignore
            )
    all_reduce_gradients([each for each in candidates if each not in exempt and not is_sharded(each)], group)


def _plan(
    encoders: Encoder | Sequence[Encoder], inputs: Sequence[Batch], chunk_size: int | Sequence[int], group: Group
) -> list[_Tower]:
    if not isinstance(inputs, list | tuple) or not inputs:
        raise TypeError("inputs must be a list with one batch for each encoder.")
    several = isinstance(encoders, list | tuple | nn.ModuleList)
    each_encoder: list[Any] = list(encoders) if several else [encoders] * len(inputs)  # type: ignore[arg-type]
    sizes = list(chunk_size) if isinstance(chunk_size, Sequence) else [chunk_size] * len(inputs)
    if not len(each_encoder) == len(inputs) == len(sizes):
        raise ValueError(f"Got {len(each_encoder)} encoders, {len(inputs)} inputs and {len(sizes)} chunk sizes.")
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"chunk_size must be a positive whole number, not {chunk_size!r}.")
    _wrappers.check((m for each in each_encoder if isinstance(each, nn.Module) for m in each.modules()), group)

    towers = []
    for index, (encoder, batch, size) in enumerate(zip(each_encoder, inputs, sizes)):
        try:
            chunks = [_Chunk(part) for part in split_batch(batch, size)]
        except (TypeError, ValueError):
            exchange([-1], group)  # so that the other ranks fail too, and do not wait
            raise
        counts = [count for (count,) in exchange([len(chunks)], group)]
        if -1 in counts or not any(counts):
            problem = f"cannot be split on rank {counts.index(-1)}" if -1 in counts else "has no rows on any rank"
            raise ValueError(f"Input {index} {problem}.")
        if 0 in counts:  # many models cannot run on an empty batch, so a rank without rows borrows some
            offer = _moved(chunks[0].batch, torch.device("cpu")) if chunks else None
            borrowed = next(each for each in exchange_objects(offer, group) if each is not None)
            chunks = chunks or [_Chunk(_moved(borrowed, next(_tensors_of(batch)).device), filler=True)]
        towers.append(_Tower(encoder, chunks, max(counts)))
    return towers


def _encode(encoder: Encoder, batch: Batch) -> torch.Tensor:
    output = encoder(**batch) if isinstance(batch, Mapping) else encoder(batch)
    if not isinstance(output, torch.Tensor) or output.ndim == 0:
        raise TypeError(
            f"An encoder must return a tensor of rows, not a {type(output).__name__}. "
            "Wrap it in a module or function that pools its output."
        )
    return output


def _tensors_of(batch: Batch) -> Iterator[torch.Tensor]:
    values = batch.values() if isinstance(batch, Mapping) else [batch]
    return (value for value in values if isinstance(value, torch.Tensor))


def _tensors(tower: _Tower) -> Iterator[torch.Tensor]:
    return _tensors_of(tower.chunks[0].batch)


def _moved(batch: Batch, device: torch.device) -> Any:
    if isinstance(batch, Mapping):
        return {name: _moved(value, device) for name, value in batch.items()}
    return batch.detach().to(device, copy=True) if isinstance(batch, torch.Tensor) else batch


def _devices(tower: _Tower) -> set[torch.device]:
    """Where the encoder may draw random numbers."""
    devices = {tensor.device for tensor in _tensors(tower)}
    if isinstance(tower.encoder, nn.Module):
        devices |= {parameter.device for parameter in tower.encoder.parameters()}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return {device for device in devices if device.type != "meta"}


def _outside_autocast(tensor: torch.Tensor) -> torch.autocast:
    """A backward uses the dtypes that its forward chose, and must not be cast again."""
    return torch.autocast(tensor.device.type, enabled=False)
