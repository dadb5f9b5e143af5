"""Put a data set's classes and concepts in a model's order, matching them by name."""

import dataclasses
from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.text import key, quote, quote_all, suggest
from xbottleneck.data.dataset import Data, lay_under
from xbottleneck.data.schema import Concept, Concepts, positions
from xbottleneck.models.task import UNKNOWN_CLASS, Task, are_unnamed, as_marks, binary_names

_FEWEST_IMAGES = 10


def align(data: Data, concepts: Concepts, classes: Sequence[str], task: Task | None = None) -> Data:
    """The same data with a model's concepts and classes. Missing concepts are unknown.

    Args:
        task: The model's task. Unlabelled data suits any task.
    """
    task = task or data.task
    if task != data.task and not data.task.is_known(data.labels).any():
        labels = task.unknown(len(data), len(classes))
    else:
        require_task(data, task)
        labels = _align_labels(data, classes)
    values, record = align_concepts(data, concepts, data.person_values), data.model_labels
    if record is not None:
        guesses = (align_concepts(data, concepts, part) for part in (record.values, record.control))
        values, record = lay_under(values, *guesses)
    return dataclasses.replace(
        data,
        labels=labels,
        concept_values=values,
        model_labels=record,
        concepts=concepts,
        classes=list(classes),
        task=task,
    )


def require_task(data: Data, task: Task) -> None:
    if data.task != task:
        cure = "with" if task.many_labels else "without"
        raise DataError(
            f"The model was made for {task.description}, but the data has "
            f"{data.task.description}. Load it {cure} many_labels=True (--many-labels), or wrap "
            "and fit a new model."
        )


def one_label(data: Data, options: Sequence[str]) -> Data:
    """Reduce multi-label data to the two classes in ``options``: a label's absence and presence.

    Data that is single-label, or that lacks the label, is returned unchanged.
    """
    if not data.task.many_labels or (at := positions(options[1:], data.classes)[0]) < 0:
        return data
    return dataclasses.replace(data, labels=data.labels[:, at], classes=list(options), task=Task())


def describe_missing(data: Data, concepts: Concepts) -> str | None:
    """A sentence about the model's concepts that the data does not label, if there are any."""
    missing = [name for name in concepts.names if name not in data.concepts]
    if not missing or _by_position(data, concepts):
        return None
    spare = [name for name in data.concepts.names if name not in concepts]
    return (
        f"The data has no labels for {quote_all(missing)}.{suggest(missing[0], spare)} "
        f"Its concepts are: {quote_all(data.concepts.names)}."
    )


def _align_labels(data: Data, classes: Sequence[str]) -> Tensor:
    outputs, absent = _match_classes(data, classes)
    if not absent:
        return data.task.renumbered(data.labels, outputs, len(classes))
    if are_unnamed(classes) or are_unnamed(data.classes):
        if len(data.classes) != len(classes):
            raise class_count_error(len(classes), data)
        return data.labels
    where = data.origins.get(("", key(absent[0])), "The data")
    raise DataError(
        f"{where} has the class {quote(absent[0])}, one of {len(data.classes)}; the model's "
        f"{len(classes)} are {quote_all(classes)}.{suggest(absent[0], classes)} "
        "Fix the label, or wrap with classes=data.classes."
    )


def match_labels(data: Data, names: Sequence[str], task: Task) -> tuple[Tensor, list[str]]:
    """The labels in a model's class order, and notes for the user on how they were matched.

    Unlike `align`, this accepts classes that the model lacks: their labels become -1.
    """
    if data.task.many_labels and not task.many_labels:
        if len(data.classes) != 1:
            raise UsageError("The data is multi-label, but the model predicts one class per image.")
        data = one_label(data, binary_names(data.classes[0]))
    (outputs, absent), notes = _match_classes(data, names), []
    if len(absent) == len(data.classes) == len(names):
        outputs = list(range(len(names)))
        if not (are_unnamed(names) or are_unnamed(data.classes)):
            notes.append("The data's classes have other names, so they were matched by position.")
    elif absent:
        notes.append(
            f"The model has no class called {quote_all(absent, 5)}, so those labels were not used. "
            "To name its outputs, use xb.declare(model, classes=...)."
        )
    labels = data.labels
    if not task.many_labels:
        return task.renumbered(labels, outputs, len(names)), notes
    # Bytes, since a model may have thousands of outputs. Position -1 selects the extra column.
    matched = torch.full((len(labels), len(names) + 1), UNKNOWN_CLASS, dtype=torch.int8)
    if data.task.many_labels:
        matched[:, outputs] = labels.to(torch.int8)
    else:
        matched[torch.arange(len(labels)), data.task.renumbered(labels, outputs, len(names))] = 1
    return matched[:, :-1], notes


