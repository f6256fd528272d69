"""Notices edits of a rank's own gradient that do not commute with the mean over the ranks, such as clipping.

The values cannot tell: where all ranks clip by one factor, they look just as if they had been divided by a constant.
So from `backward()` to `step()`, each gradient has a class that shows this module every operation on it. A linear edit
whose operands cannot have come from a gradient is harmless, since it only changes that rank's loss. Clipping must first
look at the gradient, so after any look only plain constants are trusted, and only if the ranks use the same ones.
"""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from samegrad.kernels._common.exchange import digest
from samegrad.kernels._common.ownership import fingerprints
from samegrad.kernels._common.torch_internals import pytree, uncompiled, version_of


def _names(text: str) -> set[str]:
    return set(text.split())


# Operations, by their names without underscores at the ends. Any other one looks at the gradient, or is not linear.
_NO_VALUES = _names(
    "size stride dim numel nelement len element_size is_contiguous is_floating_point is_complex is_inference hash "
    "storage_offset zeros_like ones_like empty_like randn_like rand_like new_zeros new_ones new_empty requires_grad "
    "amp_foreach_non_finite_check_and_unscale"
)
_VIEWS = _names(
    "get detach view view_as reshape flatten getitem narrow select split chunk unbind t transpose squeeze unsqueeze "
    "values view_as_real"
)
_PRODUCTS = _names("mul imul rmul multiply div idiv itruediv truediv divide true_divide")
_LINEAR = _PRODUCTS | _names(
    "add iadd radd sub isub neg zero fill copy set setitem masked_fill index_fill where clone to float double half "
    "bfloat16 cpu cuda contiguous cat stack to_dense to_sparse coalesce all_reduce broadcast"
)
_NOT_PLAIN = "not plain"
_IN_PLACE = {"__imul__", "__idiv__", "__itruediv__", "__iadd__", "__isub__", "__ipow__", "__set__", "__setitem__"}


@dataclass
class _Period:
    """The time between two steps."""

    has_looked: bool = False
    is_over: bool = False


@dataclass
class _History:
    """Of a gradient and its views."""

    period: _Period
    edit: str | None = None  # the first operation that was not harmless
    trusted: tuple[object, ...] = ()  # the edits after a look, with their constants


class EditWatch:
    def __init__(self) -> None:
        self._period = _Period()
        self._delivered: set[torch.Tensor] = set()  # the parameters that a backward has given a gradient
        self._drops: Counter[torch.Tensor] = Counter()  # how often each gradient was dropped after a look, in this step
        self._hooks: dict[torch.Tensor, RemovableHandle] = {}

    def watch(self, parameter: torch.Tensor) -> None:
        if parameter.is_inference() or not (parameter.is_floating_point() or parameter.is_complex()):
            return
        trainable = parameter.requires_grad
        parameter.requires_grad_(True)  # torch takes no hook on a frozen parameter, which may be unfrozen later
        self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(self._after_backward)
        parameter.requires_grad_(trainable)

    @uncompiled
    def _after_backward(self, parameter: torch.Tensor) -> None:
        if parameter.grad is not None and _history_of(parameter.grad) is None:
            self._drops[parameter] += parameter in self._delivered and self._period.has_looked
            self._delivered.add(parameter)
            _attach(parameter.grad, _History(self._period))

    def edited(self) -> dict[torch.Tensor, str]:
        """The parameters whose gradients on this rank have had an edit that may not commute with the mean."""
        gradients = {parameter: parameter.grad for parameter in self._hooks if parameter.grad is not None}
        found = {}
        for parameter, gradient in gradients.items():
            if history := _history_of(gradient):
                found[parameter] = history.edit
            elif parameter in self._delivered and self._period.has_looked:
                found[parameter] = "an assignment"
        if not self._delivered and all(map(version_of, gradients.values())):  # all were set by hand, and then changed
            found |= {parameter: "an edit in place" for parameter, each in gradients.items() if each.to_dense().any()}
        return {parameter: edit for parameter, edit in found.items() if edit}

    def after_look(self, parameter: torch.Tensor) -> int | None:
        """A number for the edits that followed a look, which all ranks that have one must share."""
        history = None if parameter.grad is None else _history_of(parameter.grad)
        is_known = self._period.has_looked and parameter in self._delivered
        return digest(history and history.trusted) if is_known else None

    def take_drops(self) -> int | None:
        """Likewise a count that the ranks must share. It then starts again."""
        drops, self._drops = max(self._drops.values(), default=0), Counter()
        return drops if drops or self._period.has_looked else None

    def forget(self, is_zero_grad: bool = False) -> None:
        """Make the gradients ordinary tensors again."""
        self._drops.update(self._delivered if is_zero_grad and self._period.has_looked else ())
        for parameter in self._delivered:
            _detach(parameter.grad)
        self._period.is_over = True
        self._period, self._delivered = _Period(), set()

    def close(self) -> None:
        self.forget()
        for hook in self._hooks.values():
            hook.remove()


