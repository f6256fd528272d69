"""Notices edits of a rank's own gradient that do not commute with the mean over the ranks, such as clipping.

The values cannot tell: where all ranks clip by one factor, they look just as if they had been divided by a constant.
So from `backward()` to `step()`, each gradient has a class that shows this module every operation on it. A linear edit
whose operands cannot have come from a gradient is harmless, since it only changes that rank's loss. Clipping must first
look at the gradient, so after any look only plain constants are trusted, and only if the ranks use the same ones.

NumPy can write to a gradient's memory without any such operation. Memory that was lent to it is watched by its hash.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from samegrad.kernels._common.exchange import Verdict, digest
from samegrad.kernels._common.groups import Group
from samegrad.kernels._common.ownership import differing_tensors, fingerprints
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
    "get detach view view_as reshape flatten ravel getitem narrow select split chunk unbind t transpose permute "
    "squeeze unsqueeze values view_as_real"
)
_PRODUCTS = _names("mul imul rmul multiply div idiv itruediv truediv divide true_divide")
_LINEAR = _PRODUCTS | _names(
    "add iadd radd sub isub neg zero fill copy set setitem masked_fill index_fill where clone to float double half "
    "bfloat16 cpu cuda contiguous cat stack to_dense to_sparse coalesce all_reduce broadcast"
)
_LOANS = _names("numpy array dlpack")  # looks that hand out the memory itself
_NOT_PLAIN = "not plain"
_IN_PLACE = {"__imul__", "__idiv__", "__itruediv__", "__iadd__", "__isub__", "__ipow__", "__set__", "__setitem__"}

# The name of an edit that may not commute with the mean. Or else, on a rank that has looked, a number for the edits
# that followed, which all such ranks must share.
Finding = str | int | None


@dataclass
class _Period:
    """The time between two steps."""

    has_looked: bool = False
    is_over: bool = False
    hooks: list[RemovableHandle] = field(default_factory=list)  # that end with it


@dataclass
class _History:
    """Of a gradient and its views."""

    period: _Period
    parameter: torch.Tensor
    edit: str | None = None  # the first operation that was not harmless
    trusted: tuple[object, ...] = ()  # the edits after a look, with their constants
    lent: dict[object, tuple[torch.Tensor, list[int]]] = field(default_factory=dict)  # by place: a view, and its hash

    def lend(self, view: torch.Tensor) -> None:
        if not self.lent and self.parameter.requires_grad:  # the next backward must not cover up a write
            self.period.hooks.append(self.parameter.register_hook(lambda _: self.check_loans()))
        self.lent.setdefault((view.data_ptr(), view.shape, view.stride()), (view.detach(), fingerprints([view])))

    def check_loans(self, torch_has_written: bool = False) -> None:
        for place, (view, before) in self.lent.items():
            self.lent[place] = view, (now := fingerprints([view]))
            if now != before and not torch_has_written:
                self.edit = self.edit or "a write through NumPy"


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
        if history := _history_of(parameter.grad):
            history.check_loans(torch_has_written=True)
        elif parameter.grad is not None:
            self._drops[parameter] += parameter in self._delivered and self._period.has_looked
            self._delivered.add(parameter)
            _attach(parameter.grad, _History(self._period, parameter))

    def findings(self, parameters: Iterable[torch.Tensor]) -> list[Finding]:
        """What this rank has done to each one's gradient."""
        by_hand = {} if self._delivered else {each: each.grad for each in self._hooks if each.grad is not None}
        all_were_changed = all(map(version_of, by_hand.values()))  # after the script had assigned them
        found: list[Finding] = []
        for parameter in parameters:
            if history := _history_of(parameter.grad):
                history.check_loans()
            if history and history.edit:
                found.append(history.edit)
            elif self._period.has_looked and parameter in self._delivered:
                is_replaced = history is None and parameter.grad is not None
                found.append("an assignment" if is_replaced else digest(history and history.trusted))
            else:
                is_edited = all_were_changed and parameter in by_hand and by_hand[parameter].to_dense().any()
                found.append("an edit in place" if is_edited else None)
        return found

    def compare_drops(self, verdict: Verdict) -> None:
        """The ranks that have looked must have dropped their gradients equally often. The count then starts again."""
        drops, self._drops = max(self._drops.values(), default=0), Counter()
        verdict.alike(
            drops,
            "Only some ranks have called zero_grad() after reading their own gradients, as to skip a bad batch. One "
            "process would skip it whole, so let the ranks agree on that first, with an all-reduce.",
            among=drops > 0 or self._period.has_looked,
        )

    def forget(self, is_zero_grad: bool = False) -> None:
        """Make the gradients ordinary tensors again."""
        self._drops.update(self._delivered if is_zero_grad and self._period.has_looked else ())
        for parameter in self._delivered:
            _detach(parameter.grad)
        for hook in self._period.hooks:
            hook.remove()
        self._period.is_over = True
        self._period, self._delivered = _Period(), set()

    def close(self) -> None:
        self.forget()
        for hook in self._hooks.values():
            hook.remove()


