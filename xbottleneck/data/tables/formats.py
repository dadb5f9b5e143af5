"""Read CSV, JSON, xlsx and Parquet files. Cells stay text, so ``007`` keeps its zeros."""

import csv
import functools
import importlib
import io
import itertools
import re
import zipfile
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd
from bs4 import UnicodeDammit

from xbottleneck.base.errors import (
    MAX_TABLE_BYTES,
    MAX_TABLE_CELLS,
    DataError,
    XBottleneckError,
    first_line,
    parse_json,
    warn,
)
from xbottleneck.base.text import quote, quote_all
from xbottleneck.data.finder import has_image_suffix

# A row's number as a spreadsheet shows it, and its cells.
Row = tuple[int, list[str]]

_DELIMITERS = "\t;,|"


def _content(path: Path) -> bytes:
    try:
        _check_bytes(path, path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"The table {path} cannot be opened: {first_line(error)}.") from error


def read_text(path: Path) -> str:
    """A text file, in whichever of the usual encodings it has."""
    return _decode(_content(path), path)


def read_file(path: Path) -> list[Row] | pd.DataFrame:
    """Read a table, detecting its format from its content. JSON and Parquet give a DataFrame."""
    content = _content(path)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError(f"{path} is an old .xls or a locked workbook. Save it as .xlsx or CSV.")
    if re.match(rb"\x80[\x02-\x05]", content) or path.suffix in (".pkl", ".pickle"):
        raise DataError(
            f"{path} is a pickle, which is never opened here, since opening one can run any code. "
            "If you trust it, pass pandas.DataFrame(pandas.read_pickle(path)) as the table, or "
            "save that as CSV."
        )
    is_parquet = content.startswith(b"PAR1") and b"\0" in content
    if not (is_parquet or content.startswith(b"PK\x03\x04")):
        text = _decode(content, path)
        if re.match(r"\s*(<\?xml|<!DOCTYPE|<\w[^<>]*>\s*<)", text, re.IGNORECASE):
            raise DataError(f"{path} is XML or HTML, which is not read. Convert it to CSV.")
        is_json = re.match(r'\s*(\[\s*[\[{"\]]|\{\s*["}])', text)
        return _read_json(text, path) if is_json else _read_text(text, path)
    try:
        return _read_parquet(content, path) if is_parquet else _read_workbook(content, path)
    except XBottleneckError:
        raise
    except Exception as error:
        kind = "Parquet file" if is_parquet else ".xlsx workbook"
        raise DataError(
            f"{path} is not a valid {kind} ({first_line(error)}). Save it again, or as CSV."
        ) from error


def check_cells(source: object, rows: int, columns: int) -> None:
    if rows * columns > MAX_TABLE_CELLS:
        raise DataError(
            f"{source} has {rows:,} rows of {columns:,} columns, over the limit of "
            f"{MAX_TABLE_CELLS:,} cells. Keep the rows and columns that you need."
        )


def _check_bytes(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise DataError(
            f"{path} holds {size:,} bytes, over the limit of {MAX_TABLE_BYTES:,}. "
            "Keep the rows and columns that you need."
        )


def _decode(content: bytes, path: Path) -> str:
    read = UnicodeDammit(content or b"\n", user_encodings=["utf-8", "windows-1252"])
    text, is_guess = read.unicode_markup, not re.match("utf|.*1252", str(read.original_encoding))
    if (
        text is None
        or is_guess
        or "\0" in text[:2]
        or (text and read.contains_replacement_characters)
    ):
        raise DataError(
            f"{path} is not text in UTF-8, Windows-1252 or UTF-16 with its byte-order mark, nor "
            ".xlsx or Parquet. Save it as CSV in UTF-8."
        )
    return text.rstrip("\x1a")


def _reader(text: str, delimiter: str) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _delimiter(text: str) -> tuple[str, int]:
    """The separator that cuts the most rows to one width, and that width.

    csv.Sniffer is misled by title rows and by decimal commas.
    """
    if declared := re.match(r'"?sep=(.)"?[\r\n]', text):
        return declared[1], 1
    best = (0, 1, " ")
    for delimiter in _DELIMITERS:
        rows = itertools.islice(_reader(text[:100_000], delimiter), 60)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        for width, count in widths.most_common(1):
            if count > best[0]:
                best = (count, width, delimiter)
    return best[2], best[1]


def _read_text(text: str, path: Path) -> list[Row]:
    rows: list[Row] = []
    line = 1
    try:
        delimiter, width = _delimiter(text)
        check_cells(path, max(text.count("\n"), text.count("\r")), width)
        if delimiter == " ":
            text = "\n".join(row.strip() for row in text.splitlines())
            delimiter = " " if _is_space_separated(text) else ","
        reader = _reader(text, delimiter)
        for cells in reader:
            if any(cell.count("\n") and cell.count(delimiter) >= width - 1 > 0 for cell in cells):
                raise csv.Error("a quoted cell runs on into the next rows")
            if not (cells and re.match(r"```|sep=.?$", cells[0])):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, row {line}: {first_line(error)}. Look for an unclosed quotation mark."
        ) from error
    return rows


