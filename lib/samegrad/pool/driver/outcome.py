"""Words the end of a failed cell, and picks the exception that carries it."""

import re
import sys
from types import ModuleType

from samegrad._runtime.banner import ipython_shell
from samegrad._runtime.errors import CollectiveError, Interrupted, PoolError, WorkerError
from samegrad.guard.explain import name_ranks
from samegrad.pool.messages import Done, Fault, Lost

RESTARTED = "The pool has restarted, and the workers' variables are gone."
_KEPT = "The pool is ready, and the workers' variables are kept."


def describe(fault: Fault, errors: list[tuple[int, str]]) -> str:
    """Tracebacks first, with ranks that failed alike named together."""
    ranks_by_traceback: dict[str, list[int]] = {}
    for rank, traceback in errors:
        ranks_by_traceback.setdefault(traceback, []).append(rank)
    parts = []
    for traceback, ranks in ranks_by_traceback.items():
        headline = _exception_line(traceback)
        parts += [f"{name_ranks(ranks)} raised {headline}", traceback, _advice_on_missing_name(headline)]
    if fault.get("type") == "interrupt":
        parts.append("The cell was interrupted.")
    return _paragraphs(*parts, fault.get("text", ""))


def failure(ending: Done | Lost, interrupted: bool) -> BaseException | None:
    """The exception for the hub's last word on a cell, or None if all went well."""
    fault, errors, restarted = ending["fault"], ending["errors"], ending["kind"] == "lost"
    if not (fault or errors or restarted or interrupted):
        return None
    if ending["kind"] == "done":
        text = _paragraphs(describe(fault, errors), _KEPT)
    elif ending["ranks"] and not interrupted:
        # A worker's death breaks its peers' collectives, and their errors may well arrive before the news of it.
        return PoolError(_paragraphs(ending["reason"], describe(fault, errors), RESTARTED), ending["ranks"], True)
    else:
        text = _paragraphs(describe(fault, errors), ending["reason"], RESTARTED)
    if interrupted:
        return Interrupted(text)
    if errors:
        return WorkerError(text, [rank for rank, _ in errors], restarted)
    if fault.get("type") == "collective":
        return CollectiveError(text, fault["ranks"], restarted)
    return PoolError(text, restarted=restarted)


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def _exception_line(traceback: str) -> str:
    """The exception's own line: the first one after the last frame that is not indented."""
    lines = traceback.splitlines()
    last_frame = max((index for index, line in enumerate(lines) if line.startswith('  File "')), default=0)
    return next((line for line in lines[last_frame:] if line and not line.startswith(" ")), lines[-1])


def _advice_on_missing_name(headline: str) -> str:
    """For a NameError about something that the notebook or the script has, say how to get it to the workers."""
    shell = ipython_shell()
    variables = shell.user_ns if shell is not None else vars(sys.modules["__main__"])
    match = re.match(r"NameError: name '(\w+)' is not defined", headline)
    if match is None or match[1] not in variables:
        return ""
    name = match[1]
    home, push = ("notebook", f"%push {name}") if shell is not None else ("script", f"pool.push({name}={name})")
    advice = f"The {home} has `{name}`, but the workers have variables of their own. Send it with `{push}`"
    return f"{advice}, or import it on the workers too." if isinstance(variables[name], ModuleType) else f"{advice}."
