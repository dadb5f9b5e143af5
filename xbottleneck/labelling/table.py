"""Annotated data as a table that a person can edit, in the format of the corrections."""

import csv
import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from xbottleneck.base.errors import StorageError, UsageError
from xbottleneck.base.files import write_file
from xbottleneck.data.dataset import Data
from xbottleneck.data.schema import Concept
from xbottleneck.data.tables.corrections import NOT_SEEN, corrections_layout, read_corrections
from xbottleneck.data.tables.reading import read_tables


def image_names(data: Data) -> list[str]:
    """Each row's path within the folder that holds them all; or its number, if it is no file."""
    if data.paths is None:
        return [f"row {row}" for row in range(len(data))]
    root = os.path.commonpath({path.parent for path in data.paths})
    return [path.relative_to(root).as_posix() for path in data.paths]


def check_table_target(data: Data, out: str | os.PathLike[str]) -> None:
    """Refuse to overwrite a person's labels, unless the data has them too."""
    target = Path(out).expanduser()
    if target.suffix.lower() != ".csv" or data.paths is None:
        raise UsageError(f"out must be a .csv file, and the images must be files; got {target}.")
    if not target.exists():
        return
    own = read_corrections(read_tables(target, target.parent))
    columns = [own.table.find(name) for name in own.concepts.names] if own else []
    written = sum(column.known.total() for column in columns if column)
    held = sum(
        int((~data.person_values[:, data.concepts.span(c.name).start].isnan()).sum())
        for c in data.concepts
    )
    if not (own and own.model) or written > held:
        raise StorageError(
            f"{target} has labels that would be lost. Choose another file, or load them first."
        )


def write_table(data: Data, out: str | os.PathLike[str]) -> Path:
    many, record, points = data.task.many_labels, data.model_labels, data.points
    places = points.places if points else []
    layout = corrections_layout(data.concepts, data.classes if many else None, places, True)
    splits = {row: name for name, rows in data.splits.items() for row in rows.tolist()}
    blank = np.full(data.concept_values.shape, np.nan)
    guesses = np.hstack([record.values, record.control] if record else [blank, blank])
    given, text = data.person_values.numpy(), io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_guarded, layout["header"]))
    for row, name in enumerate(image_names(data)):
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
        writer.writerow([*map(_guarded, cells), splits.get(row, "train"), *numbers, schema])
    # The byte-order mark tells Excel that it is UTF-8.
    return write_file(Path(out).expanduser(), lambda: text.getvalue().encode("utf-8-sig"))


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
