"""A step of several backwards on replicas, which ends with averaged gradients on all ranks or changes nothing."""

import contextlib
import gc
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import NamedTuple

import torch
from torch import nn

from samegrad.kernels._common.exchange import Verdict, digest, one_verdict
from samegrad.kernels._common.groups import Group, size_of
from samegrad.kernels._common.ownership import communicates, fingerprints
from samegrad.kernels._safety.transaction import Transaction
from samegrad.kernels.data_parallel.core import reduce_gradients
from samegrad.kernels.data_parallel.overlap import Average


class Candidate(NamedTuple):
    """A trainable tensor that no wrapper averages."""

    tensor: torch.Tensor
    name: str
    is_input: bool = False  # an input that the ranks do not all hold is each one's own data, and is left alone


class ReplicatedStep(Transaction):
    """Inside its block: `begin_average`, then the backwards with `before_last_backward`, and then `finish`."""

    def __init__(self, group: Group, modules: Iterable[nn.Module] = (), devices: Iterable[torch.device] = ()) -> None:
        self.group, self.average = group, Average([], group)
        self.has_other_collectives = False  # in its forwards and backwards, besides those of its modules' wrappers
        self.while_running = contextlib.ExitStack()  # closed after the last backward
        self._refusal: Exception | None = None
        super().__init__(modules, devices)
        self.modules = self.state.modules  # all that the step runs, in the order found

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.while_running.close()
        if error is not None:
            self.average.abandon()
        super().__exit__(kind, error, traceback)

    def refuse(self, error: Exception) -> None:
        """Raise at the next verdict. Other ranks may be waiting in a later forward's collectives until then."""
        self._refusal = self._refusal or error

    @contextlib.contextmanager
    def deferring_errors(self, running: Iterable[nn.Module] | None = None) -> Iterator[None]:
        """An error ends the block and reaches all ranks, unless they are inside the `running` modules' collectives."""
        try:
            yield
        except Exception as error:
            is_blocked = self.has_other_collectives or communicates(self.modules if running is None else running)
            if is_blocked or size_of(self.group) == 1:
                raise
            # The others may be in a collective of the user's own, and the verdict that meets it may end this process.
            logging.getLogger(__name__).warning("This rank's step has failed with %r. It will tell the others.", error)
            self.refuse(error)

    @contextlib.contextmanager
    def verdict(self) -> Iterator[Verdict]:
        with one_verdict(self.group) as verdict:
            if self._refusal is not None:
                raise self._refusal
            yield verdict

    def begin_average(self, tensors: Sequence[torch.Tensor]) -> None:
        """All ranks must know that they pass the same tensors in the same order."""
        self.average = Average(tensors, self.group)

    def before_last_backward(self, outputs: Sequence[torch.Tensor]) -> None:
        """Buckets leave at times that depend on the rank, so they must not get among other collectives."""
        if not self.has_other_collectives and not communicates(self.modules):
            self.while_running.enter_context(self.average.sending_during(outputs))

    def finish(self, find_others: Callable[[], list[Candidate]]) -> None:
        """Average the gradients. `find_others` lists the tensors that `begin_average` did not get, and may refuse."""
        self.while_running.close()
        try:  # as a rule there is nothing to tell, and the last bucket's flag takes the place of a verdict
            is_routine = bool(self.average.earlier) and self._refusal is None and not find_others()
        except Exception as error:
            self.refuse(error)
            is_routine = False
        self.average.send_rest(alarm=not is_routine)
        others = self._pair(find_others) if self.average.wait() or not is_routine else []
        self.average.commit()
        reduce_gradients(others, self.group)

    def _pair(self, find: Callable[[], list[Candidate]], is_last_attempt: bool = False) -> list[torch.Tensor]:
        """A bare tensor has no name that the ranks share, so they recognise it by its shape and values."""
        with self.verdict() as verdict:
            found = find() if size_of(self.group) > 1 else []
            keys = keys_of([each.tensor for each in found])
            required = verdict.share([(key, each.name) for key, each in zip(keys, found) if not each.is_input])
            inputs = verdict.share({key for key, each in zip(keys, found) if each.is_input})
        if problem := _disagreement(required):
            if is_last_attempt:
                raise ValueError(problem)
            found.clear()
            gc.collect()  # the odd one may be a forward's own leaf, which only a reference cycle keeps alive
            return self._pair(find, is_last_attempt=True)
        everywhere = set.intersection(*inputs)
        ordered = sorted(zip(keys, found), key=lambda pair: pair[0])
        return [each.tensor for key, each in ordered if not each.is_input or key in everywhere]


def keys_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Numbers that are equal for tensors of the same shape, dtype and values."""
    return [digest((each.shape, each.dtype, values)) for each, values in zip(tensors, fingerprints(tensors))]


def _disagreement(by_rank: list[list[tuple[int, str]]]) -> str | None:
    """Why the ranks' tensors, each a key and a name, cannot be paired up, or None if they can."""
    keys = [[key for key, _ in on_rank] for on_rank in by_rank]
    for other in range(1, len(by_rank)):
        for has, lacks in ((0, other), (other, 0)):
            for key in Counter(keys[has]) - Counter(keys[lacks]):
                return (
                    f"Rank {has} trains {dict(by_rank[has])[key]}, but rank {lacks} has no tensor with the same "
                    "values, so its gradient cannot be averaged. Give all ranks the same start weights, by one seed or "
                    "by DDP. If only some ranks use a tensor from outside the model, make it a parameter of the model. "
                    "A tensor of which each rank has its own, such as an expert, is not supported."
                )
        if keys[other] != keys[0] and len(set(keys[0])) < len(keys[0]):
            return (
                "The ranks use their trainable tensors in different orders, and some have equal values, so they cannot "
                "be paired up. Make them parameters of one module, and pass that."
            )
    return None
