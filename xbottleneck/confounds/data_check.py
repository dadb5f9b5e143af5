"""`check_data`: find confounds and near-duplicate images, without a model."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.model_selection import StratifiedKFold
from torch import Tensor

from xbottleneck.base.errors import check_seed
from xbottleneck.base.files import Output
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import in_turns, sample
from xbottleneck.base.statistics import TAIL, Estimate, balanced_rate, corrected
from xbottleneck.base.text import and_more, key, printable, quote, table_text
from xbottleneck.confounds.groups import as_numbers
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import Data
from xbottleneck.data.duplicates import SIGNATURE_SIDE, near_duplicates, signature
from xbottleneck.data.finder import relative_names
from xbottleneck.data.images import file_properties, open_image
from xbottleneck.data.inputs import ImageFiles, Inputs
from xbottleneck.data.pictures import as_image
from xbottleneck.data.splits import joined_groups
from xbottleneck.display.markdown import records_csv
from xbottleneck.features.runner import item_reader, run
from xbottleneck.models.task import UNKNOWN_CLASS, as_marks
from xbottleneck.swaps.cue import CheckedCue, CueLike, checked_cues
from xbottleneck.swaps.subject import inside_border

# A confound must close significantly more than this share of the gap from chance to 100%.
_LEAST_GAIN = 0.1
_MOST_IMAGES, _MOST_CLASSES, _LEAST_IN_A_CLASS = 1000, 50, 8
_MOST_LABELS, _MOST_COLUMNS, _FOLDS, _TREES = 5, 40, 4, 16
_SIDE, _BATCH, _MOST_SHOWN = 64, 64, 8


class Confound(NamedTuple):
    """How well something other than the subject predicts the class.

    Attributes:
        name: The name of a file property, a cue or a column of the table.
        kind: ``"file"``, ``"pixels"``, ``"column"``, or ``"concept"`` for a concept's column.
        accuracy: The cross-validated balanced accuracy.
        chance: The balanced accuracy of guessing.
        label: In a multi-label task, the label that it predicts best.
    """

    name: str
    kind: str
    accuracy: Estimate
    chance: float
    label: str | None = None

    @property
    def interval(self) -> tuple[float, float]:
        """The accuracy's 95% interval, corrected for the number of predictors tested."""
        return self.accuracy.low, self.accuracy.high

    @property
    def title(self) -> str:
        what = self.name if self.kind in ("file", "pixels") else f"{self.kind} {quote(self.name)}"
        what += " with its colour mode" * (self.name == "file format" and self.kind == "file")
        return printable(f"{what}, for {self.label}" if self.label else what)

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"accuracy": float(self.accuracy), "interval": list(self.interval)}


class Duplicates(NamedTuple):
    """The row, split and class of each near-duplicate of one picture."""

    rows: list[int]
    splits: list[str]
    labels: list[str | None]

    @property
    def is_leak(self) -> bool:
        return len(set(self.splits)) > 1

    @property
    def is_conflict(self) -> bool:
        return len(set(self.labels) - {None}) > 1


