"""The one exception that users are meant to see, and the checks that raise it."""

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
