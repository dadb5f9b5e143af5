"""Annotated data as a table that a person can edit, in the format of the corrections."""

import csv
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.names import as_truth, key, quote
from xbottleneck.base.outputs import Output
from xbottleneck.data.dataset import Data
from xbottleneck.data.schema import Concept
from xbottleneck.data.tables.corrections import NOT_SEEN, corrections_layout, read_corrections
from xbottleneck.data.tables.reading import read_tables


class LabelsOutput(Output):
    """It is there to be edited, so it may also be replaced if the data has all that it holds.

    Args:
        data: As it is before annotating.
    """

    def __init__(self, path: str | os.PathLike[str], data: Data, overwrite: bool) -> None:
        if Path(path).suffix.lower() != ".csv" or data.paths is None:
            raise UsageError(f"out must be a .csv file, and the images must be files; got {path}.")
        self._data = data
        super().__init__(path, "table of labels", overwrite)

    def loss(self) -> str | None:
        try:
            own = read_corrections(read_tables(self.path, self.path.parent))
        except DataError:
            own = None
        if not (own and own.model and (images := own.table.find(own.image))):
            return "is no table that annotate wrote"
        # Even an unedited table may be the only copy of a person's labels.
        columns = [*own.table.columns, *own.places.values()]
        columns += [] if self.is_unedited() else filter(None, own.model + own.control)
        header, *rows = _rows(self._data)
        at, by_image = {key(name): at for at, name in enumerate(header)}, {r[0]: r for r in rows}
        for column in columns:
            position = at.get(key(column.name), -1)
            for row, (image, cell) in enumerate(zip(images.cells, column.cells, strict=True)):
                ours = by_image[image][position] if image in by_image and position >= 0 else ""
                if cell and not _says_same(cell, ours):
                    return (
                        f"has {quote(cell)} under {quote(column.name)} in row "
                        f"{own.table.places[row][1]}, which this data lacks and would be lost"
                    )
        return None

    def write_labels(self, data: Data) -> Path:
        text = io.StringIO()
        csv.writer(text).writerows(map(_guarded, row) for row in _rows(data))
        return self.write_text(text.getvalue(), "utf-8-sig")  # the byte-order mark is for Excel


def _says_same(cell: str, ours: str) -> bool:
    return key(cell) == key(ours) or as_truth(cell) == as_truth(ours) is not None


def _rows(data: Data) -> Iterator[list[str]]:
    """The header, and then a row for each image."""
    many, record, points = data.task.many_labels, data.model_labels, data.points
    places = points.places if points else []
    layout = corrections_layout(data.concepts, data.classes if many else None, places, True)
    splits = {row: name for name, rows in data.splits.items() for row in rows.tolist()}
    blank = np.full(data.concept_values.shape, np.nan)
    guesses = np.hstack([record.values, record.control] if record else [blank, blank])
    given = data.person_values.numpy()
    yield layout["header"]
    for row, name in enumerate(data.inputs.names()):
        label: Any = data.labels[row].tolist()
        cells = (
            [name, *(["0", "1", ""][one] for one in label)]
            if many
            else [name, [*data.classes, ""][label]]
        )
        cells += [_answer(c, given[row, data.concepts.span(c.name)]) for c in data.concepts]
        cells += [_points(data, row, at) for at in range(len(places))]
        numbers = ["" if np.isnan(value) else f"{value:.4f}" for value in guesses[row]]
        schema = layout["schema"] if row < 3 else ""  # it is long, and one copy is enough
        yield [*cells, splits.get(row, "train"), *numbers, schema]


def _guarded(text: str) -> str:
    return f"'{text}" if re.match(r"'*[=+\-@]", text) else text


def _answer(concept: Concept, slots: np.ndarray) -> str:
    if np.isnan(slots).any():
        return ""
    if concept.is_yes_no and 0 < (chance := float(slots @ concept.encode("yes"))) < 1:
        return f"{chance:.4f}"
    return concept.choices[int(slots.argmax() if concept.values else slots[0])]


def _points(data: Data, row: int, place: int) -> str:
    assert data.points is not None
    own = data.points.xy[(data.points.rows == row) & (data.points.indices == place)]
    return NOT_SEEN if own.isnan().any() else "; ".join(f"{x:g} {y:g}" for x, y in own.tolist())
