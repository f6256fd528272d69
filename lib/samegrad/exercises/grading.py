"""How a grader is written, and how a learner's cell is run and judged.

A grader has two parts. One calls the answer on every rank, and reports what it saw as plain data. The other computes
the reference and compares. `samegrad grade` runs the first in the learner's sandbox (`attempt`) and the second in the
teacher's process (`judge_attempt`), so an answer that changes torch or the graders changes only its own results.

    @exercise(ranks=(4, 2), cases=[3, 5])
    def total(answer, device, rank, length):
        values = random_tensor(0, pool_size(), length, device=device)  # both parts make the inputs
        found = yield lambda: answer(values[rank])  # only this runs beside the answer, and it may make collectives
        return difference("The total", found, values.sum(dim=0))  # this has no process group, and trusts nothing
"""

import contextvars
import dataclasses
import functools
import html
import importlib
import pkgutil
import re
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samegrad import kernels
from samegrad.agreement import Report, compare
from samegrad.agreement.report import framed
from samegrad.exercises.plain import decode, encode, plain
from samegrad.guard.trace import Event
from samegrad.pool import CollectiveError, Pool, WorkerError, current_device, shipping

Answer = Callable[..., Any]
Tensors = Mapping[str, torch.Tensor | None]

FLOAT32_ERROR = 1e-6  # a relative error below this, in float64, comes from rounding to float32
FLOAT32_HINT = (
    "The error is as small as float32's rounding, so a float32 value has probably got in. "
    "A ratio of two integer tensors is float32: convert one of them with .double() first."
)
_GRADER_FRAME = re.compile(r'^  File "[^"]*samegrad/exercises/\w+\.py".*\n(?:    .*\n)*', re.MULTILINE)


class Comparison(NamedTuple):
    """What the learner's function led to on one rank, and what one process gets on the same device."""

    actual: Tensors
    reference: Tensors
    label: str = ""  # added to the tensors' names, to tell the cases apart


# A case ends with tensors to compare, or with words that say what is wrong. The empty string means that nothing is.
Outcome = Comparison | str
# A grader's run for one case. It yields a function that calls the answer, and is sent that function's result.
Trial = Generator[Callable[[], Any], Any, Any]
Grader = Callable[..., Any]
# Given every collective that the ranks made during an attempt, says what is wrong with them, or gives the empty string.
TrafficCheck = Callable[[list[Event]], str]
# Given what the grader returned on each rank, and every collective of the attempt, gives the verdict.
Judge = Callable[[list[Any], list[Event]], "Verdict"]


class UnusableAnswer(Exception):
    """The grader cannot go on with what the learner's function returned. Raising it stops the other ranks too."""


@dataclass(frozen=True)
class Exercise:
    grader: Grader
    sizes: tuple[int, ...]  # of the pools that it can be tried on
    cases: list[Any] | None
    noun: str
    tolerance: float | None
    traffic: TrafficCheck | None
    judge: Judge | None
    builds_on: tuple[str, ...]

    @property
    def ranks(self) -> int:
        """The usual size, on which `samegrad grade` tries every answer."""
        return self.sizes[0]


class Cell(NamedTuple):
    source: str
    definitions: dict[str, Any]  # the notebook's functions and classes that the source may call


_REGISTRY: dict[str, Exercise] = {}
_pool_size: contextvars.ContextVar[int] = contextvars.ContextVar("pool_size")
_latest_solved: dict[str, Cell] = {}  # kept in the notebook's process, so that it outlives a restart of the workers


