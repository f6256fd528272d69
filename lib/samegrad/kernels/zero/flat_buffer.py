"""Parameters laid end to end in one flat buffer, of which each rank owns one slice.

The buffer is only a numbering. The model's tensors stay where they are, and travel a window at a time.

    parameters  | weight          | bias | scale | padding |
    slices      | rank 0        | rank 1        | rank 2   |
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from samegrad.kernels._common.groups import local

Layout = dict[str, tuple[int, ...]]  # names and shapes, in the order of the buffer


class Piece(NamedTuple):
    """The part of one parameter that lies in a stretch of the buffer."""

    name: str
    in_parameter: slice
    in_stretch: slice


class FlatBuffer:
    def __init__(self, layout: Layout, ranks: int) -> None:
        self.layout = layout
        self._names = list(layout)
        self.starts = [0, *itertools.accumulate(math.prod(shape) for shape in layout.values())]
        self.length = self.starts[-1]
        self.slice_length = (self.length + ranks - 1) // ranks

    def pieces(self, start: int, length: int) -> Iterator[Piece]:
        """The parts of parameters that lie in the stretch of `length` numbers from `start`."""
        stop = start + length
        for index in range(bisect.bisect_right(self.starts, start) - 1, len(self._names)):
            offset = self.starts[index]
            if offset >= stop:
                return
            first, last = max(start, offset), min(stop, self.starts[index + 1])
            if first < last:
                in_parameter, in_stretch = slice(first - offset, last - offset), slice(first - start, last - start)
                yield Piece(self._names[index], in_parameter, in_stretch)

    def edges(self, least_size: int) -> list[int]:
        """Where in the buffer the parameters of at least `least_size` numbers start and stop."""
        bounds = itertools.pairwise(self.starts)
        return [edge for start, stop in bounds if stop - start >= least_size for edge in (start, stop)]

    def view(self, tensors: Mapping[str, torch.Tensor], start: int, length: int) -> torch.Tensor | None:
        """The stretch as a view of one of the flat `tensors`, if it lies wholly within one."""
        piece = next(self.pieces(start, length), None)
        if piece is None or piece.name not in tensors or piece.in_stretch != slice(0, length):
            return None
        return tensors[piece.name][piece.in_parameter]

    def read(self, tensors: Mapping[str, torch.Tensor], start: int, stretch: torch.Tensor) -> None:
        """Fill `stretch` from the flat `tensors`. Padding, and parameters that are not among them, become zeros."""
        for name, in_parameter, in_stretch in self.pieces(start, len(stretch)):
            if name in tensors:
                stretch[in_stretch].copy_(tensors[name][in_parameter])
            else:
                stretch[in_stretch].zero_()
        stretch[max(self.length - start, 0) :].zero_()

    def write(self, tensors: Mapping[str, torch.Tensor], start: int, stretch: torch.Tensor) -> None:
        """Copy `stretch` into the flat `tensors`. Parameters that are not among them are passed over."""
        for name, in_parameter, in_stretch in self.pieces(start, len(stretch)):
            if name in tensors:
                tensors[name][in_parameter].copy_(stretch[in_stretch])

    def split(self, whole: torch.Tensor) -> dict[str, torch.Tensor]:
        """Views of the whole buffer, in the parameters' shapes."""
        bounds = itertools.pairwise(self.starts)
        return {name: whole[a:b].view(shape) for (name, shape), (a, b) in zip(self.layout.items(), bounds)}


def numbers_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the real numbers that this rank holds. As in torch's AdamW, a complex number counts as two."""
    held = local(tensor.detach())
    return torch.view_as_real(held.resolve_conj()) if held.is_complex() else held