def require_harmless(parameters: dict[str, torch.Tensor], by_rank: list[list[Finding]], group: Group) -> None:
    """Any edit is right for gradients that were averaged before, by DDP for instance, and so are still equal."""
    edits, gradients = {}, {}
    for (name, parameter), *findings in zip(parameters.items(), *by_rank):
        named = [each for each in findings if isinstance(each, str)]
        if named or len(set(findings) - {None}) > 1:
            edits[name] = named[0] if named else "only some ranks"
            gradients[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    if gradients and (differing := differing_tensors(gradients, group)):
        raise ValueError(
            f"This rank's own gradient of {differing[0]} was changed by {edits[differing[0]]} in a way that may depend "
            "on its values, as clip_grad_norm_ and clip_grad_value_ do. ShardedAdamW averages inside step(), and the "
            "mean of clipped gradients is not the clipped mean. Use step(max_norm=...), or call all_reduce_gradients "
            "before you look at the gradients to change or drop them."
        )


@uncompiled
def _torch_function(cls: type, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
    """During an operation its tensors have their own classes, so nothing else ever sees a watched one."""
    tensors = {id(each): each for each in _tensors_in(args, kwargs)}
    histories = {key: history for key, each in tensors.items() if (history := _detach(each))}
    try:
        return _follow(func, args, kwargs or {}, histories) if histories else func(*args, **(kwargs or {}))
    finally:
        for key, history in histories.items():
            _attach(tensors[key], history)


def _follow(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], histories: dict[int, _History]) -> Any:
    """Run the operation, and note what it did. `histories` has those of the watched arguments, by their ids."""
    full_name, first = getattr(func, "__name__", ""), next(iter(histories.values()))
    name = full_name.removeprefix("_foreach_").strip("_")
    is_in_place = full_name in _IN_PLACE or (full_name.endswith("_") and not full_name.endswith("__"))
    targets = _tensors_in(args[:1] if is_in_place else kwargs.get("out"))
    watched = [each for each in targets if id(each) in histories]
    before = None if name in _LINEAR or name in _NO_VALUES else fingerprints(watched)
    may_change = list(histories.values()) if targets or name in _LINEAR else []
    for history in may_change:
        history.check_loans()
    result = func(*args, **kwargs)
    for history in may_change:
        history.check_loans(torch_has_written=True)
    if name in _LOANS:
        first.lend(args[0])

    if name in _NO_VALUES or (name in _VIEWS and not targets):
        for view in _tensors_in(result) if name in _VIEWS else ():
            _attach(view, first)
        return result
    if (name not in _LINEAR and not watched) or len(watched) < len(targets):
        for history in histories.values():
            history.period.has_looked = True
        return result
    is_harmless, trusted = _is_linear(name, args, kwargs, histories), list[object]()
    if is_harmless and any(history.period.has_looked for history in histories.values()):
        constants = [_as_constant(each) for each in pytree.tree_leaves((args, kwargs)) if id(each) not in histories]
        is_harmless = _NOT_PLAIN not in constants
        if name not in _PRODUCTS or any(each != 1 for each in constants):
            trusted.append((name, constants))
    sources = [histories.get(id(each)) for each in _tensors_in(args[1:] if is_in_place else args, kwargs)]
    edit = next((each.edit for each in sources if each and each.edit), None if is_harmless else full_name)
    if before is not None:  # a clamp that cuts nothing off is no edit
        watched = [each for each, old, new in zip(watched, before, fingerprints(watched)) if old != new]
    for each in watched:
        histories[id(each)].edit = histories[id(each)].edit or edit
        histories[id(each)].trusted += tuple(trusted)
    for each in () if targets else _tensors_in(result):
        _attach(each, _History(first.period, first.parameter, edit, (*first.trusted, *trusted)))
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


def _history_of(tensor: torch.Tensor | None) -> _History | None:
    history = getattr(tensor, "_history", None)
    return None if history is None or history.period.is_over else history


def _attach(tensor: Any, history: _History) -> None:
    if not hasattr(tensor, "_history"):
        tensor.__class__ = _watched_class(type(tensor))  # type: ignore[arg-type]
    tensor._history = history


def _detach(tensor: Any) -> _History | None:
    history = _history_of(tensor)
    if hasattr(tensor, "_history"):
        del tensor._history
        tensor.__class__ = type(tensor).__base__
    return history


@functools.cache
def _watched_class(plain: type) -> type:
    return type(plain)(plain.__name__, (plain,), {"__slots__": (), "__torch_function__": classmethod(_torch_function)})
