"""Which image has which labels, before any image is opened."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from xbottleneck.base.errors import DataError, warn
from xbottleneck.data.finder import ImageFinder
from xbottleneck.data.images import SUFFIXES, describe_unread
from xbottleneck.data.points import Clicks
from xbottleneck.data.schema import Concepts


@dataclass
class Listing:
    """A row for each image that was found.

    Attributes:
        labels: Each row's class. With many labels for each image they are all None, and
        label_matrix: is N×C in the order of ``label_names``: 1 if present, 0 if not, -1 if unknown.
        label_names: Otherwise the order of the classes, if the table gives one.
        values: N×k: the concepts, as a person gave them.
        model_values: N×k: as an annotator gave them, and
        control_values: what it gave for meaningless words.
        missing: A line for each image that was not found.
        subjects: For each column that may say whom an image is of, a number for each row, or -1.
        roles: What each column of the table was taken for.
        left_out: What was passed over, in sentences.
    """

    paths: list[Path]
    labels: list[str | None]
    splits: np.ndarray | None
    values: np.ndarray
    concepts: Concepts = field(default_factory=Concepts)
    origins: dict[tuple[str, str], str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    label_names: list[str] = field(default_factory=list)
    label_matrix: np.ndarray | None = None
    model_values: np.ndarray | None = None
    control_values: np.ndarray | None = None
    clicks: Clicks = field(default_factory=dict)
    subjects: dict[str, np.ndarray] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    is_per_class: bool = False


def from_folders(finder: ImageFinder) -> Listing:
    paths, splits, left_out = finder.files, None, describe_unread(finder.unread, finder.folder)
    if not paths:
        advice = left_out[0] if left_out else f"These suffixes count: {' '.join(sorted(SUFFIXES))}"
        raise DataError(f"There are no images under {finder.folder}. {advice}")
    if finder.has_split_folders:
        if outside := [path for path in paths if not finder.split_of(path)]:
            left_out.append(
                f"Images outside the split folders{finder.example(outside)} are left out: "
                f"{len(outside):,} in all."
            )
        paths = [path for path in paths if finder.split_of(path)]
        splits = np.array([finder.split_of(path) for path in paths])
    for sentence in left_out:
        warn(sentence)
    if masks := finder.masks:
        left_out.append(f"{len(masks):,} masks{finder.example(masks)} are left out.")
    values = np.empty((len(paths), 0), dtype=np.float32)
    return Listing(paths, finder.classes_of(paths), splits, values, left_out=left_out)
