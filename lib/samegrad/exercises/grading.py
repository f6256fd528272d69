"""Runs a learner's cell on the workers, and turns what happens into a verdict."""

import html
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from samegrad import kernels
from samegrad.agreement import Report, compare
from samegrad.agreement.report import framed
from samegrad.pool import CollectiveError, Pool, WorkerError, current_device, shipping

Answer = Callable[..., Any]
Tensors = dict[str, Any]
# Our tensors and the reference's; or else what is wrong in words, which is nothing for a right answer.
Outcome = tuple[Tensors, Tensors] | str
_MODULES = ("contrastive", "pipelines", "weights", "sequences", "optimizers", "clinic")


@dataclass(frozen=True)
class Exercise:
    grader: Callable[[Answer, torch.device], Outcome]
    ranks: int
    noun: str


_REGISTRY: dict[str, Exercise] = {}


def exercise(ranks: int, noun: str = "gradient") -> Callable[[Any], Any]:
    """Registers a grader for the learner's function of the same name. `noun` says what its tensors are."""

    def register(grader: Any) -> Any:
        _REGISTRY[grader.__name__] = Exercise(grader, ranks, noun)
        return grader

    return register


def exercises() -> dict[str, Exercise]:
    for module in _MODULES:
        importlib.import_module(f"samegrad.exercises.{module}")
    return _REGISTRY


@dataclass(frozen=True, repr=False)
class Verdict:
    solved: bool | None  # None: not tried
    diagnosis: str
    report: Report | None = None

    @property
    def _headline(self) -> str:
        return {True: "Solved", False: "Not yet", None: "Not tried yet"}[self.solved]

    def __repr__(self) -> str:
        return f"{self._headline}. {self.diagnosis}".strip()

    def _repr_html_(self) -> str:
        body = f'<div style="white-space:pre-wrap;font-family:monospace">{html.escape(self.diagnosis)}</div>'
        return framed(self.solved, self._headline, body)


def grade(pool: Pool, name: str, source: str) -> Verdict:
    """A wrong answer, even one that raises or would hang, gives a verdict and no exception."""
    if name not in exercises():
        raise ValueError(f"There is no exercise {name!r}. They are: {', '.join(exercises())}.")
    task = exercises()[name]
    if pool.world_size != task.ranks:
        raise ValueError(f"This exercise needs {task.ranks} workers. Run `%pool {task.ranks}` first.")
    try:
        outcomes = pool.run(_attempt, name, source)
    except (WorkerError, CollectiveError) as error:
        return Verdict(False, str(error))
    if None in outcomes:
        return Verdict(None, "Replace the `raise`, and run the cell again.")
    if words := [(rank, outcome) for rank, outcome in enumerate(outcomes) if isinstance(outcome, str) and outcome]:
        return Verdict(False, "On rank {}: {}".format(*words[0]))
    if isinstance(outcomes[0], str):
        return Verdict(True, "")
    report = compare([actual for actual, _ in outcomes], outcomes[0][1])
    if task.noun == "gradient":
        return Verdict(report.ok, str(report), report)
    return Verdict(report.ok, str(report).replace("gradient", task.noun).replace("parameter", "tensor"))


def _attempt(name: str, source: str) -> Outcome | None:
    """The cell sees `F`, the kernels and the workers' variables, but cannot rebind those for the lesson."""
    library = {each: value for each, value in vars(kernels).items() if each in kernels.__all__}
    scope, filename = {"F": torch.nn.functional, **library, **vars(sys.modules["__main__"])}, f"<cell {name}>"
    scope.pop(name, None)
    shipping.remember_source(filename, source.splitlines(keepends=True))
    exec(compile(source, filename, "exec"), scope)
    if not callable(scope.get(name)):
        return f"The cell must define a function called {name}."
    try:
        return exercises()[name].grader(scope[name], current_device())
    except NotImplementedError as error:
        if error.args:
            raise
        return None


def unfit(value: Any, shape: Any) -> str:
    """What is wrong with a result that should be a tensor of this shape."""
    if isinstance(value, torch.Tensor) and value.shape == tuple(shape):
        return ""
    found = f"one of shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"{value!r:.60}"
    return f"Expected a tensor of shape {list(shape)}, but got {found}."
