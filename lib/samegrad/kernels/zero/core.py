"""Stage 1 of "ZeRO: Memory Optimizations Toward Training Trillion Parameter Models" (Rajbhandari et al., 2020).

The parameters are laid end to end in a flat buffer. Each rank keeps AdamW's state for one slice of it: the master
weights, in float32 at least, and both moments. An all-reduce is a reduce-scatter followed by an all-gather, and a step
puts the update between the two:

    gradients ──reduce-scatter──▶ mean of my slice ──AdamW──▶ my master weights ──all-gather──▶ everyone's weights

It works through a *window* at a time, which is the same part of every slice, so that it needs little memory. This file
trusts its arguments, which `optimizer.py` checks.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.adamw import adamw

from samegrad.kernels._common.groups import Group, all_reduce, is_sharded, rank_in, size_of
from samegrad.kernels.zero.collectives import all_gather_rows, reduce_scatter_rows
from samegrad.kernels.zero.flat_buffer import FlatBuffer, numbers_of

PARTS = ("master", "exp_avg", "exp_avg_sq")
# How many numbers one collective carries, for all ranks together. A CPU gains from its cache, a GPU from fewer calls.
CPU_WINDOW, GPU_WINDOW = 1 << 21, 1 << 24
_WORTH_OWN_WINDOWS = 1 << 18  # on a CPU, copying a parameter of this size costs more than two more calls

FlatTensors = Mapping[str, torch.Tensor]  # one-dimensional, by parameter name


class Settings(NamedTuple):
    """AdamW's settings for one parameter."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool = False


class Clipping(NamedTuple):
    """How to clip a model of which other ranks hold other parts, as under pipeline or tensor parallelism."""

    max_norm: float
    across: Sequence[Group] = ()  # the groups over which the model is split
    uncounted: Collection[str] = ()  # the parameters that another rank of those groups counts in the norm


