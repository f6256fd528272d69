"""Trials: a few rows are run in two ways that should give one result, and nothing is left behind.

    with Trial(model.modules(), [device]) as trial:
        whole, parts = trial.run(plain_step), trial.run(split_step)
        if whole is not None and parts is not None:
            trial.expect_close(parts, whole, trial.tolerance.other_shapes, "its rows depend on one another")
    finding = trial.verdict(group)

Under FSDP every forward is a collective. So `run` does not raise, and what a rank has seen must not decide how many
forwards it runs. Only a `verdict`, which is the same on all ranks, may decide that.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from samegrad._runtime.fsdp import prepare_reset
from samegrad.kernels._common import torch_internals
from samegrad.kernels._common.autocast import outside_autocast, without_weight_cache
from samegrad.kernels._common.exchange import exchange, one_verdict
from samegrad.kernels._common.graph import has_reentrant_checkpoint, leaves_of, watch_leaves
from samegrad.kernels._common.groups import Group, local
from samegrad.kernels._common.random_state import RandomState
from samegrad.kernels._common.wire import announcing
from samegrad.kernels._safety import closeness
from samegrad.kernels._safety.snapshot import SavedBuffer, Snapshot

Result = TypeVar("Result")
Sketches = dict[torch.Tensor, torch.Tensor]  # for each leaf, its gradient reduced to a number for each row
_NEAR_ZERO = 1e-3
_remembered: weakref.WeakKeyDictionary[object, dict[Hashable, list[bool]]] = weakref.WeakKeyDictionary()


class Outcome(IntEnum):
    """The largest on any rank is the verdict."""

    SAME = 0
    COULD_NOT_TRY = 1  # this is not a pass: take the safe way, or refuse
    DIFFERENT = 2


class Finding(NamedTuple):
    outcome: Outcome
    cause: str = ""


class Trial(contextlib.ExitStack):
    """Inside its `with` block, the modules stay in the mode in which they will train, but with dropout rates of zero.

    Compiled code runs uncompiled, since a trial's shapes would each cost a compilation. More digits show smaller
    faults, so TF32 is off, and so is autocast unless `keep_autocast` or some weights are in half precision.
    """

    def __init__(
        self, modules: Iterable[nn.Module], devices: Collection[torch.device], keep_autocast: bool = False
    ) -> None:
        super().__init__()
        self.finding = Finding(Outcome.SAME)  # the worst so far, on this rank
        self.error: Exception | None = None  # of the latest run that raised
        self.is_random = False  # whether a run may have drawn random numbers all the same
        self.changed_buffers: list[SavedBuffer] = []  # by any run
        self.state, self._devices, self._dtypes = Snapshot([], devices), devices, _DtypeRecorder()
        self.callback(torch_internals.reshard, self.state.modules)
        self._resets: list[Callable[[], None]] = []
        self._each_run: Callable[[], Any] = contextlib.nullcontext
        self.add(modules)
        self.enter_context(without_weight_cache())
        self.enter_context(closeness.without_tf32())
        if torch_internals.may_be_compiling():
            self.enter_context(torch.compiler.set_stance("force_eager"))
        weights = [each for module in self.state.modules for each in module.parameters(recurse=False)]
        if not keep_autocast and all(weight.dtype.itemsize >= 4 for weight in weights):
            for device_type in {device.type for device in devices} - {"meta"}:
                self.enter_context(torch.autocast(device_type, enabled=False))

    def add(self, modules: Iterable[nn.Module]) -> None:
        """Take charge of more modules, before they run."""
        modules = [module for module in modules if module not in self.state.modules]
        for module in modules:
            for name, rate in list(vars(module).items()):
                names_a_rate = "drop" in name or (name == "p" and "drop" in type(module).__name__.lower())
                if names_a_rate and type(rate) is float and 0 < rate < 1:
                    self.callback(setattr, module, name, rate)
                    setattr(module, name, 0.0)
        self.enter_eval_mode(each for each in modules if isinstance(each, nn.RReLU))  # its draws follow the values
        self.state.add(modules)
        self._resets.append(prepare_reset(modules))

    def keep_together(self, group: Group) -> None:
        """For modules that make collectives. From now on, a run that raises on one rank could not be tried on any."""
        self.enter_context(announcing(group))
        self._each_run = functools.partial(one_verdict, group)

    def wake_weights(self) -> None:
        """For the rest of the block. A weight that starts at or near zero would hide what the layers before it do."""
        torch_internals.reshard(self.state.modules)
        for weight in {each for module in self.state.modules for each in module.parameters(recurse=False)}:
            values = local(weight.data)
            is_plain = type(values) is torch.Tensor and values.is_floating_point() and values.element_size() > 1
            if not is_plain or values.is_meta or values.is_inference() or torch_internals.is_flattened_by_fsdp1(weight):
                continue
            if (values.flatten()[:: values.numel() // 1024 + 1].abs() < _NEAR_ZERO).all():
                self.callback(values.copy_, values.clone())
                noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(0), device="cpu")
                values.add_(noise.to(values), alpha=0.125)

    def enter_eval_mode(self, modules: Iterable[nn.Module] | None = None) -> None:
        """For the rest of the block. It does not call `eval()`, in which some adapters merge their weights."""
        for module in self.state.modules if modules is None else modules:
            if module.training:
                self.callback(setattr, module, "training", True)
                module.training = False

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result | None:
        """Every run starts from the same buffers and random state. One that raises could not be tried, and is None."""
        try:
            with self._each_run(), self._dtypes:
                return function(*arguments)
        except Exception as error:
            self.error = error.with_traceback(None)  # its frames may hold a graph
            self.report(Outcome.COULD_NOT_TRY, f"{type(error).__name__}: {error}")
            for reset in self._resets:
                reset()
            return None
        finally:
            self.is_random |= bool(self.state.generators) or RandomState(self._devices) != self.state.random_state
            self.changed_buffers += [each for each in self.state.changed() if each.present is not None]
            self.state.restore()

    @property
    def tolerance(self) -> closeness.Tolerance:
        """For the coarsest dtype that the runs have computed in. Ask inside the block."""
        return closeness.tolerance(self._dtypes.seen, next(iter(self._devices), torch.device("cpu")))

    def report(self, outcome: Outcome, cause: str) -> None:
        if outcome > self.finding.outcome:
            self.finding = Finding(outcome, cause)

    def expect_close(self, found: torch.Tensor, expected: torch.Tensor, tolerance: float, cause: str) -> None:
        if not closeness.relative_difference(found, expected) <= tolerance:
            self.report(Outcome.DIFFERENT, cause)

    def expect_same_gradients(self, found: Sketches, expected: Sketches, cause: str, slack: float = 1) -> None:
        tolerance = min(slack * self.tolerance.gradients, 0.5)
        # A leaf that only one graph has may have been made by its forward, as `enable_input_require_grads` does.
        leaves = {each for each in (*expected, *found) if isinstance(each, nn.Parameter)} | (expected.keys() & found)
        # A gradient that should be zero is rounding alone, so it is judged by the size of the others.
        floor = 1e-2 * max((float(sketch.norm()) for sketch in expected.values()), default=0.0)
        for leaf in leaves:
            one, other = (sketches.get(leaf, torch.zeros(())) for sketches in (found, expected))
            if float((one - other).norm()) > tolerance * max(float(other.norm()), floor):
                self.report(Outcome.DIFFERENT, cause)

    def verdict(self, group: Group) -> Finding:
        """The worst finding of any rank. It is a collective."""
        return max(exchange(self.finding, group), key=lambda finding: finding.outcome)


def mode_of(modules: Iterable[nn.Module]) -> int:
    """A number for what a trial's finding depends on: the layers, their hooks and switches, and which weights train."""
    mode: list[object] = []
    for module in modules:
        mode += [type(module), *(parameter.requires_grad for parameter in module.parameters(recurse=False))]
        for name, value in vars(module).items():
            if type(value) in (bool, int, float):
                mode.append(bool(value))
            elif name.endswith("_hooks") and isinstance(value, dict):
                mode.append(len(value))
    return hash(tuple(mode))


