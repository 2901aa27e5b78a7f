"""CSV output that is safe against formula injection."""

import csv
import io
from collections.abc import Iterable

_FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def to_csv(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    # Strings are always quoted, so that a spreadsheet with `;` as its delimiter does not split them.
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(header)
    writer.writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue()


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES) else value
