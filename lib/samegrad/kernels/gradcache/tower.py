"""Turns an encoder and its batch into the forwards that `core` runs. Fillers and kept graphs are kinds of forward."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from samegrad.kernels._common import torch_internals
from samegrad.kernels._common.exchange import Verdict, exchange
from samegrad.kernels._common.graph import nodes_behind, stored_tensors
from samegrad.kernels._common.groups import size_of
from samegrad.kernels._common.ownership import communicates, fingerprints
from samegrad.kernels._common.random_state import RandomState
from samegrad.kernels._safety.closeness import relative_difference, tolerance
from samegrad.kernels._safety.snapshot import GeneratorStates, SavedBuffer, Snapshot, rewind, states_of
from samegrad.kernels.gradcache import core
from samegrad.kernels.gradcache.averaging import WrappedStep
from samegrad.kernels.gradcache.chunking import Batch, PaddedBatch, count_rows, moved, split_batch, tensors_of
from samegrad.kernels.gradcache.encoder import Form, Watched, encode

Writes = set[tuple[SavedBuffer, int]]  # the buffers that a forward has changed, each with a hash of its new values

_OTHER_EMBEDDING = (
    "The encoder of input {} gave another embedding when it ran a chunk again: it differs {}. GradCache replays the "
    "global random generators, and the buffers and generators that modules hold. Look for other state, such as a "
    "counter or a generator in a closure, and for code that depends on grad mode."
)


@dataclass
class Room:
    """The memory that may still be spent on graphs of the first pass, which then need no second forward."""

    bytes_left: float

    @contextlib.contextmanager
    def paying(self) -> Iterator[None]:
        """For each storage, other than a weight's, that autograd saves inside the block."""
        sizes: dict[int, int] = {}

        def note_size(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(torch_internals.base_of(tensor), nn.Parameter) and not tensor.is_sparse:
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        measuring = torch.autograd.graph.saved_tensors_hooks(note_size, lambda tensor: tensor)
        with measuring if self.bytes_left < math.inf else contextlib.nullcontext():
            yield
        self.bytes_left -= sum(sizes.values())


class _FirstForward(NamedTuple):
    """What a chunk's first forward found and gave."""

    generators: GeneratorStates  # those that modules hold
    form: Form
    writes: Writes


class Tower:
    """One encoder with its input. Every chunk starts from the buffers that the whole batch would have started from.

    Where each forward is a collective, a rank with fewer chunks than another makes up the number with *fillers*,
    which run its first chunk again and give no rows.
    """

    def __init__(self, index: int, encoder: Watched, batch: Batch, size: int, step: WrappedStep, call: Verdict) -> None:
        self.index, self.encoder, self.batch, self.chunk_size, self.step = index, encoder, batch, size, step
        self.chunks = split_batch(batch, size)
        self.row_counts, self.chunk_counts = call.share(count_rows(batch)), call.share(len(self.chunks))  # by rank
        self.trimmed: PaddedBatch | None = None  # if set, its sorted rows take the chunks' place
        self.kept: dict[int, list[torch.Tensor]] = {}  # outputs that still have their graphs, by chunk
        self.firsts: dict[int, _FirstForward] = {}
        self._start = Snapshot()  # the modules before the first chunk
        self._grad_mode = torch.is_grad_enabled()
        # A frozen encoder builds no graph, so it runs with grad mode on. That shows whether anything trainable enters.
        function = encoder.function
        tensors = (*function.parameters(), *tensors_of(batch)) if isinstance(function, nn.Module) else None
        self._learns = tensors is None or any(tensor.requires_grad for tensor in tensors)

    @property
    def devices(self) -> set[torch.device]:
        """Where the encoder may draw random numbers."""
        weights = [parameter for module in self.encoder.modules for parameter in module.parameters(recurse=False)]
        return {tensor.device for tensor in (*tensors_of(self.batch), *weights)}

    def share_rows(self) -> None:
        """Tell the step which inputs all ranks share. Many models cannot run on no rows, so a rank borrows some."""
        if not any(self.row_counts):
            raise ValueError(f"Input {self.index} has no rows on any rank.")
        for tensor in (tensors := tensors_of(self.batch)):
            for_all_rows = tensor.ndim == 0 or (len(tensor) == 1 and max(self.row_counts) > 1)
            self.step.is_shared[tensor] = for_all_rows or isinstance(tensor, nn.Parameter)
        if not all(self.row_counts):
            offers = exchange([moved(chunk, "cpu") for chunk in self.chunks[:1]], self.step.group)
            if not self.chunks:
                self.batch = moved(next(filter(None, offers))[0], tensors[0].device if tensors else "cpu")

    def forwards(self, room: Room, is_last_tower: bool) -> Iterator[core.Forward]:
        with self.encoder.listening(self._start.add):
            for index in range(max(self.chunk_counts)):
                if index == 0 or index < len(self.chunks) or communicates(self.encoder.modules):
                    yield partial(self._forward, index, room, is_last_tower and index == len(self.chunks) - 1)

    def _forward(self, index: int, room: Room, is_last: bool) -> list[torch.Tensor]:
        """`core` calls this once in each pass."""
        if index in self.firsts:
            tensors = self.kept.pop(index, None) or self._second_forward(index)
        elif index >= len(self.chunks):
            random_state, tensors = RandomState(self.devices), self._first_forward(index, with_graph=False)
            random_state.restore()
            rewind(self.firsts[index].generators)
        elif (is_last or room.bytes_left > 0) and self._may_keep(index):
            # The step's last graph is free to keep, because no other is built before its backward.
            with contextlib.nullcontext() if is_last else room.paying():
                tensors = self._first_forward(index, with_graph=True)
            if is_last or room.bytes_left >= 0:
                self.kept[index] = tensors
        else:
            tensors = self._first_forward(index, with_graph=False)
        return tensors if index < len(self.chunks) else [tensor[:0] for tensor in tensors]

    def _may_keep(self, index: int) -> bool:
        """Not under FSDP. A plain function may call such modules, which we cannot see until it has run once."""
        is_unknown = index == 0 and not isinstance(self.encoder.function, nn.Module) and size_of(self.step.group) > 1
        return not is_unknown and not communicates(self.encoder.modules)

    def _first_forward(self, index: int, with_graph: bool) -> list[torch.Tensor]:
        generators = states_of(self._start.generators)
        tensors, form = self._run(index, generators, with_graph or not self._learns)
        self._learns = self._learns or any(tensor.requires_grad for tensor in tensors)
        writes = writes_to([each for each in self._start.changed(only_touched=True) if each.is_persistent])
        if index == 0 and len(self.chunks) > 1:  # what later chunks do not store again is a cache
            self.step.stored_earlier.update(stored_tensors(self.encoder.modules))
        self.firsts[index] = _FirstForward(generators, form, writes)
        if problem := self.firsts[0].form.mismatch(form):
            self.step.refuse(ValueError(problem))
            return self.firsts[0].form.zeros(tensors)
        return tensors

    def _second_forward(self, index: int) -> list[torch.Tensor]:
        tensors, form = self._run(index, self.firsts[index].generators, True)
        if form == self.firsts[index].form:
            return tensors
        self.step.refuse(ValueError(_OTHER_EMBEDDING.format(self.index, "in its shape")))
        return self.firsts[index].form.zeros(tensors)

    def _run(self, index: int, generators: GeneratorStates, with_graph: bool) -> tuple[list[torch.Tensor], Form]:
        self._start.restore(random_state=False)
        rewind(generators)
        index = index if index < len(self.chunks) else 0
        with torch.set_grad_enabled(with_graph and self._grad_mode):
            if self.trimmed:  # sorted rows are a copy, so they are taken only now
                return encode(self.encoder, self.trimmed.take(self.trimmed.chunks[index]))
            return encode(self.encoder, self.chunks[index] if self.chunks else self.batch)

    def for_the_loss(self, embeddings: list[torch.Tensor]) -> Any:
        """The embeddings in the batch's order, and in the form that the encoder gives."""
        if self.trimmed:
            embeddings = [each[torch.cat(self.trimmed.chunks).argsort()] for each in embeddings]
        return self.firsts[0].form.rebuild(embeddings if self._learns else [each.detach() for each in embeddings])

    def backpropagate(self, cache: core.Cache, ends_the_step: bool) -> None:
        """The second pass. It leaves the modules as the first did, and refuses a forward that was not the same."""
        after_first_pass, allowed = Snapshot(self.encoder.modules), 0.0
        units = nn.ModuleList(
            each for each in self.encoder.modules if torch_internals.is_a(each, torch_internals.FSDP2)
        )
        differences: list[list[torch.Tensor]] = []  # for each chunk; they are read when the pass is over

        def before_backward(tensors: list[torch.Tensor], first_values: list[torch.Tensor]) -> None:
            nonlocal allowed
            allowed = allowed or _rounding_behind(tensors)
            differences.append(list(map(relative_difference, tensors, first_values)))
            self.step.before_backward(tensors, units, is_last=ends_the_step and len(differences) == len(cache.replays))

        core.backpropagate(cache, self.devices, before_backward)
        after_first_pass.restore()
        if too_large := [float(each) for of_chunk in differences for each in of_chunk if not each <= allowed]:
            self.step.refuse(ValueError(_OTHER_EMBEDDING.format(self.index, f"by {max(too_large):.1e} of its norm")))


def writes_to(buffers: list[SavedBuffer]) -> Writes:
    values = {each: each.present for each in buffers if each.present is not None}
    return set(zip(values, fingerprints(values.values())))


def _rounding_behind(outputs: list[torch.Tensor]) -> float:
    """The relative error that the coarsest dtype in the graph explains. Saving for a backward can change kernels."""
    dtypes = {output.dtype for output in outputs}
    for node in nodes_behind(outputs):
        is_compiled = node.name().startswith("CompiledFunction")  # it hides its dtypes
        dtypes |= {torch.float16} if is_compiled else torch_internals.dtypes_made_by(node)
    return tolerance(dtypes, outputs[0].device).replayed
