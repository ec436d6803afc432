"""Monitor's CSV files, as it writes them and as editors, spreadsheets and pandas save them again."""

import csv
import math
import os
import re
from pathlib import Path

from stable_baselines3.common.monitor import Monitor

#: (time of ending, length, return)
Episode = tuple[float, float, float]

_COLUMNS = ("t", "l", "r")
# A spreadsheet splits the first line's JSON into cells and doubles its quotes.
_START = re.compile(r't_start"*:\s*(\d+(?:\.\d+)?)')


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The index of the line that names the columns, its delimiter, and the names."""
    for index, line in enumerate(lines):
        for delimiter in ",;\t":
            names = [name.strip(' "\n') for name in line.split(delimiter)]
            if set(_COLUMNS) <= set(names):
                return index, delimiter, names
    raise ValueError(f"runs has {path}, which is not a Monitor CSV file in UTF-8: no line names the columns r, l and t")


def _number(place: str, column: str, cell: str, delimiter: str) -> float:
    try:
        # Where cells are not separated by commas, a comma is the decimal mark.
        value = float(cell if delimiter == "," else cell.replace(",", "."))
    except ValueError:
        value = math.nan
    # A length of 1.000 or 1,000 is a thousand, and shows that the file's other numbers may be grouped too.
    if not math.isfinite(value) or (column == "l" and not re.fullmatch(r"\s*\d+([.,]0{1,2})?\s*", cell)):
        kind = "a whole" if column == "l" else "a finite"
        raise ValueError(f"runs has {place}, where {column} ({cell!r}) must be {kind} number, with no grouped digits")
    return value


def _read_file(path: Path) -> tuple[float | None, list[Episode]]:
    """When the file was begun, if it still says so, and its episodes in seconds since then."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines(keepends=True)
    header, delimiter, names = _find_header(path, lines)
    start = _START.search("".join(lines[:header]))

    episodes: list[Episode] = []
    offset = previous = 0.0
    rows = csv.reader(lines[header + 1 :], delimiter=delimiter, skipinitialspace=True)
    for cells in rows:
        if not "".join(cells).strip():
            continue
        line_number, row = header + 1 + rows.line_num, dict(zip(names, cells, strict=False))
        # A run that is still going, or was killed, may have left half a line at the end.
        if not lines[line_number - 1].endswith("\n") and not all(map(row.get, _COLUMNS)):
            break
        place = f"{path}, line {line_number}"
        if any(cells[len(names) :]):
            raise ValueError(f"runs has {place}, with {len(cells)} cells under {len(names)} column names")
        time, length, total = (_number(place, column, row.get(column, ""), delimiter) for column in _COLUMNS)
        if time < previous:
            # Monitor(override_existing=False) appends a further run, whose clock starts at zero again.
            offset += previous
        previous = time
        episodes.append((offset + time, length, total))
    return float(start[1]) if start else None, episodes


def read_episodes(source: str | os.PathLike[str]) -> list[Episode]:
    """The episodes in a Monitor file, or in those of a folder, on one clock."""
    paths = [Path(source)] if os.path.isfile(source) else sorted(Path(source).glob(f"*{Monitor.EXT}"))
    if not paths:
        raise ValueError(f"runs has {source}, which is neither a file nor a folder with *{Monitor.EXT} files")
    merged: list[Episode] = []
    for path in paths:
        start, episodes = _read_file(path)
        if start is None and len(paths) > 1:
            raise ValueError(
                f"runs has {path}, which has lost its first line with t_start, so it cannot be merged with the "
                "folder's other files; restore that line, or pass the file by itself"
            )
        merged += [((start or 0.0) + time, length, total) for time, length, total in episodes]
    return merged