def exercise(
    ranks: int | Sequence[int],
    cases: Iterable[Any] | None = None,
    noun: str = "gradient",
    tolerance: float | None = None,
    traffic: TrafficCheck | None = None,
    judge: Judge | None = None,
    builds_on: Sequence[str] = (),
) -> Callable[[Grader], Grader]:
    """Register a grader for the learner's function of the same name.

    Args:
        ranks: The size of the pool that the grader needs, or several with the usual one first. See `pool_size`.
        cases: The grader is a `Trial` of `(answer, device, rank, case)` for each of these, and returns an `Outcome`.
            Without them, it is a function of `(answer, device)` that only reports plain data to its `judge`.
        noun: What the verdict calls the compared tensors.
        tolerance: The relative error allowed. By default, `compare` chooses it from the tensors' dtype.
        traffic: Judges the recorded calls and their bytes, the grader's own included, once the result is right.
        judge: Gives the verdict from all ranks' results, on the CPU and without a process group. It takes the place
            of the three arguments above. With `cases`, a rank's result is a list of what its trials returned.
        builds_on: Earlier exercises whose functions the cell may call. It gets the learner's latest solved answers.
    """
    if cases is None and judge is None:
        raise TypeError("An exercise needs `cases` or a `judge`, so that its verdict is not reached beside the answer.")
    listed = None if cases is None else list(cases)
    sizes = (ranks,) if isinstance(ranks, int) else tuple(ranks)

    def register(grader: Grader) -> Grader:
        _REGISTRY[grader.__name__] = Exercise(grader, sizes, listed, noun, tolerance, traffic, judge, tuple(builds_on))
        return grader

    return register


def exercises() -> dict[str, Exercise]:
    """Every exercise, by name."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)], "samegrad.exercises."):
        importlib.import_module(module.name)
    return _REGISTRY


def pool_size() -> int:
    """The number of ranks that the answer is tried on. Unlike torch's, this works where there is no process group."""
    return _pool_size.get()


def own_rows(rows: torch.Tensor) -> torch.Tensor:
    """This rank's equal share of a batch."""
    return rows.chunk(dist.get_world_size())[dist.get_rank()]


def require_shape(value: Any, shape: Sequence[int]) -> torch.Tensor:
    """Return `value` if it is a tensor of this shape, and raise UnusableAnswer otherwise."""
    if isinstance(value, torch.Tensor) and value.shape == tuple(shape):
        return value
    found = f"one of shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"{value!r:.60}"
    raise UnusableAnswer(f"Expected a tensor of shape {list(shape)}, but got {found}.")


def require_loss(value: Any) -> torch.Tensor:
    """Return `value` if it is a scalar that can be backpropagated, and raise UnusableAnswer otherwise."""
    if not require_shape(value, ()).requires_grad:
        raise UnusableAnswer("The loss that you returned has no graph, so it cannot be backpropagated.")
    return value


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
        """Sentences wrap in a narrow window, and the rows of a table do not."""
        lines = "".join(
            f'<div style="white-space:{"pre" if "  " in line.strip() else "pre-wrap"}">{html.escape(line) or " "}</div>'
            for line in self.diagnosis.splitlines()
        )
        body = f'<div style="font-family:monospace;overflow-x:auto">{lines}</div>'
        return framed(self.solved, self._headline, body)


def grade(pool: Pool, name: str, source: str, definitions: Mapping[str, Any] | None = None) -> Verdict:
    """Try the function `name` that `source` defines. Even an answer that raises or would hang gets a verdict.

    This is for the learner's own notebook, so the references are computed on the workers, which have the device.
    `definitions` are the notebook's functions and classes that the source may call. Raises ValueError if there is no
    such exercise, or if it needs a pool of another size.
    """
    cell = Cell(source, dict(definitions or {}))
    outcomes, events = _run(pool, _observe_and_check, name, cell, _latest_solved)
    verdict = Verdict(False, outcomes) if isinstance(outcomes, str) else _verdict(exercises()[name], outcomes, events)
    if verdict.solved:
        _latest_solved[name] = cell
    return verdict


def attempt(pool: Pool, name: str, cell: Cell, solved: Mapping[str, Cell]) -> bytes:
    """Run the cell as `grade` does, but judge nothing. The result is for `judge_attempt`, in another process."""
    results, events = _run(pool, _observe, name, cell, solved)
    return encode([results, plain([dataclasses.asdict(event) for event in events])])


def judge_attempt(name: str, data: bytes) -> Verdict:
    """The verdict on what `attempt` gave on the CPU. The learner's code may have made up any part of it."""
    task = exercises()[name]
    _pool_size.set(task.ranks)
    try:
        results, records = decode(data)
        if isinstance(results, str):
            return Verdict(False, results)
        events = [Event(**each | {"group": tuple(each["group"]), "shape": tuple(each["shape"])}) for each in records]
        by_rank = zip(range(task.ranks), results, strict=True)
        return _verdict(task, [_check(task, own, torch.device("cpu"), rank) for rank, own in by_rank], events)
    except Exception as error:
        return Verdict(False, f"What came back from the answer cannot be judged: {type(error).__name__}: {error}")


