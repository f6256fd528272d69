"""Finding the modules behind an encoder or a loss. A plain function can hide a DDP model, so we watch what it calls."""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from samegrad.kernels._common import torch_internals

Listener = Callable[[list[nn.Module]], None]

_HOOK_KEY = -1  # torch numbers its own hooks from 0
_COMPILE_WARNING = r"Using `torch.compile\(module\)` when there are global hooks"
_watching = threading.local()


class Watched:
    """A module or a function, and the modules that it is known to run.

    Listeners hear of each module before its first forward. They get it and its submodules, outermost first.
    """

    def __init__(self, function: Callable[..., Any], listener: Listener) -> None:
        self.function = function
        self.modules: dict[nn.Module, None] = {}  # an ordered set
        self._listeners = [listener]
        for module in _modules_known_in_advance(function):
            self.note(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.function, nn.Module):
            return self.function(*args, **kwargs)
        with _reporting_to(self):
            return self.function(*args, **kwargs)

    def note(self, module: nn.Module) -> None:
        if module not in self.modules:
            found = [each for each in module.modules() if each not in self.modules]
            for listener in self._listeners:
                listener(found)
            self.modules.update(dict.fromkeys(found))

    @contextlib.contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Tell `listener` of the modules that are known now, and of those that are found inside the block."""
        listener(list(self.modules))
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)


def _modules_known_in_advance(function: Any) -> list[nn.Module]:
    """The module itself, a method's owner, and the modules that compiled code calls where no hook can see it."""
    if isinstance(function, nn.Module):
        return [function]
    original = inspect.unwrap(function)
    owner = getattr(original, "__self__", None)
    modules = [owner] if isinstance(owner, nn.Module) else []
    if inspect.isfunction(original) and torch_internals.may_be_compiling():
        compiled = torch_internals.hides_calls_from_hooks(function)
        with contextlib.suppress(ValueError):  # it names a variable that has not been assigned yet
            named = inspect.getclosurevars(original)
            for value in (*named.nonlocals.values(), *named.globals.values()):
                inner = value.modules() if isinstance(value, nn.Module) else ()
                modules += [each for each in inner if compiled or torch_internals.hides_calls_from_hooks(each)]
    return modules


def _report_module(module: nn.Module, _: object) -> None:
    if not torch.compiler.is_compiling() and (watched := getattr(_watching, "current", None)) is not None:
        watched.note(module)


@contextlib.contextmanager
def _reporting_to(watched: Watched) -> Iterator[None]:
    """The hook is always the same function under the same key, so that compiled modules need no recompiling."""
    is_ignored = any(getattr(message, "pattern", None) == _COMPILE_WARNING for _, message, *_ in warnings.filters)
    if torch_internals.may_be_compiling() and not is_ignored:
        # The hook may safely fire twice. `catch_warnings` would make Python repeat all other warnings at each step.
        warnings.filterwarnings("ignore", _COMPILE_WARNING)
    hooks = torch_internals.global_forward_pre_hooks()
    hooks[_HOOK_KEY], _watching.current = _report_module, watched
    try:
        yield
    finally:
        hooks.pop(_HOOK_KEY, None)
        _watching.current = None
