"""Turns an encoder and its batch into the forwards that `core` runs. Fillers and kept graphs are kinds of forward."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from samegrad.kernels._common import torch_internals
from samegrad.kernels._common.exchange import Verdict, exchange
from samegrad.kernels._common.graph import stored_tensors
from samegrad.kernels._common.groups import size_of
from samegrad.kernels._common.ownership import communicates, fingerprints
from samegrad.kernels._common.random_state import RandomState
from samegrad.kernels._safety.closeness import relative_difference, tolerance_behind
from samegrad.kernels._safety.snapshot import GeneratorStates, SavedBuffer, Snapshot, rewind, states_of
from samegrad.kernels.gradcache import core
from samegrad.kernels.gradcache.chunking import Plan, copy_of, tensors_of
from samegrad.kernels.gradcache.encoder import Form, Watched, encode

Writes = set[tuple[SavedBuffer, int]]  # the buffers that a forward has changed, each with a hash of its new values

_OTHER_EMBEDDING = (
    "The encoder of input {} gave another embedding when it ran a chunk again: it differs {}. GradCache replays the "
    "global random generators, and the buffers and generators that modules hold. Look for other state, such as a "
    "counter or a generator in a closure, and for code that depends on grad mode."
)


class Room:
    """The memory that may still be spent on graphs of the first pass, which then need no second forward."""

    def __init__(self, keep_bytes: float) -> None:
        if not keep_bytes >= 0:
            raise ValueError(f"keep_bytes must be at least 0, not {keep_bytes!r}.")
        self.bytes_left = keep_bytes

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


class Tower:
    """One encoder with its input. Every chunk starts from the buffers that the whole batch would have started from.

    Where each forward is a collective, a rank with fewer chunks than another makes up the number with *fillers*,
    which run its first chunk again and give no rows.
    """

    def __init__(self, index: int, encoder: Watched, plan: Plan, call: Verdict) -> None:
        self.index, self.encoder, self.step, self.plan = index, encoder, encoder.step, plan
        self.own_chunks = len(plan.chunks)  # any later ones are fillers
        self.row_counts, self.chunk_counts = call.share(plan.count), call.share(self.own_chunks)  # by rank
        self.kept: dict[int, list[torch.Tensor]] = {}  # outputs that still have their graphs, by chunk
        self.writes: list[Writes] = []  # of each chunk's first forward
        self._forms: list[Form] = []  # of each chunk's first output
        self._start = Snapshot()  # the modules before the first chunk
        # A frozen encoder builds no graph, so it runs with grad mode on. That shows whether anything trainable enters.
        function = encoder.function
        tensors = (*function.parameters(), *tensors_of(plan.batch)) if isinstance(function, nn.Module) else None
        self._learns = tensors is None or any(tensor.requires_grad for tensor in tensors)

    @property
    def devices(self) -> set[torch.device]:
        """Where the encoder may draw random numbers."""
        weights = [parameter for module in self.encoder.modules for parameter in module.parameters(recurse=False)]
        return {tensor.device for tensor in (*tensors_of(self.plan.batch), *weights)}

    def share_rows(self) -> None:
        """Tell the step which inputs all ranks share. Many models cannot run on no rows, so a rank borrows some."""
        if not any(self.row_counts):
            raise ValueError(f"Input {self.index} has no rows on any rank.")
        for tensor in (tensors := tensors_of(self.plan.batch)):
            for_all_rows = tensor.ndim == 0 or (len(tensor) == 1 and max(self.row_counts) > 1)
            self.step.is_shared[tensor] = for_all_rows or isinstance(tensor, nn.Parameter)
        if not all(self.row_counts):
            with torch.no_grad():
                offers = [copy_of(self.plan.take(rows, trim=False), "cpu") for rows in self.plan.chunks[:1]]
            (borrowed,) = next(filter(None, exchange(offers, self.step.group)))
            if not self.own_chunks:
                self.plan = Plan(copy_of(borrowed, tensors[0].device if tensors else "cpu"), self.plan.chunk_size)

    def forwards(self, room: Room, is_last_tower: bool) -> Iterator[core.Forward]:
        self._start.add(self.encoder.modules)
        for index in range(max(self.chunk_counts)):
            if index == 0 or index < self.own_chunks or communicates(self.encoder.modules):
                # The step's last graph is free to keep, because no other is built before its backward.
                own_room = Room(math.inf) if is_last_tower and index == self.own_chunks - 1 else room
                yield partial(self._forward, index, states_of(self._start.generators), own_room)

    def _forward(self, index: int, generators: GeneratorStates, room: Room) -> list[torch.Tensor]:
        """`core` calls this once in each pass."""
        if index < len(self._forms):
            tensors = self.kept.pop(index, None) or self._second_forward(index, generators)
        elif index < self.own_chunks:
            tensors = self._first_forward(index, generators, room)
        else:
            random_state, tensors = RandomState(self.devices), self._first_forward(index, generators, Room(0))
            random_state.restore()
            rewind(generators)
        return tensors if index < self.own_chunks else [tensor[:0] for tensor in tensors]

    def _first_forward(self, index: int, generators: GeneratorStates, room: Room) -> list[torch.Tensor]:
        # FSDP allows no kept graph. A plain function may call such modules, which we cannot see until it has run once.
        is_unknown = index == 0 and not isinstance(self.encoder.function, nn.Module) and size_of(self.step.group) > 1
        may_keep = room.bytes_left > 0 and not is_unknown and not communicates(self.encoder.modules)
        with room.paying() if may_keep else contextlib.nullcontext():
            tensors, form = self._run(index, generators, may_keep or not self._learns)
        if may_keep and room.bytes_left >= 0:
            self.kept[index] = tensors
        self._learns = self._learns or any(tensor.requires_grad for tensor in tensors)
        self.writes.append(writes_to([each for each in self._start.changed(only_touched=True) if each.is_persistent]))
        if index == 0 and self.own_chunks > 1:  # what later chunks do not store again is a cache
            self.encoder.constants.update(stored_tensors(self.encoder.modules))
        self._forms.append(form)
        first, this = self._forms[0].for_any_rows(), form.for_any_rows()
        if list(this.items()) != list(first.items()):
            raise ValueError(
                f"The encoder returned {first} for one chunk and {this} for another, so they cannot be joined. Rows "
                "must come first, and be padded to one size."
            )
        return tensors

    def _second_forward(self, index: int, generators: GeneratorStates) -> list[torch.Tensor]:
        tensors, form = self._run(index, generators, True)
        if form != self._forms[index]:
            raise ValueError(_OTHER_EMBEDDING.format(self.index, "in its shape"))
        return tensors

    def _run(self, index: int, generators: GeneratorStates, with_graph: bool) -> tuple[list[torch.Tensor], Form]:
        self._start.restore(random_state=False)
        rewind(generators)
        with torch.set_grad_enabled(with_graph):
            rows = self.plan.chunks[index if index < self.own_chunks else 0]
            return encode(self.encoder, self.plan.take(rows), self._start.add)

    def for_the_loss(self, cache: list[core.Cached]) -> Any:
        """The embeddings in the batch's order, and in the form that the encoder gives."""
        embeddings = core.join(cache)
        if self.plan.order is not None:
            embeddings = [each[self.plan.order.argsort()] for each in embeddings]
        return self._forms[0].rebuild(embeddings if self._learns else [each.detach() for each in embeddings])

    def backpropagate(self, cache: list[core.Cached], ends_the_step: bool) -> None:
        """The second pass. It leaves the modules as the first did, and refuses a forward that was not the same."""
        after_first_pass, model, allowed = Snapshot(self.encoder.modules), nn.ModuleList(self.encoder.modules), 0.0
        differences: list[list[torch.Tensor]] = []  # for each chunk; they are read when the pass is over

        def before_backward(tensors: Sequence[torch.Tensor], first_values: Sequence[torch.Tensor]) -> None:
            nonlocal allowed
            allowed = allowed or tolerance_behind(tensors).replayed
            differences.append(list(map(relative_difference, tensors, first_values)))
            self.step.before_backward(tensors, model, is_last=ends_the_step and len(differences) == len(cache))

        core.backpropagate(cache, self.devices, before_backward)
        after_first_pass.restore()
        if too_large := [float(each) for of_chunk in differences for each in of_chunk if not each <= allowed]:
            raise ValueError(_OTHER_EMBEDDING.format(self.index, f"by {max(too_large):.1e} of its norm"))


def writes_to(buffers: list[SavedBuffer]) -> Writes:
    values = {each: each.present for each in buffers if each.present is not None}
    return set(zip(values, fingerprints(values.values())))
