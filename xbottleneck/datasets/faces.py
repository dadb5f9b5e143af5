"""CelebA, with the task of "Concept Embedding Models"."""

import itertools
import os
import statistics

import numpy as np

from xbottleneck.base.checks import check_choice, check_count, check_seed
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.data.dataset import Data
from xbottleneck.data.splits import SPLITS, stratified
from xbottleneck.datasets.assembly import assemble
from xbottleneck.datasets.official import Download, Lines

_CELEBA_SOURCE = (
    "CelebA is at https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html: get list_attr_celeba.txt and "
    "list_eval_partition.txt, and unpack img_align_celeba.zip beside them."
)
_PLACES = (".", "celeba", "Anno", "Eval", "Img")


def celeba(
    folder: str | os.PathLike[str],
    *,
    attributes: int = 8,
    concepts: int = 6,
    every: int = 12,
    split: str = "random",
    seed: int = 0,
    verify: bool = True,
    progress: bool = True,
) -> Data:
    """The faces of Liu et al. (2015). The class is the combination of the most balanced attributes.

    Only some of those are concepts, so the concepts are incomplete. A class is named by its
    attributes' digits, such as "10110010", and only the combinations that occur are classes.

    Args:
        folder: Holds ``list_attr_celeba.txt`` (or ``.csv``) and ``img_align_celeba``.
        attributes: How many make up the class.
        concepts: How many of them are concepts, the most balanced first.
        every: Use one image in so many.
        split: ``"random"`` for the paper's 70/10/20, or ``"official"`` for the partition file's,
            in which no person is in two splits.
        seed: For the random split.
        verify: Decode every image now.
        progress: Show a progress bar on standard error.
    """
    check_choice("split", split, ("random", "official"))
    files = Download(folder, _PLACES, _CELEBA_SOURCE)
    names, lines = _attribute_table(files.lines("list_attr_celeba.txt", "list_attr_celeba.csv"))
    if not check_count("concepts", concepts) <= check_count("attributes", attributes) <= len(names):
        raise UsageError(
            f"concepts ({concepts}) cannot exceed attributes ({attributes}), nor those the file's "
            f"{len(names)}."
        )
    present = lines.within(lines.numbers(1, len(names) + 1), (-1, 0, 1), "1 or -1") == 1
    chosen = abs(2 * present.sum(0) - len(present)).argsort(kind="stable")[:attributes]
    present = present[:: check_count("every", every), chosen]
    images = [words[0] for _, words in lines.rows[::every]]
    combinations, labels = np.unique(present, axis=0, return_inverse=True)
    if split == "official":
        parts = files.lines("list_eval_partition.txt", "list_eval_partition.csv").by_key(images)
        splits = np.array(SPLITS)[
            parts.within(parts.numbers(1, 2), range(3), "0, 1 or 2").astype(int)
        ]
    else:
        splits = stratified(labels.ravel(), check_seed(seed))
    root = files.find("img_align_celeba")
    root = root / root.name if (root / root.name).is_dir() else root
    inputs = files.images([root / name for name in images], verify, progress)
    classes = ["".join(map(str, row)) for row in combinations.astype(int)]
    named = [names[column] for column in chosen[:concepts]]
    return assemble(inputs, labels.ravel(), classes, splits.ravel(), named, present[:, :concepts])


def _attribute_table(lines: Lines) -> tuple[list[str], Lines]:
    """The official file has a count and then the names; a CSV may also name its first column."""
    first = lines.rows[0][1]
    count = int(first[0]) if len(first) == 1 and first[0].isdecimal() else None
    width = statistics.mode(len(words) for _, words in reversed(lines.rows))
    rows = list(itertools.dropwhile(lambda row: len(row[1]) < max(width - 1, 2), lines.rows))
    if len(rows) < 2 or len(rows) - 1 < (count or 0):
        raise DataError(f"{lines.path} is cut short: it lists {max(len(rows) - 1, 0):,} images.")
    (_, header), body = rows[0], rows[1:]
    has_label = len(header) == width
    return header[has_label:], Lines(lines.path, body)