class Slices:
    """This rank's slices of AdamW's state, all zeros at first, for `parameters` that are replicated in `group`."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], group: Group) -> None:
        self.parameters, self.group = dict(parameters), group
        self.size, self.rank = size_of(group), rank_in(group)
        held = {name: numbers_of(parameter) for name, parameter in parameters.items()}
        self.dtype = torch.float64 if any(each.dtype == torch.float64 for each in held.values()) else torch.float32
        self.device = max(held.values(), key=torch.numel, default=torch.empty(0)).device
        self.buffer = FlatBuffer({name: tuple(each.shape) for name, each in held.items()}, self.size)
        self.start = self.rank * self.buffer.slice_length
        self.shards = {p: torch.zeros(self.buffer.slice_length, dtype=self.dtype, device=self.device) for p in PARTS}
        self.steps: Counter[str] = Counter()  # how often each parameter has been updated

    @torch.no_grad()
    def step(
        self, settings: Mapping[str, Settings], clipping: Clipping | None = None, loss_scale: float = 1.0
    ) -> torch.Tensor | None:
        """Update the parameters that have `settings`. With `clipping`, return the norm of their mean gradient."""
        windows, norm = self._windows() if settings else [], None
        gradients = {
            name: _flat_gradient(each) for name in settings if (each := self.parameters[name]).grad is not None
        }
        weights = self.flat_weights(settings)

        # 1. Reduce-scatter. Each window is finished before the next is reduced, unless clipping needs them all at once.
        means: Iterable[torch.Tensor] = (self._mean_gradient(gradients, window, loss_scale) for window in windows)
        if clipping is not None:
            means = list(means)
            norm = self._clip(means, windows, clipping)
        for window, mean in zip(windows, means):
            # 2. Update this rank's part of the window.
            self.follow(weights, self.shards["master"][window], window.start)
            self._update(mean, window, settings)
            # 3. All-gather it into the model.
            self._all_gather(weights, window)
        self._write_back(weights)
        self.steps.update(settings.keys())
        return norm

    def _windows(self) -> list[slice]:
        """On a CPU they also end where a large parameter does, so that it can be sent from where it lies."""
        on_cpu, length = self.device.type == "cpu", self.buffer.slice_length
        width = max((CPU_WINDOW if on_cpu else GPU_WINDOW) // self.size, 1)
        edges = {edge % length for edge in self.buffer.edges(_WORTH_OWN_WINDOWS)} if on_cpu else set()
        return [
            slice(start, min(start + width, stop))
            for first, stop in itertools.pairwise(sorted({0, *edges, length}))
            for start in range(first, stop, width)
        ]

    def _views(self, tensors: FlatTensors, window: slice, dtype: torch.dtype) -> dict[int, torch.Tensor | None]:
        """By where it starts, each rank's part of the window: a view, if it lies in `tensors` just as it travels."""
        views = {}
        for start in range(window.start, self.size * self.buffer.slice_length, self.buffer.slice_length):
            view = self.buffer.view(tensors, start, window.stop - window.start)
            fits = view is not None and view.dtype == dtype and view.device == self.device and view.is_contiguous()
            views[start] = view if fits else None
        return views

    def _mean_gradient(self, gradients: FlatTensors, window: slice, loss_scale: float) -> torch.Tensor:
        """A gradient that a rank lacks counts as zeros."""
        rows = []
        for start, row in self._views(gradients, window, self.dtype).items():
            if row is None:
                row = torch.empty(window.stop - window.start, dtype=self.dtype, device=self.device)
                self.buffer.read(gradients, start, row)
            rows.append(row if loss_scale == 1 else row / loss_scale)
        return reduce_scatter_rows(rows, self.group).div_(self.size)

    def _clip(self, means: list[torch.Tensor], windows: list[slice], clipping: Clipping) -> torch.Tensor:
        """The formula is that of torch's `clip_grad_norm_`."""
        squares = torch.zeros((), dtype=torch.float64, device=self.device)
        for window, mean in zip(windows, means):
            squared = mean.square()
            for piece in self.buffer.pieces(self.start + window.start, len(mean)):
                if piece.name in clipping.uncounted:
                    squared[piece.in_stretch] = 0
            squares += squared.sum()
        for group in (self.group, *clipping.across):
            all_reduce(squares, group)
        norm = squares.sqrt().to(self.dtype)
        factor = (clipping.max_norm / (norm + 1e-6)).clamp(max=1.0)
        for mean in means:
            mean.mul_(factor)
        return norm

    def follow(self, weights: FlatTensors, master: torch.Tensor, offset: int = 0) -> None:
        """Bring a part of the master weights up to date with the model's, in case these were changed from outside."""
        for name, in_parameter, in_part in self.buffer.pieces(self.start + offset, len(master)):
            if name in weights:
                weight, precise = weights[name][in_parameter].to(self.device), master[in_part]
                if weight.dtype == precise.dtype:
                    precise.copy_(weight)
                else:  # keep the extra digits wherever they still round to the model's weight
                    torch.where(precise.to(weight.dtype) == weight, precise, weight.to(precise.dtype), out=precise)

    def _update(self, gradient: torch.Tensor, window: slice, settings: Mapping[str, Settings]) -> None:
        """Run torch's own AdamW, once for all pieces that have the same settings and the same count of steps."""
        places: dict[tuple[Settings, int], list[slice]] = defaultdict(list)
        for piece in self.buffer.pieces(self.start + window.start, len(gradient)):
            if piece.name in settings:
                places[settings[piece.name], self.steps[piece.name]].append(piece.in_stretch)
        master, exp_avg, exp_avg_sq = (self.shards[part][window] for part in PARTS)
        fused = self.dtype == torch.float32 and self.device.type in ("cpu", "cuda")
        for (own, steps), pieces in places.items():
            counts = torch.full([len(pieces)], steps, dtype=torch.float32, device=self.device if fused else "cpu")
            tensors: Any = [[each[piece] for piece in pieces] for each in (master, gradient, exp_avg, exp_avg_sq)]
            adamw(*tensors, max_exp_avg_sqs=[], state_steps=list(counts), fused=fused, amsgrad=False, **own._asdict())  # type: ignore[misc]

    def _all_gather(self, weights: FlatTensors, window: slice) -> None:
        """The weights travel in the model's own dtype, if it has only one."""
        dtypes = {weight.dtype for weight in weights.values()}
        dtype = dtypes.pop() if len(dtypes) == 1 else self.dtype
        views, own = self._views(weights, window, dtype), self.shards["master"][window]
        rows = [torch.empty_like(own, dtype=dtype) if view is None else view for view in views.values()]
        rows[self.rank].copy_(own)
        all_gather_rows(rows, self.group)
        for (start, view), row in zip(views.items(), rows):
            if view is None:
                self.buffer.write(weights, start, row)
            else:  # autograd does not notice what a collective writes
                torch.autograd.graph.increment_version(view)

    @torch.no_grad()
    def publish(self) -> None:
        """All-gather all the master weights into the model."""
        weights = self.flat_weights(self.parameters)
        for window in self._windows():
            self._all_gather(weights, window)
        self._write_back(weights)

    def flat_weights(self, names: Iterable[str]) -> FlatTensors:
        return {name: numbers_of(self.parameters[name]).contiguous().view(-1) for name in names}

    def _write_back(self, weights: FlatTensors) -> None:
        for name, flat in weights.items():
            if not (weight := numbers_of(self.parameters[name])).is_contiguous():  # so the flat tensor is a copy
                weight.copy_(flat.view(weight.shape))


def _flat_gradient(parameter: Any) -> torch.Tensor:
    gradient = parameter.grad
    if is_sharded(gradient):  # it may still be a partial sum over the tensor-parallel ranks
        return numbers_of(gradient.redistribute(placements=parameter.placements)).reshape(-1)
    return numbers_of(gradient.to_dense()).reshape(-1)