def _run(
    pool: Pool, job: Callable[..., Any], name: str, cell: Cell, solved: Mapping[str, Cell]
) -> tuple[list[Any] | str, list[Event]]:
    """Each rank's result, or the reason why there is none, and the collectives if the exercise judges them."""
    if name not in exercises():
        raise ValueError(f"There is no exercise {name!r}. They are: {', '.join(exercises())}.")
    task = exercises()[name]
    if pool.world_size not in task.sizes:
        sizes = " or ".join(map(str, task.sizes))
        raise ValueError(f"This exercise needs {sizes} workers. Run `%pool {task.ranks}` first.")
    _pool_size.set(pool.world_size)
    guard_was_on, pool.guard = pool.guard, True  # without the guard, a wrong answer could hang
    try:
        results = pool.run(job, name, cell, {each: solved.get(each) for each in task.builds_on})
        return results, pool.trace().events if task.traffic or task.judge else []
    except WorkerError as error:
        return _explain_error(error, name), []
    except CollectiveError as error:
        return _explain_skipped_collective(pool, error, name) or str(error), []
    finally:
        pool.guard = guard_was_on


def _run_cell(name: str, cell: Cell, earlier_answers: Mapping[str, Answer]) -> dict[str, Any]:
    """Run an exercise's cell on this rank, and give its variables.

    The cell sees `F`, the kernels and the workers' variables. It runs in a copy of them, so it cannot rebind a name
    that the rest of the lesson needs.
    """
    # Some kernels take seconds to import, so those are loaded only for a cell that names them.
    library = {each: getattr(kernels, each) for each in kernels.__all__ if each in cell.source}
    scope = {"F": torch.nn.functional, **library, **earlier_answers, **cell.definitions}
    scope.update(vars(sys.modules["__main__"]))
    scope.pop(name, None)
    filename = f"<cell {name}>"
    shipping.remember_source(filename, cell.source.splitlines(keepends=True))
    exec(compile(cell.source, filename, "exec"), scope)
    return scope


def _earlier_answer(name: str, cell: Cell | None) -> Answer:
    """The function of a solved exercise. Its cell runs at the first call, so an answer that does without it is safe."""

    @functools.cache
    def load() -> Answer:
        if cell is None:
            raise UnusableAnswer(
                f"This cell calls {name}, which has not been solved since the notebook's kernel started. "
                "Solve that exercise and run its cell, or define the function in this cell."
            )
        return _run_cell(name, cell, {})[name]

    return lambda *args, **kwargs: load()(*args, **kwargs)


def _observe(name: str, cell: Cell, earlier: Mapping[str, Cell | None]) -> list[Any] | str | None:
    """Run on every rank. Gives plain data for each case, or a complaint, or None if the answer is still the starter."""
    _pool_size.set(dist.get_world_size())
    scope = _run_cell(name, cell, {each: _earlier_answer(each, solved) for each, solved in earlier.items()})
    if not callable(answer := scope.get(name)):
        return f"The cell must define a function called {name}."
    task, device = exercises()[name], current_device()
    try:
        if task.cases is None:
            return [plain(task.grader(answer, device))]
        return [plain(next(task.grader(answer, device, dist.get_rank(), case))()) for case in task.cases]
    except NotImplementedError as error:
        if error.args:  # torch's own, for an operation that it lacks
            raise
        return None


def _check(task: Exercise, results: Any, device: torch.device, rank: int) -> list[Any] | str | None:
    """Run the rest of each of one rank's trials, on fresh inputs, with what `_observe` gave."""
    if results is None or isinstance(results, str):
        return results or None
    if task.cases is None:
        return [results[0]]
    outcomes: list[Any] = []
    for case, found in zip(task.cases, results, strict=True):
        trial = task.grader(None, device, rank, case)
        next(trial)
        try:
            trial.send(found)
        except UnusableAnswer as error:
            return next((each for each in outcomes if isinstance(each, str) and each), str(error))
        except StopIteration as end:
            outcomes.append(end.value)
    return outcomes


