"""Read tables of points and of corrections, and apply corrections to a data set's labels.

A few corrected cells cannot show which values a concept has, so a corrections table describes
itself. Its last column holds the columns' roles and the concepts, as JSON.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from xbottleneck.base.errors import DataError, itemize, parse_json
from xbottleneck.base.text import as_number, as_truth, key, quote, quote_all, tidy
from xbottleneck.data.dataset import Clicks
from xbottleneck.data.finder import ImageFinder
from xbottleneck.data.listing import Listing, from_table
from xbottleneck.data.schema import Concept, Concepts, select_columns
from xbottleneck.data.tables.reading import TableLike, read_tables
from xbottleneck.data.tables.roles import LABEL_NAMES
from xbottleneck.data.tables.table import Column, Table
from xbottleneck.data.tables.values import TableSpec
from xbottleneck.models.task import UNKNOWN_CLASS, task_of

SCHEMA = "xbottleneck_schema"
NOT_SEEN = "not seen"
# The page puts an apostrophe before whatever a spreadsheet would take for a formula.
_GUARD = re.compile(r"^'(?='*[=+\-@])")


class CorrectionsTable(NamedTuple):
    """A corrections table, with the roles that its schema column gives.

    Attributes:
        table: The table, without the columns of ``places``, ``model`` and ``control``.
        label: The column of classes, or the column of each label for multi-label data.
        label_names: The names of those labels. Empty for single-label data.
        places: Each place's column of points.
        model: For each slot, the column of an annotator's values. Empty if there are none.
        control: For each slot, the column of the annotator's values for meaningless words.
    """

    table: Table
    image: str
    label: str | list[str]
    concepts: Concepts
    label_names: list[str]
    places: dict[str, Column]
    model: list[Column | None]
    control: list[Column | None]

    def clicks(self, paths: Sequence[Path]) -> Clicks:
        """``paths`` has each row's image. A cell is ``x y; x y``, or "not seen"."""
        return {
            (path, place): self._points(column, text)
            for place, column in self.places.items()
            for path, text in zip(paths, column.cells, strict=True)
            if text
        }

    def _points(self, column: Column, text: str) -> list[Any]:
        if key(text) == NOT_SEEN:
            return []
        points = [tuple(map(as_number, pair.split())) for pair in text.split(";")]
        if any(len(point) != 2 or None in point for point in points):
            raise DataError(
                f'{self.table.cell(column, text)}; it takes "X Y; X Y" in pixels, or "{NOT_SEEN}".'
            )
        return points

    def values(self, columns: Sequence[Column | None]) -> np.ndarray:
        """N×k, from `model` or `control`. NaN for a column that a person deleted."""
        values = np.full((len(self.table), len(self.concepts.slots)), np.nan, np.float32)
        for at, column in enumerate(columns):
            if column is not None:
                chances = np.array([self._chance(column, text) for text in column.texts])
                values[:, at] = chances[column.codes]
        return values

    def _chance(self, column: Column, text: str) -> float:
        number = np.nan if column.is_unknown(text) else as_number(text)
        if number is None or number < 0 or number > 1:
            raise DataError(
                f"{self.table.cell(column, text)}; it takes a model's probability, from 0 to 1. "
                "Write your own answers in the concept's own column."
            )
        return number


def corrections_layout(
    concepts: Concepts,
    labels: Sequence[str] | None = None,
    places: Sequence[str] = (),
    annotated: bool = False,
) -> dict[str, Any]:
    """The header and the JSON schema with which to write a corrections table.

    Args:
        labels: The label names of multi-label data. Each gets a column of 0 and 1.
        places: The place names. Each gets a column of points.
        annotated: Add columns for the split, and for an annotator's values.
    """
    taken = set(map(key, [*concepts.names, SCHEMA]))

    def column(name: str) -> str:
        while key(name) in taken:
            name += " (of the row)"
        taken.add(key(name))
        return name

    columns = [column(name) for name in labels or ["label"]]
    schema: dict[str, Any] = {"image": column("image")}
    schema |= (
        {"labels": dict(zip(labels, columns, strict=True))} if labels else {"label": columns[0]}
    )
    schema["concepts"] = [astuple(concept) for concept in concepts]
    header = [schema["image"], *columns, *concepts.names]
    if places:
        schema["places"] = {place: column(f"place: {place}") for place in places}
        header += schema["places"].values()
    if annotated:
        for role in ("model", "control"):
            schema[role] = [column(f"{role}: {slot}") for slot in concepts.slots]
        header += [column("split"), *schema["model"], *schema["control"]]
    return {"header": [*header, SCHEMA], "schema": json.dumps(schema, ensure_ascii=False)}


