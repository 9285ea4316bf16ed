"""A recipe's settings. Each number's range is declared once, in the type of its field."""

from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from cycleworld_core.errors import require


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    ends: Literal["[]", "(]", "[)"] = "[]"
    """A round bracket leaves that end out."""

    def holds(self, value: Any) -> bool:
        above = value > self.low if self.ends[0] == "(" else value >= self.low
        below = value < self.high if self.ends[1] == ")" else value <= self.high
        return bool(above and below)

    def __str__(self) -> str:
        words = {"[]": "from {:,} to {:,}", "(]": "above {:,}, up to {:,}", "[)": "from {:,} to below {:,}"}
        return words[self.ends].format(self.low, self.high)


Steps = Annotated[int, Range(0, 10**8)]
Count = Annotated[int, Range(1, 10**6)]
Rank = Annotated[int, Range(0, 4096)]
Share = Annotated[float, Range(0, 1)]
Decay = Annotated[float, Range(0, 1, "[)")]
Weight = Annotated[float, Range(0, 10**6)]
Positive = Annotated[float, Range(0, 10**6, "(]")]


class Settings:
    """The base of a dataclass whose ranges are checked whenever one is made."""

    def __post_init__(self) -> None:
        types = get_type_hints(type(self), include_extras=True)
        for field in fields(self):  # type: ignore[arg-type]
            _check(field.name, getattr(self, field.name), types[field.name])


def _check(name: str, value: Any, kind: Any) -> None:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        number, allowed = arguments
        family, noun = (Integral, "a whole number") if number is int else (Real, "a number")
        fits = isinstance(value, family) and not isinstance(value, bool) and allowed.holds(value)
        require(fits, f"{name} must be {noun} {allowed}, not {value!r:.40}.")
    elif origin is Literal:
        require(value in arguments, f"{name} must be one of {', '.join(map(str, arguments))}, not {value!r:.40}.")
    elif origin is tuple:
        require(isinstance(value, tuple | list), f"{name} must be a tuple, not {value!r:.40}.")
        require(... in arguments or len(value) == len(arguments), f"{name} must hold {len(arguments)} values.")
        for item in value:
            _check(name, item, arguments[0])
    elif type(None) in arguments and value is not None:
        _check(name, value, arguments[0])
