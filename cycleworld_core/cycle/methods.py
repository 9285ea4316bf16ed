"""Telling guidance methods apart, for runs and reports."""

import hashlib
import inspect
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cycleworld_core.cycle.guidance import Guidance, Guide, Step
from cycleworld_core.errors import require

DEPTH = 6  # of the settings and helpers that a fingerprint follows


@dataclass(frozen=True)
class Method:
    """Your own guidance, under the name that runs and reports give it."""

    name: str
    function: Guide

    def __post_init__(self) -> None:
        require(
            isinstance(self.name, str) and self.name.strip() and callable(self.function),
            'A method is a name and a function, as in Method("best of two", best_of_two).',
        )

    def __call__(self, z: Tensor, step: Step) -> Tensor:
        return self.function(z, step)


def method_name(guide: Guide) -> str:
    if isinstance(guide, Method):
        return guide.name
    if isinstance(guide, partial):
        return method_name(guide.func)
    return getattr(guide, "__name__", type(guide).__name__)


def describe_guidance(guide: Guide | None) -> dict[str, Any] | None:
    """As JSON: CGI's settings, or another method's name with a fingerprint of its code and settings."""
    if guide is None:
        return None
    if type(guide) is Guidance:
        return asdict(guide)
    fingerprint = hashlib.sha256(repr(_contents(guide, DEPTH, inspect.getmodule(guide))).encode())
    return {"custom": method_name(guide), "fingerprint": fingerprint.hexdigest()[:12]}


def _names(code: CodeType) -> set[str]:
    """Those that a function looks up, in its comprehensions and inner functions too."""
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _contents(x: Any, depth: int, home: object) -> object:
    """What a value holds, without addresses. Globals are followed only in the method's own module."""

    def inner(value: object) -> object:
        return _contents(value, depth - 1, home)

    if isinstance(x, int | float | str | bytes | None):
        return x
    if isinstance(x, Tensor):
        x = x.detach().to("cpu", torch.float64).numpy()
    if isinstance(x, np.ndarray | np.generic):
        return x.shape, hashlib.sha256(x.tobytes()).hexdigest()
    if depth == 0 or inspect.ismodule(x) or inspect.isclass(x) or inspect.isbuiltin(x):
        return getattr(x, "__name__", type(x).__name__)
    if isinstance(x, torch.nn.Module):
        return [_contents(weight, 1, home) for weight in x.state_dict().values()]
    if isinstance(x, Method):
        return _contents(x.function, depth, inspect.getmodule(x.function))
    if isinstance(x, partial):
        return _contents(x.func, depth, inspect.getmodule(x.func)), inner(x.args), inner(x.keywords)
    if isinstance(x, CodeType):
        return x.co_code, x.co_names, inner(x.co_consts)
    if inspect.ismethod(x):
        return inner(x.__func__), inner(x.__self__)
    if inspect.isfunction(x):
        names = sorted(_names(x.__code__) & x.__globals__.keys()) if inspect.getmodule(x) is home else []
        outside = {name: x.__globals__[name] for name in names} | dict(inspect.getclosurevars(x).nonlocals)
        return [inner(part) for part in (x.__code__, x.__defaults__, x.__kwdefaults__, outside)]
    if isinstance(x, Mapping):
        return [(inner(key), inner(value)) for key, value in x.items()]
    if isinstance(x, list | tuple):
        return [inner(value) for value in x]
    return type(x).__name__, inner(getattr(x, "__dict__", None)), inner(vars(type(x)).get("__call__"))
