"""Text files and tables, as people save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cycleworld_core.errors import Refusal, require

MAX_BYTES = 200 * 2**20
NOT_TEXT = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xls"], "an Excel workbook. Save it as CSV UTF-8."),
    **dict.fromkeys([".ods", ".numbers"], "a spreadsheet. Export it as CSV."),
    **dict.fromkeys([".docx", ".doc", ".odt", ".pages"], "a word processor's document. Save it as plain text."),
    ".rtf": "rich text (RTF). Save it as plain text.",
    ".pdf": "a PDF. Copy its text into a plain text file.",
}
DECIMAL = re.compile(r"-?\d+([,.])\d+")
GROUPED = re.compile(r"-?[1-9]\d{0,2}([,.])\d{3}")


def read_text(path: Path) -> str:
    if kind := NOT_TEXT.get(path.suffix.lower()):
        raise Refusal(f"{path} is {kind}")
    require(not path.is_dir(), f"{path} is a folder. Name a text file, such as a .txt or a .csv.")
    try:
        require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than {MAX_BYTES // 2**20} MB. Split it.")
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        text = "\0"
    require("\0" not in text, f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.")
    require(not text.startswith("{\\rtf"), f"{path} is {NOT_TEXT['.rtf']}")
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    return [(n, line.strip()) for n, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]


def read_prompts(path: Path) -> list[str]:
    """One per line."""
    prompts = [line for _, line in read_lines(path)]
    require(prompts, f"{path} holds no prompts.")
    return prompts


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers. The first row shows what separates the cells."""
    text = re.sub(r"\A\s*sep=.(?=\n)", "", read_text(path))  # Excel's hint
    first = text.lstrip().partition("\n")[0]
    separator = next((mark for mark in "\t;" if mark in re.sub(r'".*?"', "", first)), ",")
    reader = csv.reader(
        io.StringIO(re.sub(r"(?m)[ ]+$", "", text)), delimiter=separator, skipinitialspace=True, strict=True
    )
    rows, line = [], 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise Refusal(f"{path}, line {line}: a quotation mark is out of place or never closed.") from error
    _require_one_decimal_mark(path, rows, separator)
    return rows


def _require_one_decimal_mark(path: Path, rows: list[tuple[int, list[str]]], separator: str) -> None:
    """Where the decimal mark is a point, 1,200 may be a thousand and more. Where it is a comma, 1.200 may."""
    marks = {match[1] for _, cells in rows for cell in cells if (match := DECIMAL.fullmatch(cell))}
    doubtful = marks if len(marks) == 2 else set()
    if separator == ",":
        doubtful = {","}
    for line, cells in rows:
        for match in map(GROUPED.fullmatch, cells):
            if match and match[1] in doubtful:
                raise Refusal(
                    f"{path}, line {line}: {match[0]} may have a decimal or a thousands mark. "
                    "Use no thousands marks, and a point for all decimals."
                )


def number(cell: str, name: str) -> float:
    """Accepts a decimal comma."""
    try:
        return float(cell.replace(",", ".").replace("−", "-"))
    except ValueError as error:
        raise Refusal(f"{name} must be a number, not {cell[:40]!r}.") from error


def time_in_seconds(cell: str, name: str) -> float:
    """A number, or a time such as 0:05 (minutes and seconds) or 1:00:05."""
    clock = re.fullmatch(r"(?:(\d{1,2}):)?(\d{1,4}):([0-5]\d(?:[.,]\d+)?)", cell)
    if not clock:
        return number(cell, name)
    return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + number(clock[3], name)


def share(cell: str, name: str) -> float:
    """A number, or a percentage: 70% is 0.7."""
    return number(cell[:-1], name) / 100 if cell.endswith("%") else number(cell, name)


@contextmanager
def located(path: object, line: int | None = None) -> Iterator[None]:
    """Prefix refusals with the place that they are about."""
    try:
        yield
    except Refusal as error:
        raise Refusal(f"{path}{'' if line is None else f', line {line}'}: {error}") from error


def as_text_cell(text: str) -> str:
    """A cell that a spreadsheet will not run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
