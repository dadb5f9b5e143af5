"""Animals with Attributes 2, in its official layout."""

import os

import numpy as np

from xbottleneck.base.checks import check_seed
from xbottleneck.base.errors import DataError, warn
from xbottleneck.base.names import quote_all
from xbottleneck.data.dataset import Data
from xbottleneck.data.splits import stratified
from xbottleneck.datasets.assembly import assemble
from xbottleneck.datasets.official import Download

_AWA_SOURCE = "Animals with Attributes 2 is at https://cvml.ista.ac.at/AwA2/: unpack AwA2-data.zip."


def awa2(
    folder: str | os.PathLike[str], *, seed: int = 0, verify: bool = True, progress: bool = True
) -> Data:
    """The 50 animals of Xian et al. (2018), with 85 binary attributes for each class.

    The official split holds out whole classes, so each class is divided 70/10/20 instead.

    Args:
        folder: ``Animals_with_Attributes2``, or the folder that holds it.
        seed: For the split.
        verify: Decode every image now.
        progress: Show a progress bar on standard error.
    """
    files = Download(folder, (".", "Animals_with_Attributes2"), _AWA_SOURCE)
    animals, names = (files.lines(name).words(1) for name in ("classes.txt", "predicates.txt"))
    lines = files.lines("predicate-matrix-binary.txt")
    if len(lines.rows) != len(animals):
        raise DataError(f"{lines.path} has {len(lines.rows)} lines for {len(animals)} classes.")
    matrix = lines.within(lines.numbers(0, len(names)), (0, 1), "0 or 1")
    root = files.find("JPEGImages")
    found = [
        sorted(p for p in (root / animal).glob("[!.]*") if p.suffix.lower() in (".jpg", ".jpeg"))
        for animal in animals
    ]
    kept = [index for index, paths in enumerate(found) if paths]
    if not kept:
        raise DataError(f"{root} has no folder of images for any class. {_SOURCE}")
    if absent := [animal for animal, paths in zip(animals, found, strict=True) if not paths]:
        warn(f"{root} has no images of {quote_all(absent)}, so those classes are left out.")
    labels = np.repeat(np.arange(len(kept)), [len(found[index]) for index in kept])
    inputs = files.images([path for paths in found for path in paths], verify, progress)
    classes = [animals[index].replace("+", " ") for index in kept]
    splits = stratified(labels, check_seed(seed))
    return assemble(inputs, labels, classes, splits, names, matrix[kept][labels])
