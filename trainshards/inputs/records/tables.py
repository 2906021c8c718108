"""Reads CSV and TSV files, as spreadsheets save them, with the first row for the fields' names."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from trainshards.core.display import one_line
from trainshards.core.errors import BadRecordError, DamagedFileError, JobError
from trainshards.core.field_paths import respelled, spelling_of
from trainshards.inputs.records import lines
from trainshards.inputs.records.parser import Found, Parser
from trainshards.storage.signatures import suffix_of

_ROWS_SAMPLED = 100_000
_EXCELS_HINT = re.compile(r"sep=(.)\n")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+([eE][-+]?[0-9]{1,3})?|[eE][-+][0-9]{1,3})?")

# Gives the file's content from its start, each time that it is called.
Content = Callable[[], Iterable[bytes]]
# Makes a number or a boolean of a cell.
_Type = Callable[[str], Any]


def header_of(head: bytes, suffix: str) -> list[str]:
    """The names of the fields, from the start of a file."""
    with suppress(csv.Error, BadRecordError):
        return _Rows(_text_lines([head]), suffix, csv.QUOTE_MINIMAL).names
    return []


def table_records(
    content: Content, path: str, parser: Parser, keep: Sequence[str] = ()
) -> Iterator[Found]:
    """Yields each row as a record, at the number of its first line.

    Cells are text. A column of numbers becomes numbers only if the parser infers that field's type,
    or if it is a field to `keep`. A kept column of true and false becomes booleans. A parser that
    keeps whole records keeps every column, under the name that it has in the file.
    """
    csv.field_size_limit(max(csv.field_size_limit(), lines.MAX_RECORD_BYTES))
    suffix, path = suffix_of(path), one_line(path)
    is_bare = suffix == ".tsv" and _has_bare_quotes(_text_lines(content()))
    quoting = csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL

    def opened() -> _Rows:
        try:
            rows = _Rows(_text_lines(content()), suffix, quoting)
        except (csv.Error, BadRecordError) as error:
            raise DamagedFileError.at(path, f"its first row cannot be read ({error})") from error
        rows.rename(parser.names_without_header(rows.names))
        if not parser.keeps_records:
            rows.names = respelled(rows.names, parser.fields)
        return rows

    rows = opened()
    _check_header(rows.names, path)
    # The types of columns take a pass of their own over the first rows.
    numbers, line = {}, 0
    untyped: dict[str, list[_Type]] = {n: [int, float] for n in rows.names if parser.infers_type(n)}
    meant = dict(zip(rows.names, respelled(rows.names, parser.fields), strict=True))
    kept = rows.names if parser.keeps_records else (spelling_of(one, rows.names) for one in keep)
    for name in filter(None, kept):
        if meant[name] not in parser.fields:  # which the parser must get as it does without `keep`
            untyped[name] = [int, float, _boolean]
    if untyped:
        numbers = _number_types(rows.records(path), untyped)
        rows = opened()
    for line, record, size in rows.records(path):
        for name, kind in numbers.items() if isinstance(record, dict) else ():
            if not record[name]:
                record[name] = None
            elif _holds(kind, record[name]):
                record[name] = kind(record[name])
        yield line, _as_record(record, parser), size
    # A failed download is often one line, such as "Entry not found".
    if not line and parser.fields and set(meant.values()).isdisjoint(parser.fields):
        raise JobError(
            f"{path} has no rows, and only the line {','.join(rows.names)[:60]!r}.\n"
            "Download it again, or leave it out."
        )


def _check_header(names: list[str], path: str) -> None:
    if repeated := [name for name, uses in Counter(names).items() if uses > 1]:
        raise JobError(
            f"{path} has several columns named {repeated[0][:40]!r}.\n"
            "Its first row must give each column a name of its own."
        )
    if re.search("[\udc80-\udcff]", "".join(names)):
        raise JobError(
            f"The first row of {path} is not UTF-8.\nName its `encoding`, such as gbk or cp1252."
        )


def _as_record(row: Any, parser: Parser) -> Any:
    try:
        return parser.from_cells(row) if isinstance(row, dict) else row
    except BadRecordError as error:
        return error


class _Rows:
    """One pass through a table. `names` are the names in its header."""

    def __init__(self, texts: Iterator[tuple[int, str]], suffix: str, quoting: Any) -> None:
        self._line = self._first_line = self._size = 0
        first = _first_filled(texts)
        if hint := _EXCELS_HINT.fullmatch(first[1]):
            delimiter, header_line = hint[1], _first_filled(texts)
        else:
            # Where the comma is the decimal sign, spreadsheets separate cells with semicolons.
            unquoted = re.sub(r'"[^"]*"?', "", first[1])
            delimiter = "\t" if suffix == ".tsv" else max(",;\t", key=unquoted.count)
            header_line = first
        # People who type a table put a space after each comma, in its header too.
        is_spaced = first[1].count(delimiter) == first[1].count(f"{delimiter} ") > 0
        self._reader: Iterator[list[str]] = csv.reader(
            self._counted(itertools.chain([header_line], texts)),
            delimiter=delimiter,
            quoting=quoting,
            skipinitialspace=is_spaced,
            strict=True,
        )
        self._header = next(self._reader, [])
        header = [name.strip() for name in self._header]
        while header and not header[-1]:  # a spreadsheet saves its empty columns too
            header.pop()
        self.names = [name or f"column_{number}" for number, name in enumerate(header, 1)]

    def rename(self, names: list[str] | None) -> None:
        """If there are names, the columns get them, and the first row becomes a record."""
        if names:
            self.names, self._reader = names, itertools.chain([self._header], self._reader)

    def records(self, path: str) -> Iterator[Found]:
        """Yields the rows after the header as dicts of text, or the reasons to reject them."""
        width = len(self.names)
        while True:
            self._size = 0
            try:
                cells = next(self._reader, None)
            except csv.Error as error:
                # There is no telling where a record ends whose quote has run on.
                if self._line > self._first_line or "end of data" in str(error):
                    problem = f"a quoted cell that starts in line {self._first_line:,} is broken"
                    raise DamagedFileError.at(path, problem) from error
                yield self._first_line, BadRecordError("a cell has text after its closing quote"), 0
                continue
            except BadRecordError as error:
                raise DamagedFileError.at(path, f"in line {self._line + 1:,}, {error}") from error
            if cells is None:
                return
            if not "".join(cells).strip():  # a spreadsheet saves its empty rows as ",,"
                continue
            if len(cells) < width or any(cells[width:]):
                odd = "fewer" if len(cells) < width else "more"
                reason = f"the row has {odd} cells than the first, which must name the columns"
                yield self._first_line, BadRecordError(reason), 0
            else:
                yield self._first_line, dict(zip(self.names, cells, strict=False)), self._size

    def _counted(self, texts: Iterator[tuple[int, str]]) -> Iterator[str]:
        """Feeds the lines to `csv`, and notes the first line and the size of the current row."""
        for number, text in texts:
            if not self._size:
                self._first_line = number
            self._size += len(text)
            if self._size > lines.MAX_RECORD_BYTES:
                raise lines.too_large()
            self._line = number
            yield text


def _first_filled(texts: Iterator[tuple[int, str]]) -> tuple[int, str]:
    """Takes lines up to the first that is not empty, and gives that one."""
    return next((numbered for numbered in texts if numbered[1] != "\n"), (1, ""))


def _text_lines(blocks: Iterable[bytes]) -> Iterator[tuple[int, str]]:
    """Decodes and numbers the lines. Bytes that are not UTF-8 spoil only their own record."""
    for number, line in lines.numbered_lines(blocks):
        if line is None:
            raise lines.too_large()
        yield number, line.removesuffix(b"\r").decode(errors="surrogateescape") + "\n"


def _has_bare_quotes(texts: Iterator[tuple[int, str]]) -> bool:
    """Whether the quotes in a TSV file are ordinary text.

    Spreadsheets quote the cells of TSV as those of CSV, but most programs write them as they are.
    Either reading would silently change the other's text. The first row that only one of the two
    could have written decides.
    """
    written: list[str] = []

    def noted() -> Iterator[str]:
        for _, text in texts:
            if text != "\n":
                written.append(text)
                yield text

    try:
        tabs = None
        for cells in csv.reader(noted(), delimiter="\t", strict=True):
            tabs = len(cells) - 1 if tabs is None else tabs
            if len(written) > 1:  # two rows, if each would be whole without the other
                return tabs > 0 and all(line.count("\t") == tabs for line in written)
            if quoting := next((cell for cell in cells if '"' in cell), None):
                return '"' + quoting.replace('"', '""') + '"' not in written[0]
            written.clear()
    except (csv.Error, BadRecordError):
        return True
    return False


def _number_types(records: Iterator[Found], kinds: dict[str, list[_Type]]) -> dict[str, _Type]:
    """Finds the columns whose first cells are all empty or of one type, and gives that type.

    `kinds` has the types to try for each column, the narrowest first.
    """
    kinds = dict(kinds)
    filled, spellings = set(), dict[tuple[str, float], str]()
    for _, record, _ in itertools.islice(records, _ROWS_SAMPLED):
        for name in list(kinds) if isinstance(record, dict) else ():
            if cell := record[name]:
                filled.add(name)
                kinds[name] = [kind for kind in kinds[name] if _holds(kind, cell)]
                # 1.1 and 1.10 are versions, which would become one number.
                is_fraction = kinds[name] == [float] and "." in cell
                if not kinds[name] or (
                    is_fraction and spellings.setdefault((name, float(cell)), cell) != cell
                ):
                    del kinds[name]
        if not kinds:
            break
    return {name: possible[0] for name, possible in kinds.items() if name in filled}


def _boolean(cell: str) -> bool:
    return cell.lower() == "true"


def _holds(kind: _Type, cell: str) -> bool:
    """Whether the cell is such a value and loses nothing as one. 007 and +1 are text."""
    if kind is _boolean:
        return cell.lower() in ("true", "false")
    if not (match := _NUMBER.fullmatch(cell)):
        return False
    return not match[2] if kind is int else Decimal(repr(float(cell))) == Decimal(cell)
