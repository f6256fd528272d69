"""Calling a user's encoder: which modules it runs, since a plain function can hide a DDP model, and what it returns."""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samegrad.kernels._common import torch_internals
from samegrad.kernels._common.torch_internals import is_a, pytree, unwrap
from samegrad.kernels.gradcache.chunking import Batch, copy_of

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


@dataclass
class Form:
    """All of an encoder's output but the values of its tensors."""

    leaves: dict[str, Any]  # by place, such as "output['pooled']": a tensor's shape, or a constant
    structure: Any

    def rebuild(self, tensors: list[torch.Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, torch.Size) else leaf for leaf in self.leaves.values()]
        return pytree.tree_unflatten(leaves, self.structure)

    def mismatch(self, other: "Form") -> str | None:
        """Why another chunk's output cannot be joined to this one, or None if it can."""
        mine, theirs = (
            [(place, ["rows", *leaf[1:]] if isinstance(leaf, torch.Size) else leaf) for place, leaf in leaves.items()]
            for leaves in (self.leaves, other.leaves)
        )
        if mine == theirs:
            return None
        return (
            f"The encoder returned {dict(mine)} for one chunk and {dict(theirs)} for another, so they cannot be "
            "joined. Rows must come first, and be padded to one size."
        )

    def zeros(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Tensors of this form with the graph of `tensors`, so that a rank that will refuse can keep in step."""
        zero = torch.stack([tensor.sum().real.float() for tensor in tensors]).sum() * 0
        return [zero.expand(leaf) for leaf in self.leaves.values() if isinstance(leaf, torch.Size)]


def encode(encoder: Watched, chunk: Batch) -> tuple[list[torch.Tensor], Form]:
    """Run the encoder on a copy of the chunk."""
    chunk = copy_of(chunk)
    if not isinstance(chunk, Mapping):
        result = encoder(chunk)
    elif is_sentence_transformer(encoder.function):
        result = encoder(chunk)["sentence_embedding"]
    else:
        result = encoder(**chunk)
    if isinstance(result, Mapping) and pytree.tree_is_leaf(result):  # a kind of mapping that torch does not know
        result = dict(result)
    leaves, structure = pytree.tree_flatten_with_path(result)
    values = {f"output{pytree.keystr(path)}": value for path, value in leaves}
    tensors = {place: value for place, value in values.items() if isinstance(value, torch.Tensor)}
    problems = [f"{place} has no rows" for place, tensor in tensors.items() if tensor.ndim == 0]
    for place, value in values.items():
        if not isinstance(value, torch.Tensor | bool | int | float | str | None):
            problems.append(f"{place} has the type {type(value).__name__}")
    if problems or not tensors:
        raise TypeError(
            "An encoder must return a tensor of rows, or a tuple or mapping of such tensors, but "
            f"{problems[0] if problems else 'it returned no tensor'}. Wrap it in a module or function that returns "
            "only what the loss needs of each row. The loss can use other parameters directly."
        )
    return list(tensors.values()), Form(values | {place: each.shape for place, each in tensors.items()}, structure)


def is_sentence_transformer(encoder: object) -> bool:
    """Such a model takes one dictionary of features, and adds its results to it. A subclass may have changed that."""
    kinds, model = ("sentence_transformers.SentenceTransformer", "sentence_transformers.SparseEncoder"), unwrap(encoder)
    return is_a(model, *kinds) and type(model).forward.__module__.startswith("sentence_transformers.")
