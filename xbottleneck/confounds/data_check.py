"""`check_data`: what gives the class away, and which images are copies. It needs no model."""

import functools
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
from xbottleneck.data.inputs import ImageFiles, Inputs, as_image
from xbottleneck.data.splits import joined_groups
from xbottleneck.data.workers import read_batches
from xbottleneck.display.markdown import records_csv
from xbottleneck.features.runner import run
from xbottleneck.models.task import UNKNOWN_CLASS
from xbottleneck.swaps.cue import CheckedCue, CueLike, checked_cues
from xbottleneck.swaps.subject import inside_border

# Something predicts the class if it surely gets this much of the way from chance to perfect.
_LEAST_GAIN = 0.1
_MOST_IMAGES, _MOST_CLASSES, _LEAST_IN_A_CLASS = 1000, 50, 8
_MOST_LABELS, _MOST_COLUMNS, _FOLDS, _TREES = 5, 40, 4, 16
_SIDE, _BATCH, _MOST_SHOWN = 64, 64, 8


class Confound(NamedTuple):
    """How well something other than the subject predicts the class.

    Attributes:
        name: A fact of the files, a cue, or a column of the table.
        kind: ``"file"``, ``"pixels"``, ``"column"``, or ``"concept"`` for a column taken as one.
        accuracy: The mean over the classes, on images that the predictor did not learn from.
        chance: What guessing gets.
        label: With many labels, the one that it predicts best.
    """

    name: str
    kind: str
    accuracy: Estimate
    chance: float
    label: str | None = None

    @property
    def interval(self) -> tuple[float, float]:
        """That of the accuracy, with 95% confidence after a correction for all that was tried."""
        return self.accuracy.low, self.accuracy.high

    @property
    def title(self) -> str:
        what = self.name if self.kind in ("file", "pixels") else f"{self.kind} {quote(self.name)}"
        what += " with its colour mode" * (self.name == "file format" and self.kind == "file")
        return printable(f"{what}, for {self.label}" if self.label else what)

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"accuracy": float(self.accuracy), "interval": list(self.interval)}


class Duplicates(NamedTuple):
    """Near-duplicates of one picture: each one's row, split and class."""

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
    """What `check_data` gives.

    Attributes:
        tested: A `Confound` for all that was tried, the most accurate first.
        copies: The `Duplicates` of each picture that has any, those in several splits first.
        paths: Each row's file. Without them, as in a saved audit, rows stand in for paths.
    """

    tested: list[Confound]
    copies: list[Duplicates]
    paths: Sequence[Path] | None = field(default=None, compare=False)

    @property
    def confounds(self) -> list[Confound]:
        """Those that predict the class."""
        return [c for c in self.tested if c.accuracy.low > c.chance + _LEAST_GAIN * (1 - c.chance)]

    @property
    def duplicates(self) -> list[list[Path | int]]:
        """The paths of each group of near-duplicates."""
        return list(map(self._paths, self.copies))

    @property
    def leaks(self) -> list[list[Path | int]]:
        """Those groups that are in more than one split."""
        return [self._paths(one) for one in self.copies if one.is_leak]

    @property
    def conflicts(self) -> list[list[Path | int]]:
        """Those groups whose labels differ."""
        return [self._paths(one) for one in self.copies if one.is_conflict]

    def _paths(self, copies: Duplicates) -> list[Path | int]:
        return [self.paths[row] if self.paths else row for row in copies.rows]

    def config(self) -> dict[str, Any]:
        """Without the files' names, which can be private."""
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

        An image is named by its path from the deepest folder that holds them all.

        Args:
            overwrite: Replace whatever is there, and not only an unedited output of this kind.
        """
        records: list[dict[str, Any]] = [
            {
                "finding": "confound",
                **one.to_dict(),
                "low": one.interval[0],
                "high": one.interval[1],
            }
            for one in self.confounds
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
        """In sentences that name no file."""
        shown = [one for one in self.confounds if one.kind != "concept"][:3]
        each = (
            f"{one.title} ({one.accuracy:.0%}, where chance is {one.chance:.0%})" for one in shown
        )
        lines = [f"The class can be told without the subject, from: {'; '.join(each)}."] * bool(
            shown
        )
        if self.copies:
            count = sum(len(one.rows) for one in self.copies)
            line = f"{count:,} images are near-duplicates."
            if self.leaks:
                line += (
                    f" Pictures in several splits, which flatter the scores: {len(self.leaks):,}."
                )
            if self.conflicts:
                line += f" Pictures with different labels: {len(self.conflicts):,}."
            lines.append(line)
        return lines

    def __repr__(self) -> str:
        blocks = ["Too few images have labels to tell what predicts the class."]
        if confounds := sorted(self.confounds, key=lambda one: one.kind == "concept"):
            rows = [["predicts the class", "accuracy", "95% interval", "chance"]] + [
                [one.title, f"{one.accuracy:.0%}", one.accuracy.span, f"{one.chance:.0%}"]
                for one in confounds[:_MOST_SHOWN]
            ]
            blocks = [
                table_text(rows, {1, 3}) + and_more(len(confounds) - _MOST_SHOWN),
                "Unless it is fair evidence, a model may learn any of these in place of the "
                "subject. An audit shows whether yours did.",
            ]
        elif likely := [one for one in self.tested if one.accuracy >= (1 + one.chance) / 2]:
            names = ", ".join(f"{one.title} ({one.accuracy:.0%})" for one in likely[:_MOST_SHOWN])
            blocks = [
                f"These may predict the class, but too few images have labels to tell: {names}."
            ]
        elif self.tested:
            names = ", ".join(one.title for one in self.tested[:_MOST_SHOWN])
            blocks = [f"Nothing that was tried predicts the class: {names}."]
        lines = self.summary()[-1:] if self.copies else ["No image has a near-duplicate."]
        for one in self.copies[:_MOST_SHOWN]:
            each = zip(self._paths(one)[:3], one.splits, one.labels, strict=False)
            files = "; ".join(
                f"{file} ({split}, {label or 'no label'})" for file, split, label in each
            )
            lines.append(printable(f"  {files}{'; ...' * (len(one.rows) > 3)}"))
        return "\n\n".join([*blocks, "\n".join(lines)])


def check_data(
    data: DataLike,
    *,
    cues: CueLike | Iterable[CueLike] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> DataCheck:
    """Find what predicts the class without the subject, and the images that are copies of others.

    Args:
        data: Images, in all of their splits. Without labels, only copies are looked for.
        cues: As for `audit`. Those that can `Cue.measure` are tried: by default, border and tone.
        seed: For the images that it samples.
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
    """Rows, shuffled. Copies, or images of one patient, would let a predictor learn by heart."""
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
        read = functools.partial(
            read_batches, self._read, lambda _, items: list(items), workers=self._inputs.workers
        )
        batches = run(
            lambda _, images: images, read, rows, _BATCH, title if self._progress else None
        )
        return itertools.chain.from_iterable(batches)