def read_corrections(table: Table) -> CorrectionsTable | None:
    """Parse a corrections table. None if the table has no schema column."""
    described = table.find(SCHEMA)
    if described is None:
        return None
    columns = [
        replace(c, name=_GUARD.sub("", c.name), texts=[_GUARD.sub("", t) for t in c.texts])
        for c in table.columns
        if c is not described
    ]
    table = replace(table, columns=columns)
    try:
        schema = parse_json(next(iter(described.known)))
        image, labels = str(schema["image"]), dict(schema.get("labels", {}))
        label = list(map(str, labels.values())) or str(schema["label"])
        concepts = Concepts([Concept(*concept) for concept in schema["concepts"]])
        places = {p: c for p, name in schema.get("places", {}).items() if (c := table.find(name))}
        model, control = (list(map(table.find, schema.get(r, ()))) for r in ("model", "control"))
    except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
        raise DataError(
            f'{table.name}: column "{SCHEMA}" is not as it was written. Download or write the '
            "table again; or delete that column, and pass concepts=model.concepts."
        ) from error
    own = {*places.values(), *model, *control}
    table = replace(table, columns=[c for c in columns if c not in own])
    return CorrectionsTable(table, image, label, concepts, list(labels), places, model, control)


def read_points(table: Table, finder: ImageFinder) -> Clicks:
    """Read a points table. Empty x and y, or 0 under ``visible``, mean that a place is hidden."""
    image, place, x, y = map(table.column, ("image", "place", "x", "y"))
    visible = table.find("visible")
    _require_one_spelling(table, place)
    clicks: Clicks = {}
    for row, (name, where) in enumerate(zip(image.cells, place.cells, strict=True)):
        if len(found := finder.find(name)) != 1:
            problem = finder.why_not_found(name, found)
            raise DataError(f"{table.where(row)}: column {quote(image.name)} {problem}.")
        if not where:
            raise DataError(f"{table.where(row)}: column {quote(place.name)} is empty.")
        points = clicks.setdefault((found[0], tidy(where)), [])
        is_hidden = visible is not None and as_truth(visible.cells[row]) == 0
        if not (is_hidden or (x.is_unknown(x.cells[row]) and y.is_unknown(y.cells[row]))):
            points.append((_number(table, x, row), _number(table, y, row)))
    return clicks


def _require_one_spelling(table: Table, place: Column) -> None:
    """A stray full stop or a typo would make a place of its own."""
    first: dict[str, str] = {}
    for text, _ in sorted(place.known.items(), key=lambda item: -item[1]):
        usual = first.setdefault(key(text).strip(".,;:!?*'\" "), text)
        if key(usual) != key(text):
            raise DataError(f"{table.cell(place, text)}. Did you mean {quote(usual)}?")
    table.refuse_typos(place)


def _number(table: Table, column: Column, row: int) -> float:
    number = as_number(column.cells[row])
    if number is None:
        raise DataError(
            f"{table.where(row)}: column {quote(column.name)} has {quote(column.cells[row])}; it "
            "takes a number of pixels. For a place that is not seen, leave both x and y empty."
        )
    return number


def from_own_table(finder: ImageFinder, own: CorrectionsTable, spec: TableSpec) -> Listing:
    """`from_table` for a corrections table, which also holds roles, points and model labels."""
    spec = replace(
        spec,
        image=spec.image or own.image,
        label=spec.label or own.label,
        many_labels=bool(spec.many_labels or own.label_names),
        concepts=own.concepts if spec.concepts is None else spec.concepts,
        is_sparse=True,
    )
    listing = from_table(finder, own.table, spec)
    if listing.missing:
        return listing
    listing.clicks = own.clicks(listing.paths)
    if own.model:
        listing.annotated = [
            select_columns(own.values(columns), own.concepts.slots, listing.concepts.slots, np.nan)
            for columns in (own.model, own.control)
        ]
    return listing


