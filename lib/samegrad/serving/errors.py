"""What an engine's caller sees, in process and over HTTP alike."""

from typing import Any


class EngineError(RuntimeError):
    """The engine refused a request, or could not finish it. The message gives the cause."""


def require(field: str, value: Any, kind: type, least: int | None = None) -> None:
    if not isinstance(value, kind) or isinstance(value, bool) or (least is not None and value < least):  # type: ignore[operator]
        bound = "" if least is None else f" of at least {least}"
        raise EngineError(f"Malformed request: {field} must be of type {kind.__name__}{bound}, not {value!r:.80}.")
