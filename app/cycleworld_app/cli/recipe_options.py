"""Every field of a recipe as an option: `--generator.optimiser.lr 0.001`, `--compute.no-compile`."""

import argparse
import ast
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import InitVar, fields, is_dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from cycleworld_core.errors import Refusal

METAVARS = {int: "N", float: "X", Path: "PATH", str: "TEXT", NoneType: "None"}


def size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*(\d{1,6})\s*[xX×]\s*(\d{1,6})\s*", text)):
        raise argparse.ArgumentTypeError(f"write a size as WIDTHxHEIGHT, such as 832x480, not {text!r}")
    return int(match[1]), int(match[2])


def add_fields(parser: argparse.ArgumentParser, settings: Any, prefix: str = "", about: str = "") -> None:
    """An option that is given arrives under its field's path, such as `generator.optimiser.lr`."""
    group = parser.add_argument_group(_flag(prefix).strip("-.") or "recipe", about or None)
    kind: Any = type(settings)
    types, notes = get_type_hints(kind, include_extras=True), _docstrings(kind)
    for field in fields(settings):
        path, value, note = prefix + field.name, getattr(settings, field.name), notes.get(field.name, "")
        if inner := _inner(value, types[field.name]):
            add_fields(parser, inner, f"{path}.", note)
            continue
        shown = " ".join(map(str, value)) if isinstance(value, tuple) else value
        default = "" if shown in (None, "") else f"(default: {shown})"
        shared: dict[str, Any] = {"dest": path, "default": argparse.SUPPRESS}
        summary = f"{note} {default}".strip().replace("%", "%%")
        if types[field.name] is bool:
            group.add_argument(_flag(path), action="store_true", help=summary, **shared)
            group.add_argument(_flag(f"{prefix}no_{field.name}"), action="store_false", **shared)
        elif field.name == "size":
            group.add_argument(_flag(path), type=size, metavar="WxH", help=summary, **shared)
        else:
            group.add_argument(_flag(path), help=summary, **_values(types[field.name]), **shared)
    for name, kind in types.items():
        if isinstance(kind, InitVar):  # A field's other name.
            hidden: dict[str, Any] = {"dest": prefix + name, "default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            group.add_argument(_flag(prefix + name), **_values(kind.type), **hidden)


def with_options(settings: Any, given: Mapping[str, Any], prefix: str = "") -> Any:
    """The settings with each value of `given` at its path."""
    changes = {}
    for name, kind in get_type_hints(type(settings)).items():
        path = prefix + name
        if path in given:
            changes[name] = tuple(given[path]) if isinstance(given[path], list) else given[path]
        elif any(key.startswith(f"{path}.") for key in given):
            changes[name] = with_options(_inner(getattr(settings, name), kind), given, f"{path}.")
    try:
        return replace(settings, **changes)
    except Refusal as error:
        raise Refusal(f"{prefix}{error}") from error


def _inner(value: Any, kind: Any) -> Any:
    """The settings inside a field, if it has any. One that is None starts from its type's defaults."""
    if value is None:
        return next((each() for each in _members(kind) if isinstance(each, type) and is_dataclass(each)), None)
    return value if is_dataclass(value) else None


def _flag(path: str) -> str:
    return "--" + path.replace("_", "-")


def _values(kind: Any) -> dict[str, Any]:
    """How many words an option of this type takes, and how each is read."""
    if sequence := next((each for each in _members(kind) if get_origin(each) is tuple), None):
        items = get_args(sequence)
        return {**_values(items[0]), "nargs": "*" if ... in items else len(items)}
    members = _members(kind)
    metavar = "|".join(METAVARS.get(each, "VALUE") if isinstance(each, type) else str(each) for each in members)
    metavar = metavar.removesuffix("|None")
    return {"type": _reader(members, metavar), "metavar": metavar}


def _members(kind: Any) -> list[Any]:
    """The types and literal values that a type allows."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _members(arguments[0])
    if origin in (Union, UnionType):
        return [member for each in arguments for member in _members(each)]
    return list(arguments) if origin is Literal else [kind]


def _reader(members: list[Any], metavar: str) -> Callable[[str], Any]:
    words = {str(each): each for each in members if not isinstance(each, type)}
    if NoneType in members:
        words["None"] = None
    if bool in members:
        words |= {"True": True, "False": False}

    def read(text: str) -> Any:
        if text in words:
            return words[text]
        for kind in (int, float, Path, str):
            try:
                if kind in members:
                    return kind(text)
            except ValueError:
                continue
        wanted = {"N": "a whole number", "X": "a number"}.get(metavar, f"one of {metavar}")
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not {wanted}")

    return read


@cache
def _docstrings(kind: type) -> dict[str, str]:
    """The string that follows each field of a dataclass, or of its bases."""
    notes = {}
    for each in filter(is_dataclass, reversed(kind.__mro__)):
        definition: Any = ast.parse(inspect.getsource(each)).body[0]
        for field, after in pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                notes[ast.unparse(field.target)] = ast.literal_eval(after.value)
    return notes
