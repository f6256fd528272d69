"""Calling a user's encoder: which modules it runs, since a plain function can hide a DDP model, and what it returns."""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from samegrad.kernels._common import torch_internals
from samegrad.kernels._common.graph import stored_tensors
from samegrad.kernels._common.ownership import Owners
from samegrad.kernels._common.torch_internals import delays_all_reduce, is_a, pytree, unwrap
from samegrad.kernels.data_parallel.step import ReplicatedStep, is_trainable
from samegrad.kernels.gradcache.chunking import Batch, copy_of

Listener = Callable[[list[nn.Module]], None]  # gets a new module and its submodules, before its first forward

_HOOK_KEY = -1  # torch numbers its own hooks from 0
_COMPILE_WARNING = r"Using `torch.compile\(module\)` when there are global hooks"
_watching = threading.local()


class Watched:
    """A module or a function, and the modules that it is known to run. The step takes charge of each before it runs."""

    def __init__(self, function: Callable[..., Any], step: ReplicatedStep) -> None:
        self.function, self.step = function, step
        self.modules: dict[nn.Module, None] = {}  # an ordered set
        self.constants: set[torch.Tensor] = set()  # the tensors in its modules that no chunk of this step has made
        for module in _modules_known_in_advance(function):
            self._note(module)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], listener: Listener | None = None) -> Any:
        if isinstance(self.function, nn.Module):
            return self.function(*args, **kwargs)
        with _reporting_to(lambda module: self._note(module, listener)):
            return self.function(*args, **kwargs)

    def _note(self, module: nn.Module, listener: Listener | None = None) -> None:
        """Refuses wrappers that do not fit GradCache or the group."""
        if module in self.modules:
            return
        found = [each for each in module.modules() if each not in self.modules]
        new_to_step = [each for each in found if each not in self.step.modules]
        owners = Owners(*new_to_step)
        for each in new_to_step:
            if isinstance(each, DistributedDataParallel) and (each.static_graph or delays_all_reduce(each)):
                raise ValueError(
                    "GradCache runs many backwards a step, which DDP does not allow with static_graph=True or "
                    "delay_all_reduce_named_params."
                )
            for parameter in filter(is_trainable, each.parameters(recurse=False)):
                owners.of(parameter).needs_average(self.step.group)  # raises if its wrapper has other ranks
        self.constants.update(stored_tensors(new_to_step), *(each.buffers(recurse=False) for each in new_to_step))
        self.step.add(new_to_step)
        if listener is not None:
            listener(found)
        self.modules.update(dict.fromkeys(found))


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
    if not torch.compiler.is_compiling() and (note := getattr(_watching, "current", None)) is not None:
        note(module)


@contextlib.contextmanager
def _reporting_to(note: Callable[[nn.Module], None]) -> Iterator[None]:
    """The hook is always the same function under the same key, so that compiled modules need no recompiling."""
    is_ignored = any(getattr(message, "pattern", None) == _COMPILE_WARNING for _, message, *_ in warnings.filters)
    if torch_internals.may_be_compiling() and not is_ignored:
        # The hook may safely fire twice. `catch_warnings` would make Python repeat all other warnings at each step.
        warnings.filterwarnings("ignore", _COMPILE_WARNING)
    hooks = torch_internals.global_forward_pre_hooks()
    hooks[_HOOK_KEY], _watching.current = _report_module, note
    try:
        yield
    finally:
        hooks.pop(_HOOK_KEY, None)
        _watching.current = None


class Form(NamedTuple):
    """All of an encoder's output but the values of its tensors."""

    leaves: dict[str, Any]  # by place, such as "output['pooled']": a tensor's shape, or a constant
    structure: Any

    def rebuild(self, tensors: list[torch.Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, torch.Size) else leaf for leaf in self.leaves.values()]
        return pytree.tree_unflatten(leaves, self.structure)

    def for_any_rows(self) -> dict[str, Any]:
        """What must be equal in outputs that are to be joined."""
        shapes = {place: ["rows", *leaf[1:]] for place, leaf in self.leaves.items() if isinstance(leaf, torch.Size)}
        return self.leaves | shapes


def encode(encoder: Watched, chunk: Batch, listener: Listener) -> tuple[list[torch.Tensor], Form]:
    """Run the encoder on a copy of the chunk."""
    chunk = copy_of(chunk)
    if not isinstance(chunk, Mapping):
        result = encoder.call([chunk], {}, listener)
    elif is_sentence_transformer(encoder.function):
        result = encoder.function(chunk)["sentence_embedding"]
    else:
        result = encoder.call([], chunk, listener)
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
