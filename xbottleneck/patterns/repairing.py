"""`Audit.remove`: the repair, and the measurements before and after it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import DataError
from xbottleneck.base.names import quote_all
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.seeding import sample
from xbottleneck.data.dataset import Data
from xbottleneck.data.splits import stratified
from xbottleneck.data.task import UNKNOWN_CLASS, Task, task_of
from xbottleneck.evaluation.image_history import ImageHistory, describe_history, with_rows
from xbottleneck.patterns import removal
from xbottleneck.patterns.labels import as_marks, check_names, has_class, match_labels
from xbottleneck.patterns.last_layer import LastLayer, logits_from
from xbottleneck.patterns.places import CellReader
from xbottleneck.patterns.repaired import Change, Repaired
from xbottleneck.patterns.results import Pattern

if TYPE_CHECKING:
    from xbottleneck.patterns.model import Audit

# For each class that is repaired: the swaps that are learnt from, and those kept for measuring.
_SWAPS, _CHECKED_SWAPS = 64, 32
# The training images in which its patterns are looked for.
_SOURCES = 48
_MOST_FITTED, _MOST_MEASURED = 20_000, 2000


def remove(
    audit: Audit,
    patterns: Sequence[Pattern],
    data: Data | None,
    refit: bool,
    seed: int,
    device: DeviceLike,
    progress: bool,
) -> Repaired:
    classifier, task = FrozenClassifier.copying(audit), task_of(audit.many_labels)
    inputs = audit.require_images().inputs if data is None else data.inputs
    labels, fitted, measured = _rows(audit, data, task, seed)
    is_refitted = refit and data is not None and bool(task.is_known(labels[fitted]).any())
    if is_refitted:
        _require_every_class(audit.classes, labels[fitted])
    by_class: dict[int, list[Pattern]] = defaultdict(list)
    for pattern in patterns:
        by_class[audit.classes.index(pattern.class_name)].append(pattern)
    with placed(classifier, device), torch.no_grad():
        reader = CellReader(classifier, inputs, len(fitted), audit.dictionary.mean)
        layer = LastLayer(reader)
        rows = torch.cat([fitted, measured]) if data is not None else measured
        total = len(rows) + len(by_class) * (_SWAPS + _CHECKED_SWAPS)
        with progress_bar("Repairing", total, progress) as bar:
            parts = []
            for part in reader.each(rows, lambda _, x: layer.features(x)):
                parts.append(part)
                bar.advance(len(part))
            features, before = torch.cat(parts), layer.weights()
            classes = labels.clone()
            decisions = task.decide(logits_from(features, before)).to(labels)
            if data is not None:
                check_names(audit.classes, labels[rows], decisions)
            classes[rows] = labels[rows].where(labels[rows] != UNKNOWN_CLASS, decisions)
            classes = audit.record.classes if data is None else classes
            regions = {}
            for class_index, own in by_class.items():
                mine = [one[has_class(classes[one], class_index)] for one in (fitted, measured)]
                tried = torch.cat([mine[0][:_SOURCES], mine[1][:_CHECKED_SWAPS]])
                ids = [pattern.id for pattern in own]
                regions[class_index] = removal.find_regions(
                    reader, audit.dictionary, ids, tried, own[0].title
                )
            reserved = torch.cat([_held_out(sources, measured) for sources, _ in regions.values()])
            is_learnt = ~torch.isin(fitted, reserved)
            taught, checked = [], {}
            for class_index, (sources, masks) in regions.items():
                held = torch.isin(sources, reserved)
                hosts = removal.hosts_among(fitted[is_learnt], classes, class_index, seed)
                if held.all() or not len(hosts):
                    raise DataError(
                        "remove needs more images that have the pattern, and some of other classes."
                    )
                hosts = hosts[torch.arange(_SWAPS) % len(hosts)]
                taught.append(
                    removal.swap(reader, layer, class_index, sources[~held], masks[~held], hosts)
                )
                hosts = removal.hosts_among(measured, classes, class_index, seed)[:_CHECKED_SWAPS]
                if held.any() and len(hosts):
                    checked[class_index] = removal.swap(
                        reader, layer, class_index, sources[held], masks[held], hosts
                    )
                bar.advance(_SWAPS + _CHECKED_SWAPS)
        if is_refitted:
            learnt = fitted[is_learnt]
            given = features[: len(fitted)][is_learnt], learnt, labels, task
            after = removal.refitted(before, taught, *given, layer.layer.bias is not None)
        else:
            learnt = torch.cat([rows for one in taught for rows in (one.sources, one.hosts)])
            after = removal.projected(before, taught)
        layer.write(after)
        both = before, layer.weights()
    classifier.trained_on = with_rows(classifier.trained_on, inputs, learnt)
    names = {
        class_index: ", ".join(pattern.title for pattern in own)
        for class_index, own in by_class.items()
    }
    held_features, truth = features[len(rows) - len(measured) :], labels[measured]
    changes = _changes(audit, task, both, names, checked, held_features, truth)
    notes = _notes(is_refitted, ImageHistory.of(audit.network, inputs, measured))
    notes += [
        f"Too few images have {titles} to hold any out, so its removal was not measured."
        for class_index, titles in names.items()
        if class_index not in checked
    ]
    return Repaired(classifier, audit.classes, changes, notes)


def _held_out(sources: Tensor, measured: Tensor) -> Tensor:
    """Of the rows that have a pattern, the held-out ones; or if there are none, every fourth."""
    is_held = torch.isin(sources, measured)
    return sources[is_held] if is_held.any() else sources[1::4]


def _changes(
    audit: Audit,
    task: Task,
    both: tuple[Tensor, Tensor],
    titles: dict[int, str],
    checked: dict[int, removal.Swaps],
    held: Tensor,
    truth: Tensor,
) -> list[Change]:
    """From the weights before and after, and the features and labels of the held-out images."""

    def change(what: str, x: Tensor, hits: Callable[[Tensor], Tensor]) -> Change:
        found = [hits(task.decide(logits_from(x, weights))).float() for weights in both]
        return Change(what, float(found[0].mean()), float(found[1].mean()), len(found[0]))

    changes = []
    for class_index, own in titles.items():
        name, is_owner = audit.classes[class_index], functools.partial(has_class, index=class_index)
        if swaps := checked.get(class_index):
            changes += [
                change(f"Other classes, given {own}, are called {name}", swaps.pasted, is_owner),
                change(f"{name} is recognised with {own} covered", swaps.without, is_owner),
            ]
        if (mine := has_class(truth, class_index)).any():
            changes.append(change(f"{name} is recognised as it is", held[mine], is_owner))
    if (known := truth != UNKNOWN_CLASS).any():
        count, total = len(audit.classes) - len(_lacking(audit.classes, truth)), len(audit.classes)
        which = "all classes" if count == total else f"only {count:,} of {total:,} classes"
        changes.append(change(f"Accuracy, {which}", held, lambda got: (got == truth)[known]))
    old = task.decide(logits_from(held, both[0]))
    same = change("Decisions that are the original's", held, lambda got: (got == old).flatten())
    return [*changes, same]


def _rows(audit: Audit, data: Data | None, task: Task, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """The labels, the rows to learn from, and others to measure on."""
    if data is None:
        labels, held = audit.record.labels, None
        fitted = audit.record.rows[
            torch.isin(audit.record.rows, audit.require_images().inputs.available())
        ]
    else:
        labels, notes = match_labels(data, audit.classes, audit.many_labels)
        if task.is_known(data.labels).any() and not task.is_known(labels).any():
            raise DataError(f"None of the data's labels is a class of the model. {' '.join(notes)}")
        labels, fitted = labels.long(), data.rows("train" if "train" in data.splits else "all")
        held = next((data.rows(name) for name in ("test", "val") if name in data.splits), None)
    if held is None or torch.isin(held, fitted).any():
        groups = None if data is None or data.groups is None else data.groups[fitted].tolist()
        is_held = torch.from_numpy(stratified(labels[fitted].numpy(), seed, groups) == "test")
        fitted, held = fitted[~is_held], fitted[is_held]
    if not len(held):
        raise DataError("remove needs enough images to hold some out, and measure the repair on.")
    return labels, sample(fitted, _MOST_FITTED, seed), sample(held, _MOST_MEASURED, seed)


def _lacking(names: Sequence[str], labels: Tensor) -> list[str]:
    present = as_marks(labels, len(names)).any(0).tolist()
    return [name for name, is_present in zip(names, present, strict=True) if not is_present]


def _require_every_class(names: Sequence[str], labels: Tensor) -> None:
    if lacking := _lacking(names, labels):
        raise DataError(
            f"The training images have none of the model's class {quote_all(lacking, 5)}, so a "
            "refit would teach it never to name that. Give images of every class, under the "
            "model's names; or pass refit=False, to only project the patterns out."
        )


def _notes(is_refitted: bool, history: ImageHistory) -> list[str]:
    notes = [
        f"Measured on {len(history.seen):,} images that the repair did not learn from. For the "
        f"original model, they are {describe_history(history.counts)}.",
        "They may still have the pattern. Where it helped, a fall in accuracy is the price of no "
        "longer using it; the gain shows on images without it.",
    ]
    if not is_refitted:
        notes.append("With labelled data, the last layer is refitted too, which restores more.")
    return notes