def _observe_and_check(name: str, cell: Cell, earlier: Mapping[str, Cell | None]) -> list[Any] | str | None:
    return _check(exercises()[name], _observe(name, cell, earlier), current_device(), dist.get_rank())


def _verdict(task: Exercise, by_rank: list[Any], events: list[Event]) -> Verdict:
    if None in by_rank:
        return Verdict(None, "Replace the `raise`, and run the cell again.")
    for rank, outcomes in enumerate(by_rank):
        for outcome in [outcomes] if isinstance(outcomes, str) else outcomes:
            if isinstance(outcome, str) and outcome:
                return Verdict(False, f"On rank {rank}: {outcome}")
    if task.judge is not None:
        try:
            return task.judge([outcomes[0] for outcomes in by_rank] if task.cases is None else by_rank, events)
        except UnusableAnswer as error:
            return Verdict(False, str(error))
    verdict = Verdict(True, "")
    if isinstance(by_rank[0][0], Comparison):
        verdict = verdict_of(compare_cases(by_rank, task.tolerance), task.noun)
    if verdict.solved and task.traffic and (complaint := task.traffic(events)):
        return Verdict(False, complaint)
    return verdict


def compare_cases(by_rank: Sequence[Sequence[Comparison]], tolerance: float | None = None) -> Report:
    """One report for all cases and ranks. A result in 16 bits does not get the wide tolerance of its dtype."""

    def labelled(tensors: Tensors, label: str) -> dict[str, torch.Tensor | None]:
        return {
            f"{name} ({label})" if label else name: each if each is None or each.itemsize >= 4 else each.float()
            for name, each in tensors.items()
        }

    actual: list[dict[str, torch.Tensor | None]] = [{} for _ in by_rank]
    reference: dict[str, torch.Tensor | None] = {}
    for ranks in zip(*by_rank, strict=True):
        reference |= labelled(ranks[0].reference, ranks[0].label)
        for own, case in zip(actual, ranks):
            own |= labelled(case.actual, case.label)
    return compare(actual, reference, tolerance=tolerance)


def verdict_of(report: Report, noun: str = "gradient") -> Verdict:
    """The report as a verdict, except where it would call the rounding of one float32 value a wrong direction."""
    is_measured = all(finding.kind != "setup" for finding in report.findings)
    if not report.ok and is_measured and report.max_error < FLOAT32_ERROR:
        return Verdict(False, f"The {noun} is off by {report.max_error:.0e}. {FLOAT32_HINT}")
    if noun == "gradient":
        return Verdict(report.ok, str(report), report)
    return Verdict(report.ok, str(report).replace("gradient", noun).replace("parameter", "tensor"))


def _explain_error(error: WorkerError, name: str) -> str:
    """The traceback without the grader's frames, which the learner can neither see nor change."""
    if unusable := re.search(rf"^\S*{UnusableAnswer.__name__}: (.*)", str(error), re.MULTILINE):
        return f"On rank {error.ranks[0]}: {unusable[1]}"
    text = _GRADER_FRAME.sub("", str(error))
    if f"<cell {name}>" in text:
        return text
    return f"{name} returned, but the rest of the step then failed.\n{text}"


def _explain_skipped_collective(pool: Pool, error: CollectiveError, name: str) -> str:
    """A rank that skips a collective runs on into one of the grader's, and the guard's table would blame that one.

    Gives the empty string if that is not what happened.
    """
    if error.restarted:
        return ""
    unmatched = {event.rank: event for event in reversed(pool.trace().events) if event.started is None}
    in_answer = {rank: event for rank, event in unmatched.items() if event.where.startswith(f"cell {name}")}
    in_grader = sorted(unmatched.keys() - in_answer.keys())
    if not in_answer or not in_grader:
        return ""
    waiting = in_answer[min(in_answer)]
    return (
        f"Rank {waiting.rank} waits in {waiting.op} ({waiting.where}), which has no matching call: rank {in_grader[0]} "
        f"has returned from {name} without making it. Every rank must make the same collectives, in the same order."
    )
