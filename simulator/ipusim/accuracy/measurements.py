"""Reads tables of measurements, as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from ipucompiler import limits
from ipucompiler.errors import Error

PUBLISHED = Path(__file__).with_name("published.csv")

_REQUIRED = ("device", "metric", "value")
_SEPARATORS = ",;\t"


@dataclass(frozen=True)
class Row:
    where: str
    cells: dict[str, str]
    """Empty cells are left out."""

    def blamed(self, error: Error) -> Error:
        return error if str(error).startswith(self.where) else Error(f"{self.where}: {error}")

    def text(self, column: str, default: str | None = None) -> str:
        """A remark in brackets, as in "C600 (inferred)", is dropped, and "unstated" or "n/a" counts as empty."""
        text = self.cells.get(column, "").partition(" (")[0].strip()
        if text.lower() not in ("", "unstated", "default", "n/a"):
            return text
        if default is None:
            raise Error(f"{self.where}: the column {column!r} is missing or empty.")
        return default

    def number(self, column: str, default: float | None = None, is_whole: bool = False) -> float:
        text = self.text(column, None if default is None else str(default))
        if not is_whole and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise Error(
                f"{self.where}: {column} is {text!r}, where the comma could be a decimal one. Write it without."
            )
        plain = re.sub(r"\s", "", text)
        plain = plain.replace(",", "" if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", plain) else ".")
        if not re.fullmatch(r"\+?(\d{1,30}(\.\d{0,30})?|\.\d{1,30})([eE][-+]?\d{1,2})?", plain):
            raise Error(f"{self.where}: {column} is {text!r}, which is not a number from 0 up.")
        return float(plain)

    def count(self, column: str, default: int | None = None) -> int:
        number = self.number(column, default, is_whole=True)
        if not number.is_integer():
            raise Error(f"{self.where}: {column} is {number}, which is not a whole number.")
        if number > limits.TENSOR_ELEMENTS:
            raise Error(f"{self.where}: {column} is {number:g}, past the limit of {limits.TENSOR_ELEMENTS:,}.")
        return int(number)


def read_measurements(source: str | PathLike[str]) -> list[Row]:
    path = Path(source)
    try:
        if path.stat().st_size > limits.SETTINGS_FILE_BYTES:
            raise Error(f"{path} is larger than the limit of {limits.SETTINGS_FILE_BYTES:,} bytes.")
        rows = list(_rows(path.name, path.read_text(encoding="utf-8-sig").splitlines(keepends=True)))
    except OSError as failure:
        raise Error(f"cannot read {path}: {failure.strerror}.") from None
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as failure:
        raise Error(f"{path} is not a CSV file: {failure}.") from None
    if not rows:
        raise Error(f"{path} has no measurements.")
    return rows


def _rows(name: str, lines: list[str]) -> Iterator[Row]:
    start, separator, header = _find_header(name, lines)
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
    for number, cells in enumerate(reader, start + 2):
        where = f"{name}, row {number}"
        if any(cell.strip() for cell in cells[len(header) :]):
            raise Error(f"{where} has more cells than the header. Put quotes round cells that hold {separator!r}.")
        filled = {column: cell.strip() for column, cell in zip(header, cells, strict=False) if cell.strip()}
        if filled and _columns(cells) != header:
            yield Row(where, filled)


def _columns(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]


def _find_header(name: str, lines: list[str]) -> tuple[int, str, list[str]]:
    """The line and separator that give the most required columns; a title may stand above it."""
    options = [
        (at, separator, _columns(next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])))
        for at, line in enumerate(lines[:20] or [""])
        for separator in _SEPARATORS
    ]
    start, separator, header = max(options, key=lambda option: len(set(option[2]) & set(_REQUIRED)))
    for column in _REQUIRED:
        if column not in header:
            raise Error(f"{name}, row {start + 1}: the header lacks the column {column!r}.")
    for column in filter(None, header):
        if header.count(column) > 1:
            raise Error(f"{name}, row {start + 1}: the header has the column {column!r} twice.")
    return start, separator, header
