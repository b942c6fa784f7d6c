"""Records from a table, as spreadsheets save one."""

import csv
import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from abele.errors import AbeleError
from abele.finetuning.records import TEXT_FORM, form_of

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
# The header is looked for below a title of up to this many lines, in this many characters.
_LONGEST_TITLE, _START = 20, 100_000


@dataclass(frozen=True)
class Header:
    """The `names` of a table's columns, and the number of the `line` that has them."""

    names: list[str]
    line: int
    separator: str
    is_spaced: bool

    def __str__(self) -> str:
        kind = "TSV" if self.separator == "\t" else "CSV"
        return f"a {kind} table with {_SEPARATORS[self.separator]} and its header on line {self.line}"


def find_header(text: str, is_table: bool) -> Header | None:
    """The first line that names the columns of a record.

    Prose may have such a line too, so unless the file `is_table` for sure, it must be first and plain.
    """
    lines = [line[:1000] for line in text[:_START].split("\n")[: _LONGEST_TITLE + 1]]
    headers = []
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            names = _names(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
            form = form_of(names)
            is_plain = separator != "|" and not any(" " in name for name in names)
            is_first = not "".join(lines[: number - 1]).strip()
            if form and (is_table or (len(form) > 1 and is_plain and is_first)):
                headers.append((form == TEXT_FORM, Header(names, number, separator, f"{separator} " in line)))
    # A title might be the word "text".
    return min(headers, key=lambda found: found[0])[1] if headers else None


def rows_of(text: str, header: Header, name: str) -> Iterator[tuple[dict[str, str], str]]:
    """Each row below the header that is not empty, and its place in the file `name`."""
    named = [column for column in header.names if column]
    if twice := next((column for column in named if named.count(column) > 1), None):
        raise AbeleError(f'{name} has two columns named "{twice}".')
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = itertools.islice(io.StringIO(text), header.line, None)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True)
    first, last = header.names.index(named[0]), header.names.index(named[-1])
    while True:
        place = f"{name}, line {header.line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise AbeleError(
                f"{place} has a quotation mark out of place: {error}. A cell with one must be quoted whole, "
                "with those inside it doubled."
            ) from error
        if cells is None:
            return
        # Files that were joined repeat the header.
        if not "".join(cells).strip() or _names(cells) == header.names:
            continue
        # Columns with no name in front of the others number the rows.
        unnamed = [cell for column, cell in itertools.zip_longest(header.names, cells) if not column and cell]
        if len(cells) <= last or len("".join(unnamed).strip()) > len("".join(cells[:first]).strip()):
            raise AbeleError(
                f"{place} has {len(cells)} cells, and the header names {len(named)}. A cell with "
                f"{_SEPARATORS[header.separator]} or several lines in it must be quoted."
            )
        yield {column: cell for column, cell in zip(header.names, cells, strict=False) if column}, place


def _names(cells: list[str]) -> list[str]:
    return [cell.strip("\ufeff").strip().lower() for cell in cells]
