"""Tables of states. A header tells states from actions, times and episodes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.states import (
    ACTIONS,
    ENDS,
    EPISODES,
    TIMES,
    UNIT,
    Columns,
    Recording,
    Trajectory,
    cut,
    named,
)
from cycleworld_core.io.text import located, number, read_rows

CLOCK = rf"({TIMES}){UNIT}|unnamed: 0|"  # pandas writes its index under no name.
TRUTHS = {"true": "1", "false": "0"}


def read_table(path: Path, columns: Columns) -> Recording:
    table, has_header = _load(path)
    names = list(table.columns)
    if not has_header:
        require(not columns.actions, f"{path} has no header, so no column is named {''.join(columns.actions[:1])}.")
        return Recording([Trajectory(numbers(path, table, names).astype(float))])
    actions = list(columns.actions) or named(ACTIONS, [name for name in names if name not in columns.states])
    free = [name for name in names if name not in (*columns.states, *actions)]
    times, episodes, ends = (named(pattern, free) for pattern in (CLOCK, EPISODES, ENDS))
    states = list(columns.states) or [name for name in free if name not in times + episodes + ends]
    require(states, f"{path} has no column of states. Name them with --columns. It has: {', '.join(names)}.")

    if episodes:  # The rows of several episodes may be interleaved.
        episode = table.groupby(episodes, sort=False, dropna=False).ngroup().sort_values(kind="stable")
        table, last = table.loc[episode.index], np.diff(episode) != 0
    else:
        last = np.zeros(len(table) - 1, bool)
    if ends:
        last |= numbers(path, table, ends)[:-1].any(1)
    uneven = False
    for name in times:
        steps = np.diff(_times(path, table, name))
        require(
            (steps[~last] < 0).sum() <= (steps[~last] > 0).sum(),
            f"In {path}, the column {name!r} runs backwards. Sort the rows by time, or name it in --columns.",
        )
        last |= steps < 0
        uneven |= bool((~last).any() and steps[~last].max() > 1.5 * np.median(steps[~last]))
    moves = None
    if actions:  # An episode's last row needs no action, and often has none.
        given = numbers(path, table[:-1][~last], actions)
        moves = np.zeros((len(last), given.shape[1]), given.dtype)
        moves[~last] = given
    whole = Trajectory(numbers(path, table, states).astype(float), moves)
    unused = [name or "the index" for name in names if name not in states + actions]
    return Recording(cut(whole, last), Columns(tuple(states), tuple(actions)), unused, uneven)


def read_action_table(path: Path, columns: Sequence[str]) -> NDArray[Any]:
    """These columns, or those named like actions, or else all but the times."""
    table, has_header = _load(path)
    names = list(table.columns)
    others = [name for name in names if name not in named(f"{CLOCK}|{EPISODES}|{ENDS}", names)]
    chosen = (list(columns) or named(ACTIONS, names) or others) if has_header else names
    require(chosen, f"{path} has no column of actions. It has: {', '.join(names)}.")
    return numbers(path, table, chosen)


def _load(path: Path) -> tuple[pd.DataFrame, bool]:
    """The table, indexed by line, and whether it names its columns."""
    if path.suffix.lower() == ".parquet":
        table = read_parquet(path).reset_index(drop=True).rename(columns=str, index=lambda row: row + 1)
        require(len(table), f"{path} holds no rows.")
        return table, True
    rows = read_rows(path)
    first = rows[0][1] if rows else []
    counted = [str(n) for n in range(len(first))]
    # pandas numbers the columns of an array, and leaves the name of its index empty.
    numbered = first in (counted, ["", *counted[:-1]])
    has_header = numbered or not any(map(_is_number, first))
    require(len(rows) > has_header, f"{path} holds no rows of numbers.")
    for line, cells in rows:
        require(
            len(cells) == len(first),
            f"{path}, line {line}: There are {len(cells)} cells, where the first row has {len(first)}.",
        )
    names = [cell.lstrip("# ") for cell in first] if has_header else counted  # NumPy starts a header with #.
    require(
        len(set(names)) == len(names),
        f"{path} has two columns of one name. Its first row must be the header, with no title above.",
    )
    lines, cells_by_line = zip(*rows[has_header:], strict=True)
    return pd.DataFrame(list(cells_by_line), list(lines), names), has_header and first != counted


def read_parquet(path: Path, **options: Any) -> pd.DataFrame:
    try:
        return pd.read_parquet(path, **options)
    except (OSError, ValueError) as error:
        raise Refusal(f"{path} is missing, damaged, or not the Parquet table that was expected.") from error


def _is_number(cell: str) -> bool:
    try:
        number(cell, "A cell")
    except Refusal:
        return False
    return True


def numbers(path: Path, table: pd.DataFrame, names: Sequence[str]) -> NDArray[Any]:
    """[rows, numbers]. They are integers if every cell is written as one."""
    for name in names:
        require(name in table, f"{path} has no column {name!r}. It has: {', '.join(table.columns)}.")
    numbers = np.column_stack([_column(path, table[name]) for name in names])
    faults = table.index[~np.isfinite(numbers).all(1)]
    require(faults.empty, f"{path}, line {faults.min()}: A number is not finite.")
    return numbers


def _column(path: Path, column: pd.Series) -> NDArray[Any]:
    if pd.api.types.is_string_dtype(column) or isinstance(column.dtype, pd.CategoricalDtype):
        cells = column.astype(str).str.lower().replace(TRUTHS)
        if cells.str.fullmatch(r"[-+]?[0-9]{1,18}").all():
            return cells.to_numpy().astype(np.int64)
        if not any(map(_is_number, cells.head(100))):
            raise Refusal(f"In {path}, the column {column.name!r} holds no numbers. Remove it, or use --columns.")
        values = []
        for line, cell in cells.items():
            with located(path, line):
                values.append(number(str(cell), f"Each cell of the column {column.name!r}"))
        return np.array(values)
    try:
        array = np.stack(column.to_list())  # A Parquet cell may hold a vector.
        return array.astype(np.int64 if array.dtype.kind in "iub" else float)
    except (TypeError, ValueError) as error:
        raise Refusal(f"In {path}, the column {column.name!r} must hold numbers, as many in each row.") from error


def _times(path: Path, table: pd.DataFrame, name: str) -> NDArray[Any]:
    """Numbers or ISO dates. Times in any other form count as rising."""
    try:
        return numbers(path, table, [name])[:, 0]
    except Refusal:
        dates = pd.to_datetime(table[name], format="ISO8601", errors="coerce", utc=True)
        return np.arange(len(table)) if dates.isna().any() else (dates - dates.iloc[0]).dt.total_seconds().to_numpy()
