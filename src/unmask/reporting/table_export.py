"""Export tables as CSV, escaping the names that users chose."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

TableCells = Sequence[Sequence[str]]  # the first row is the header


def format_csv(rows: list[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_escape_formula, columns))
    for row in rows:
        writer.writerow(_escape_formula(row.get(column, "")) for column in columns)
    return stream.getvalue()


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text(format_csv(rows), "utf-8", newline="")


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
