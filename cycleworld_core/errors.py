"""The one exception that users are meant to see, and the checks that raise it."""

import errno
import logging
from numbers import Integral, Real
from typing import TypeVar

T = TypeVar("T")


class Refusal(ValueError):
    """Something that cannot be done as asked. The message names the cause and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(message)


def require_number(name: str, value: object, low: float, high: float, whole: bool = False) -> None:
    kind, noun = (Integral, "a whole number") if whole else (Real, "a number")
    fits = isinstance(value, kind) and not isinstance(value, bool) and low <= float(value) <= high
    require(fits, f"{name} must be {noun} from {low:,} to {high:,}, not {value!r}.")


def parsed(kind: type[T], data: object, where: object) -> T:
    """Build a dataclass from JSON data, or say which field is wrong."""
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise Refusal(f"{where}: {field}{': ' * bool(field)}{fault['msg'].removeprefix('Value error, ')}") from error


def explain(error: Exception) -> str:
    """Any failure as a line for the user. One that we did not foresee is also logged in full."""
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return "Out of memory. Choose a smaller size, a shorter context, or guidance on the clean estimate."
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return "The disk is full. What was made so far is kept; free some space to go on."
    logging.getLogger(__name__).error("Unexpected failure", exc_info=error)
    return f"Unexpected {type(error).__name__}: {str(error)[:200]}"