def remembered(owner: object, *question: Hashable) -> list[bool]:
    """A list for the outcomes of trials that asked this `question`. It is kept for as long as `owner` exists."""
    try:
        return _remembered.setdefault(owner, {}).setdefault(question, [])
    except TypeError:  # there can be no weak reference to a built-in function
        return []


@contextlib.contextmanager
def gradients_set_aside(modules: Iterable[nn.Module]) -> Iterator[Callable[[torch.Tensor], None]]:
    """Inside the block, the modules' gradients start as None. It gives a function that adds another tensor's."""
    earlier: dict[torch.Tensor, torch.Tensor | None] = {}

    def set_aside(leaf: torch.Tensor | None) -> None:
        if leaf is not None and leaf not in earlier:
            earlier[leaf], leaf.grad = leaf.grad, None

    try:
        for module in modules:
            of_fsdp = [each for one in torch_internals.fsdp2_parameters(module) for each in (one.shard, one.gathered)]
            for parameter in (*module.parameters(recurse=False), *of_fsdp):
                set_aside(parameter)
        yield set_aside
    finally:
        for leaf, gradient in earlier.items():
            leaf.grad = gradient


def gradients_of(
    outputs: Sequence[torch.Tensor], upstream: Sequence[torch.Tensor], modules: Iterable[nn.Module] = ()
) -> dict[torch.Tensor, torch.Tensor]:
    """What a backward would add to each leaf, without changing any `.grad`.

    Pass the `modules` that have run, since an autograd function may write to a `.grad` itself, as a RevNet's does.
    FSDP1 does not allow such a backward, and nor does FSDP2 with reentrant checkpoints.
    """
    found: Sequence[torch.Tensor | None]
    with gradients_set_aside(modules) as set_aside, outside_autocast(outputs[0]):
        if has_reentrant_checkpoint(*outputs):  # which does not allow `autograd.grad`, and hides some leaves
            leaves: list[torch.Tensor] = []

            def note(leaf: torch.Tensor) -> None:
                set_aside(leaf)
                leaves.append(leaf)

            watch_leaves(outputs, note)
            torch.autograd.backward(outputs, upstream)
            found = [leaf.grad for leaf in leaves]
        else:
            leaves = leaves_of(*outputs)
            found = torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)
    return {leaf: gradient for leaf, gradient in zip(leaves, found) if gradient is not None}


def sketch_gradients(
    outputs: Sequence[torch.Tensor], upstream: Sequence[torch.Tensor], modules: Iterable[nn.Module] = ()
) -> Sketches:
    """Sketches of several backwards add up."""
    with outside_autocast(outputs[0]):
        return {leaf: _sketch(gradient) for leaf, gradient in gradients_of(outputs, upstream, modules).items()}


def _sketch(gradient: torch.Tensor) -> torch.Tensor:
    matrix = local(gradient).to_dense().to(torch.promote_types(gradient.dtype, torch.float32))
    if matrix.ndim < 2:
        return matrix
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(matrix.shape[1:].numel(), generator=generator, device="cpu", dtype=matrix.dtype)
    return matrix.flatten(1) @ noise.to(matrix.device)


class _DtypeRecorder(TorchFunctionMode):
    """Weights and outputs do not show the precision under FSDP's policies, or of an autocast block inside a model."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[torch.dtype] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.seen.add(result.dtype)
        return result
