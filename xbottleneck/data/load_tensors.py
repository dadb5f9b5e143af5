"""`load_tensors`: load tensors or arrays that are in memory."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xbottleneck.base.errors import DataError, check_seed, first_line
from xbottleneck.base.text import key, quote, quote_all, shape_text, suggest
from xbottleneck.data.dataset import Data, rows_by_split
from xbottleneck.data.inputs import ImageArrays, Inputs, Tensors
from xbottleneck.data.interventions import find_impossible
from xbottleneck.data.schema import Concepts, ConceptsLike
from xbottleneck.data.splits import require_split, stratified
from xbottleneck.data.tables.table import find_typo
from xbottleneck.models.task import UNKNOWN_CLASS, ClassesLike, class_names, index_labels, task_of


def load_tensors(
    inputs: Any,
    labels: Any = None,
    concepts: Any = None,
    *,
    concept_names: ConceptsLike | None = None,
    classes: ClassesLike | None = None,
    split: str | Sequence[str] | Mapping[str, Any] | None = None,
    many_labels: bool | None = None,
    seed: int = 0,
) -> Data:
    """A data set over tensors or arrays in memory.

    Args:
        inputs: N inputs, already preprocessed. Or N images of type uint8, which get the model's
            preprocessing: N×H×W, or with 1 or 3 channels, first or last.
        labels: N class indices (-1 or NaN for unknown), or N class names (None for unknown).
            Or N×C with a column for each label: 1 if present, 0 if not, -1 or NaN if unknown.
        concepts: N×k values from 0 to 1, with NaN for unknown.
        concept_names: What the k columns are, in any form that `Concepts` takes.
        classes: The class names, or their count.
        split: A split name for each row, one name for all rows, or a dict of split name to row
            indices or a mask. By default a stratified 70/10/20 split is made.
        many_labels: Whether N×C labels are multi-label. Needed only if no row has several.
        seed: Seeds the split.
    """
    x = _tensor("inputs", inputs)
    if x.ndim < 2 or len(x) == 0:
        raise DataError(
            f"inputs must be N×…, with a row for each input; got {shape_text(x.shape)}."
        )
    if x.is_floating_point():
        for start in range(0, len(x), 1024):
            bad = (~x[start : start + 1024].isfinite()).flatten(1).any(1).nonzero()
            if len(bad):
                raise DataError(f"inputs, row {start + int(bad[0])}: it holds NaN or infinity.")
    names, indices = read_labels(labels, classes, len(x), many_labels)
    schema, values = read_concept_values(concepts, concept_names, len(x))
    if split is None:
        splits = stratified(indices.numpy(), check_seed(seed))
    else:
        splits = _given_splits(split, len(x))
    task = task_of(indices.ndim == 2)
    return Data(_inputs(x), indices, values, schema, names, rows_by_split(splits), task=task)


def _inputs(x: Tensor) -> Inputs:
    """uint8 arrays in the shape of images count as images, as they do in a torch data set."""
    is_colour = x.ndim == 4 and 3 in (x.shape[1], x.shape[3])
    if is_colour and x.dtype != torch.uint8 and not x.is_floating_point():
        raise DataError(
            f"inputs holds images of {x.dtype}. Convert them to uint8, and they get the model's "
            "preprocessing; or preprocess them yourself, and pass floating-point tensors."
        )
    if x.dtype != torch.uint8 or x.ndim not in (3, 4):
        return Tensors(x)
    if x.ndim == 3:
        return ImageArrays(x.cpu().numpy())
    layouts = [one for one in (x, x.permute(0, 2, 3, 1)) if one.shape[3] in (1, 3)]
    if len(layouts) != 1:
        raise DataError(
            f"inputs holds uint8 of {shape_text(x.shape)}, and it is not clear which axis has the "
            "channels: an image has 1 or 3, first or last. Select those; or preprocess the inputs "
            "yourself, and pass floating-point tensors of N×C×H×W."
        )
    return ImageArrays(layouts[0].squeeze(3).cpu().numpy())


def _tensor(name: str, given: Any) -> Tensor:
    try:
        if isinstance(given, list | tuple) and given and isinstance(given[0], Tensor):
            given = torch.stack(list(given))
        if isinstance(given, pd.DataFrame):
            given = given.to_numpy(dtype=float, na_value=np.nan)
        if isinstance(given, Tensor):
            return given.detach()
        array = np.asarray(given)
        array = array.astype(float) if array.dtype == object else array
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"{name} must be a tensor or array of numbers: {first_line(error)}."
        ) from error


def _check_rows(name: str, shape: Sequence[int], dimensions: int, count: int) -> None:
    if len(shape) != dimensions or shape[0] != count:
        wanted = f"{count}" if dimensions == 1 else f"{count}×k"
        raise DataError(
            f"{name} must have shape {wanted}, a row for each input; got {shape_text(shape)}."
        )


def read_labels(
    labels: Any, classes: ClassesLike | None, count: int, many: bool | None
) -> tuple[list[str], Tensor]:
    """The class names, and labels as `Data` holds them."""
    names = None if classes is None else class_names(classes)
    if labels is None:
        shape = (count, len(names)) if many and names else (count,)
        return names or [], torch.full(shape, UNKNOWN_CLASS)
    if isinstance(labels, pd.DataFrame) and all(isinstance(c, str) for c in labels.columns):
        names = names or (class_names(labels.columns) if many or labels.shape[1] > 1 else None)
    flat = () if isinstance(labels, Tensor) else np.asarray(labels, dtype=object).flat
    if not many and any(isinstance(x, str) for x in flat):
        _check_rows("labels", np.shape(labels), 1, count)
        return _named_labels([None if pd.isna(x) else str(x) for x in labels], names)
    numbers = _tensor("labels", labels).cpu().double()
    numbers = numbers.masked_fill(numbers.isnan(), UNKNOWN_CLASS)
    if many or (numbers.ndim == 2 and numbers.shape[1] > 1):
        _check_rows("labels", numbers.shape, 2, count)
        return _label_columns(numbers, names, many)
    numbers = numbers[:, 0] if numbers.shape[1:] == (1,) else numbers
    _check_rows("labels", numbers.shape, 1, count)
    wrong = (numbers != numbers.round()) | (numbers < UNKNOWN_CLASS) | numbers.isinf()
    if names is not None:
        wrong |= numbers >= len(names)
    if wrong.any():
        row = int(wrong.nonzero()[0])
        top = "" if names is None else f" to {len(names) - 1}, for {len(names)} classes"
        raise DataError(
            f"labels, row {row}: {float(numbers[row]):g} is not a class index. "
            f"Use whole numbers from 0{top}, or -1 for unknown."
        )
    found = int(numbers.max()) + 1
    return names or (class_names(found) if found else []), numbers.long()


def _label_columns(
    numbers: Tensor, names: list[str] | None, many: bool | None
) -> tuple[list[str], Tensor]:
    names = names or class_names(numbers.shape[1])
    if len(names) != numbers.shape[1]:
        raise DataError(f"labels has {numbers.shape[1]} columns, but classes names {len(names)}.")
    if len(wrong := ((numbers.abs() != 1) & (numbers != 0)).nonzero()):
        row, column = wrong[0].tolist()
        raise DataError(
            f"labels, row {row}: {quote(names[column])} is {float(numbers[row, column]):g}. "
            "Use 1 if present, 0 if not, and -1 or NaN if unknown."
        )
    if (numbers < 0).any() and not (numbers == 0).any():
        raise DataError(
            "labels has no 0, so no label is ever known to be absent: -1 and NaN mean unknown. "
            "Write 0 where a label is absent."
        )
    counts = (numbers == 1).sum(1)
    several = (counts > 1).nonzero()
    if many is None and not len(several):
        raise DataError(
            "No row of labels has more than one 1, so they could be one-hot classes or multi-label "
            "targets. Say which with many_labels=False or many_labels=True."
        )
    if many is not False:
        return names, numbers.long()
    if len(several):
        raise DataError(
            f"labels, row {int(several[0])}: it has more than one class. Keep one; or, if an "
            "input can have several labels, pass many_labels=True."
        )
    return names, torch.where(counts == 1, numbers.argmax(1), UNKNOWN_CLASS)


def _named_labels(labels: list[str | None], names: list[str] | None) -> tuple[list[str], Tensor]:
    if names is None:
        if typo := find_typo(Counter(filter(None, labels))):
            raise DataError(
                f"labels, row {labels.index(typo[0])}: it is {quote(typo[0])}. Did you mean "
                f"{quote(typo[1])}? Correct it; or, if both are real, list the classes with "
                "classes=[...]."
            )
        return index_labels(labels)
    listed = set(map(key, names))
    for row, label in enumerate(labels):
        if label is not None and key(label) not in listed:
            raise DataError(
                f"labels, row {row}: {quote(label)} is not among the classes "
                f"{quote_all(names)}.{suggest(label, names)}"
            )
    return index_labels(labels, names)


def read_concept_values(
    given: Any, names: ConceptsLike | None, count: int
) -> tuple[Concepts, Tensor]:
    if given is None:
        schema = Concepts(() if names is None else names)
        return schema, torch.full((count, len(schema.slots)), torch.nan)
    if names is None and isinstance(given, pd.DataFrame):
        names = list(given.columns) if all(isinstance(c, str) for c in given.columns) else None
    values = _tensor("concepts", given).cpu().float()
    _check_rows("concepts", values.shape, 2, count)
    schema = Concepts(values.shape[1] if names is None else names)
    if len(schema.slots) != values.shape[1]:
        raise DataError(
            f"concepts has {values.shape[1]} columns, but concept_names needs {len(schema.slots)}: "
            f"{quote_all(schema.slots)}. A categorical concept takes one column for each value."
        )
    if problem := find_impossible(schema, values):
        raise DataError(f"concepts, {problem}")
    return schema, _complete(schema, values)


def _complete(schema: Concepts, values: Tensor) -> Tensor:
    """Make each categorical label wholly known or wholly unknown."""
    values = values.clone()
    for concept in (concept for concept in schema if concept.values):
        block = values[:, schema.span(concept.name)]
        settled = block.nansum(1, keepdim=True) > 0.98
        block.copy_(torch.where(settled, block.nan_to_num(0.0), torch.nan))
    return values


def _given_splits(split: str | Sequence[str] | Mapping[str, Any], count: int) -> np.ndarray:
    if isinstance(split, str):
        return np.full(count, require_split(split, f"split is {quote(split)}"), dtype=object)
    if not isinstance(split, Mapping):
        _check_rows("split", np.shape(split), 1, count)
        found = {
            name: require_split(name, f"split has {quote(name)}") for name in dict.fromkeys(split)
        }
        return np.array([found[name] for name in split], dtype=object)
    names = np.full(count, "", dtype=object)
    for given, rows in split.items():
        name = require_split(given, f"split has {quote(given)}")
        index = rows.cpu() if isinstance(rows, Tensor) else rows
        try:
            chosen = np.arange(count)[
                index if isinstance(rows, slice) else np.ravel(index).tolist()
            ]
        except IndexError as error:
            raise DataError(
                f"split[{given!r}] does not fit the inputs: {first_line(error)}."
            ) from error
        if len(taken := chosen[names[chosen] != ""]):
            raise DataError(
                f"split: row {taken[0]} is in both {names[taken[0]]} and {name}. Keep it in one."
            )
        names[chosen] = name
    return names
