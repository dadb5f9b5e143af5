"""The formats of points tables, and of the corrections that reports and `annotate` write.

A few corrected cells cannot show which values a concept has, so a corrections table describes
itself. Its last column holds the columns' roles and the concepts, as JSON.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from xbottleneck.base.errors import DataError, parse_json
from xbottleneck.base.text import as_number, as_truth, key, quote, tidy
from xbottleneck.data.dataset import Clicks
from xbottleneck.data.finder import ImageFinder
from xbottleneck.data.schema import Concept, Concepts
from xbottleneck.data.tables.table import Column, Table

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
