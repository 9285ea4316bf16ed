"""The one exception that users are meant to see, and the checks that raise it."""

import errno
import logging
import math
import re
import reprlib
from collections.abc import Iterator
from functools import cache
from numbers import Integral, Real
from typing import Any, TypeVar

T = TypeVar("T")

# torch and safetensors report both failures only in the text of a general exception.
_FULL_DISK = re.compile(r"No space left|quota exceeded|File too large|PytorchStreamWriter failed|unexpected pos \d+ vs")
_NO_MEMORY = re.compile(r"out of memory|allocate memory|not enough memory|bad_alloc", re.IGNORECASE)


class Refusal(ValueError):
    """Something that cannot be done as asked. The message names the cause and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(message)


def require_number(name: str, value: Any, low: float, high: float, whole: bool = False) -> None:
    kind, noun = (Integral, "a whole number") if whole else (Real, "a number")
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if is_number and low <= value <= high and abs(value) != math.inf:
        return
    wanted = f"{noun} from {low:,} to {high:,}"
    require(value is not None, f"{name} is empty. It must be {wanted}.")
    raise Refusal(f"{name} must be {wanted}, not {reprlib.repr(value)}.")


def parsed(kind: type[T], data: object, where: object) -> T:
    """Build a dataclass from JSON data, or say which field is wrong."""
    from pydantic import ValidationError

    try:
        return _validator(kind).validate_python(data)  # type: ignore[arg-type]
    except ValidationError as error:
        fault = error.errors()[0]
        field, problem = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        raise Refusal(f"{where}: {field}: {problem}" if field else f"{where}: {problem}") from error


@cache
def _validator(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def explain(error: Exception) -> str:
    """Any failure as a line for the user. One that we did not foresee is also logged in full."""
    for cause in _causes(error):  # Either can hide behind another error, such as that a file cannot be read.
        if _is_out_of_memory(cause):
            return (
                "Out of memory. Close other programs, or ask for less: a smaller size, batch or network, "
                "a shorter context, or guidance on the clean estimate."
            )
        if _is_full_disk(cause):
            return "The disk is full. What was made so far is kept; free some space to go on."
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, PermissionError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}. Check its permissions, or choose another place."
    logging.getLogger(__name__).error("Unexpected failure", exc_info=error)
    return f"Unexpected {type(error).__name__}: {str(error)[:200]}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _says(error, _NO_MEMORY)


def _is_full_disk(error: BaseException) -> bool:
    return getattr(error, "errno", None) == errno.ENOSPC or _says(error, _FULL_DISK)


def _says(error: BaseException, words: re.Pattern[str]) -> bool:
    """A refusal may quote anything that the user typed, so its words count for nothing."""
    return not isinstance(error, Refusal) and bool(words.search(str(error)))