def corrected(listing: Listing, root: Path, tables: Sequence[TableLike]) -> Listing:
    """Replace labels with the tables' filled cells. Later tables override earlier ones."""
    read = [read_tables(given, root) for given in tables]
    if not listing.concepts:
        listing = _with_concepts(listing, read)
    clicks = dict(listing.clicks)
    labels, values, rows = list(listing.labels), listing.values.copy(), defaultdict(list)
    matrix = None if listing.label_matrix is None else listing.label_matrix.copy()
    for row, path in enumerate(listing.paths):
        rows[path].append(row)
    classes = {key(name) for name in (*labels, *listing.label_names) if name is not None}
    for given in read:
        table, found = _read(listing, root, given)
        clicks |= found.clicks
        absent = [f"{path} is not in the data." for path in found.paths if path not in rows]
        if problems := found.missing + absent:
            raise DataError(f"{table.name} corrects images that are absent:{itemize(problems)}")
        for at, (path, name) in enumerate(zip(found.paths, found.labels, strict=True)):
            if name is not None and classes and key(name) not in classes:
                raise DataError(f"{table.where(at)}: the data has no class {quote(name)}.")
            for row in rows[path]:
                # A table repeats the unchanged labels. They must not undo an earlier correction.
                if name is not None and key(name) != key(listing.labels[row]):
                    labels[row] = name
                if not (matrix is None or found.label_matrix is None):
                    new = found.label_matrix[at]
                    shown = cast(np.ndarray, listing.label_matrix)[row]
                    np.copyto(matrix[row], new, where=(new != UNKNOWN_CLASS) & (new != shown))
                for concept in found.concepts:
                    cells = found.values[at, found.concepts.span(concept.name)]
                    if not np.isnan(cells).all():
                        values[row, listing.concepts.span(concept.name)] = cells
    return replace(listing, labels=labels, values=values, label_matrix=matrix, clicks=clicks)


def _with_concepts(listing: Listing, tables: Sequence[Table]) -> Listing:
    """Class folders have no concepts of their own, so they take those that a person labelled."""
    named = {c.name: c for own in map(read_corrections, tables) if own for c in own.concepts}
    concepts = Concepts(named.values())
    values = np.full((len(listing.paths), len(concepts.slots)), np.nan, dtype=np.float32)
    return replace(listing, concepts=concepts, values=values)


def _read(listing: Listing, root: Path, table: Table) -> tuple[Table, Listing]:
    """List a table of corrections. Multi-label columns are put in the order of ``listing``."""
    many = listing.task.many_labels
    label: str | list[str] | None
    if own := read_corrections(table):
        table, label, names = own.table, own.label, own.label_names
        if bool(names) != many:
            raise DataError(
                f"{table.name} comes from a model with {task_of(not many).description}, but the "
                f"data has {listing.task.description}. Load the data as it was for that model."
            )
        lacking = [c.name for c in own.concepts if c not in listing.concepts]
        has = set(map(key, listing.label_names))
        lacking += [column for n, column in zip(names, label, strict=False) if key(n) not in has]
        if used := [name for name in lacking if (c := table.find(name)) and c.known]:
            raise DataError(f"{table.name} corrects {quote_all(used)}, which the data lacks.")
    elif many:
        label = names = [name for name in listing.label_names if table.find(name)]
        if not names:
            raise DataError(
                f"{table.name} needs a column of 0, 1 or blank for one or more of the labels "
                f"{quote_all(listing.label_names)}."
            )
    elif (label := next((n for n in table.names if key(n) in LABEL_NAMES), None)) is None:
        raise DataError(f'{table.name} needs a column "label", with the class of each image.')
    finder = ImageFinder(root, table.folders)
    classes = [name for name in dict.fromkeys(listing.labels) if name]
    spec = TableSpec(None, label, many, listing.concepts, classes=classes, is_sparse=True)
    found = from_own_table(finder, own, spec) if own else from_table(finder, table, spec)
    if found.label_matrix is not None:
        matrix = select_columns(found.label_matrix, names, listing.label_names, UNKNOWN_CLASS)
        found.label_matrix = matrix
    return table, found
