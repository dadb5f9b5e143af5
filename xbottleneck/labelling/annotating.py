"""`annotate`: concept labels from words, and the table of them that a person can edit."""

import csv
import dataclasses
import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from xbottleneck.base.devices import DeviceLike, choose_device
from xbottleneck.base.errors import DataError, UsageError, check_seed, warn
from xbottleneck.base.files import Output
from xbottleneck.base.seeding import seeded
from xbottleneck.base.text import as_truth, key, quote
from xbottleneck.data.alignment import align_concepts
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.corrections import NOT_SEEN, corrections_layout, read_corrections
from xbottleneck.data.dataset import Data, lay_under
from xbottleneck.data.schema import Concept, Concepts
from xbottleneck.data.tables.reading import read_tables
from xbottleneck.features.cache import CacheLike
from xbottleneck.labelling import wording
from xbottleneck.labelling.annotators import AnnotatorLike, CheckedAnnotator, Query
from xbottleneck.labelling.checks import check_words


class LabelsOutput(Output):
    """The table that `annotate` writes. It may be replaced only if no label in it would be lost.

    Args:
        data: The data before annotating.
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
            return "is not a table that annotate wrote"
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
    task, record, points = data.task, data.model_labels, data.points
    places = points.places if points else []
    layout = corrections_layout(data.concepts, task.label_columns(data.classes), places, True)
    splits = {row: name for name, rows in data.splits.items() for row in rows.tolist()}
    blank = np.full(data.concept_values.shape, np.nan)
    guesses = np.hstack([record.values, record.control] if record else [blank, blank])
    given = data.person_values.numpy()
    yield layout["header"]
    for row, name in enumerate(data.inputs.names()):
        cells = [name, *task.cells(data.labels[row], data.classes)]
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


def annotate(
    data: DataLike,
    concepts: wording.WordsLike,
    *,
    annotator: AnnotatorLike = "siglip",
    template: str | Sequence[str] = wording.TEMPLATE,
    phrases: wording.Phrases | None = None,
    control: bool = True,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    device: DeviceLike = "auto",
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
) -> Data:
    """New `Data`, with soft concept labels made from text wherever a person has given none.

    They are marked as model-labelled. `fit` learns from them, and nothing is scored against them.

    Args:
        data: Pictures or a folder. Its own concepts and labels are kept.
        concepts: A list of phrases (yes/no), a dict of name to values, ``data.concepts``, or a
            text file with one on each line.
        annotator: One of ``xb.available("annotators")``, or a name and a dict of its options. It
            may also be the name or folder of a transformers image-text model, or an object with
            ``embed_images`` and ``embed_texts``.
        template: A sentence with ``{}`` where a phrase goes, or a list of them.
        phrases: One or more phrasings in place of a name, under ``"concept"`` for a yes/no concept
            and under ``"concept=value"`` for a value.
        control: Annotate meaningless words too, as a control for `evaluate`.
        out: A CSV file to write, which a person can edit and `load_images` reads.
        overwrite: Replace that file even if it holds something that ``data`` lacks.
        device: Where the annotator runs. ``"auto"`` takes an accelerator if there is one.
        seed: Seeds the meaningless words, and the split of a folder.
        cache: False to cache no image embeddings, or a folder to cache them in.
        progress: Show progress bars on standard error.
    """
    templates, ask = wording.check_templates(template), CheckedAnnotator(annotator)
    data = as_data(data, seed=check_seed(seed), progress=progress)
    if data.inputs.tensor_shape is not None:
        raise DataError(
            "An annotator needs pictures, but these inputs are tensors, already preprocessed for "
            "another model. Give the folder, or a data set with no transform."
        )
    words = wording.as_words(concepts, data.concepts, phrases)
    named, questions = words.concepts, wording.as_questions(words.concepts)
    kept = [named[c.name] if c in named else c for c in data.concepts]
    every = Concepts([*kept, *(c for c in named if c not in data.concepts)])
    given = align_concepts(data, every, data.person_values)
    output = None if out is None else LabelsOutput(out, data, overwrite)
    place = choose_device(device)
    neutral = wording.fill(templates, [""])

    def answers(asked: Concepts, phrasings: list[list[str]]) -> Tensor:
        texts = [wording.fill(templates, own) for own in phrasings]
        with seeded(seed):
            return ask(Query(data.inputs, asked, texts, neutral, place, cache, progress))

    def merged(new: Tensor, old: Tensor | None) -> Tensor:
        values = (
            torch.full_like(given, torch.nan) if old is None else align_concepts(data, every, old)
        )
        for concept in named:
            block = new[:, questions.span(concept.name)]
            if concept.is_yes_no:
                yes, no = (torch.tensor(concept.encode(word)) for word in ("yes", "no"))
                block = block * yes + (1 - block) * no
            values[:, every.span(concept.name)] = block
        return values

    values = answers(questions, wording.slot_phrases(words))
    controls = torch.full_like(values, torch.nan)
    if control:
        made_up = wording.meaningless_phrases(len(questions.slots), seed)
        controls = answers(_renamed(questions, made_up), made_up)
    earlier = data.model_labels
    values, record = lay_under(
        given,
        merged(values, earlier.values if earlier else None),
        merged(controls, earlier.control if earlier else None),
    )
    result = dataclasses.replace(data, concept_values=values, concepts=every, model_labels=record)
    if record is not None and (failures := check_words(result).describe_failures()):
        warn(f"{failures} Reword them, or label images for them.")
    if output is not None:
        output.write_labels(result)
    return result


def _renamed(concepts: Concepts, phrases: list[list[str]]) -> Concepts:
    """Concepts with the same slots and groups, but named by a phrase for each slot."""
    groups, renamed = {name: f"group {at}" for at, name in enumerate(concepts.groups)}, []
    for concept in concepts:
        own = tuple(phrase for (phrase,) in phrases[concepts.span(concept.name)])
        renamed.append(Concept(own[0], own if concept.values else None, groups[concept.group]))
    return Concepts(renamed)