class _Watched:
    """During an operation its tensors have their own classes, so nothing else ever sees this one."""

    __slots__ = ()

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        tensors = _tensors_in(args, kwargs)
        histories = {id(each): history for each in tensors if (history := _detach(each))}
        try:
            return _follow(func, args, kwargs or {}, histories) if histories else func(*args, **(kwargs or {}))
        finally:
            for each in tensors:
                if id(each) in histories:
                    _attach(each, histories[id(each)])


def _follow(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], histories: dict[int, _History]) -> Any:
    """Run the operation, and note what it did. `histories` has those of the watched arguments, by their ids."""
    full_name, first = getattr(func, "__name__", ""), next(iter(histories.values()))
    name = full_name.removeprefix("_foreach_").strip("_")
    is_in_place = full_name in _IN_PLACE or (full_name.endswith("_") and not full_name.endswith("__"))
    targets = _tensors_in(args[:1] if is_in_place else kwargs.get("out"))
    if name in _NO_VALUES or (name in _VIEWS and not targets):
        result = func(*args, **kwargs)
        for view in _tensors_in(result) if name in _VIEWS else ():
            _attach(view, first)
        return result

    is_harmless, trusted = _is_linear(name, args, kwargs, histories), list[object]()
    if is_harmless and any(history.period.has_looked for history in histories.values()):
        constants = [_as_constant(each) for each in pytree.tree_leaves((args, kwargs)) if id(each) not in histories]
        is_harmless = _NOT_PLAIN not in constants
        if name not in _PRODUCTS or any(each != 1 for each in constants):
            trusted.append((name, constants))
    watched = [each for each in targets if id(each) in histories]
    before = fingerprints(watched) if name not in _LINEAR else None  # a clamp that cuts nothing off is no edit
    result = func(*args, **kwargs)
    if (name not in _LINEAR and not watched) or len(watched) < len(targets):
        for history in histories.values():
            history.period.has_looked = True
        return result
    sources = [histories.get(id(each)) for each in _tensors_in(args[1:] if is_in_place else args, kwargs)]
    edit = next((each.edit for each in sources if each and each.edit), None if is_harmless else full_name)
    if before is not None:
        watched = [each for each, old, new in zip(watched, before, fingerprints(watched)) if old != new]
    for each in watched:
        histories[id(each)].edit = histories[id(each)].edit or edit
        histories[id(each)].trusted += tuple(trusted)
    for each in () if targets else _tensors_in(result):
        _attach(each, _History(first.period, edit, (*first.trusted, *trusted)))
    return result


def _is_linear(name: str, args: Any, kwargs: dict[str, Any], histories: dict[int, _History]) -> bool:
    watched = [any(id(each) in histories for each in _tensors_in(arg)) for arg in (*args, kwargs.get("other"))]
    if name not in _LINEAR or kwargs.get("rounding_mode") or (name == "where" and watched[0]):
        return False
    return not (name in _PRODUCTS and any(watched[1:]) and (watched[0] or "div" in name))


def _as_constant(operand: object) -> object:
    """What the ranks compare. Masks, whole numbers and their reciprocals are plain. A count may be a rank's own: 1."""
    if isinstance(operand, torch.Tensor):
        if (operand.numel() == 1 and operand.dtype == torch.int64) or (operand == 1).all():
            return 1
        return _NOT_PLAIN if operand.is_complex() or operand.double().frac().any() else fingerprints([operand])
    if isinstance(operand, float) and not operand.is_integer():
        return operand if abs(operand) > 1e-6 and 1 / (round(1 / operand) or 1) == operand else _NOT_PLAIN
    return operand if isinstance(operand, float) else 1


def _tensors_in(*values: object) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(values) if isinstance(each, torch.Tensor)]


def _history_of(tensor: torch.Tensor) -> _History | None:
    history = vars(tensor).get("_history")
    return None if history is None or history.period.is_over else history


def _attach(tensor: Any, history: _History) -> None:
    if not isinstance(tensor, _Watched):
        tensor.__class__ = _watched_class(type(tensor))  # type: ignore[arg-type]
    vars(tensor)["_history"] = history


def _detach(tensor: Any) -> _History | None:
    if not isinstance(tensor, _Watched):
        return None
    history = _history_of(tensor)  # type: ignore[arg-type]
    del vars(tensor)["_history"]
    tensor.__class__ = type(tensor).__bases__[0]
    return history


@functools.cache
def _watched_class(plain: type) -> type:
    method = vars(_Watched)["__torch_function__"]
    return type(plain)(plain.__name__, (plain, _Watched), {"__slots__": (), "__torch_function__": method})