def _read_json(text: str, path: Path) -> pd.DataFrame:
    """A list of records, one record on each line, or a record or a label for each image's name."""

    def record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [name for name, n in Counter(name for name, _ in pairs).items() if n > 1]:
            raise DataError(f"{path} has {quote(twice[0])} twice in one object. Keep one.")
        return dict(pairs)

    parse = functools.partial(parse_json, parse_int=str, parse_float=str, object_pairs_hook=record)
    is_lines, lines = re.search(r"\}[ \t]*[\r\n]+\{", text), re.split(r"[\r\n]", text)
    try:
        found = [parse(line) for line in lines if line.strip()] if is_lines else parse(text)
    except DataError:
        raise
    except ValueError as error:
        raise DataError(f"{path} is not valid JSON: {first_line(error)}.") from error
    if isinstance(found, dict) and [type(one) for one in found.values()] == [list]:
        (found,) = found.values()
    elif isinstance(found, dict) and found and all(map(has_image_suffix, found)):
        pairs = found.items()
        found = [{"image": n, **(v if isinstance(v, dict) else {"label": v})} for n, v in pairs]
    if not (isinstance(found, list) and all(isinstance(record, dict) for record in found)):
        raise DataError(
            f"{path} is JSON, but not a list of records with one for each image. For COCO's layout "
            "or another, build a DataFrame and pass that as the table."
        )
    return pd.json_normalize(found, sep="::")


def _is_space_separated(text: str) -> bool:
    """Whether spaces separate columns, rather than being part of file names in a single column."""
    lines = [line for line in text[:100_000].splitlines()[:60] if line.strip()]
    return sum(" " in line.strip() for line in lines) >= max(2, len(lines) - 1)


def _extra(module: str, extra: str, path: Path) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.split(".")[0]
        raise DataError(
            f"Reading {path} needs the {extra} extra. Run: pip install {package}"
        ) from error


def _read_parquet(content: bytes, path: Path) -> pd.DataFrame:
    file = _extra("pyarrow.parquet", "parquet", path).ParquetFile(io.BytesIO(content))
    check_cells(path, file.metadata.num_rows, file.metadata.num_columns)
    return file.read().to_pandas()


def _read_workbook(content: bytes, path: Path) -> list[Row]:
    openpyxl = _extra("openpyxl", "excel", path)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        _check_bytes(path, sum(member.file_size for member in archive.infolist()))
    book = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
    as_typed = openpyxl.load_workbook(io.BytesIO(content), read_only=True)
    visible = [_Sheet(own, as_typed[own.title]) for own in book if own.sheet_state == "visible"]
    sheets = [one for one in visible if one.height > 1 and one.width > 1] or visible
    sheet = max(sheets, key=lambda one: one.height * one.width)
    advice = "pass pandas.read_excel(path, sheet_name, dtype=str) as the table."
    if len(alike := [one.title for one in sheets if one.first_row == sheet.first_row]) > 1:
        raise DataError(
            f"{path} has the sheets {quote_all(alike)}, which have the same first row, so any may "
            f"be the table or a part of it. Join them; or, to choose, {advice}"
        )
    if len(sheets) > 1:
        warn(
            f"{path} has {len(sheets)} sheets; the largest, {quote(sheet.title)}, was read. "
            f"For another, {advice}"
        )
    check_cells(path, sheet.height, sheet.width)
    cells = [[""] * sheet.width for _ in range(sheet.height)]
    for cell in sheet.written:
        if cell.value is None and cell.data_type == "n":
            raise DataError(
                f"{path}, row {cell.row}: column {cell.column_letter} has a formula with no saved "
                "result. Open the workbook in a spreadsheet program and save it again."
            )
        cells[cell.row - 1][cell.column - 1] = _cell_text(cell)
    for merged in book[sheet.title].merged_cells.ranges:
        # A label merged down several rows belongs to each of them.
        for row in cells[merged.min_row : merged.max_row * (merged.min_col <= sheet.width)]:
            row[merged.min_col - 1] = cells[merged.min_row - 1][merged.min_col - 1]
    return list(enumerate(cells, start=1))


class _Sheet:
    """A sheet's non-empty cells. A cell that is only formatted may lie a million rows down."""

    def __init__(self, values: Any, as_typed: Any) -> None:
        as_typed.reset_dimensions()
        typed = (cell for row in as_typed for cell in row if cell.value is not None)
        self.title, self.written = values.title, [values.cell(c.row, c.column) for c in typed]
        self.height = max((cell.row for cell in self.written), default=0)
        self.width = max((cell.column for cell in self.written), default=0)
        self.first_row = {cell.value for cell in self.written if cell.row == self.written[0].row}


def _cell_text(cell: Any) -> str:
    if cell.value is None:
        return ""
    if type(cell.value) is int and re.fullmatch("0+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return str(cell.value)