def _copies(data: Data, copies: np.ndarray) -> list[Duplicates]:
    splits = np.full(len(data), "no split", dtype=object)
    for name, rows in data.splits.items():
        splits[rows.numpy()] = name

    def label(row: int) -> str | None:
        own = data.labels[row]
        if (own == UNKNOWN_CLASS).all():
            return None
        indices = (own == 1).nonzero().flatten() if own.ndim else own[None]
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
        # By the lower end, so that a rare label's luck does not hide another's confound.
        best[name, kind] = max(best.get((name, kind), found), found, key=lambda c: c.accuracy.low)
    return sorted(best.values(), key=lambda one: -one.accuracy)


def _measures(
    data: Data, rows: list[int], reader: _SmallImages | None, cues: Sequence[CheckedCue], seed: int
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Names, kinds, and some numbers for each row."""
    if data.paths:
        each = (file_properties(data.paths[row]) for row in rows)
        widths, heights, formats, steps = map(np.array, zip(*each, strict=True))
        yield "image size", "file", np.stack([widths, heights, widths / heights], 1)
        yield "file format", "file", pd.factorize(formats, sort=True)[0]
        yield "JPEG quality", "file", steps
    if reader and (measuring := [cue for cue in cues if cue.can_measure]):
        pixels = np.stack(
            [np.asarray(one) for one in reader.each(torch.tensor(rows), "Checking the data")]
        )
        images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
        for cue in measuring:
            yield cue.name, "pixels", cue.measure(images, inside_border(images)).numpy()
    concepts = {key(name) for name, role in data.roles.items() if role == "concept"}
    for name in sorted(data.columns, key=lambda name: key(name) in concepts)[:_MOST_COLUMNS]:
        values = data.columns[name][rows].remove_unused_categories()
        numbers, count = as_numbers(values), len(values.categories)
        is_measured = numbers is not None and bool((numbers % 1 > 0).any())
        # An id follows the order of the table, and so perhaps the class. So may a value's code.
        if is_measured or count < len(rows) / 2:
            codes = np.random.default_rng(seed).permutation(count + 1)[values.codes]
            known = codes if numbers is None else np.nan_to_num(numbers, nan=-1e9)
            yield name, "concept" if key(name) in concepts else "column", known


def _held_out_hits(values: np.ndarray, classes: Tensor, seed: int) -> Tensor | None:
    """Whether extra trees that were fitted to other images predict each one's class.

    It is None if the values are all the same.
    """
    x = values.reshape(len(classes), -1).astype(np.float64).clip(-1e30, 1e30)
    if (x == x[0]).all():
        return None
    y = np.unique(classes.numpy(), return_inverse=True)[1]
    trees, hits = ExtraTreesClassifier(_TREES, min_samples_leaf=2, random_state=seed), 0 * y
    with quiet_fitting():
        for fitted, held in StratifiedKFold(_FOLDS).split(x, y):
            chances = trees.fit(x[fitted], y[fitted]).predict_proba(x[held])
            # Each class counts alike, so the answer is the one whose chance has risen most.
            hits[held] = (chances / np.bincount(y[fitted])).argmax(1) == y[held]
    return torch.from_numpy(hits).bool()
