"""A script's text, which a lesson shows, changes and runs."""

import ast
import contextlib
import difflib
import html
import io
import linecache
import shlex
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

SHIPPED = Path(__file__).with_name("scripts")
_TINTS = {"-": "rgba(213,94,0,0.2)", "+": "rgba(0,158,115,0.2)"}  # these suit a light theme and a dark one
Edit = tuple[str, str]  # a piece of text, and what takes its place


@dataclass(frozen=True, repr=False)
class Script:
    """The text of a file, which a notebook shows highlighted. Its methods give new ones."""

    text: str
    language: str = "python"

    def edit(self, old: str, new: str) -> "Script":
        """With `new` in the place of `old`. Raises a ValueError unless `old` occurs exactly once."""
        if (count := self.text.count(old)) != 1:
            raise ValueError(f"The script has this text {count} times, and must have it once:\n{old}")
        return Script(self.text.replace(old, new), self.language)

    def insert(self, code: str, *, before: str) -> "Script":
        """With `code` above the one line that contains `before`, and indented like it."""
        self.edit(before, "")
        lines = self.text.splitlines(keepends=True)
        place = self.text[: self.text.index(before)].count("\n")
        indent = lines[place].removesuffix(lines[place].lstrip())
        lines[place:place] = [f"{indent}{line}\n" for line in code.strip("\n").splitlines()]
        return Script("".join(lines), self.language)

    def show(self, *names: str) -> "Script":
        """Only these functions and classes."""
        lines, parts = self.text.splitlines(), {}
        for node in ast.parse(self.text).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                first = min(each.lineno for each in [node, *node.decorator_list])
                parts[node.name] = "\n".join(lines[first - 1 : node.end_lineno])
        if unknown := [name for name in names if name not in parts]:
            raise ValueError(f"The script has no {unknown[0]}. It has {', '.join(parts)}.")
        return Script("\n\n\n".join(parts[name] for name in names) + "\n")

    def changes_since(self, earlier: "Script") -> "Script":
        """A diff, in which - marks a line that has gone and + a new one."""
        diff = difflib.unified_diff(earlier.text.splitlines(), self.text.splitlines(), n=1, lineterm="")
        lines = list(diff)[3:]  # without the headers
        return Script("".join("...\n" if line.startswith("@@") else f"{line}\n" for line in lines), "diff")

    def run_here(self, arguments: str = "") -> None:
        """Run it in this process, as `job.py` and without its printing. Give this method to `Pool.run`."""
        linecache.cache["job.py"] = (len(self.text), None, self.text.splitlines(keepends=True), "job.py")
        before, sys.argv = sys.argv, ["job.py", *shlex.split(arguments)]
        try:
            with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch 2.10's dcp.save, about itself
                exec(compile(self.text, "job.py", "exec"), {"__name__": "__main__"})
        finally:
            sys.argv = before

    def __repr__(self) -> str:
        return self.text

    def _repr_markdown_(self) -> str | None:
        """In a smaller font, in which a whole line fits across a notebook."""
        fenced = f"````{self.language}\n{self.text.rstrip()}\n````"
        return None if self.language == "diff" else f'<div style="font-size:12px">\n\n{fenced}\n\n</div>'

    def _repr_html_(self) -> str | None:
        """For a diff, which JupyterLab's Markdown leaves without colour."""
        lines = (
            f'<span style="background-color:{_TINTS[line[0]]}">{html.escape(line)}</span>'
            if line[:1] in _TINTS
            else html.escape(line)
            for line in self.text.splitlines()
        )
        return '<pre style="font-size:12px">' + "\n".join(lines) + "</pre>" if self.language == "diff" else None


def shipped(name: str, edits: Iterable[Edit] = ()) -> Script:
    script = Script((SHIPPED / name).read_text(encoding="utf-8"), "python" if name.endswith(".py") else "bash")
    for old, new in edits:
        script = script.edit(old, new)
    return script
