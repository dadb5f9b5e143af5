"""`Audit.remove`: the repair, and the measurements before and after it."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import DataError
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.seeding import sample
from xbottleneck.data.dataset import Data
from xbottleneck.data.task import UNKNOWN_CLASS, Task, task_of
from xbottleneck.patterns import removal
from xbottleneck.patterns.labels import has_class, match_labels
from xbottleneck.patterns.last_layer import LastLayer, logits_from
from xbottleneck.patterns.places import Reader
from xbottleneck.patterns.repaired import Change, Repaired
from xbottleneck.patterns.results import Pattern
from xbottleneck.patterns.state import AuditState

# For each class that is repaired: the swaps that are learnt from, and those kept for measuring.
_SWAPS, _CHECKED_SWAPS = 64, 32
_MOST_FITTED, _MOST_MEASURED = 20_000, 2000


def remove(
    audit: AuditState,
    patterns: Sequence[Pattern],
    data: Data | None,
    seed: int,
    device: DeviceLike,
    progress: bool,
) -> Repaired:
    classifier, task = FrozenClassifier.copying(audit), task_of(audit.many_labels)
    inputs, (labels, fitted, measured) = (
        audit.album.inputs if data is None else data.inputs,
        _rows(audit, data, task, seed),
    )
    by_class: dict[int, list[Pattern]] = defaultdict(list)
    for pattern in patterns:
        by_class[audit.classes.index(pattern.class_name)].append(pattern)
    with placed(classifier, device), torch.no_grad():
        reader = Reader(classifier, inputs, len(fitted), audit.dictionary.mean)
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
            classes[rows] = labels[rows].where(labels[rows] != UNKNOWN_CLASS, decisions)
            classes = audit.record.classes if data is None else classes
            swaps = {}
            for owner, own in by_class.items():
                mine = fitted[has_class(classes[fitted], owner)]
                ids = [pattern.id for pattern in own]
                regions = removal.find_regions(reader, audit.dictionary, ids, mine, own[0].title)
                hosts = removal.hosts_for(fitted, classes, owner, _SWAPS + _CHECKED_SWAPS, seed)
                swaps[owner] = removal.swap(reader, layer, owner, *regions, hosts)
                bar.advance(len(hosts))
        taught = [one.only(slice(_SWAPS)) for one in swaps.values()]
        is_refitted = data is not None and bool(task.is_known(labels[fitted]).any())
        if is_refitted:
            given = features[: len(fitted)], fitted, labels, task, layer.layer.bias is not None
            after = removal.refitted(before, taught, *given)
        else:
            after = removal.projected(before, taught)
        layer.write(after)
        both = before, layer.weights()

    def change(what: str, x: Tensor, hits: Callable[[Tensor], Tensor]) -> Change:
        found = [hits(task.decide(logits_from(x, weights))).float() for weights in both]
        return Change(what, float(found[0].mean()), float(found[1].mean()), len(found[0]))

    changes, held, truth = [], features[len(rows) - len(measured) :], labels[measured]
    for owner, own in by_class.items():
        name, titles = audit.classes[owner], ", ".join(pattern.title for pattern in own)
        checked = swaps[owner].only(slice(_SWAPS, None))

        def is_owner(decided: Tensor, owner: int = owner) -> Tensor:
            return has_class(decided, owner)

        changes.append(
            change(f"Other classes, given {titles}, are called {name}", checked.pasted, is_owner)
        )
        changes.append(
            change(f"{name} is recognised with {titles} covered", checked.without, is_owner)
        )
        if (mine := has_class(truth, owner)).any():
            changes.append(change(f"{name} is recognised as it is", held[mine], is_owner))
    if (known := truth != UNKNOWN_CLASS).any():
        changes.append(change("Accuracy, all classes", held, lambda got: (got == truth)[known]))
    old = task.decide(logits_from(held, before))
    changes.append(
        change("Decisions that are the original's", held, lambda got: (got == old).flatten())
    )
    repaired = Repaired(classifier, audit.classes, changes, _notes(is_refitted, fitted, measured))
    repaired.trained_on = audit.decider.trained_on
    return repaired


def _rows(
    audit: AuditState, data: Data | None, task: Task, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The labels, the rows to learn from, and those to measure on."""
    if data is None:
        rows = audit.record.rows[torch.isin(audit.record.rows, audit.album.available())]
        rows = sample(rows, None, seed)
        return audit.record.labels, rows, rows[:_MOST_MEASURED]
    labels, notes = match_labels(data, audit.classes, audit.many_labels)
    if task.is_known(data.labels).any() and not task.is_known(labels).any():
        raise DataError(f"None of the data's labels is a class of the model. {' '.join(notes)}")
    fitted = data.rows("train" if "train" in data.splits else "all")
    held = next((data.rows(name) for name in ("test", "val") if name in data.splits), fitted)
    return labels.long(), sample(fitted, _MOST_FITTED, seed), sample(held, _MOST_MEASURED, seed)


def _notes(is_refitted: bool, fitted: Tensor, measured: Tensor) -> list[str]:
    notes = [
        "These images may still have the pattern. Where it helped, a fall in accuracy is the price "
        "of no longer using it; the gain shows on images without it."
    ]
    if not is_refitted:
        notes.append("With labelled data, the last layer is refitted too, which restores more.")
    elif torch.isin(measured, fitted).any():
        notes.append("The data has no held-out split, so accuracy is on the images of the refit.")
    return notes