@dataclass(frozen=True, repr=False)
class DataCheck:
    """The result of `check_data`.

    Attributes:
        tested: A `Confound` for every predictor that was tested, the most accurate first.
        copies: The `Duplicates` of each picture that has any. Leaks between splits come first.
        paths: Each row's file. A saved audit has none, and shows row numbers instead.
    """

    tested: list[Confound]
    copies: list[Duplicates]
    paths: Sequence[Path] | None = field(default=None, compare=False)

    @property
    def confounds(self) -> list[Confound]:
        """The tested predictors that are significantly better than chance."""
        return [c for c in self.tested if c.accuracy.low > c.chance + _LEAST_GAIN * (1 - c.chance)]

    @property
    def duplicates(self) -> list[list[Path | int]]:
        """The paths of each group of near-duplicates."""
        return list(map(self._paths, self.copies))

    @property
    def leaks(self) -> list[list[Path | int]]:
        """The groups of near-duplicates that are in more than one split."""
        return [self._paths(one) for one in self.copies if one.is_leak]

    @property
    def conflicts(self) -> list[list[Path | int]]:
        """The groups of near-duplicates whose labels differ."""
        return [self._paths(one) for one in self.copies if one.is_conflict]

    def _paths(self, copies: Duplicates) -> list[Path | int]:
        return [self.paths[row] if self.paths else row for row in copies.rows]

    def config(self) -> dict[str, Any]:
        """The saved form. It omits file names, which can be private."""
        return {
            "confounds": [one.name for one in self.confounds],
            "tested": [one.to_dict() for one in self.tested],
            "copies": [one._asdict() for one in self.copies],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        def confound(interval: list[float], accuracy: float, **rest: Any) -> Confound:
            return Confound(accuracy=Estimate(accuracy, interval[0], interval[1]), **rest)

        return cls(
            [confound(**c) for c in config["tested"]], [Duplicates(**c) for c in config["copies"]]
        )

    def to_dict(self) -> dict[str, Any]:
        groups = {"duplicates": self.duplicates, "leaks": self.leaks, "conflicts": self.conflicts}
        return {
            "confounds": [one.to_dict() for one in self.confounds],
            "tested": [one.to_dict() for one in self.tested],
            **{name: [list(map(str, one)) for one in own] for name, own in groups.items()},
        }

    def to_csv(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a row for each confound, and for each image that has a near-duplicate.

        Paths are relative to the deepest folder that holds all the images.

        Args:
            overwrite: Replace any existing file. By default, only an unedited check is replaced.
        """
        records: list[dict[str, Any]] = [
            {"finding": "confound", **c.to_dict(), "low": c.accuracy.low, "high": c.accuracy.high}
            for c in self.confounds
        ]
        names = relative_names(self.paths or ())
        for number, one in enumerate(self.copies, 1):
            about = {"group": number, "across_splits": one.is_leak, "conflict": one.is_conflict}
            files = [names[row] if names else row for row in one.rows]
            records += [
                {"finding": "duplicate", "path": str(file), "split": split, "label": label, **about}
                for file, split, label in zip(files, one.splits, one.labels, strict=True)
            ]
        text = records_csv(records) if records else "finding\n"
        return Output(path, "check of data", overwrite).write_text(text, "utf-8-sig")

    def summary(self) -> list[str]:
        """The main results, as sentences that name no file."""
        shown = [one for one in self.confounds if one.kind != "concept"][:3]
        found = " ".join(
            f"The {c.title} alone predicts the class with {c.accuracy:.0%} accuracy, where chance "
            f"is {c.chance:.0%}."
            for c in shown
        )
        return [found] * bool(shown) + [self._copies_line()] * bool(self.copies)

    def _copies_line(self) -> str:
        if not self.copies:
            return "No image has a near-duplicate."
        line = f"{sum(len(one.rows) for one in self.copies):,} images are near-duplicates."
        if self.leaks:
            line += f" Sets of copies that span splits, and so inflate scores: {len(self.leaks):,}."
        if self.conflicts:
            line += f" Sets of copies whose labels differ: {len(self.conflicts):,}."
        return line

    def answer(self) -> str:
        """Whether anything other than the subject predicts the class."""
        if any(one.kind != "concept" for one in self.confounds):
            found = self.summary()[0].replace("The", "the", 1)
            return f"Possible shortcut: {found} An audit shows whether a model uses it."
        if self.confounds:
            return "Nothing that was tried predicts the class, apart from its concepts."
        if likely := [one for one in self.tested if one.accuracy >= (1 + one.chance) / 2]:
            names = ", ".join(f"{one.title} ({one.accuracy:.0%})" for one in likely[:_MOST_SHOWN])
            return f"These may predict the class, but too few images have labels to tell: {names}."
        if names := ", ".join(one.title for one in self.tested[:_MOST_SHOWN]):
            return f"Nothing that was tried predicts the class: {names}."
        return "Too few images have labels to tell what predicts the class."

    def __repr__(self) -> str:
        blocks = [self.answer()]
        if confounds := sorted(self.confounds, key=lambda one: one.kind == "concept"):
            rows = [["predicts the class", "accuracy", "95% CI", "chance"]] + [
                [one.title, f"{one.accuracy:.0%}", one.accuracy.span, f"{one.chance:.0%}"]
                for one in confounds[:_MOST_SHOWN]
            ]
            blocks = [
                table_text(rows, {1, 3}) + and_more(len(confounds) - _MOST_SHOWN),
                "Unless it is valid evidence, each of these is a spurious correlation that a model "
                "may learn instead of the subject. An audit shows whether yours did.",
            ]
        return "\n\n".join([*blocks, self.copies_text()])

    def copies_text(self) -> str:
        """The number of near-duplicates, and the files of the first few."""
        lines = [self._copies_line()]
        for one in self.copies[:_MOST_SHOWN]:
            each = zip(self._paths(one)[:3], one.splits, one.labels, strict=False)
            files = "; ".join(
                f"{file} ({split}, {label or 'no label'})" for file, split, label in each
            )
            lines.append(printable(f"  {files}{'; ...' * (len(one.rows) > 3)}"))
        return "\n".join(lines)


def check_data(
    data: DataLike,
    *,
    cues: CueLike | Iterable[CueLike] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> DataCheck:
    """Find spurious correlations with the class, and near-duplicate images.

    Args:
        data: The images of all splits. Without labels, only near-duplicates are looked for.
        cues: As for `audit`. Cues that have `Cue.measure` are tested: by default, border and tone.
        seed: The seed for sampling images.
        progress: Show a progress bar on standard error.
    """
    chosen, seed = checked_cues(cues), check_seed(seed)
    return checked_data(as_data(data, progress=progress), chosen, seed, progress)


def checked_data(data: Data, cues: Sequence[CheckedCue], seed: int, progress: bool) -> DataCheck:
    shape, copies = data.inputs.tensor_shape, getattr(data.inputs, "copies", None)
    reader = _SmallImages(data.inputs, progress) if shape is None or len(shape) == 3 else None
    if copies is None and reader:
        images = reader.each(data.rows("all"), "Looking for copies")
        copies = near_duplicates(list(map(signature, images)))
    elif copies is None:
        copies = np.unique([data.inputs.stamp(row) for row in range(len(data))], False, True)[1]
    rows = one_of_each_case(copies, data.units, seed)
    return DataCheck(_predictors(data, rows, reader, cues, seed), _copies(data, copies), data.paths)


def one_of_each_case(copies: np.ndarray, units: Tensor, seed: int) -> Tensor:
    """One shuffled row for each patient or set of copies, which a predictor could memorise."""
    cases = joined_groups(copies.tolist(), units.numpy())
    rows = sample(torch.arange(len(cases)), None, seed)
    return rows[np.sort(np.unique(cases[rows], return_index=True)[1])]


class _SmallImages:
    def __init__(self, inputs: Inputs, progress: bool) -> None:
        self._inputs, self._progress = inputs, progress
        if inputs.tensor_shape:
            some: Any = [inputs[row] for row in range(0, len(inputs), len(inputs) // _BATCH + 1)]
            self._low, self._high = map(float, torch.stack(some).aminmax())

    def _read(self, row: int) -> Image.Image:
        inputs = self._inputs
        if isinstance(inputs, ImageFiles):
            item: Any = open_image(inputs.paths[row], inputs.decoding, SIGNATURE_SIDE)
        elif isinstance(item := inputs[row], Tensor):
            pixels = (item.float() - self._low) / (self._high - self._low or 1)
            item = as_image(pixels)
        return item.resize((_SIDE, _SIDE), reducing_gap=3).convert("RGB")

    def each(self, rows: Tensor, title: str) -> Iterator[Image.Image]:
        read = item_reader(self._read, self._inputs.workers)
        batches = run(lambda _, images: images, read, rows, _BATCH, title * self._progress)
        return itertools.chain.from_iterable(batches)


def _copies(data: Data, copies: np.ndarray) -> list[Duplicates]:
    splits = np.full(len(data), "no split", dtype=object)
    for name, rows in data.splits.items():
        splits[rows.numpy()] = name

    def label(row: int) -> str | None:
        own = data.labels[row][None]
        if not data.task.is_known(own):
            return None
        indices = as_marks(own, len(data.classes))[0].nonzero().flatten()
        return ", ".join(data.classes[at] for at in indices) or "none"

    (repeats,) = np.nonzero(np.bincount(copies)[copies] > 1)
    groups = (repeats[at] for at in pd.Series(repeats).groupby(copies[repeats]).indices.values())
    found = [
        Duplicates(own.tolist(), splits[own].tolist(), list(map(label, own))) for own in groups
    ]
    return sorted(found, key=lambda one: (not one.is_leak, not one.is_conflict, one.rows))


def _predictors(
    data: Data, rows: Tensor, reader: _SmallImages | None, cues: Sequence[CheckedCue], seed: int
) -> list[Confound]:
    targets: dict[str | None, Tensor] = {None: data.labels}
    if data.labels.ndim == 2:
        commonest = (data.labels == 1).sum(0).argsort(descending=True, stable=True)[:_MOST_LABELS]
        targets = {data.classes[at]: data.labels[:, at].long() for at in commonest}
    tried = []
    for label, classes in targets.items():
        own = rows[classes[rows] != UNKNOWN_CLASS]
        indices, sizes = classes[own].unique(return_counts=True)
        order = sizes.argsort(descending=True, stable=True)[:_MOST_CLASSES]
        if len(kept := indices[order][sizes[order] >= _LEAST_IN_A_CLASS]) < 2:
            continue
        own = own[torch.isin(classes[own], kept)]
        own = in_turns(own, classes[own])[:_MOST_IMAGES]
        for name, kind, values in _measures(data, own.tolist(), reader, cues, seed):
            hits = _held_out_hits(values, classes[own], seed)
            tried.append((name, kind, label, classes[own], hits))
    tail = corrected(TAIL, sum(hits is not None for *_, hits in tried))
    best: dict[tuple[str, str], Confound] = {}
    for name, kind, label, truth, hits in tried:
        chance = 1 / len(truth.unique())
        accuracy = Estimate(chance, chance, chance)
        if hits is not None:
            accuracy = balanced_rate(hits, truth, tail=tail, is_cross_validated=True)
        found = Confound(name, kind, accuracy, chance, label)
        # Compare lower bounds, so that a lucky score on a rare label does not hide a confound.
        best[name, kind] = max(best.get((name, kind), found), found, key=lambda c: c.accuracy.low)
    return sorted(best.values(), key=lambda one: -one.accuracy)


def _measures(
    data: Data, rows: list[int], reader: _SmallImages | None, cues: Sequence[CheckedCue], seed: int
) -> Iterator[tuple[str, str, np.ndarray]]:
    """The name, the kind and the values for ``rows`` of each possible confound."""
    if data.paths:
        each = (file_properties(data.paths[row]) for row in rows)
        widths, heights, formats, steps = map(np.array, zip(*each, strict=True))
        yield "image size", "file", np.stack([widths, heights, widths / heights], 1)
        yield "file format", "file", pd.factorize(formats, sort=True)[0]
        yield "JPEG quality", "file", steps
    if reader and (measuring := [cue for cue in cues if cue.can_measure]):
        pixels = list(map(np.asarray, reader.each(torch.tensor(rows), "Checking the data")))
        images = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 255
        for cue in measuring:
            yield cue.name, "pixels", cue.measure(images, inside_border(images)).numpy()
    concepts = {key(name) for name, role in data.roles.items() if role == "concept"}
    for name in sorted(data.columns, key=lambda name: key(name) in concepts)[:_MOST_COLUMNS]:
        values = data.columns[name][rows].remove_unused_categories()
        numbers, count = as_numbers(values), len(values.categories)
        is_measured = numbers is not None and bool((numbers % 1 > 0).any())
        # Ids are skipped and codes are shuffled, since both may follow a table sorted by class.
        if is_measured or count < len(rows) / 2:
            codes = np.random.default_rng(seed).permutation(count + 1)[values.codes]
            known = codes if numbers is None else np.nan_to_num(numbers, nan=-1e9)
            yield name, "concept" if key(name) in concepts else "column", known


def _held_out_hits(values: np.ndarray, classes: Tensor, seed: int) -> Tensor | None:
    """Whether cross-validated extra trees predict each class. None if the values are constant."""
    x = values.reshape(len(classes), -1).astype(np.float64).clip(-1e30, 1e30)
    if (x == x[0]).all():
        return None
    y = np.unique(classes.numpy(), return_inverse=True)[1]
    trees, hits = ExtraTreesClassifier(_TREES, min_samples_leaf=2, random_state=seed), 0 * y
    with quiet_fitting():
        for fitted, held in StratifiedKFold(_FOLDS).split(x, y):
            chances = trees.fit(x[fitted], y[fitted]).predict_proba(x[held])
            # Divide by the class frequencies, so that every class has the same weight.
            hits[held] = (chances / np.bincount(y[fitted])).argmax(1) == y[held]
    return torch.from_numpy(hits).bool()
