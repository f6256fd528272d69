"""Finding the trainable tensors that a backward reaches, and those that a forward has left in its modules."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

OF_EVERY_MODULE = set(vars(nn.Module()))  # its mode, and its tables of parameters, buffers, children and hooks


def leaves_of(*outputs: torch.Tensor) -> list[torch.Tensor]:
    """The tensors whose `.grad` a backward from `outputs` fills, in an order that depends only on the graph.

    Reentrant checkpointing builds part of the graph during the backward. Use `watch_leaves` to see that part too.
    """
    found = [output for output in outputs if output.requires_grad and output.is_leaf]
    found += [node.variable for node in nodes_behind(outputs) if hasattr(node, "variable")]
    return list(dict.fromkeys(found))


def watch_leaves(outputs: Iterable[torch.Tensor], note: Callable[[torch.Tensor], object]) -> None:
    """Call `note(leaf)`, perhaps more than once, before a backward from `outputs` changes that leaf's `.grad`.

    Most leaves are noted at once. Those inside a reentrant checkpoint are noted when the backward recomputes it.
    """
    outputs = list(outputs)
    for output in outputs:
        if output.requires_grad and output.is_leaf:
            note(output)
    for node in nodes_behind(outputs):
        if hasattr(node, "variable"):
            note(node.variable)
        elif hasattr(node, "run_function"):
            node.run_function = partial(_recompute, node.run_function, note)


def _recompute(function: Callable[..., Any], note: Callable[[torch.Tensor], object], *inputs: Any) -> Any:
    def note_unless_input(leaf: torch.Tensor) -> None:
        if not any(leaf is each for each in inputs):  # the checkpoint's detached copies of its inputs
            note(leaf)

    result = function(*inputs)
    outputs = filter(torch.is_tensor, result if isinstance(result, tuple | list) else [result])
    watch_leaves(outputs, note_unless_input)
    return result


def nodes_behind(outputs: Iterable[torch.Tensor], stop: object = None) -> Iterator[Any]:
    """Each node of the graph behind `outputs` and before the node `stop`, once."""
    seen, stack = {None, stop}, list[Any](output.grad_fn for output in outputs)
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            stack.extend(child for child, _ in node.next_functions)
            yield node


def has_reentrant_checkpoint(*outputs: torch.Tensor) -> bool:
    """Whether part of the graph behind `outputs` is only built during the backward."""
    return any(hasattr(node, "run_function") for node in nodes_behind(outputs))


def stored_tensors(modules: Iterable[nn.Module]) -> dict[torch.Tensor, tuple[nn.Module, str]]:
    """The floating tensors in plain attributes, where a forward may leave an auxiliary loss, each with its place."""
    places = [(module, name) for module in modules for name in vars(module).keys() - OF_EVERY_MODULE]
    return {tensor: (module, name) for module, name in places for tensor in _floats_in(vars(module)[name])}


def _floats_in(value: object, depth: int = 3) -> Iterator[torch.Tensor]:
    if type(value) is torch.Tensor and value.is_floating_point():
        yield value
    elif isinstance(value, dict | list | tuple) and depth:
        for each in value.values() if isinstance(value, dict) else value:
            yield from _floats_in(each, depth - 1)
    elif isinstance(value, SimpleNamespace | torch.distributions.Distribution):
        yield from _floats_in(vars(value), depth)


def copy_module(module: Any, shared: Iterable[torch.Tensor] = ()) -> Any:
    """A deep copy, except of `shared`. What an earlier forward has stored loses its graph, which cannot be copied."""
    memo = {id(each): each.detach() for each in stored_tensors(module.modules()) if each.grad_fn is not None}
    return copy.deepcopy(module, memo | {id(each): each for each in shared})