def _match_classes(data: Data, names: Sequence[str]) -> tuple[list[int], list[str]]:
    """The model's output for each of the data's classes, or -1; and the classes with none."""
    outputs = positions(data.classes, names)
    return outputs, [name for name, at in zip(data.classes, outputs, strict=True) if at < 0]


def class_count_error(count: int, data: Data) -> DataError:
    return DataError(
        f"The model has {count} classes, but the data has {len(data.classes)}: "
        f"{quote_all(data.classes)}. Wrap with classes=data.classes; or, for tensors that lack "
        "some classes, pass classes= to load_tensors."
    )


def _by_position(data: Data, concepts: Concepts) -> bool:
    both = len(concepts) > 0 and len(data.concepts) > 0
    return both and (concepts.is_unnamed or data.concepts.is_unnamed)


def align_concepts(data: Data, concepts: Concepts, given: Tensor) -> Tensor:
    """Move N×k values from the data's concept slots to the slots of ``concepts``."""
    if _by_position(data, concepts):
        if len(concepts.slots) != len(data.concepts.slots):
            raise DataError(
                f"The model has {len(concepts.slots)} concept slots, but the data has "
                f"{len(data.concepts.slots)}. Wrap with data.concepts."
            )
        return given
    values = torch.full((len(data), len(concepts.slots)), torch.nan)
    for concept in concepts:
        if concept.name in data.concepts:
            values[:, concepts.span(concept.name)] = _convert(data, given, concept)
    return values


def _convert(data: Data, values: Tensor, wanted: Concept) -> Tensor:
    """One concept's labels, moved from the data's slots to the model's."""
    given = data.concepts[wanted.name]
    block = values[:, data.concepts.span(given.name)]
    if given.values is None:
        block = torch.cat([1 - block, block], dim=1)
    moves = []
    for value, used in zip(given.choices, block.nansum(0).tolist(), strict=True):
        slots = wanted.encode(value)
        if slots is None and given.is_yes_no:
            slots = wanted.encode("1" if value == "yes" else "0")
        if slots is None and used:
            where = data.origins.get((given.name, key(value)), "The data")
            raise DataError(
                f"{where}: column {quote(given.name)} has {quote(value)}; "
                f"the model knows {wanted.explain_choices(value)}"
            )
        moves.append(slots or [0.0] * len(wanted.slots))
    return block @ torch.tensor(moves)


def check_names(names: Sequence[str], labels: Tensor, decisions: Tensor) -> None:
    """Raise if the model's predictions show that the data's classes are in another order."""
    truth, given = (as_marks(one, len(names)).float() for one in (labels, decisions))
    shares = (truth.T @ given / truth.sum(0).clamp(min=1)[:, None]).numpy()
    _, order = linear_sum_assignment(shares, maximize=True)
    moved = [at for at, other in enumerate(order) if other != at and truth[:, at].any()]
    # A single class that is often predicted as another only shows a weak model.
    swapped = [at for at in moved if shares[at, order[at]] > max(0.5, 2 * shares[at, at])]
    if len(swapped) > 1 and truth[:, swapped].sum() >= _FEWEST_IMAGES:
        first = swapped[0]
        raise DataError(
            f"Most images matched to {quote(names[first])} are predicted as "
            f"{quote(names[order[first]])}, so the data's classes seem to be named or ordered "
            f"otherwise. Name them as the model does: {quote_all(names, 5)}."
        )
